//! Refuses a file that has a key or a tensor which its model never read. Such a file is probably of a variant that is
//! not implemented, and would give wrong logits with no error.

use std::collections::HashSet;

use tensorweld_graph::{Graph, ensure};

use crate::names::Names;
use crate::{Result, Source};

/// GGUF keys, after the architecture's name, that change the arithmetic of the families that read them. A `*` stands
/// for any text. Other keys give sizes, which the tensors' shapes check, or are notes that converters of every age have
/// added.
#[rustfmt::skip]
const ARITHMETIC_KEYS: &[&str] = &[
    "rope.*", "*causal*", "*window*", "*alibi*", "*scal*", "*multiplier*", "*magnitude*", "*temperature*", "*capping*",
    "*clamp*", "*clip*", "*activation*", "*gating*", "*norm*", "*epsilon*", "*residual*", "*loop*", "*source*",
    "*shared_kv*", "*guidance*", "*deepstack*", "*_pattern", "*feature_layer",
];
/// The arithmetic keys that change no logit in a family that does not read them.
const HARMLESS_KEYS: &[&str] = &[
    // Parameters of a RoPE scaling that the file's other keys do not select.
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

/// More harmless keys in a language model: those of a classifier, and those of the towers that Ollama's files also
/// hold.
const FOREIGN_KEYS: [&str; 5] = ["classifier.*", "vision.*", "audio.*", "mm.*", "*mrope_*"];
/// The prefixes of GGUF tensors that are not the language model's: those of towers, classifiers and MTP heads.
const FOREIGN_TENSORS: [&str; 5] = ["v.", "a.", "mm.", "cls.", "mtp."];

/// For each kind of bias in a folder, a part of its name and the `config.json` fields that turn it on. transformers
/// drops a bias that is not turned on.
const BIAS_SWITCHES: [(&str, &[&str]); 5] = [
    (".self_attn.", &["attention_bias"]),
    (".mlp.", &["mlp_bias"]),
    (".mixer.conv1d.", &["mamba_conv_bias", "use_conv_bias"]),
    (".mixer.in_proj.", &["use_bias"]),
    (".mixer.out_proj.", &["use_bias"]),
];

/// Which of a file's tensors a graph reads.
pub(crate) struct Usage<'a> {
    source: &'a Source<'a>,
    /// The names of the tensors that the graph reads, as the file has them.
    used: HashSet<&'a str>,
    /// The number of layers, without the MTP head.
    layers: usize,
}

impl<'a> Usage<'a> {
    /// `graph_prefix` is what the graph puts before the names of this file's tensors.
    pub fn new(source: &'a Source<'a>, graph: &'a Graph, layers: usize, graph_prefix: &str) -> Self {
        let used = graph.ids().filter_map(|id| graph[id].op.weight()?.tensor.strip_prefix(graph_prefix)).collect();
        Self { source, used, layers }
    }

    /// Refuses an unused tensor that is in a layer, or beside a weight that is used.
    pub fn check_layers(&self) -> Result<()> {
        self.check_tensors(|name| {
            let module = name.rsplit_once('.').map_or(name, |(module, _)| module);
            let is_beside_used = self.used.contains(format!("{module}.weight").as_str());
            // Older checkpoints saved RoPE's table, which is recomputed.
            self.layer_of(name).map_or(is_beside_used, |layer| layer < self.layers)
                && !name.ends_with("rotary_emb.inv_freq")
        })
    }

    /// Refuses a GGUF file that has any other unused tensor, or an unread key that affects the arithmetic.
    ///
    /// `harmless_keys` adds to the keys that may go unread, and `foreign_prefixes` are the prefixes of tensors that
    /// belong to something else than this model.
    pub fn check_rest(&self, harmless_keys: &[&str], foreign_prefixes: &[&str]) -> Result<()> {
        if !self.source.is_gguf() {
            return Ok(());
        }
        self.check_keys(harmless_keys)?;
        let has_mtp_head = self.source.gguf_layer_has(self.layers, "nextn.");
        self.check_tensors(|name| match self.layer_of(name) {
            Some(_) => !has_mtp_head,
            None => !foreign_prefixes.iter().any(|prefix| name.starts_with(prefix)),
        })
    }

    /// [`check_rest`](Self::check_rest) for a language model. It also refuses a folder that has a bias which its
    /// `config.json` does not turn on.
    pub fn check_rest_of_decoder(&self, harmless_keys: &[&str]) -> Result<()> {
        self.check_rest(&[harmless_keys, &FOREIGN_KEYS].concat(), &FOREIGN_TENSORS)?;
        let tensors = self.source.checkpoint.tensors().map(|tensor| tensor.name.as_str());
        for name in tensors.filter(|name| self.used.contains(name) && name.ends_with(".bias")) {
            let switch = BIAS_SWITCHES.iter().find(|(part, _)| name.contains(part) && !name.ends_with("norm.bias"));
            if let Some(&(_, fields)) = switch {
                let field = self.source.spelling(("", fields));
                let is_on = self.source.get(("", fields))?.unwrap_or(false);
                ensure!(is_on, "the folder has the tensor {name}, but config.json does not set {field}");
            }
        }
        Ok(())
    }

    /// Refuses a GGUF key that affects the arithmetic and was never read, unless it is zero or harmless.
    fn check_keys(&self, harmless_keys: &[&str]) -> Result<()> {
        let source = self.source;
        let metadata = self.source.checkpoint.metadata();
        let prefix = format!("{}.", source.checkpoint.architecture());
        for (key, value) in metadata.entries() {
            let Some(name) = key.strip_prefix(&prefix) else { continue };
            // Converters write a zero for a feature that a model lacks.
            let is_off = metadata.get::<f64>(key).is_ok_and(|number| number == Some(0.0));
            let is_among = |patterns: &[&str]| patterns.iter().any(|pattern| matches(name, pattern));
            let is_harmless = !is_among(ARITHMETIC_KEYS) || is_among(HARMLESS_KEYS) || is_among(harmless_keys);
            ensure!(
                is_off || is_harmless || source.keys_read.borrow().contains(name),
                "{} is {value}; a {} model with this key is not supported",
                key.escape_debug(),
                source.kind
            );
        }
        Ok(())
    }

    /// Refuses a tensor that must be used and is not, unless the family has [ignored](Source::ignore) it.
    fn check_tensors(&self, must_be_used: impl Fn(&str) -> bool) -> Result<()> {
        let ignored_prefixes = self.source.ignored_prefixes.borrow();
        for name in self.source.checkpoint.tensors().map(|tensor| tensor.name.as_str()) {
            // An `input_scale` says how the publisher quantises activations, which does not affect the weights.
            let is_ignored =
                || name.ends_with(".input_scale") || ignored_prefixes.iter().any(|prefix| name.starts_with(prefix));
            ensure!(
                self.used.contains(name) || !must_be_used(name) || is_ignored(),
                "tensor {} is not part of a {} model",
                name.escape_debug(),
                self.source.kind
            );
        }
        Ok(())
    }

    /// The number of the layer that a tensor belongs to, from its name in the file.
    fn layer_of(&self, name: &str) -> Option<usize> {
        let Names { prefix, gguf_layer_prefix, folder_layer_prefix, .. } = self.source.names;
        let from_number = if self.source.is_gguf() {
            name.strip_prefix(gguf_layer_prefix)?
        } else {
            name.strip_prefix(prefix)?.strip_prefix(folder_layer_prefix)?
        };
        from_number.split('.').next()?.parse().ok()
    }
}

/// Whether a name matches a pattern in which each `*` stands for any text.
fn matches(name: &str, pattern: &str) -> bool {
    let Some((literal, rest_of_pattern)) = pattern.split_once('*') else { return name == pattern };
    let Some(name) = name.strip_prefix(literal) else { return false };
    (0..=name.len()).any(|skipped| name.get(skipped..).is_some_and(|suffix| matches(suffix, rest_of_pattern)))
}
