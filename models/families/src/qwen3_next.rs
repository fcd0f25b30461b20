//! Qwen3-Next and Qwen3-Coder-Next: the decoder of Qwen3.5's mixtures of experts, with the DeltaNet's projections packed
//! by key head.

use tensorweld_extend::gated_mlp;
use tensorweld_extend::{BuildResult, EXPERT_NAMES, Family, HeadOrder, LAYER_NAMES, NameTable, Scope, Source, Value};

use crate::layers::feed_forward::INTERMEDIATE_SIZE;
use crate::layers::gated_delta_net::GatedDeltaNet;
use crate::qwen35::{self, Config, SparseMoe};

pub(crate) const FAMILY: Family = Family::new("qwen3next", build)
    .with_safetensors(&["qwen3_next"], &[LAYER_NAMES, NAMES, qwen35::NAMES, EXPERT_NAMES])
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_transforms(qwen35::transforms)
    .with_reorderings(GatedDeltaNet::unpacked_projections)
    .with_strict_checks(&[]);

fn build<'g>(s: Scope<'g>, source: &Source<'_>) -> BuildResult<Value<'g>> {
    // Unlike Qwen3.5's, this family's GGUF files keep the value heads in transformers' order.
    let config = Config::read_with(source, HeadOrder::Grouped)?;
    let moe = SparseMoe::read(source, ("expert_weights_norm", &["norm_topk_prob"]))?;
    let intermediate_size = source.size(INTERMEDIATE_SIZE)?;
    qwen35::build(s, source, &config, |s, x| {
        if s.has("ffn_gate_inp.weight") { moe.apply(s, x) } else { gated_mlp(s, x, intermediate_size) }
    })
}

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 48, "num_attention_heads": 16,
    "num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768, "rms_norm_eps": 1e-06,
    "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_experts": 512, "num_experts_per_tok": 10
}"#;

const NAMES: NameTable = &[("ssm_in", "linear_attn.in_proj_qkvz"), ("ssm_ba", "linear_attn.in_proj_ba")];
