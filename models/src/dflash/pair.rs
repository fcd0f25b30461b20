//! A model's file and its drafter's, as the weights of one graph.

use tensorweld_graph::{Builder, Error, Graph, Weight, Weights, ensure};

use super::{Config, DFlash, SCOPE, build};
use crate::decoder::{Decoder, LAYER_NAMES};
use crate::names::{Names, has_prefix};
use crate::unused::Usage;
use crate::{Extras, Result, Source};

const OWN_NAMES: &[(&str, &str)] = &[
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

/// Other drafters that are stored as DFlash is, by a tensor that only they have.
const VARIANTS: [(&str, &str); 2] = [("markov", "a DSpark drafter"), ("d2t", "a drafter with a reduced vocabulary")];

/// Copies of the model's embedding and head, which are borrowed instead, and the codebooks, which the host reads.
const UNGRAPHED_TENSORS: [&str; 4] = ["token_embd.", "output.", "selector_predecessor.", "selector_successor."];

pub(crate) struct Pair<'a> {
    target: &'a Source<'a>,
    drafter: Option<Source<'a>>,
}

impl<'a> Pair<'a> {
    pub fn new(target: &'a Source<'a>) -> Self {
        let drafter = target.extras.dflash.map(|checkpoint| {
            let prefix = if has_prefix(checkpoint, "model.") { "model." } else { "" };
            let names = Names { prefix, ..Names::of_decoder(checkpoint, &[LAYER_NAMES, OWN_NAMES]) };
            Source::new(checkpoint, SCOPE, names, Extras::default())
        });
        Self { target, drafter }
    }

    /// Adds the drafter, if there is one, to a graph that has the trunk.
    pub fn add_drafter<'g>(&self, builder: &'g Builder<'g>, vocabulary: usize) -> Result<Option<DFlash>> {
        let Some(own) = &self.drafter else { return Ok(None) };
        builder.check()?;
        let add = || -> Result<DFlash> {
            ensure!(own.checkpoint.architecture() != "dflash-draft", "ik_llama.cpp's dflash-draft files are not read");
            for (mark, variant) in VARIANTS {
                ensure!(own.checkpoint.tensors().all(|it| !it.name.contains(mark)), "{variant} is not supported");
            }
            let (target, cfg) = (Decoder::read_sizes(self.target)?, Config::read(own, builder.uses_slots())?);
            for (what, theirs, ours) in [
                ("a width", Some(cfg.decoder.width), target.width),
                ("a depth", own.get(("", &["num_target_layers"]))?, target.layers),
                ("a vocabulary", own.get(("", &["vocab_size"]))?, vocabulary),
            ] {
                let theirs = theirs.unwrap_or(ours);
                ensure!(theirs == ours, "it was made for a model with {what} of {theirs}, not {ours}");
            }
            let slots = build(builder.root(), &target, own, &cfg)?;
            builder.check()?;
            let drafter = DFlash::new(builder.root(), own, &cfg, slots)?;
            Ok(builder.check().map(|()| drafter)?)
        };
        Ok(Some(add().map_err(|why| refusal(own, &why))?))
    }

    pub fn check_drafter(&self, graph: &Graph) -> Result<()> {
        let Some(own) = &self.drafter else { return Ok(()) };
        let usage = Usage::new(own, graph, own.layers()?, DFlash::PREFIX);
        let checked = usage.check_layers().and_then(|()| usage.check_rest(&[], &UNGRAPHED_TENSORS));
        Ok(checked.map_err(|why| refusal(own, &why))?)
    }
}

fn refusal(drafter: &Source<'_>, why: &crate::Error) -> Error {
    Error(format!("{} cannot draft for this model: {why}", drafter.checkpoint.path().display()))
}

impl Weights for Pair<'_> {
    fn find(&self, name: &str) -> tensorweld_graph::Result<Weight> {
        let Some((own, name)) = self.drafter.as_ref().zip(name.strip_prefix(DFlash::PREFIX)) else {
            return self.target.find(name);
        };
        own.find(name).map(|weight| Weight { tensor: format!("{}{}", DFlash::PREFIX, weight.tensor), ..weight })
    }
}
