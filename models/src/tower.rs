//! Vision towers: the graph that turns an image's patches into embeddings, which the language model takes as tokens.
//!
//! An image is one forward pass, whose rows are its patches. Attention is bidirectional, and all layers share one KV
//! cache. Each window of `spatial_merge_size²` patches is merged into one embedding.

mod config;
mod glm;
mod layers;
mod positions;
mod processor;
mod qwen;

use config::Config;
use layers::{TowerKind, embed_patches};
pub use positions::PositionGrid;
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Builder, bail, ensure};
use tensorweld_images::Patching;

use crate::layers::decoder::{HIDDEN_SIZE, IMAGE_ROW_TRAILER};
use crate::names::{Names, has_prefix};
use crate::source::with_defaults;
use crate::unused::Usage;
use crate::{Extras, Model, Result, Source};

const KINDS: [&TowerKind; 2] = [&qwen::KIND, &glm::KIND];
/// The prefix of a tower's tensors in transformers' checkpoints, in MLX's, and in older ones.
const PREFIXES: [&str; 3] = ["model.visual.", "vision_tower.", "visual."];

/// A vision tower, and how to prepare its input.
#[derive(Debug)]
pub struct VisionTower {
    /// The tower's graph. Its tokens are patches, and its `vocabulary` is the size of an output embedding.
    pub model: Model,
    /// How an image is resized and cut into patches. A patch's pixels are the first floats of its input row.
    pub patching: Patching,
    /// The learnt position embeddings that follow the pixels in each input row, if the tower has them. The language
    /// model's RoPE then follows an image's rows and columns.
    pub positions: Option<PositionGrid>,
}

impl VisionTower {
    /// The name of the graph's output, which has an embedding for each image token.
    pub const OUTPUT: &str = "vectors";

    /// What follows each of those embeddings in the language model's input, to tell it from text and keep rows aligned.
    pub const TRAILER: [f32; 4] = IMAGE_ROW_TRAILER;

    /// Whether any known kind of tower serves this language model's architecture.
    pub fn suits(model: &Checkpoint) -> bool {
        KINDS.iter().any(|kind| kind.architectures.contains(&model.architecture()))
    }

    /// Whether a file is a GGUF projector (`mmproj`), which has a tower and no language model.
    pub fn is_alone_in(checkpoint: &Checkpoint) -> bool {
        checkpoint.architecture() == "clip"
    }

    /// Whether a file has a tower: it is a GGUF projector, or a folder with a tower's tensors and settings.
    pub fn is_in(checkpoint: &Checkpoint) -> bool {
        let has_settings = checkpoint.metadata().keys().any(|key| key.starts_with("vision_config."));
        Self::is_alone_in(checkpoint) || has_settings && PREFIXES.iter().any(|prefix| has_prefix(checkpoint, prefix))
    }

    /// Builds the tower in `projector` from its header. If `model` is given, the tower must have been made for it.
    pub fn build(projector: &Checkpoint, model: Option<&Checkpoint>) -> Result<Self> {
        ensure!(Self::is_in(projector), "it holds a {} model, and no vision tower", projector.architecture());
        let kind = find_kind(projector)?;
        let names = Names {
            prefix: PREFIXES.into_iter().find(|prefix| has_prefix(projector, prefix)).unwrap_or_default(),
            lm_head_prefix: "",
            gguf_layer_prefix: "v.blk.",
            folder_layer_prefix: "blocks.",
            tables: kind.names,
            mtp_layer: None,
        };
        let metadata = with_defaults(projector.metadata(), kind.config_defaults)?;
        let mut source = Source::new(projector, kind.name, names, Extras::default());
        source.use_config(&metadata);
        let config = Config::read(&source, kind.default_eps, &kind.processor)?;
        if let Some(model) = model {
            check_match(kind, &config, model)?;
        }

        let positions = kind.has_position_grid.then(|| PositionGrid::new(&source, config.hidden_size)).transpose()?;
        let builder = Builder::new(&source);
        let patches = embed_patches(builder.root().child("v"), &config, kind.has_position_grid);
        let embeddings = (kind.build)(builder.root(), &source, &config, patches)?;
        let graph = builder.finish(&[(Self::OUTPUT, embeddings)])?;
        let usage = Usage::new(&source, &graph, config.depth, "");
        usage.check_layers()?;
        usage.check_rest(&["audio.*"], &["a.", "mm.a.", "v.position_embd.weight"])?;

        let patching = config.patching;
        let model = Model {
            family: kind.name,
            graph,
            context_length: patching.max_tokens() * patching.window(),
            vocabulary: config.out_hidden_size,
            layers: config.depth,
            dflash: None,
            has_long_rope: false,
        };
        Ok(Self { model, patching, positions })
    }
}

/// The kind of tower that a GGUF projector names, or that a folder's architecture has.
fn find_kind(projector: &Checkpoint) -> Result<&'static TowerKind> {
    let metadata = projector.metadata();
    let projector_type: Option<&str> = metadata.get("clip.projector_type")?;
    let name = projector_type.or(metadata.get("clip.vision.projector_type")?).unwrap_or(projector.architecture());
    match KINDS.into_iter().find(|kind| kind.name == name || kind.architectures.contains(&name)) {
        Some(kind) => Ok(kind),
        None => bail!("its type is {name:?}; the known ones are qwen3vl_merger and glm5v"),
    }
}

/// Refuses a tower that was made for another architecture or another hidden size than `model` has.
fn check_match(kind: &TowerKind, config: &Config, model: &Checkpoint) -> Result<()> {
    let architecture = model.architecture();
    let is_served = kind.architectures.contains(&architecture);
    ensure!(is_served, "it is a {} tower, which no {architecture} model uses", kind.name);
    let hidden_size =
        Source::new(model, kind.name, Names::of_decoder(model, &[]), Extras::default()).size(HIDDEN_SIZE)?;
    let expected = config.out_hidden_size;
    ensure!(expected == hidden_size, "it was made for a model with a width of {expected}, not {hidden_size}");
    Ok(())
}
