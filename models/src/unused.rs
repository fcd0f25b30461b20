//! Refuses a file with a key or a tensor that its model never read, which would otherwise run wrongly in silence.

use std::collections::HashSet;

use tensorweld_graph::{Graph, ensure};

use crate::names::Names;
use crate::{Result, Source};

/// GGUF keys, after the architecture's name, that change the arithmetic of the families that read them. A `*` stands for
/// any text. Other keys give sizes, which the tensors' shapes check, or are notes that converters of every age have added.
#[rustfmt::skip]
const ARITHMETIC_KEYS: &[&str] = &[
    "rope.*", "*causal*", "*window*", "*alibi*", "*scal*", "*multiplier*", "*magnitude*", "*temperature*", "*capping*",
    "*clamp*", "*clip*", "*activation*", "*gating*", "*norm*", "*epsilon*", "*residual*", "*loop*", "*source*",
    "*shared_kv*", "*guidance*", "*deepstack*", "*_pattern", "*feature_layer",
];
/// Those of them that change no logit in a family that does not ask for them.
const HARMLESS_KEYS: &[&str] = &[
    // Parts of a scheme that the file's other keys do not select.
    "rope.dimension_sections",
    "rope.*_swa",
    "rope.scale_linear",
    "rope.scaling.factor",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_*",
    // Converters write these, and llama.cpp does not use them.
    "rope.scaling.finetuned",
    "rope.scaling.alpha",
    "attention.sliding_window",
];

/// More of them in a language model: those of a classifier, and those of Ollama's files, which hold their towers too.
const FOREIGN_KEYS: [&str; 5] = ["classifier.*", "vision.*", "audio.*", "mm.*", "*mrope_*"];
/// How the names begin of GGUF tensors that a language model leaves to others: towers, classifiers and draft blocks.
const FOREIGN_TENSORS: [&str; 5] = ["v.", "a.", "mm.", "cls.", "mtp."];

/// Parts of the name of a bias in a folder, and the spellings of the field without which transformers would drop it.
const BIAS_SWITCHES: [(&str, &[&str]); 5] = [
    (".self_attn.", &["attention_bias"]),
    (".mlp.", &["mlp_bias"]),
    (".mixer.conv1d.", &["mamba_conv_bias", "use_conv_bias"]),
    (".mixer.in_proj.", &["use_bias"]),
    (".mixer.out_proj.", &["use_bias"]),
];

/// The tensors of a file that a graph reads.
pub(crate) struct Usage<'a> {
    source: &'a Source<'a>,
    used: HashSet<&'a str>,
    /// In the trunk.
    layers: usize,
}

impl<'a> Usage<'a> {
    /// The graph has `joined_as` in front of the names of this file's tensors.
    pub fn new(source: &'a Source<'a>, graph: &'a Graph, layers: usize, joined_as: &str) -> Self {
        let used = graph.ids().filter_map(|id| graph[id].op.weight()?.tensor.strip_prefix(joined_as)).collect();
        Self { source, used, layers }
    }

    /// Refuses an unused tensor in a trunk layer, or beside a weight that is used.
    pub fn check_layers(&self) -> Result<()> {
        self.check_tensors(|name| {
            let module = name.rsplit_once('.').map_or(name, |(module, _)| module);
            let is_beside_used = self.used.contains(format!("{module}.weight").as_str());
            // Older checkpoints saved RoPE's table, which is recomputed.
            self.layer_of(name).map_or(is_beside_used, |layer| layer < self.layers)
                && !name.ends_with("rotary_emb.inv_freq")
        })
    }

    /// Refuses whatever else is unused, for a family whose every key and tensor is known. `harmless` adds to the keys
    /// that are so in any family, and `foreign` says how the names begin of more tensors that are not the model's.
    pub fn check_rest(&self, harmless: &[&str], foreign: &[&str]) -> Result<()> {
        if !self.source.is_gguf() {
            return Ok(());
        }
        self.check_keys(harmless)?;
        let has_draft_block = self.source.has_tensor(self.layers, "nextn.");
        self.check_tensors(|name| match self.layer_of(name) {
            Some(_) => !has_draft_block,
            None => !foreign.iter().any(|start| name.starts_with(start)),
        })
    }

    /// The same for a language model, whose folder must also agree with its settings about biases.
    pub fn check_rest_of_decoder(&self, harmless: &[&str]) -> Result<()> {
        self.check_rest(&[harmless, &FOREIGN_KEYS].concat(), &FOREIGN_TENSORS)?;
        let tensors = self.source.checkpoint.tensors().map(|tensor| tensor.name.as_str());
        for name in tensors.filter(|name| self.used.contains(name) && name.ends_with(".bias")) {
            let switch = BIAS_SWITCHES.iter().find(|(part, _)| name.contains(part) && !name.ends_with("norm.bias"));
            if let Some(&(_, spellings)) = switch {
                let field = self.source.spelling(("", spellings));
                let is_on = self.source.get(("", spellings))?.unwrap_or(false);
                ensure!(is_on, "the folder has the tensor {name}, but config.json does not set {field}");
            }
        }
        Ok(())
    }

    fn check_keys(&self, harmless: &[&str]) -> Result<()> {
        let source = self.source;
        let metadata = self.source.checkpoint.metadata();
        let prefix = format!("{}.", source.checkpoint.architecture());
        for (key, value) in metadata.entries() {
            let Some(name) = key.strip_prefix(&prefix) else { continue };
            // Converters write a zero for a feature that a model lacks.
            let is_off = metadata.get::<f64>(key).is_ok_and(|number| number == Some(0.0));
            let is_among = |patterns: &[&str]| patterns.iter().any(|pattern| matches(name, pattern));
            let is_harmless = !is_among(ARITHMETIC_KEYS) || is_among(HARMLESS_KEYS) || is_among(harmless);
            ensure!(
                is_off || is_harmless || source.asked.borrow().contains(name),
                "{} is {value}; a {} model with this key is not supported",
                key.escape_debug(),
                source.kind
            );
        }
        Ok(())
    }

    fn check_tensors(&self, matters: impl Fn(&str) -> bool) -> Result<()> {
        let ignored = self.source.ignored.borrow();
        for name in self.source.checkpoint.tensors().map(|tensor| tensor.name.as_str()) {
            // The scale of a layer's input says how the publisher rounds activations, which leaves the weights alone.
            let is_ignored = || name.ends_with(".input_scale") || ignored.iter().any(|start| name.starts_with(start));
            ensure!(
                self.used.contains(name) || !matters(name) || is_ignored(),
                "tensor {} is not part of a {} model",
                name.escape_debug(),
                self.source.kind
            );
        }
        Ok(())
    }

    fn layer_of(&self, name: &str) -> Option<usize> {
        let Names { prefix, layers: [gguf, own], .. } = self.source.names;
        let rest =
            if self.source.is_gguf() { name.strip_prefix(gguf) } else { name.strip_prefix(prefix)?.strip_prefix(own) };
        rest?.split('.').next()?.parse().ok()
    }
}

/// Whether a name is a pattern's parts in order, with any text for each `*`.
fn matches(name: &str, pattern: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return name == pattern };
    let Some(name) = name.strip_prefix(start) else { return false };
    (0..=name.len()).any(|at| name.get(at..).is_some_and(|end| matches(end, rest)))
}
