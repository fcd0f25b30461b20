//! The table of known families, and building a model with the one that claims its file.

use tensorweld_formats::{Checkpoint, Container};
use tensorweld_graph::{Builder, Rows, Weights, bail, ensure};

use crate::adapters::adapt;
use crate::drafter::ModelAndDrafter;
use crate::source::with_defaults;
use crate::unused::Usage;
use crate::{Drafter, Extras, Family, LOGITS, Model, POOLER_INPUT, Pooler, Pooling, Result, Source, VisionTower};

/// The families whose models can be built.
#[derive(Debug, Clone)]
pub struct Families(Vec<Family>);

impl Families {
    /// A table of these families. Where two claim the same file, the earlier is used.
    pub fn new(families: &[Family]) -> Self {
        Self(families.to_vec())
    }

    /// Adds a family, ahead of any other that claims the same files.
    pub fn register(&mut self, family: Family) {
        self.0.insert(0, family);
    }

    /// The families, with the most recently registered first.
    pub fn iter(&self) -> impl Iterator<Item = &Family> {
        self.0.iter()
    }

    /// Builds the model that a file describes, without reading its weights.
    pub fn build(&self, checkpoint: &Checkpoint) -> Result<Model> {
        self.build_with(checkpoint, Extras::default())
    }

    /// Like [`build`](Self::build), and also builds the parts that `extras` asks for.
    pub fn build_with(&self, checkpoint: &Checkpoint, extras: Extras<'_>) -> Result<Model> {
        Self::check_is_model(checkpoint)?;
        let family = self.find(checkpoint.architecture(), checkpoint.container())?;
        let names = family.names(checkpoint);
        let mut source = Source::new(checkpoint, family.name, names, extras);
        let is_folder = !source.is_gguf();
        let is_readable = !is_folder || !family.model_types.is_empty();
        ensure!(is_readable, "{} models are read from GGUF files only, not from safetensors", family.name);

        let defaults = family.config_defaults.filter(|_| is_folder);
        let completed_config = defaults.map(|json| with_defaults(checkpoint.metadata(), json)).transpose()?;
        if let Some(config) = &completed_config {
            source.use_decoder_config(config);
        }
        let layers = match family.count_layers {
            Some(count) if is_folder => count(&source)?,
            _ => source.layers()?,
        };
        source.set_layers(layers)?;
        if let Some(choose) = family.transforms {
            source.transforms = choose(&source)?;
        }
        source.pooler = Pooler::read(&source, family.is_encoder)?;
        if let Some(pooler) = &source.pooler {
            let sees_text = family.is_encoder || pooler.pooling != Pooling::First;
            ensure!(sees_text, "a {} model cannot be pooled by its first token, which sees no other", family.name);
            source.ignore("output.");
        }
        build_model(family, &source)
    }

    /// Refuses a file that is only an addition to a model: a drafter, a vision projector or an adapter.
    pub fn check_is_model(checkpoint: &Checkpoint) -> Result<()> {
        if let Some(drafter) = Drafter::of(checkpoint) {
            bail!("this is {drafter}; name its model, and pass it as --drafter");
        }
        let is_adapter = checkpoint.metadata().contains("adapter.type");
        ensure!(!is_adapter, "this is a LoRA adapter; name its model, and pass it as --lora");
        ensure!(!checkpoint.is_mtp_head(), "this is only an MTP head; name its model, and pass it as --drafter");
        ensure!(
            !VisionTower::is_alone_in(checkpoint),
            "this is a vision projector; name its model, and pass it as --mmproj"
        );
        Ok(())
    }

    fn find(&self, architecture: &str, container: Container) -> Result<&Family> {
        let claims = |family: &&Family| family.name == architecture || family.model_types.contains(&architecture);
        if let Some(family) = self.0.iter().find(claims) {
            return Ok(family);
        }
        let nearest = self.nearest(architecture, container).join(", ");
        bail!(
            "unknown architecture {architecture:?}; the nearest known ones are {nearest}. docs/models.md lists them all, \
             and docs/adding-a-model.md shows how to add one"
        )
    }

    /// The known names that are most like `architecture`, as files of this container spell them.
    fn nearest(&self, architecture: &str, container: Container) -> Vec<&'static str> {
        const NEAREST: usize = 3;
        let mut names = match container {
            Container::Gguf => Vec::from_iter(self.0.iter().map(|family| family.name)),
            Container::Safetensors => self.0.iter().flat_map(|family| family.model_types).copied().collect(),
        };
        let similarity = |name: &str| strsim::jaro_winkler(architecture, name);
        names.sort_by(|a, b| similarity(b).total_cmp(&similarity(a)));
        names.truncate(NEAREST);
        names
    }
}

/// Builds the graph, with any drafter, and checks that it leaves nothing in the file unused that matters.
fn build_model(family: &Family, source: &Source<'_>) -> Result<Model> {
    let drafter_config = ModelAndDrafter::completed_config(family, source)?;
    let weights = ModelAndDrafter::new(family, source, drafter_config.as_ref())?;
    let builder = Builder::new(&weights);
    let logits = (family.build)(builder.root(), source)?;
    builder.check()?;
    let (vocabulary, outputs, output) = match source.pooler {
        Some(_) => (source.find("token_embd.weight")?.shape.axes()[0], &[][..], POOLER_INPUT),
        None => (logits.shape().width(), &[(LOGITS, logits)][..], LOGITS),
    };
    let dflash = weights.add_drafter(&builder, vocabulary)?;
    let graph = builder.finish(outputs)?;
    let ty = graph[graph.output(output)?].ty;
    ensure!(ty.rows == Rows::Outputs, "the logits of {} are {ty}; put select_rows in front of the head", family.name);

    let context_length = source.context_length()?;
    let layers = source.layers()?;
    let usage = Usage::new(source, &graph, layers, "");
    usage.check_layers()?;
    if let Some(harmless_keys) = family.harmless_keys {
        usage.check_rest_of_decoder(harmless_keys)?;
    }
    weights.check_drafter(&graph)?;
    let Extras { lora, adapters, .. } = source.extras;
    let (graph, adapter_tensors) = match (lora, adapters) {
        ([], []) => (graph, Vec::new()),
        _ => adapt(&graph, &builder.linear_layers(), family, source)?,
    };
    // Drop dead nodes. The main entry point needs only a part of the MTP head, and the rest would count in its costs.
    let graph = graph.rewrite(|live, id, inputs| live.add(&graph[id].name, graph[id].op.clone(), inputs))?;
    Ok(Model {
        family: family.name,
        graph,
        context_length,
        vocabulary,
        layers,
        dflash,
        has_long_rope: source.has_long_rope.get(),
        pooler: source.pooler.clone(),
        adapter_tensors,
    })
}
