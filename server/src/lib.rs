//! Serves models over HTTP, in OpenAI's and Anthropic's protocols. It uses nothing but the embedding API.
//!
//! A request passes through these modules in order:
//!
//! - `listen` accepts its connection, and `routes` picks its handler.
//! - `observe` tracks it for logs and metrics, and `guard` checks its API key, `Host` and `Origin`.
//! - `preparation` receives and parses its body on a thread from `workers`, within the memory that `budget` allows.
//! - `models` leases it the model that it names, which may first have to be loaded in place of others.
//! - A route in `api` reads the body into a `Job`, which is the same for all protocols.
//! - `exchange` submits the job to the model, and passes its events to the route's `Encoder`, which writes server-sent
//!   events or one JSON object.

mod activity;
mod api;
mod api_error;
mod body;
mod budget;
mod connections;
mod error;
mod exchange;
mod field;
mod guard;
mod job;
mod keys;
mod listen;
mod metrics;
mod models;
mod observe;
mod page;
mod preparation;
mod routes;
mod settings;
mod state;
mod surrogates;
mod target;
mod warm_up;
mod workers;

pub use error::Error;
pub use keys::Keys;
pub use listen::Server;
pub use models::{LoadModel, ModelSpec, Reservation};
pub use settings::Settings;
