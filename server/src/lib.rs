//! Serves a model over HTTP, in OpenAI's and Anthropic's protocols. It uses nothing but the embedding API.
//!
//! Each generating route reads its body into one `Job`, whose events an `Encoder` writes in that route's shapes.

mod activity;
mod api;
mod body;
mod budget;
mod connections;
mod exchange;
mod field;
mod guard;
mod job;
mod keys;
mod lanes;
mod listen;
mod metrics;
mod preparation;
mod refusal;
mod routes;
mod state;
mod surrogates;

use std::io;
use std::time::Duration;

pub use keys::Keys;
pub use listen::Server;
use serde_json::{Map, Value};
use tensorweld_runtime::{Effort, GenerateOptions};

/// How a server behaves.
#[derive(Debug)]
pub struct Settings {
    /// The address or name to listen on.
    pub host: String,
    /// With 0, the system picks one.
    pub port: u16,
    /// The ids under which the model is listed. There is at least one.
    pub names: Vec<String>,
    /// With none, anybody who can connect is served.
    pub keys: Keys,
    /// Let all keys use one prefix cache. Each can then tell which texts the others have sent.
    pub shares_cache: bool,
    /// Serve other machines, directly or through a proxy, even without a key.
    pub allows_no_key: bool,
    /// Names that `Host` may have, besides `localhost` and addresses.
    pub hosts: Vec<String>,
    /// Web pages that may call it, besides those on loopback.
    pub origins: Vec<String>,
    /// What a request leaves open.
    pub defaults: GenerateOptions,
    /// The effort of a request that says nothing about thinking.
    pub effort: Option<Effort>,
    /// Template variables that a request may override.
    pub variables: Map<String, Value>,
    /// Whether opening system messages and template variables may spell special tokens.
    pub parses_special_tokens: bool,
    /// The longest that a stream stays silent.
    pub keep_alive: Duration,
    /// How long requests may go on after a signal to stop.
    pub drain: Duration,
    /// The largest body.
    pub body_bytes: usize,
    /// The memory that all requests together may take outside the model.
    pub request_bytes: usize,
}

/// Why a server cannot start or go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The address is taken, unknown or forbidden.
    #[error("cannot listen on {0}: {1}")]
    Listen(String, io::Error),
    /// The address, or a proxy in front of it, is open to others, and there is no key.
    #[error(
        "other machines can reach the server at {0}, so it needs a key: give --api-key-file, --api-key or TENSORWELD_API_KEY, or \
         serve everybody with --allow-no-key"
    )]
    NoKey(String),
    /// A key cannot be used.
    #[error("an API key must be printable ASCII without spaces, and not empty")]
    BadKey,
    /// The system refused a thread or a signal handler.
    #[error("cannot start the server: {0}")]
    System(io::Error),
    /// The model did not load, or was lost.
    #[error("{0}")]
    Model(String),
}
