//! Vision towers: a graph from an image's patches to a vector for each window of them, which stands in for a token.
//!
//! An image is one step. Its patches all see each other, and the layers take turns with one cache.

mod glm;
mod positions;
mod processor;
mod qwen;
mod settings;

pub use positions::PositionGrid;
use settings::Config;
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Builder, Error, Input, Scope, Value, ensure};
use tensorweld_images::{Fit, Patching, PixelOrder};
use tensorweld_ops::{Attend, Layers, Pairing, Rope, append, append_over, linear};

use crate::names::{Names, Tables, has_prefix};
use crate::source::with_defaults;
use crate::unused::Usage;
use crate::{Extras, Model, Result, Source};

/// One design of tower, with what its publisher's processor does by default.
struct Kind {
    /// Its `clip.projector_type` in GGUF.
    name: &'static str,
    /// Those of the models that it serves, in GGUF and in `config.json`.
    architectures: &'static [&'static str],
    names: Tables,
    fit: Fit,
    tokens: [usize; 2],
    colours: [[f32; 3]; 2],
    eps: f32,
    /// An object of the values that transformers gives to the fields which `config.json` leaves out.
    defaults: &'static str,
    /// Whether a table of positions is added to the patches, and the model's RoPE follows rows and columns.
    has_grid: bool,
    /// From the embedded patches to the tokens' vectors.
    build: for<'g> fn(Scope<'g>, &Source<'_>, &Config, Value<'g>) -> Result<Value<'g>>,
}

const KINDS: [&Kind; 2] = [&qwen::KIND, &glm::KIND];
/// Where it lies in transformers' checkpoints, in MLX's, and in older ones.
const PREFIXES: [&str; 3] = ["model.visual.", "vision_tower.", "visual."];

const BLOCK_NAMES: &[(&str, &str)] = &[
    ("v.patch_embd", "patch_embed.proj"),
    ("ln1", "norm1"),
    ("ln2", "norm2"),
    ("attn_qkv", "attn.qkv"),
    ("attn_out", "attn.proj"),
];

/// A tower, and how to prepare its input.
#[derive(Debug)]
pub struct VisionTower {
    /// Its tokens are patches, and its "vocabulary" is the width of a vector.
    pub model: Model,
    /// The first floats of each patch's row.
    pub patching: Patching,
    /// The rest, if there are more. The model's RoPE then follows an image's rows and columns.
    pub positions: Option<PositionGrid>,
}

impl VisionTower {
    /// The name of the graph's output, which has an embedding for each image token.
    pub const OUTPUT: &str = "vectors";

    /// What follows a vector in the input of a model that sees images. It tells it from text, and keeps rows aligned.
    pub const TRAILER: [f32; 4] = [1.0, 0.0, 0.0, 0.0];

    /// Whether some tower serves this model.
    pub fn suits(model: &Checkpoint) -> bool {
        KINDS.iter().any(|kind| kind.architectures.contains(&model.architecture()))
    }

    /// Whether a file is a projector, with no model.
    pub fn is_alone_in(checkpoint: &Checkpoint) -> bool {
        checkpoint.architecture() == "clip"
    }

    /// Whether it is that, or a folder with a tower's tensors and settings.
    pub fn is_in(checkpoint: &Checkpoint) -> bool {
        let has_settings = checkpoint.metadata().keys().any(|key| key.starts_with("vision_config."));
        Self::is_alone_in(checkpoint) || has_settings && PREFIXES.iter().any(|it| has_prefix(checkpoint, it))
    }

    /// Builds the tower in `projector`, from headers alone. If `model` is given, it must have been made for that.
    pub fn build(projector: &Checkpoint, model: Option<&Checkpoint>) -> Result<Self> {
        ensure!(Self::is_in(projector), "it holds a {} model, and no vision tower", projector.architecture());
        let named: Option<&str> = projector.metadata().get("clip.projector_type")?;
        let name =
            named.or(projector.metadata().get("clip.vision.projector_type")?).unwrap_or(projector.architecture());
        let kind = KINDS.into_iter().find(|kind| kind.name == name || kind.architectures.contains(&name));
        let kind =
            kind.ok_or_else(|| Error(format!("its type is {name:?}; the known ones are qwen3vl_merger and glm5v")))?;

        let prefix = PREFIXES.into_iter().find(|prefix| has_prefix(projector, prefix)).unwrap_or_default();
        let names = Names { prefix, head: "", layers: ["v.blk.", "blocks."], tables: kind.names, draft_block: None };
        let metadata = with_defaults(projector.metadata(), kind.defaults)?;
        let source = Source::new(projector, kind.name, names, Extras::default()).with_settings(&metadata);
        let cfg = Config::read(&source, kind)?;
        model.map(|model| check_match(kind, &cfg, model)).transpose()?;

        let positions = kind.has_grid.then(|| PositionGrid::new(&source, cfg.width)).transpose()?;
        let builder = Builder::new(&source);
        let patches = embed_patches(builder.root().child("v"), &cfg, kind.has_grid);
        let graph = builder.finish(&[(Self::OUTPUT, (kind.build)(builder.root(), &source, &cfg, patches)?)])?;
        let usage = Usage::new(&source, &graph, cfg.layers, "");
        usage.check_layers()?;
        usage.check_rest(&["audio.*"], &["a.", "mm.a.", "v.position_embd.weight"])?;
        let Config { patching, layers, output_width: vocabulary, .. } = cfg;
        let context_length = patching.most_tokens() * patching.window();
        let model = Model { family: kind.name, graph, context_length, vocabulary, layers, dflash: None };
        Ok(Self { model, patching, positions })
    }
}

fn check_match(kind: &Kind, cfg: &Config, model: &Checkpoint) -> Result<()> {
    let (architecture, name) = (model.architecture(), kind.name);
    ensure!(kind.architectures.contains(&architecture), "it is a {name} tower, which no {architecture} model uses");
    let source = Source::new(model, name, Names::of_decoder(model, &[]), Extras::default());
    let (theirs, ours) = (cfg.output_width, source.size(("embedding_length", &["hidden_size"]))?);
    ensure!(theirs == ours, "it was made for a model with a width of {theirs}, not {ours}");
    Ok(())
}

fn embed_patches<'g>(s: Scope<'g>, cfg: &Config, has_grid: bool) -> Value<'g> {
    let (floats, width) = (cfg.patching.patch_floats(), cfg.width);
    let row = s.input(Input::Vectors(floats + if has_grid { width } else { 0 }));
    let mut x = s.linear("patch_embd", row.slice(0..floats), width);
    if cfg.patching.order == PixelOrder::OneFrame {
        x = x + linear(row.slice(0..floats), s.child("patch_embd").tensor("weight.1").expect_shape(&[width, floats]));
    }
    if has_grid { x + row.slice(floats..floats + width) } else { x }
}

/// Unmasked attention, in which half of each head's pairs turn with a patch's row and half with its column.
struct Attention<'g> {
    rope: Rope<'g>,
    heads: [usize; 2],
    history: Option<Value<'g>>,
}

impl<'g> Attention<'g> {
    fn new(s: Scope<'g>, cfg: &Config) -> Self {
        let head_width = cfg.width / cfg.heads;
        let frequencies = s.child("rope").constant(&Rope::frequencies(head_width / 2, cfg.rope_base).repeat(2));
        let rope = Rope::new(s, frequencies, |pair| 1 + pair / (head_width / 4), Pairing::Halves);
        Self { rope, heads: [cfg.heads, head_width], history: None }
    }

    /// `prepare` takes the queries, and then the keys, with their name.
    fn apply(&mut self, s: Scope<'g>, x: Value<'g>, prepare: impl Fn(&str, Value<'g>) -> Value<'g>) -> Value<'g> {
        let width = x.shape().last();
        let [q, k, v] = s.linear("attn_qkv", x, 3 * width).split([width; 3]).map(|part| part.reshape(&self.heads));
        let [q, k] = [("attn_q", q), ("attn_k", k)].map(|(name, x)| self.rope.apply(prepare(name, x)));
        let history = self.history.map_or_else(|| append(s, k, v), |history| append_over(s, history, k, v));
        self.history = Some(history);
        let mixed = Attend { sees_ahead: true, ..Attend::for_width(self.heads[1]) }.over(q, history, None);
        s.linear("attn_out", mixed.flatten(), width)
    }
}
