//! The built-in model families.
//!
//! This crate depends on nothing but the stable `tensorweld::extend`, so any other crate can do all that it does. A
//! family is one file with three parts, in this order:
//!
//! 1. Its `Family`, and its mathematics: functions over a `Config` that do not know which format the file has.
//! 2. Its `Config`, with transformers' field names, read from either GGUF or `config.json`.
//! 3. Its weights: their safetensors names, and the transforms that undo a file's conventions.

mod bert;
mod deepseek2;
mod deepseek4;
mod gemma;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod glm5_next;
mod glm_dsa;
mod gpt_oss;
mod granite;
mod layers;
mod lfm2;
mod llama;
mod minimax_m2;
mod mistral;
mod nemotron_h;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen35;
mod qwen3_next;
mod qwen4exp;

use tensorweld_extend::Family;

/// Every built-in family.
pub const BUILT_IN: &[Family] = &[
    llama::FAMILY,
    mistral::FAMILY,
    mistral::MISTRAL3_FAMILY,
    phi3::FAMILY,
    granite::FAMILY,
    granite::MOE_FAMILY,
    granite::HYBRID_FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3::MOE_FAMILY,
    qwen3::VL_FAMILY,
    qwen3::VL_MOE_FAMILY,
    qwen3_next::FAMILY,
    qwen35::FAMILY,
    qwen35::MOE_FAMILY,
    qwen4exp::FAMILY,
    gpt_oss::FAMILY,
    minimax_m2::FAMILY,
    glm4_moe::FAMILY,
    glm_dsa::FAMILY,
    glm5_next::FAMILY,
    glm5_next::UNHYPHENATED_FAMILY,
    deepseek2::FAMILY,
    deepseek2::V2_FAMILY,
    deepseek2::GLM_FAMILY,
    deepseek2::V32_FAMILY,
    deepseek4::FAMILY,
    nemotron_h::FAMILY,
    lfm2::FAMILY,
    lfm2::MOE_FAMILY,
    gemma3::FAMILY,
    gemma4::FAMILY,
    gemma4::UNIFIED_FAMILY,
    bert::FAMILY,
];
