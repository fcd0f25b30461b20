//! Drafters that come in a second file and become part of their model's graph. Their tensors are named there under a
//! prefix.

use std::fmt;

use tensorweld_formats::{Checkpoint, Container, Metadata};
use tensorweld_graph::{Builder, Error, Graph, Transform, Weight, Weights};

use crate::layers::{Decoder, RMS_NORM_EPS};
use crate::names::Names;
use crate::source::with_defaults;
use crate::target::{check_made_for, layer_outputs};
use crate::unused::Usage;
use crate::{DFlash, DRAFT_LOGITS, Extras, Family, Result, Source, dflash, eagle3};

/// A kind of drafter that is built into its model's graph from a second file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Drafter {
    /// DFlash or DFlash2, which drafts a block of tokens at once.
    DFlash,
    /// EAGLE-3, which drafts a token at a time from the outputs of several of the model's layers.
    Eagle3,
    /// A family's own [`Assistant`](crate::Assistant).
    Assistant,
}

impl Drafter {
    /// The kind of drafter that a file holds, if it is one of these.
    pub fn of(checkpoint: &Checkpoint) -> Option<Self> {
        if DFlash::is_in(checkpoint) {
            Some(Self::DFlash)
        } else if eagle3::is_in(checkpoint) {
            Some(Self::Eagle3)
        } else {
            checkpoint.architecture().ends_with("assistant").then_some(Self::Assistant)
        }
    }

    /// What the graph puts before the names of the drafter's tensors. See [`Checkpoint::joined`].
    pub fn prefix(self) -> String {
        format!("{}.", self.scope())
    }

    fn scope(self) -> &'static str {
        match self {
            Self::DFlash => dflash::SCOPE,
            Self::Eagle3 => eagle3::SCOPE,
            Self::Assistant => "assistant",
        }
    }

    /// The prefixes of the GGUF tensors that the graph rightly leaves unused.
    fn tensors_outside_graph(self) -> &'static [&'static str] {
        match self {
            Self::DFlash => &dflash::TENSORS_OUTSIDE_GRAPH,
            Self::Eagle3 => &[eagle3::DRAFT_VOCABULARY],
            Self::Assistant => &[],
        }
    }
}

impl fmt::Display for Drafter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::DFlash => "a DFlash drafter",
            Self::Eagle3 => "an EAGLE-3 drafter",
            Self::Assistant => "an assistant for drafting",
        })
    }
}

/// The weights of a model and, under its [prefix](Drafter::prefix), those of its drafter if it has one.
pub(crate) struct ModelAndDrafter<'a> {
    family: &'a Family,
    target: &'a Source<'a>,
    drafter: Option<(Drafter, Source<'a>)>,
}

impl<'a> ModelAndDrafter<'a> {
    /// The settings of an assistant's folder, together with its family's defaults.
    pub fn completed_config(family: &Family, target: &Source<'_>) -> Result<Option<Metadata>> {
        let is_assistant = |file: &&Checkpoint| Drafter::of(file) == Some(Drafter::Assistant);
        let folder = target.extras.drafter.filter(is_assistant).filter(|file| file.container() != Container::Gguf);
        folder.zip(family.config_defaults).map(|(folder, json)| with_defaults(folder.metadata(), json)).transpose()
    }

    /// `config` is the drafter's [completed config](Self::completed_config).
    pub fn new(family: &'a Family, target: &'a Source<'a>, config: Option<&'a Metadata>) -> Result<Self> {
        let Some((kind, checkpoint)) = target.extras.drafter.and_then(|file| Some((Drafter::of(file)?, file))) else {
            return Ok(Self { family, target, drafter: None });
        };
        let names = match kind {
            Drafter::DFlash => dflash::names(checkpoint),
            Drafter::Eagle3 => eagle3::names(checkpoint),
            Drafter::Assistant => {
                let architecture = checkpoint.architecture();
                let assistant = family.assistant.filter(|assistant| assistant.architectures.contains(&architecture));
                let refusal = || Error(format!("{} models have no assistant like {architecture:?}", family.name));
                let names = Names::of_decoder(checkpoint, assistant.ok_or_else(refusal)?.names);
                Names { prefix: "", folder_layer_prefix: "model.layers.", ..names }
            }
        };
        let mut source = Source::new(checkpoint, kind.scope(), names, Extras::default());
        if let Some(config) = config {
            source.use_decoder_config(config);
        }
        match kind {
            Drafter::DFlash => {}
            Drafter::Eagle3 => source.inner_config = eagle3::LAYER_CONFIG,
            // GGUF counts every layer of an assistant as an MTP layer.
            Drafter::Assistant => source.set_layers(source.size(("block_count", &["num_hidden_layers"]))?)?,
        }
        Ok(Self { family, target, drafter: Some((kind, source)) })
    }

    /// Adds the drafter, if there is one, to a graph that already has the model. It returns DFlash's settings.
    pub fn add_drafter<'g>(&self, builder: &'g Builder<'g>, vocab_size: usize) -> Result<Option<DFlash>> {
        let Some((kind, drafter)) = &self.drafter else { return Ok(None) };
        builder.check()?;
        let target = Decoder::read_sizes(self.target, RMS_NORM_EPS)?;
        let s = builder.root().child(kind.scope());
        let logits = match (kind, self.family.assistant) {
            (Drafter::DFlash, _) => return dflash::add(builder, &target, drafter, vocab_size).map(Some),
            (Drafter::Assistant, Some(assistant)) => {
                (assistant.build)(s, layer_outputs(builder, &[target.layers - 1])?, self.target, drafter)?
            }
            _ => eagle3::build(builder, &target, drafter, vocab_size)?,
        };
        builder.check()?;
        check_made_for("a vocabulary", Some(logits.shape().width()), vocab_size)?;
        s.output(DRAFT_LOGITS, logits);
        Ok(None)
    }

    /// Refuses a drafter whose file has a key or a tensor that the graph does not use.
    pub fn check_drafter(&self, graph: &Graph) -> Result<()> {
        let Some((kind, drafter)) = &self.drafter else { return Ok(()) };
        let usage = Usage::new(drafter, graph, drafter.layers()?, &kind.prefix());
        usage.check_layers()?;
        usage.check_rest(&[], kind.tensors_outside_graph())
    }
}

impl Weights for ModelAndDrafter<'_> {
    fn find(&self, name: &str) -> tensorweld_graph::Result<Weight> {
        let of_drafter = self.drafter.as_ref().zip(name.split_once('.'));
        let Some(((kind, drafter), (_, name))) = of_drafter.filter(|((kind, _), (scope, _))| *scope == kind.scope())
        else {
            return self.target.find(name);
        };
        drafter.find(name).map(|weight| Weight { tensor: kind.prefix() + &weight.tensor, ..weight })
    }

    fn transform(&self, name: &str) -> Option<Transform> {
        self.target.transform(name)
    }
}
