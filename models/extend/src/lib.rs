//! The stable API for adding ops and model families. `tensorweld::extend` exports all of it, and the built-in families
//! use nothing else.

pub use serde_json::{Value as Json, json};
pub use tensorweld_graph::{
    Anchor, Call, Cost, CpuKernel, Error as GraphError, Extent, GpuKernel, Node, Result as GraphResult, Scope, Shape,
    Threads, Transform, Type, Value, Workload, arity, bail, ensure,
};
pub use tensorweld_models::layers::*;
pub use tensorweld_models::{
    Assistant, Error as BuildError, Family, Key, NameTable, Reordering, Result as BuildResult, Source,
};
pub use tensorweld_ops::{
    Activation, Attention, HeadOrder, Layers, NGrams, Pairing, Rope, Routing, append, append_keys, append_latents,
    append_within, attend, causal_conv, choose_keys, exact_gelu, gelu, group_rms_norm, kv_cache_of, l2_norm,
    layer_norm, linear, look_up, mean_pool, merge, pool, position, previous, rms_norm, scan, select_rows, silu,
    softcap, softmax, spaced_conv, stacked_linears, tanh, top_k, unit_rms,
};
