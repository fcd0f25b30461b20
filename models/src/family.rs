//! The table of known families, and building a model from a file's header.

use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Builder, Error, Graph, Rows, Scope, Value, ensure};

use crate::dflash::{self, DFlash};
use crate::folders::Folder;
use crate::names::Names;
use crate::source::with_defaults;
use crate::unused::Usage;
use crate::{Result, Source, VisionTower};
use crate::{deepseek4, gemma4, glm_dsa, glm5_next, llama, nemotron_h, qwen3, qwen4exp, qwen35};

/// The name of the graph output that holds `[outputs, vocabulary]` logits.
pub const LOGITS: &str = "logits";

/// The name of the second output, which a draft block has: the logits of the token after each drafted one.
pub const DRAFT_LOGITS: &str = "draft_logits";

/// One architecture.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Family {
    /// Its `general.architecture` in GGUF.
    pub name: &'static str,
    /// Its `model_type`s in `config.json`.
    pub model_types: &'static [&'static str],
    /// Tables from the GGUF names of a layer's tensors to their safetensors names.
    pub layer_names: &'static [&'static [(&'static str, &'static str)]],
    /// Builds the logits.
    pub build: for<'g> fn(Scope<'g>, &Source<'_>) -> Result<Value<'g>>,
    folder: Option<&'static Folder>,
    /// For a built-in family, the GGUF keys that it rightly leaves unread, though they matter to others.
    harmless_keys: Option<&'static [&'static str]>,
}

impl Family {
    /// One that is read from GGUF files of this architecture.
    pub const fn new(name: &'static str, build: for<'g> fn(Scope<'g>, &Source<'_>) -> Result<Value<'g>>) -> Self {
        Self { name, model_types: &[], layer_names: &[], build, folder: None, harmless_keys: None }
    }

    /// And from safetensors folders of these types. Of the tables of names, the first that has a tensor counts.
    pub const fn with_safetensors(
        self,
        model_types: &'static [&'static str],
        layer_names: &'static [&'static [(&'static str, &'static str)]],
    ) -> Self {
        Self { model_types, layer_names, ..self }
    }

    pub(crate) const fn with_harmless_keys(self, keys: &'static [&'static str]) -> Self {
        Self { harmless_keys: Some(keys), ..self }
    }

    pub(crate) const fn with_folders(self, folder: &'static Folder) -> Self {
        Self { folder: Some(folder), ..self.with_safetensors(folder.model_types, folder.names) }
    }
}

/// A model's graph, and what the runtime must know besides.
#[derive(Debug)]
pub struct Model {
    /// Its family's name.
    pub family: &'static str,
    /// From token ids to [`LOGITS`].
    pub graph: Graph,
    /// The most tokens in a sequence that the file allows.
    pub context_length: usize,
    /// The number of logits per row, which is also the number of valid token ids.
    pub vocabulary: usize,
    /// The number of layers in the trunk.
    pub layers: usize,
    /// If its drafting steps are DFlash's.
    pub dflash: Option<DFlash>,
}

/// What to build besides the trunk.
#[derive(Debug, Clone, Copy, Default)]
pub struct Extras<'a> {
    /// The file's own draft block, if it has one.
    pub draft_block: bool,
    /// A [DFlash drafter](DFlash::is_in), in place of that.
    pub dflash: Option<&'a Checkpoint>,
    /// Rows that arrive as vectors, from a [`VisionTower`](crate::VisionTower).
    pub images: bool,
}

impl Model {
    /// Whether its graph has a part for drafting steps.
    pub fn has_draft_block(&self) -> bool {
        self.graph.outputs().iter().any(|(name, _)| name == DRAFT_LOGITS)
    }
}

/// The families that can be built. The default holds the built-in ones.
#[derive(Debug, Clone)]
pub struct Families(Vec<Family>);

impl Default for Families {
    fn default() -> Self {
        Self(vec![
            llama::FAMILY,
            qwen3::FAMILY,
            qwen35::FAMILY,
            qwen35::MOE_FAMILY,
            qwen4exp::FAMILY,
            glm_dsa::FAMILY,
            glm5_next::FAMILY,
            glm5_next::OTHER_SPELLING,
            deepseek4::FAMILY,
            nemotron_h::FAMILY,
            gemma4::FAMILY,
        ])
    }
}

impl Families {
    /// Adds a family, ahead of any other that claims the same names.
    pub fn register(&mut self, family: Family) {
        self.0.insert(0, family);
    }

    /// Newest first.
    pub fn iter(&self) -> impl Iterator<Item = &Family> {
        self.0.iter()
    }

    /// Builds the model that a file describes, without reading its weights.
    pub fn build(&self, checkpoint: &Checkpoint) -> Result<Model> {
        self.build_with(checkpoint, Extras::default())
    }

    /// As [`build`](Self::build), with more than the trunk.
    pub fn build_with(&self, checkpoint: &Checkpoint, extras: Extras<'_>) -> Result<Model> {
        Self::check_is_model(checkpoint)?;
        let family = self.find(checkpoint.architecture())?;
        let source = Source::new(checkpoint, family.name, Names::of_decoder(checkpoint, family.layer_names), extras);
        let is_readable = source.is_gguf() || !family.model_types.is_empty();
        ensure!(is_readable, "{} models are read from GGUF files only, not from safetensors", family.name);
        source.check_has_trunk()?;
        let folder = family.folder.filter(|_| !source.is_gguf());
        let completed = folder.map(|folder| with_defaults(checkpoint.metadata(), folder.defaults)).transpose()?;
        let source = match folder.zip(completed.as_ref()) {
            Some((folder, metadata)) => source.in_folder(folder, metadata),
            None => source,
        };
        let derived = folder.map(|folder| source.derive(folder)).transpose()?;
        let source = source.with_metadata(derived.as_ref().unwrap_or(checkpoint.metadata()))?;
        let weights = dflash::Pair::new(&source);
        let builder = Builder::new(&weights);
        let logits = (family.build)(builder.root(), &source)?;
        let (vocabulary, layers) = (logits.shape().width(), source.layers()?);
        let dflash = weights.add_drafter(&builder, vocabulary)?;
        let graph = builder.finish(&[(LOGITS, logits)])?;
        let ty = graph[graph.output(LOGITS)?].ty;
        ensure!(
            ty.rows == Rows::Outputs,
            "the logits of {} are {ty}; put select_rows in front of the head",
            family.name
        );
        let context_length = source.context_length()?;
        let usage = Usage::new(&source, &graph, layers, "");
        usage.check_layers()?;
        family.harmless_keys.map(|harmless| usage.check_rest_of_decoder(harmless)).transpose()?;
        weights.check_drafter(&graph)?;
        // The trunk needs little of a draft block, and the rest would count in its costs.
        let graph = graph.rewrite(|live, id, inputs| live.add(&graph[id].name, graph[id].op.clone(), inputs))?;
        Ok(Model { family: family.name, graph, context_length, vocabulary, layers, dflash })
    }

    /// Refuses a file that only adds to a model.
    pub fn check_is_model(checkpoint: &Checkpoint) -> Result<()> {
        ensure!(!DFlash::is_in(checkpoint), "this is a DFlash drafter; name its model, and pass it as --drafter");
        ensure!(
            !VisionTower::is_alone_in(checkpoint),
            "this is a vision projector; name its model, and pass it as --mmproj"
        );
        Ok(())
    }

    fn find(&self, architecture: &str) -> Result<&Family> {
        let claims = |family: &&Family| family.name == architecture || family.model_types.contains(&architecture);
        self.0.iter().find(claims).ok_or_else(|| {
            let known: Vec<&str> = self.0.iter().map(|family| family.name).collect();
            Error(format!("unknown architecture {architecture:?}; the known ones are {}", known.join(", "))).into()
        })
    }
}
