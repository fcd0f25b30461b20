//! A summary of a model, and of the memory that it needs.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use tensorweld_codegen::Memory;
use tensorweld_formats::TensorInfo;
use tensorweld_graph::{Cost, PAGE_TOKENS, Workload};

use super::prediction::Prediction;
use crate::distributed::DeviceAssignment;
use crate::load::{InspectedRank, Placement};
use crate::units::{bytes, count};
use crate::{Device, LoadOptions, ModelFile, Result};

/// What a model is and what it needs. It serialises as the JSON of `tensorweld info`, and displays as its text.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Info {
    /// The family, by its GGUF name.
    pub architecture: String,
    /// The number of layers, without an MTP head.
    pub layers: usize,
    /// The size of the vocabulary, which is the number of logits in a row.
    pub vocabulary: usize,
    /// The number of weights in the file.
    pub parameters: u64,
    /// The bytes that the weights take in the file.
    pub weight_bytes: u64,
    /// The bytes in each weight format.
    pub formats: BTreeMap<String, u64>,
    /// The transform that activations take before rotated weights, in words.
    pub transform: Option<String>,
    /// The most tokens in a sequence that the model allows.
    pub context_length: usize,
    /// The most tokens in a sequence with these options, cut to what fits in memory.
    pub context: usize,
    /// The devices that the model would run on, in words.
    pub device: String,
    /// Why it would run there, if the choice was automatic; or what is wrong with the device that was named.
    pub device_reason: Option<String>,
    /// What each device would hold, in the order of the layers.
    pub placement: Vec<DeviceShare>,
    /// If the model would not fit: the sizes, and the options that would make it fit.
    pub refusal: Option<String>,
    /// The bytes on all devices before the first token: weights, activations and one sequence's recurrent state.
    pub base_memory_bytes: u64,
    /// The bytes of KV cache that each token of a sequence adds.
    pub cache_bytes_per_token: u64,
    /// The bytes that each token adds besides for a drafter's KV cache.
    pub draft_cache_bytes_per_token: u64,
    /// The bytes on all devices with one sequence that fills `context`.
    pub full_memory_bytes: u64,
    /// The bytes of weights and state that decoding one token moves, with an empty KV cache.
    pub decode_bytes_per_token: u64,
    /// The multiply-accumulates for a token of prefill, without attention over the KV cache and without the head.
    pub prefill_macs_per_token: u64,
    /// The traffic and the speed that are predicted for this placement, on assumed hardware.
    pub prediction: Prediction,
}

/// One device's part of a model.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct DeviceShare {
    /// The device that has this part.
    pub device: Device,
    /// The rank that the device belongs to, which is 0 unless tensors are split or there are several machines.
    pub rank: usize,
    /// The first of its layers, which are consecutive.
    pub first_layer: usize,
    /// How many layers it has.
    pub layers: usize,
    /// The number of layers of other devices whose routed experts it has.
    pub expert_layers: usize,
    /// The bytes of weights that it holds in memory.
    pub weight_bytes: u64,
    /// The bytes of routed experts that do not fit in its memory, and are read from the file as they are needed.
    pub mapped_bytes: u64,
    /// The bytes of its cache of the experts that it has offloaded.
    pub expert_cache_bytes: u64,
    /// The bytes of the buffers through which it streams those experts.
    pub expert_stream_bytes: u64,
    /// Its part of [`Info::base_memory_bytes`].
    pub base_memory_bytes: u64,
    /// Its part of [`Info::cache_bytes_per_token`].
    pub cache_bytes_per_token: u64,
    /// Its part of [`Info::full_memory_bytes`].
    pub full_memory_bytes: u64,
    /// The bytes that it may use, if that is known.
    pub limit_bytes: Option<u64>,
    #[serde(skip)]
    work: String,
}

impl DeviceShare {
    /// The shares of one rank's devices, with a context of this many tokens.
    fn of_rank(rank: usize, own: &InspectedRank, placement: &Placement, context: usize) -> Vec<Self> {
        let share = |(index, assignment): (usize, &DeviceAssignment)| {
            let mut share = Self::new(placement, index, assignment, context);
            if let Some(work) = &own.work {
                let end = if assignment.has_head { own.layers.end } else { assignment.layers.end };
                share.first_layer = share.first_layer.max(own.layers.start);
                share.layers = end.saturating_sub(share.first_layer);
                share.work = format!("rank {rank}, with {work}");
                share.rank = rank;
            }
            share
        };
        placement.devices().enumerate().map(share).collect()
    }

    fn new(placement: &Placement, index: usize, assignment: &DeviceAssignment, context: usize) -> Self {
        let Memory { weights, working, slot, page, draft_page, page_extra } = assignment.memory;
        let base = (weights + working + slot) as u64;
        let pages = context.div_ceil(PAGE_TOKENS);
        Self {
            device: assignment.device,
            rank: 0,
            first_layer: assignment.layers.start,
            layers: assignment.layers.len(),
            expert_layers: assignment.expert_layers,
            weight_bytes: weights as u64,
            mapped_bytes: assignment.mapped_bytes,
            expert_cache_bytes: assignment.offload.as_ref().map_or(0, |offload| offload.cache_bytes as u64),
            expert_stream_bytes: assignment.offload.as_ref().map_or(0, |offload| offload.stream_bytes as u64),
            base_memory_bytes: base,
            cache_bytes_per_token: ((page - draft_page) / PAGE_TOKENS) as u64,
            full_memory_bytes: (pages as u64).saturating_mul((page + page_extra) as u64).saturating_add(base),
            limit_bytes: placement.budget.limit(index),
            work: assignment.describe_work(),
        }
    }
}

impl fmt::Display for DeviceShare {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, work, .. } = self;
        write!(
            f,
            "{device:8}{work}: {} of weights, {} in all",
            bytes(self.weight_bytes),
            bytes(self.full_memory_bytes)
        )?;
        if let Some(limit) = self.limit_bytes {
            write!(f, ", of {}", bytes(limit))?;
        }
        if self.expert_cache_bytes + self.expert_stream_bytes > 0 {
            write!(
                f,
                "; {} cache experts, and {} stream them",
                bytes(self.expert_cache_bytes),
                bytes(self.expert_stream_bytes)
            )?;
        }
        if self.mapped_bytes > 0 {
            write!(f, "; {} of experts stay in the file", bytes(self.mapped_bytes))?;
        }
        Ok(())
    }
}

impl ModelFile {
    /// What the model is, and the memory that it needs with these options. A typical GPU stands in for a named one that
    /// is missing.
    pub fn info(&self, options: &LoadOptions) -> Result<Info> {
        let checkpoint = self.checkpoint();
        let ranks = InspectedRank::all(checkpoint, options)?.collect::<Result<Vec<_>>>()?;
        let place = |own: &InspectedRank| Placement::for_inspection(&own.spec, &own.options, &own.machine);
        let placements = ranks.iter().map(place).collect::<Result<Vec<_>>>()?;
        let placement = &placements[0];
        let context = placements.iter().map(|own| own.settings.context).fold(usize::MAX, usize::min);
        let model = &ranks[0].spec.model;
        let cost = |outputs| -> Cost {
            let work = Workload::new(1, placement.settings.kv_cache.bits().div_ceil(8) as u64, 0);
            model.graph.ids().map(|id| model.graph.cost(id, work, outputs)).sum()
        };
        let mut formats = BTreeMap::new();
        for tensor in checkpoint.tensors() {
            *formats.entry(tensor.format.to_string()).or_default() += tensor.byte_len();
        }
        let of_rank = |rank: usize| DeviceShare::of_rank(rank, &ranks[rank], &placements[rank], context);
        let shares: Vec<_> = (0..ranks.len()).flat_map(of_rank).collect();
        let draft_page: usize = placements.iter().map(|own| own.head().memory.draft_page).sum();
        let total = |part: fn(&DeviceShare) -> u64| shares.iter().map(part).fold(0, u64::saturating_add);

        Ok(Info {
            architecture: model.family.to_owned(),
            layers: model.layers,
            vocabulary: model.vocabulary,
            parameters: checkpoint.tensors().map(TensorInfo::elements).sum(),
            weight_bytes: formats.values().sum(),
            formats,
            transform: checkpoint.hadamard().map(|hadamard| {
                let version = hadamard.version();
                let block = hadamard.block();
                let tensors = hadamard.rotated_tensors();
                format!("Hadamard version {version}, in blocks of {block}, on {tensors} tensors")
            }),
            context_length: model.context_length,
            context,
            device: Vec::from_iter(placements.iter().map(Placement::label)).join(" + "),
            device_reason: placement.reason.clone(),
            base_memory_bytes: total(|share| share.base_memory_bytes),
            cache_bytes_per_token: total(|share| share.cache_bytes_per_token),
            draft_cache_bytes_per_token: (draft_page / PAGE_TOKENS) as u64,
            full_memory_bytes: total(|share| share.full_memory_bytes),
            refusal: placements.iter().find_map(|own| own.refusal.clone()),
            placement: shares,
            decode_bytes_per_token: cost(1).bytes,
            prefill_macs_per_token: cost(0).macs,
            prediction: Prediction::new(&placements, options.split_mode, options.machines.unwrap_or(1)),
        })
    }
}

impl fmt::Display for Info {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let formats: Vec<String> =
            self.formats.iter().map(|(format, &size)| format!("{format} {}", bytes(size))).collect();
        let base = bytes(self.base_memory_bytes);
        let per_token = bytes(self.cache_bytes_per_token);
        let for_drafts = match self.draft_cache_bytes_per_token {
            0 => String::new(),
            more => format!(" and {} for drafts", bytes(more)),
        };
        let reason = self.device_reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let cut = if self.context < self.context_length {
            format!(" of the model's {}", self.context_length)
        } else {
            String::new()
        };
        let mut lines = vec![
            (
                "architecture",
                format!("{}, {} layers, vocabulary of {}", self.architecture, self.layers, self.vocabulary),
            ),
            ("parameters", count(self.parameters)),
            ("weights", format!("{} ({})", bytes(self.weight_bytes), formats.join(", "))),
            ("transform", self.transform.clone().unwrap_or_else(|| "none".to_owned())),
            ("context", format!("{} tokens{cut}", self.context)),
            ("device", format!("{}{reason}", self.device)),
            (
                "memory",
                format!(
                    "{base} plus {per_token} a token{for_drafts}: {} at {} tokens",
                    bytes(self.full_memory_bytes),
                    self.context
                ),
            ),
            ("decode", format!("moves {} a token", bytes(self.decode_bytes_per_token))),
            ("prefill", format!("{} multiply-accumulates a token", count(self.prefill_macs_per_token))),
        ];
        let labels = |first| std::iter::once(first).chain(std::iter::repeat(""));
        lines.extend(labels("placement").zip(self.placement.iter().map(DeviceShare::to_string)));
        let Prediction { prefill, decode, assumptions } = &self.prediction;
        lines.extend(labels("predicted").zip([format!("prefill {prefill}"), format!("decode {decode}")]));
        lines.extend(labels("assuming").zip(assumptions.iter().cloned()));
        lines.extend(self.refusal.clone().map(|refusal| ("does not fit", refusal)));
        lines.iter().try_for_each(|(label, text)| writeln!(f, "{label:14}{text}"))
    }
}
