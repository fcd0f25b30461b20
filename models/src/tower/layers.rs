//! What the vision towers share: their description, the patch embedding and axial attention.

use tensorweld_graph::{Input, Scope, Value, ensure};
use tensorweld_images::PixelOrder;
use tensorweld_ops::{Layers, Pairing, Rope, join_rows, linear};

use super::config::{Config, read_axial_rope_theta, read_heads};
use super::positions::PositionKind;
use crate::layers::FullAttention;
use crate::{NameTable, Result, Source};

/// One architecture of vision tower.
pub(super) struct TowerKind {
    /// The tower's `clip.projector_type` in GGUF.
    pub name: &'static str,
    /// The architectures of the language models that it serves, as GGUF and `config.json` name them.
    pub architectures: &'static [&'static str],
    /// What may come before all of its names in a folder: in transformers' checkpoints, in MLX's, and in older ones.
    pub prefixes: &'static [&'static str],
    /// What may come between that and a layer's number.
    pub layer_prefixes: &'static [&'static str],
    /// The safetensors names of the tower's tensors.
    pub names: &'static [NameTable],
    /// The GGUF name of a matrix that every file holds as `[inputs, outputs]`.
    pub transposed: Option<&'static str>,
    /// A JSON object of the values that transformers gives to the fields which `config.json` leaves out.
    pub config_defaults: &'static str,
    /// The learnt position embeddings that are added to the patches, if there are any.
    pub positions: Option<PositionKind>,
    /// Whether the language model's RoPE follows an image's rows and columns.
    pub has_mrope: bool,
    /// Whether the language model takes its padding token at an image's positions, and not its image token.
    pub takes_padding_token: bool,
    pub read_config: fn(&Source<'_>) -> Result<Config>,
    /// Builds the image tokens' embeddings from the patches, in the outermost scope.
    pub build: for<'g> fn(Scope<'g>, &Source<'_>, &Config, Patches<'g>) -> Result<Value<'g>>,
}

/// The prefixes of Qwen's and GLM's towers.
pub(super) const VISUAL_PREFIXES: &[&str] = &["model.visual.", "vision_tower.", "visual."];

/// The safetensors names of the tensors that Qwen's and GLM's towers have in common.
pub(super) const COMMON_NAMES: NameTable = &[
    ("v.patch_embd", "patch_embed.proj"),
    ("ln1", "norm1"),
    ("ln2", "norm2"),
    ("attn_qkv", "attn.qkv"),
    ("attn_out", "attn.proj"),
];

/// A tower's input. A row has a patch's pixels, and then its position embedding if there is one.
#[derive(Clone, Copy)]
pub(super) struct Patches<'g> {
    pub pixels: Value<'g>,
    positions: Option<Value<'g>>,
}

impl<'g> Patches<'g> {
    pub fn new(s: Scope<'g>, config: &Config, has_positions: bool) -> Self {
        let pixels = config.patching.patch_floats();
        let width = pixels + if has_positions { config.hidden_size } else { 0 };
        let row = s.child("v").input(Input::Vectors(width));
        Self { pixels: row.slice(0..pixels), positions: has_positions.then(|| row.slice(pixels..width)) }
    }

    /// Adds each patch's position embedding to `x`, which is `[hidden_size]`.
    pub fn with_positions(self, x: Value<'g>) -> Value<'g> {
        self.positions.map_or(x, |positions| x + positions)
    }

    /// `[hidden_size]`: each patch's embedding, in a tower that takes a still image as two equal frames of a video.
    pub fn embed_frames(self, s: Scope<'g>, config: &Config) -> Value<'g> {
        let mut x = s.linear("v.patch_embd", self.pixels, config.hidden_size);
        // GGUF has a matrix for each of the two frames.
        if config.patching.order == PixelOrder::OneFrame {
            let shape = [config.hidden_size, config.patching.patch_floats()];
            x = x + linear(self.pixels, s.child("v.patch_embd").tensor("weight.1").expect_shape(&shape));
        }
        self.with_positions(x)
    }
}

/// Qwen's and GLM's attention layers, with 2D RoPE: half of each head's pairs follow a patch's row, and half its column.
pub(super) struct AxialAttention<'g> {
    rope: Rope<'g>,
    num_heads: usize,
    head_dim: usize,
    attention: FullAttention<'g>,
}

impl<'g> AxialAttention<'g> {
    pub fn read(s: Scope<'g>, source: &Source<'_>, config: &Config) -> Result<Self> {
        let num_heads = read_heads(source, "num_heads")?;
        let hidden_size = config.hidden_size;
        ensure!(
            hidden_size.is_multiple_of(4 * num_heads),
            "{num_heads} heads in a width of {hidden_size} cannot turn with rows and columns"
        );
        let head_dim = hidden_size / num_heads;
        let theta = read_axial_rope_theta(source, 10_000.0)?;
        let inv_freq = s.child("rope").constant(&Rope::frequencies(head_dim / 2, theta).repeat(2));
        let rope = Rope::new(s, inv_freq, |pair| 1 + pair / (head_dim / 4), Pairing::Halves);
        Ok(Self { rope, num_heads, head_dim, attention: FullAttention::default() })
    }

    /// One layer's attention. Before RoPE, `qk_norm` is applied to the queries and the keys, with the name of its
    /// weight.
    pub fn apply(&mut self, s: Scope<'g>, x: Value<'g>, qk_norm: impl Fn(&str, Value<'g>) -> Value<'g>) -> Value<'g> {
        let hidden_size = x.shape().last();
        let qkv = s.linear("attn_qkv", x, 3 * hidden_size).split([hidden_size; 3]);
        let [q, k, v] = qkv.map(|part| part.reshape(&[self.num_heads, self.head_dim]));
        let q = self.rope.apply(qk_norm("attn_q_norm", q));
        let k = self.rope.apply(qk_norm("attn_k_norm", k));
        s.linear("attn_out", self.attention.apply(s, [q, k, v]), hidden_size)
    }
}

/// `[hidden_size]`: the mean of the patches in each token's window.
pub(super) fn average_windows<'g>(x: Value<'g>, config: &Config) -> Value<'g> {
    let window = config.patching.window();
    join_rows(x, window).sum_axis(0).flatten() / window as f32
}
