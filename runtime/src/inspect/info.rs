//! A summary of a model, and of the memory that it needs.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use tensorweld_codegen::StateLayout;
use tensorweld_formats::{Checkpoint, TensorInfo};
use tensorweld_graph::{Cost, PAGE_TOKENS, Workload};

use crate::device::{Machine, Placement};
use crate::engine::Blueprint;
use crate::units::{bytes, count};
use crate::{LoadOptions, Result};

/// What a model is and what it needs. It serialises as the JSON of `tensorweld info`, and displays as its text.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Info {
    /// The family, by its GGUF name.
    pub architecture: String,
    /// Layers in the trunk.
    pub layers: usize,
    /// Logits in a row.
    pub vocabulary: usize,
    /// Weights in the file.
    pub parameters: u64,
    /// Their size in the file.
    pub weight_bytes: u64,
    /// The bytes in each weight format.
    pub formats: BTreeMap<String, u64>,
    /// The transform that activations take before rotated weights, in words.
    pub transform: Option<String>,
    /// The most tokens in a sequence that the model allows.
    pub context_length: usize,
    /// The limit with these options.
    pub context: usize,
    /// Where it would run.
    pub device: String,
    /// Why there, if the choice was automatic; or what is wrong with the device that was named.
    pub device_reason: Option<String>,
    /// Memory on that device before the first token: weights, activations and one sequence's recurrent state.
    pub base_memory_bytes: u64,
    /// Memory that each token of a sequence adds.
    pub cache_bytes_per_token: u64,
    /// Memory with one sequence that fills `context`.
    pub full_memory_bytes: u64,
    /// Weights and state that one decode step moves, with an empty cache.
    pub decode_bytes_per_token: u64,
    /// Multiply-accumulates for a prompt token, without attention over the cache or the head.
    pub prefill_macs_per_token: u64,
}

pub(crate) fn info(checkpoint: &Checkpoint, options: &LoadOptions) -> Result<Info> {
    let blueprint = Blueprint::new(checkpoint, options)?;
    let placement = Placement::for_inspection(options.device, &Machine::this(), |gpu| blueprint.demand(gpu));
    let model = &blueprint.model;
    let state = StateLayout::new(&model.graph, blueprint.settings.cache);
    let cost = |outputs| -> Cost {
        let work = Workload { rows: 1, context: 0, cache_element_bytes: state.cache.bytes() as u64 };
        model.graph.ids().map(|id| model.graph.cost(id, work, outputs)).sum()
    };
    let mut formats = BTreeMap::new();
    checkpoint.tensors().for_each(|tensor| *formats.entry(tensor.format.to_string()).or_default() += tensor.byte_len());
    let (base_bytes, page_bytes) = if let Some((target, _)) = placement.backend.gpu() {
        let memory = blueprint.for_gpu(target)?.memory();
        (memory.weights + memory.working + memory.slot, memory.page)
    } else {
        let compiled = blueprint.for_cpu()?;
        (compiled.packed_bytes() + compiled.working_bytes() + state.slot_bytes, state.page_bytes)
    };
    let cache_bytes = (blueprint.context.div_ceil(PAGE_TOKENS) as u64).saturating_mul(page_bytes as u64);

    Ok(Info {
        architecture: model.family.to_owned(),
        layers: model.layers,
        vocabulary: model.vocabulary,
        parameters: checkpoint.tensors().map(TensorInfo::elements).sum(),
        weight_bytes: formats.values().sum(),
        formats,
        transform: checkpoint.hadamard().map(|hadamard| {
            let (version, block, tensors) = (hadamard.version(), hadamard.block(), hadamard.rotated_tensors());
            format!("Hadamard version {version}, in blocks of {block}, on {tensors} tensors")
        }),
        context_length: model.context_length,
        context: blueprint.context,
        device: blueprint.device_name(&placement.backend),
        device_reason: placement.reason,
        base_memory_bytes: base_bytes as u64,
        cache_bytes_per_token: (page_bytes / PAGE_TOKENS) as u64,
        full_memory_bytes: cache_bytes.saturating_add(base_bytes as u64),
        decode_bytes_per_token: cost(1).bytes,
        prefill_macs_per_token: cost(0).macs,
    })
}

impl fmt::Display for Info {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let formats: Vec<String> =
            self.formats.iter().map(|(format, &size)| format!("{format} {}", bytes(size))).collect();
        let (base, per_token) = (bytes(self.base_memory_bytes), bytes(self.cache_bytes_per_token));
        let reason = self.device_reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let lines = [
            (
                "architecture",
                format!("{}, {} layers, vocabulary of {}", self.architecture, self.layers, self.vocabulary),
            ),
            ("parameters", count(self.parameters)),
            ("weights", format!("{} ({})", bytes(self.weight_bytes), formats.join(", "))),
            ("transform", self.transform.clone().unwrap_or_else(|| "none".to_owned())),
            ("context", format!("{} tokens", self.context_length)),
            ("device", format!("{}{reason}", self.device)),
            (
                "memory",
                format!(
                    "{base} plus {per_token} a token: {} at {} tokens",
                    bytes(self.full_memory_bytes),
                    self.context
                ),
            ),
            ("decode", format!("moves {} a token", bytes(self.decode_bytes_per_token))),
            ("prefill", format!("{} multiply-accumulates a token", count(self.prefill_macs_per_token))),
        ];
        lines.iter().try_for_each(|(label, text)| writeln!(f, "{label:14}{text}"))
    }
}
