//! The layers that families share. Each finds its weights in a scope, by their GGUF names.
//!
//! Everything that this module exports is part of the stable `tensorweld::extend`.

mod attention;
pub(crate) mod decoder;
mod encoder;
mod expert_groups;
mod experts;
mod mla;
mod mlp;
mod moe;
pub(crate) mod mtp;
mod rope;

pub use attention::{Heads, SelfAttention};
pub use decoder::{Decoder, LAYER_NAMES, RMS_NORM_EPS};
pub use encoder::{FullAttention, biased_norm, embed_positions, embed_token_types};
pub use expert_groups::refuse_expert_groups;
pub use experts::{EXPERT_NAMES, routed_experts, router_logits, shared_expert};
pub use mla::{MLA_NAMES, Mla};
pub use mlp::{gated_mlp, mlp, read_intermediate_size};
pub use moe::{Moe, Scoring};
pub use mtp::{MTP_NAMES, MtpOutput, mtp_final_norm, mtp_head, mtp_head_with};
pub use rope::{RopeFrequencies, RopeSettings, check_rotary_dim, read_rope};
