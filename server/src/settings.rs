//! The settings of a server.

use std::time::Duration;

use serde_json::{Map, Value};
use tensorweld_runtime::{Effort, GenerateOptions};

use crate::Keys;

/// How a server behaves.
#[derive(Debug)]
pub struct Settings {
    /// The address or name to listen on.
    pub host: String,
    /// The port to listen on. With 0, the system picks one.
    pub port: u16,
    /// The API keys. With none, anybody who can connect is served.
    pub keys: Keys,
    /// Whether all keys use one prefix cache. Each can then tell which prompts the others have sent.
    pub shares_cache: bool,
    /// Whether to serve other machines, directly or through a proxy, even without a key.
    pub allows_no_key: bool,
    /// Names that `Host` may have, besides `localhost` and addresses.
    pub hosts: Vec<String>,
    /// The origins of web pages that may call the server, besides those on loopback.
    pub origins: Vec<String>,
    /// The options that apply where a request does not set its own. Each model has its own sampling.
    pub defaults: GenerateOptions,
    /// The reasoning effort of a request that says nothing about thinking.
    pub effort: Option<Effort>,
    /// Template variables that a request may override.
    pub variables: Map<String, Value>,
    /// Whether opening system messages and template variables may spell special tokens.
    pub parses_special_tokens: bool,
    /// The longest time for which a stream stays silent.
    pub keep_alive: Duration,
    /// How long requests may go on after a signal to stop.
    pub drain: Duration,
    /// The size of the largest request body.
    pub body_bytes: usize,
    /// The memory that all requests together may take outside the model.
    pub request_bytes: usize,
}
