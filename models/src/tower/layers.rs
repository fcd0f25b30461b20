//! What the vision towers share: their description, the patch embedding and attention.

use tensorweld_graph::{Input, Scope, Value};
use tensorweld_images::PixelOrder;
use tensorweld_ops::{Attend, Layers, Pairing, Rope, append, append_over, linear};

use super::config::Config;
use super::processor::ProcessorDefaults;
use crate::{NameTable, Result, Source};

/// One architecture of vision tower.
pub(super) struct TowerKind {
    /// The tower's `clip.projector_type` in GGUF.
    pub name: &'static str,
    /// The architectures of the language models that it serves, as GGUF and `config.json` name them.
    pub architectures: &'static [&'static str],
    /// The safetensors names of the tower's tensors.
    pub names: &'static [NameTable],
    pub processor: ProcessorDefaults,
    /// The epsilon of the norms, if the file gives none.
    pub default_eps: f32,
    /// A JSON object of the values that transformers gives to the fields which `config.json` leaves out.
    pub config_defaults: &'static str,
    /// Whether learnt position embeddings are added to the patches.
    pub has_position_grid: bool,
    /// Builds the image tokens' embeddings from the embedded patches, in the outermost scope.
    pub build: for<'g> fn(Scope<'g>, &Source<'_>, &Config, Value<'g>) -> Result<Value<'g>>,
}

/// The safetensors names of the tensors that all towers have.
pub(super) const COMMON_NAMES: NameTable = &[
    ("v.patch_embd", "patch_embed.proj"),
    ("ln1", "norm1"),
    ("ln2", "norm2"),
    ("attn_qkv", "attn.qkv"),
    ("attn_out", "attn.proj"),
];

/// `[hidden_size]`: each patch's embedding. An input row has its pixels, and then its position embedding if there is
/// one.
pub(super) fn embed_patches<'g>(s: Scope<'g>, config: &Config, has_position_grid: bool) -> Value<'g> {
    let pixels = config.patching.patch_floats();
    let hidden_size = config.hidden_size;
    let row = s.input(Input::Vectors(pixels + if has_position_grid { hidden_size } else { 0 }));
    let mut x = s.linear("patch_embd", row.slice(0..pixels), hidden_size);
    // GGUF has a matrix for each of the two frames of a patch, which are the same in a still image.
    if config.patching.order == PixelOrder::OneFrame {
        let frame = row.slice(0..pixels);
        x = x + linear(frame, s.child("patch_embd").tensor("weight.1").expect_shape(&[hidden_size, pixels]));
    }
    if has_position_grid { x + row.slice(pixels..pixels + hidden_size) } else { x }
}

/// Bidirectional attention with 2D RoPE: half of each head's pairs follow a patch's row, and half its column.
pub(super) struct VisionAttention<'g> {
    rope: Rope<'g>,
    num_heads: usize,
    head_dim: usize,
    /// The one KV cache, which the first layer declares and each later layer overwrites.
    kv_cache: Option<Value<'g>>,
}

impl<'g> VisionAttention<'g> {
    pub fn new(s: Scope<'g>, config: &Config) -> Self {
        let head_dim = config.hidden_size / config.num_heads;
        let inv_freq = s.child("rope").constant(&Rope::frequencies(head_dim / 2, config.rope_theta).repeat(2));
        let rope = Rope::new(s, inv_freq, |pair| 1 + pair / (head_dim / 4), Pairing::Halves);
        Self { rope, num_heads: config.num_heads, head_dim, kv_cache: None }
    }

    /// One layer's attention. Before RoPE, `qk_norm` is applied to the queries and the keys, with the name of its
    /// weight.
    pub fn apply(&mut self, s: Scope<'g>, x: Value<'g>, qk_norm: impl Fn(&str, Value<'g>) -> Value<'g>) -> Value<'g> {
        let hidden_size = x.shape().last();
        let qkv = s.linear("attn_qkv", x, 3 * hidden_size).split([hidden_size; 3]);
        let [q, k, v] = qkv.map(|part| part.reshape(&[self.num_heads, self.head_dim]));
        let q = self.rope.apply(qk_norm("attn_q_norm", q));
        let k = self.rope.apply(qk_norm("attn_k_norm", k));
        let kv_cache = match self.kv_cache {
            Some(kv_cache) => append_over(s, kv_cache, k, v),
            None => append(s, k, v),
        };
        self.kv_cache = Some(kv_cache);
        let attended = Attend { sees_ahead: true, ..Attend::for_width(self.head_dim) }.over(q, kv_cache, None);
        s.linear("attn_out", attended.flatten(), hidden_size)
    }
}
