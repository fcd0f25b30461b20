//! Layers that only a few families share. They are written with `tensorweld::extend`, and are not part of it.

pub(crate) mod feed_forward;
pub(crate) mod gated_delta_net;
pub(crate) mod hyper_connections;
pub(crate) mod indexer;
pub(crate) mod mamba2;
pub(crate) mod mrope;
pub(crate) mod projections;
pub(crate) mod state_space;
pub(crate) mod windows;
