//! Vision towers: the graph that turns an image's patches into embeddings, which the language model takes as tokens.
//!
//! An image is one forward pass, whose rows are its patches. Attention is bidirectional, and all layers share one KV
//! cache. Each square window of patches is merged into one embedding.

mod config;
mod gemma3;
mod gemma4;
mod gemma4_unified;
mod glm;
mod layers;
mod positions;
mod processor;
mod qwen;

use config::Config;
use layers::{Patches, TowerKind};
pub use positions::PositionTable;
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Builder, Weights, bail, ensure};
use tensorweld_images::Patching;

use crate::layers::decoder::{HIDDEN_SIZE, IMAGE_ROW_TRAILER};
use crate::names::{Names, has_prefix};
use crate::source::with_defaults;
use crate::unused::Usage;
use crate::{Extras, Model, Result, Source};

/// Where two kinds serve one architecture, a folder of that architecture holds the earlier.
const KINDS: [&TowerKind; 5] = [&qwen::KIND, &glm::KIND, &gemma3::KIND, &gemma4::KIND, &gemma4_unified::KIND];

/// A vision tower, and how to prepare its input.
#[derive(Debug)]
pub struct VisionTower {
    /// The tower's graph. Its tokens are patches. Its `vocabulary` is the number of values for each token of an image: an
    /// embedding, and then any DeepStack features.
    pub model: Model,
    /// The tensors that the graph reads, with every matrix as `[outputs, inputs]`.
    pub checkpoint: Checkpoint,
    /// How an image is resized and cut into patches. A patch's pixels are the first floats of its input row.
    pub patching: Patching,
    /// The learnt position embeddings that follow the pixels in each input row, if the tower has them.
    pub positions: Option<PositionTable>,
    /// Whether the language model's RoPE follows an image's rows and columns.
    pub has_mrope: bool,
    /// The token that the language model takes at an image's positions, if that is not its image token. It matters to
    /// a model that looks tokens up in a second table.
    pub stand_in_token: Option<u32>,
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
        let has_tensors = |kind: &&TowerKind| folder_prefixes(kind, checkpoint).is_some();
        Self::is_alone_in(checkpoint) || has_settings && KINDS.iter().any(has_tensors)
    }

    /// Builds the tower in `projector` from its header. If `model` is given, the tower must have been made for it.
    pub fn build(projector: &Checkpoint, model: Option<&Checkpoint>) -> Result<Self> {
        ensure!(Self::is_in(projector), "it holds a {} model, and no vision tower", projector.architecture());
        let kind = find_kind(projector)?;
        let checkpoint = match kind.transposed {
            Some(name) => projector.with_transposed(&tower_source(kind, projector).find(name)?.tensor)?,
            None => projector.clone(),
        };
        let metadata = with_defaults(checkpoint.metadata(), kind.config_defaults)?;
        let mut source = tower_source(kind, &checkpoint);
        source.use_config(&metadata);
        let config = (kind.read_config)(&source)?;
        let decoder =
            model.map(|model| Source::new(model, kind.name, Names::of_decoder(model, &[]), Extras::default()));
        if let Some(decoder) = &decoder {
            check_match(kind, &config, decoder)?;
        }
        let stand_in_token = decoder.filter(|_| kind.takes_padding_token).as_ref().map(padding_token).transpose()?;

        let positions = kind.positions.map(|positions| PositionTable::new(&source, positions, &config)).transpose()?;
        let builder = Builder::new(&source);
        let patches = Patches::new(builder.root(), &config, positions.is_some());
        let embeddings = (kind.build)(builder.root(), &source, &config, patches)?;
        let vocabulary = embeddings.shape().width();
        let graph = builder.finish(&[(Self::OUTPUT, embeddings)])?;
        let usage = Usage::new(&source, &graph, config.depth, "");
        usage.check_layers()?;
        usage.check_rest(&["audio.*"], &["a.", "mm.a.", "v.position_embd.weight"])?;

        let patching = config.patching;
        let context_length = patching.max_tokens() * patching.window();
        let model = Model {
            family: kind.name,
            graph,
            context_length,
            vocabulary,
            layers: config.depth,
            dflash: None,
            has_long_rope: false,
            pooler: None,
            adapter_tensors: Vec::new(),
        };
        Ok(Self { model, checkpoint, patching, positions, has_mrope: kind.has_mrope, stand_in_token })
    }
}

/// The kind of tower that a GGUF projector names, or that a folder's architecture has.
fn find_kind(projector: &Checkpoint) -> Result<&'static TowerKind> {
    let metadata = projector.metadata();
    let projector_type: Option<&str> = metadata.get("clip.projector_type")?;
    let name = projector_type.or(metadata.get("clip.vision.projector_type")?).unwrap_or(projector.architecture());
    match KINDS.into_iter().find(|kind| kind.name == name || kind.architectures.contains(&name)) {
        Some(kind) => Ok(kind),
        None => bail!("its type is {name:?}; the known ones are {}", KINDS.map(|kind| kind.name).join(", ")),
    }
}

/// Which of a kind's prefixes and layer prefixes a folder uses, if it has any tensor of such a tower.
fn folder_prefixes(kind: &TowerKind, folder: &Checkpoint) -> Option<(&'static str, &'static str)> {
    let mut pairs =
        kind.prefixes.iter().flat_map(|&outer| kind.layer_prefixes.iter().map(move |&layer| (outer, layer)));
    pairs.find(|(outer, layer)| has_prefix(folder, &format!("{outer}{layer}")))
}

fn tower_source<'a>(kind: &TowerKind, checkpoint: &'a Checkpoint) -> Source<'a> {
    let usual = (kind.prefixes[0], kind.layer_prefixes[0]);
    let (prefix, folder_layer_prefix) = folder_prefixes(kind, checkpoint).unwrap_or(usual);
    let names = Names {
        prefix,
        lm_head_prefix: "",
        gguf_layer_prefix: "v.blk.",
        folder_layer_prefix,
        tables: kind.names,
        mtp_layer: None,
    };
    Source::new(checkpoint, kind.name, names, Extras::default())
}

/// Refuses a tower that was made for another architecture, hidden size or DeepStack than the language model has.
fn check_match(kind: &TowerKind, config: &Config, decoder: &Source<'_>) -> Result<()> {
    let architecture = decoder.checkpoint.architecture();
    let is_served = kind.architectures.contains(&architecture);
    ensure!(is_served, "it is a {} tower, which no {architecture} model uses", kind.name);
    let hidden_size = decoder.size(HIDDEN_SIZE)?;
    let expected = config.out_hidden_size;
    ensure!(expected == hidden_size, "it was made for a model with a width of {expected}, not {hidden_size}");

    let mergers = config.deepstack_visual_indexes.len();
    let has_deepstack = qwen::DEEPSTACK_ARCHITECTURES.contains(&architecture);
    let taken = if has_deepstack { decoder.get(("n_deepstack_layers", &[]))?.unwrap_or(mergers) } else { 0 };
    ensure!(mergers == taken, "it has {mergers} deepstack layers, and the model takes {taken}");
    Ok(())
}

/// The id of a language model's padding token, which transformers takes to be 0 if the file names none.
fn padding_token(decoder: &Source<'_>) -> Result<u32> {
    let in_gguf = decoder.checkpoint.metadata().get("tokenizer.ggml.padding_token_id")?;
    Ok(in_gguf.or(decoder.get(("", &["pad_token_id"]))?).unwrap_or(0))
}
