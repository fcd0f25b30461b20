//! The server, as its clients and its operator meet it. It runs a model whose replies are scripted in its weights.

#[allow(dead_code)]
#[path = "../cli/support.rs"]
mod cli;

mod adapters;
mod call_formats;
mod chat;
#[cfg(unix)]
mod cluster;
mod completions;
mod fuzz;
mod images;
mod isolation;
mod limits;
mod messages;
mod operating;
mod refusals;
mod responses;
mod retrieval;
mod script;
mod several;
mod spellings;
mod support;
mod texts;
mod tokens;
#[cfg(unix)]
mod units;
