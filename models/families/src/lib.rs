//! The built-in model families.
//!
//! This crate depends on nothing but the stable `tensorweld::extend`, so any other crate can do all that it does. A
//! family is one file with three parts, in this order:
//!
//! 1. Its `Family`, and its mathematics: functions over a `Config` that do not know which format the file has.
//! 2. Its `Config`, with transformers' field names, read from either GGUF or `config.json`.
//! 3. Its weights: their safetensors names, and the transforms that undo a file's conventions.

mod deepseek4;
mod gemma4;
mod glm5_next;
mod glm_dsa;
mod layers;
mod llama;
mod nemotron_h;
mod qwen3;
mod qwen35;
mod qwen4exp;

use tensorweld_extend::Family;

/// Every built-in family.
pub const BUILT_IN: &[Family] = &[
    llama::FAMILY,
    qwen3::FAMILY,
    qwen35::FAMILY,
    qwen35::MOE_FAMILY,
    qwen4exp::FAMILY,
    glm_dsa::FAMILY,
    glm5_next::FAMILY,
    glm5_next::UNHYPHENATED_FAMILY,
    deepseek4::FAMILY,
    nemotron_h::FAMILY,
    gemma4::FAMILY,
];
