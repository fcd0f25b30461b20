//! A DFlash drafter's file: the names of its tensors, and whether it suits its model.

use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Builder, ensure};

use super::config::Config;
use super::layers::build;
use super::selector::DFlash;
use crate::layers::{Decoder, LAYER_NAMES};
use crate::names::{Names, has_prefix};
use crate::target::check_made_for;
use crate::{NameTable, Result, Source};

/// The safetensors names of the tensors that a drafter has beside those of its Qwen3 layers.
const NAMES: NameTable = &[
    ("fc", "fc"),
    ("enc.output_norm", "hidden_norm"),
    ("attn_conv_base", "attention_conv.base_kernel"),
    ("attn_conv_proj", "attention_conv.kernel_projection"),
    ("ffn_conv_base", "mlp_conv.base_kernel"),
    ("ffn_conv_proj", "mlp_conv.kernel_projection"),
    ("selector_hidden", "candidate_selector.hidden_projection"),
    ("selector_predecessor.weight", "candidate_selector.predecessor_codebook"),
    ("selector_predecessor", "candidate_selector.predecessor_codebook"),
    ("selector_successor.weight", "candidate_selector.successor_codebook"),
    ("selector_successor", "candidate_selector.successor_codebook"),
];

/// Other drafters that are stored as DFlash is: a part of a tensor name that only they have, and what to call them.
const UNSUPPORTED_VARIANTS: [(&str, &str); 2] =
    [("markov", "a DSpark drafter"), ("d2t", "a drafter with a reduced vocabulary")];

/// The prefixes of tensors that the graph rightly leaves unused: copies of the target's embedding and LM head, which
/// are borrowed instead, and the selector's codebooks, which the host reads.
pub(crate) const TENSORS_OUTSIDE_GRAPH: [&str; 4] =
    ["token_embd.", "output.", "selector_predecessor.", "selector_successor."];

pub(crate) fn names(checkpoint: &Checkpoint) -> Names {
    let prefix = if has_prefix(checkpoint, "model.") { "model." } else { "" };
    Names { prefix, ..Names::of_decoder(checkpoint, &[LAYER_NAMES, NAMES]) }
}

/// Adds the drafter to a graph that already has its target.
pub(crate) fn add<'g>(
    builder: &'g Builder<'g>,
    target: &Decoder,
    drafter: &Source<'_>,
    vocab_size: usize,
) -> Result<DFlash> {
    ensure!(drafter.checkpoint.architecture() != "dflash-draft", "ik_llama.cpp's dflash-draft files are not read");
    for (marker, variant) in UNSUPPORTED_VARIANTS {
        let is_variant = drafter.checkpoint.tensors().any(|tensor| tensor.name.contains(marker));
        ensure!(!is_variant, "{variant} is not supported");
    }
    let config = Config::read(drafter, builder.uses_slots())?;
    check_made_for("a width", Some(config.decoder.width), target.width)?;
    check_made_for("a depth", drafter.get(("", &["num_target_layers"]))?, target.layers)?;
    check_made_for("a vocabulary", drafter.get(("", &["vocab_size"]))?, vocab_size)?;
    let outputs = build(builder, target, drafter, &config)?;
    builder.check()?;
    DFlash::new(builder.root(), drafter, &config, outputs)
}
