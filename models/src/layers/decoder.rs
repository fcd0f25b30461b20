//! What decoder-only families have in common: their main sizes, the token embedding and the LM head.

use tensorweld_graph::{Input, Scope, Value};
use tensorweld_ops::{Layers, embed, linear, rms_norm};

use crate::pooler::{CLASSIFIER, POOLER_INPUT};
use crate::{Key, NameTable, Pooler, Result, Source};

/// The safetensors names of the tensors of a Llama-style layer: its norms, its attention and its MLP.
pub const LAYER_NAMES: NameTable = &[
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_qkv", "self_attn.qkv_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

/// The usual key of the epsilon of a decoder's norms.
pub const RMS_NORM_EPS: Key<'static> = ("attention.layer_norm_rms_epsilon", &["rms_norm_eps"]);

/// The key of a decoder's hidden size.
pub(crate) const HIDDEN_SIZE: Key<'static> = ("embedding_length", &["hidden_size"]);

/// What follows an image's embedding in a row of [`Input::Vectors`]. The one tells it from a text token, whose row is
/// all zeros, and the zeros keep rows aligned.
pub(crate) const IMAGE_ROW_TRAILER: [f32; 4] = [1.0, 0.0, 0.0, 0.0];

/// The settings that every decoder has, with the layers that need nothing more: the embedding, RMSNorm and the LM head.
pub struct Decoder {
    /// The number of decoder layers, without the MTP head: transformers' `num_hidden_layers`.
    pub layers: usize,
    /// The size of the residual stream: transformers' `hidden_size`.
    pub width: usize,
    /// The epsilon of the norms: transformers' `rms_norm_eps`.
    pub eps: f32,
    /// If the file does not say, the LM head is tied whenever it has no tensor.
    tie_word_embeddings: Option<bool>,
    /// The number of values that come with each token of an image, if the model accepts images.
    image_width: Option<usize>,
    head: Head,
}

/// What follows the final norm.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Head {
    Language,
    /// Nothing, in an embedding model.
    None,
    /// A reranker's classifier.
    Classifier,
}

impl Decoder {
    /// Reads the settings from their usual keys. It refuses a file that has another activation than SiLU, that sets
    /// `use_sliding_window`, or whose attention is not causal.
    pub fn read(source: &Source<'_>) -> Result<Self> {
        source.require_if_present(("", &["use_sliding_window"]), false)?;
        Self::read_with_windows(source)
    }

    /// Like [`read`](Self::read), for a family that reads `use_sliding_window` itself.
    pub fn read_with_windows(source: &Source<'_>) -> Result<Self> {
        source.require_silu("hidden_act")?;
        source.require_if_present(("attention.causal", &["is_causal"]), true)?;
        Self::read_sizes(source, RMS_NORM_EPS)
    }

    /// Reads the settings and refuses no variant. `eps` is the key of the norms' epsilon, usually [`RMS_NORM_EPS`].
    pub fn read_sizes(source: &Source<'_>, eps: Key<'_>) -> Result<Self> {
        Ok(Self {
            layers: source.layers()?,
            width: source.size(HIDDEN_SIZE)?,
            eps: source.positive(eps, source.get(("attention.layer_norm_epsilon", &[]))?)?,
            tie_word_embeddings: source.get(("", &["tie_word_embeddings"]))?,
            image_width: source.extras.image_width,
            head: match source.pooler.as_ref().map(Pooler::is_reranker) {
                None => Head::Language,
                Some(false) => Head::None,
                Some(true) => Head::Classifier,
            },
        })
    }

    /// `[hidden_size]`: each token's row of `token_embd` or, for the tokens of an image, the vision tower's embedding.
    pub fn embedding<'g>(&self, s: Scope<'g>) -> Value<'g> {
        self.with_images(s, self.embed_tokens(s, "token_embd", self.width))
    }

    /// Like [`embedding`](Self::embedding), with the rows of `token_embd` multiplied by `scale`. Images are not scaled.
    pub fn scaled_embedding<'g>(&self, s: Scope<'g>, scale: f32) -> Value<'g> {
        self.with_images(s, self.embed_tokens(s, "token_embd", self.width) * scale)
    }

    /// `[hidden_size]`: what a DeepStack vision tower adds to the output of a layer, if anything. It is zero for text.
    pub fn deepstack_features<'g>(&self, s: Scope<'g>, layer: usize) -> Option<Value<'g>> {
        let features = (layer + 1) * self.width..(layer + 2) * self.width;
        self.image_width.filter(|&width| features.end <= width)?;
        Some(self.image_rows(s.root())?.slice(features))
    }

    /// Replaces the embeddings of an image's tokens by the vision tower's.
    fn with_images<'g>(&self, s: Scope<'g>, text_embeddings: Value<'g>) -> Value<'g> {
        let Some((rows, image_width)) = self.image_rows(s).zip(self.image_width) else { return text_embeddings };
        let image_embeddings = rows.slice(0..self.width);
        let is_image = rows.slice(image_width..image_width + 1);
        text_embeddings * (-is_image + 1.0) + image_embeddings
    }

    /// The vision tower's values for each token and then the trailer, unless this entry point takes no images.
    fn image_rows<'g>(&self, s: Scope<'g>) -> Option<Value<'g>> {
        let image_width = self.image_width.filter(|_| !s.is_drafting())?;
        Some(s.input(Input::Vectors(image_width + IMAGE_ROW_TRAILER.len())))
    }

    /// `[width]`: each token's row of the embedding table `name`.
    pub fn embed_tokens<'g>(&self, s: Scope<'g>, name: &str, width: usize) -> Value<'g> {
        let table = s.weight(name);
        embed(s.token_ids(), table.operand_of("embed", &[table.shape().axes()[0], width]))
    }

    /// RMSNorm of `x`, with the weight `name` and this decoder's epsilon.
    pub fn norm<'g>(&self, s: Scope<'g>, name: &str, x: Value<'g>) -> Value<'g> {
        rms_norm(x, s.weight(name), self.eps)
    }

    /// Whether the model is a reranker, whose [`head`](Self::head) is a classifier.
    pub fn is_reranker(&self) -> bool {
        self.head == Head::Classifier
    }

    /// The scope of each decoder layer, in order: `blk.0`, `blk.1` and so on.
    pub fn blocks<'g>(&self, s: Scope<'g>) -> impl Iterator<Item = Scope<'g>> {
        (0..self.layers).map(move |layer| s.child(&format!("blk.{layer}")))
    }

    /// The LM head: the logits of the final, normalised hidden states. It uses `output`, or `token_embd` if it is tied.
    ///
    /// In an embedding model or a reranker, it hands the hidden states or their relevance to the pooler instead, and
    /// whatever the family does with the result is dropped.
    pub fn head<'g>(&self, s: Scope<'g>, x: Value<'g>) -> Value<'g> {
        if self.head != Head::Language {
            let rows = if self.head == Head::Classifier { relevance(s, x) } else { x };
            s.root().output(POOLER_INPUT, rows);
            return rows;
        }
        let table = s.weight("token_embd");
        if s.has("output.weight") || self.tie_word_embeddings == Some(false) {
            s.linear("output", x, table.shape().axes()[0])
        } else {
            linear(x, table.within(s.child("output")))
        }
    }
}

/// `[1]`: the logit of a document's relevance, from a classifier with that one label, or with "yes" and then "no".
fn relevance<'g>(s: Scope<'g>, x: Value<'g>) -> Value<'g> {
    let labels = s.weight(CLASSIFIER).shape().padded()[1];
    let logits = s.linear(CLASSIFIER, x, labels);
    if labels == 1 { logits } else { logits.slice(0..1) - logits.slice(1..2) }
}
