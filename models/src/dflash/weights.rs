//! Joins a model's file and its DFlash drafter's, as the weights of one graph.

use tensorweld_graph::{Builder, Error, Graph, Transform, Weight, Weights, ensure};

use super::config::{Config, SCOPE};
use super::layers::build;
use super::selector::DFlash;
use crate::layers::{Decoder, LAYER_NAMES, RMS_NORM_EPS};
use crate::names::{Names, has_prefix};
use crate::unused::Usage;
use crate::{Extras, NameTable, Result, Source};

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
const TENSORS_OUTSIDE_GRAPH: [&str; 4] = ["token_embd.", "output.", "selector_predecessor.", "selector_successor."];

/// The weights of a model and, under [`DFlash::PREFIX`], those of its DFlash drafter if it has one.
pub(crate) struct ModelAndDrafter<'a> {
    target: &'a Source<'a>,
    drafter: Option<Source<'a>>,
}

impl<'a> ModelAndDrafter<'a> {
    pub fn new(target: &'a Source<'a>) -> Self {
        let drafter = target.extras.dflash.map(|checkpoint| {
            let prefix = if has_prefix(checkpoint, "model.") { "model." } else { "" };
            let names = Names { prefix, ..Names::of_decoder(checkpoint, &[LAYER_NAMES, NAMES]) };
            Source::new(checkpoint, SCOPE, names, Extras::default())
        });
        Self { target, drafter }
    }

    /// Adds the drafter, if there is one, to a graph that already has the target model.
    pub fn add_drafter<'g>(&self, builder: &'g Builder<'g>, vocab_size: usize) -> Result<Option<DFlash>> {
        let Some(drafter) = &self.drafter else { return Ok(None) };
        // An error in the target must not be blamed on the drafter.
        builder.check()?;
        Ok(Some(self.build_drafter(drafter, builder, vocab_size).map_err(|cause| refusal(drafter, &cause))?))
    }

    fn build_drafter<'g>(&self, drafter: &Source<'_>, builder: &'g Builder<'g>, vocab_size: usize) -> Result<DFlash> {
        ensure!(drafter.checkpoint.architecture() != "dflash-draft", "ik_llama.cpp's dflash-draft files are not read");
        for (marker, variant) in UNSUPPORTED_VARIANTS {
            let is_variant = drafter.checkpoint.tensors().any(|tensor| tensor.name.contains(marker));
            ensure!(!is_variant, "{variant} is not supported");
        }
        let target = Decoder::read_sizes(self.target, RMS_NORM_EPS)?;
        let config = Config::read(drafter, builder.uses_slots())?;
        for (what, expected, found) in [
            ("a width", Some(config.decoder.width), target.width),
            ("a depth", drafter.get(("", &["num_target_layers"]))?, target.layers),
            ("a vocabulary", drafter.get(("", &["vocab_size"]))?, vocab_size),
        ] {
            let expected = expected.unwrap_or(found);
            ensure!(expected == found, "it was made for a model with {what} of {expected}, not {found}");
        }
        let outputs = build(builder, &target, drafter, &config)?;
        builder.check()?;
        let dflash = DFlash::new(builder.root(), drafter, &config, outputs)?;
        builder.check()?;
        Ok(dflash)
    }

    /// Refuses a drafter whose file has a key or a tensor that the graph does not use.
    pub fn check_drafter(&self, graph: &Graph) -> Result<()> {
        let Some(drafter) = &self.drafter else { return Ok(()) };
        let usage = Usage::new(drafter, graph, drafter.layers()?, DFlash::PREFIX);
        let checked = usage.check_layers().and_then(|()| usage.check_rest(&[], &TENSORS_OUTSIDE_GRAPH));
        Ok(checked.map_err(|cause| refusal(drafter, &cause))?)
    }
}

fn refusal(drafter: &Source<'_>, cause: &crate::Error) -> Error {
    Error(format!("{} cannot draft for this model: {cause}", drafter.checkpoint.path().display()))
}

impl Weights for ModelAndDrafter<'_> {
    fn find(&self, name: &str) -> tensorweld_graph::Result<Weight> {
        let Some((drafter, name)) = self.drafter.as_ref().zip(name.strip_prefix(DFlash::PREFIX)) else {
            return self.target.find(name);
        };
        drafter.find(name).map(|weight| Weight { tensor: format!("{}{}", DFlash::PREFIX, weight.tensor), ..weight })
    }

    fn transform(&self, name: &str) -> Option<Transform> {
        self.target.transform(name)
    }
}
