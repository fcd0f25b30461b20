//! The `tensorweld` binary, run as a user runs it, on the tiny random models in `tests/fixtures/models`.

mod capture;
mod chat;
mod commands;
mod drafters;
mod emulated_cuda;
mod gpu;
#[cfg(feature = "hub")]
mod hub;
mod images;
mod inspect;
mod outputs;
mod refusals;
mod run;
mod spill;
mod support;
mod typed;
