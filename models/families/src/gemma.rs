//! The decoder of Gemma 3 and Gemma 4: sliding-window attention with a global layer in every few, and GeGLU MLPs. Every
//! sublayer has a norm before it and another after it.

use tensorweld_extend::{Activation, Attention, BuildResult, Decoder, Extent, Heads, Layers, NameTable, Pairing, Rope};
use tensorweld_extend::{RopeFrequencies, Routing, Scope, Source, Value, append_within, gelu, mlp, rms_norm};
use tensorweld_extend::{routed_experts, router_logits, select_rows, softcap, softmax, unit_rms};

pub(crate) fn build<'g>(s: Scope<'g>, source: &Source<'_>, config: &Config) -> BuildResult<Value<'g>> {
    let decoder = &config.decoder;
    let embedding = decoder.scaled_embedding(s, (decoder.width as f32).sqrt());
    let x = decoder_layers(s, source, config, embedding, SharedCaches::default());
    let logits = decoder.head(s, decoder.norm(s, "output_norm", select_rows(x)));
    Ok(config.final_logit_softcapping.map_or(logits, |cap| softcap(logits, cap)))
}

/// The KV caches that layers without keys of their own read, if no earlier layer of their type has one.
#[derive(Default)]
pub(crate) struct SharedCaches<'g> {
    pub global: Option<Value<'g>>,
    pub sliding: Option<Value<'g>>,
}

/// Passes the embedding `x` through all layers.
pub(crate) fn decoder_layers<'g>(
    s: Scope<'g>,
    source: &Source<'_>,
    config: &Config,
    mut x: Value<'g>,
    caches: SharedCaches<'g>,
) -> Value<'g> {
    let decoder = &config.decoder;
    let mut global = AttentionLayers::new(s, &config.global, caches.global);
    let mut sliding = AttentionLayers::new(s, &config.sliding, caches.sliding);
    let per_layer_inputs = config.hidden_size_per_layer_input.map(|size| (size, per_layer_inputs(s, decoder, size, x)));
    for (layer, s) in decoder.blocks(s).enumerate() {
        let attention = if config.is_sliding[layer] { &mut sliding } else { &mut global };
        let normed = decoder.norm(s, "attn_norm", x);
        if layer < config.first_shared_layer {
            attention.append(s, config, config.num_key_value_heads[layer], normed);
        } else {
            // Files may still hold the weights that such a layer does not use.
            for name in ["attn_k", "attn_k_norm", "attn_v"] {
                source.ignore(&format!("blk.{layer}.{name}."));
            }
        }
        x = x + decoder.norm(s, "post_attention_norm", attention.attend(s, config, normed));
        x = x + decoder.norm(s, "post_ffw_norm", feed_forward(s, config, layer, x));
        if let Some((size, inputs)) = per_layer_inputs {
            let gated = gelu(s.linear("inp_gate", x, size)) * inputs.within(s).slice(layer * size..(layer + 1) * size);
            x = x + decoder.norm(s, "post_norm", s.linear("proj", gated, decoder.width));
        }
        if s.has("layer_output_scale.weight") {
            x = x * s.weight("layer_output_scale").expect_shape(&[1]);
        }
        x = s.tap(x);
    }
    x
}

/// What the attention layers of one type, sliding or global, have in common.
struct AttentionLayers<'c, 'g> {
    layer_type: &'c LayerType,
    rope: Rope<'g>,
    /// The KV cache of the last such layer that has one.
    kv_cache: Option<Value<'g>>,
}

impl<'c, 'g> AttentionLayers<'c, 'g> {
    fn new(s: Scope<'g>, layer_type: &'c LayerType, kv_cache: Option<Value<'g>>) -> Self {
        Self { layer_type, rope: layer_type.rope.build(s, Pairing::Halves, |_| 0), kv_cache }
    }

    /// Gives a layer a KV cache of its own. A layer without `attn_v` takes its values from the key projection.
    fn append(&mut self, s: Scope<'g>, config: &Config, kv_heads: usize, x: Value<'g>) {
        let heads = Heads::new(config.num_attention_heads, kv_heads, self.layer_type.head_dim);
        let k = heads.project(s, "attn_k", x, kv_heads);
        let reuses_keys = config.norms_values && !s.has("attn_v.weight");
        let v = if reuses_keys { k } else { heads.project(s, "attn_v", x, kv_heads) };
        let v = if config.norms_values { unit_rms(v, config.decoder.eps) } else { v };
        let k = self.rope.apply(config.decoder.norm(s, "attn_k_norm", k));
        self.kv_cache = Some(append_within(s, self.layer_type.extent, k, v));
    }

    /// A layer's attention over the last KV cache, which may be an earlier layer's.
    fn attend(&self, s: Scope<'g>, config: &Config, x: Value<'g>) -> Value<'g> {
        let kv_cache = self.kv_cache.expect("the config gives every layer a cache").within(s.child("kv"));
        let shape = [config.num_attention_heads, self.layer_type.head_dim];
        let q = s.linear("attn_q", x, shape[0] * shape[1]).reshape(&shape);
        let q = self.rope.apply(config.decoder.norm(s, "attn_q_norm", q));
        s.linear("attn_output", self.layer_type.attention.over(q, kv_cache).flatten(), config.decoder.width)
    }
}

/// A layer's MLP, and any experts beside it, for the residual stream `x`.
fn feed_forward<'g>(s: Scope<'g>, config: &Config, layer: usize, x: Value<'g>) -> Value<'g> {
    let decoder = &config.decoder;
    let y = mlp(s, decoder.norm(s, "ffn_norm", x), config.intermediate_sizes[layer], Activation::Gelu);
    let Some(moe) = config.moe.as_ref().filter(|_| s.has("ffn_gate_inp.weight")) else { return y };
    decoder.norm(s, "post_ffw_norm_1", y) + decoder.norm(s, "post_ffw_norm_2", experts(s, decoder, moe, x))
}

/// The mixture of experts. The router and the experts each apply their own norm to the residual stream `x`.
fn experts<'g>(s: Scope<'g>, decoder: &Decoder, moe: &MoeConfig, x: Value<'g>) -> Value<'g> {
    let router_gain = s.child("ffn_gate_inp").tensor("scale") / (decoder.width as f32).sqrt();
    let scores = softmax(router_logits(s, rms_norm(x, router_gain, decoder.eps), moe.num_experts));
    let mut routing = Routing::top(scores, None, moe.top_k_experts).normalised();
    // GGUF has these as the scale of `ffn_down_exps`, which is applied with that matrix.
    if s.has("ffn_gate_inp.per_expert_scale") {
        routing = routing.scaled_each(s.tensor("ffn_gate_inp.per_expert_scale"));
    }
    routed_experts(s, routing, decoder.norm(s, "pre_ffw_norm_2", x), moe.moe_intermediate_size, Activation::Gelu)
}

/// `[layers · size]`: each layer's own embedding of a token, from a second table and from the scaled embedding `x`.
fn per_layer_inputs<'g>(s: Scope<'g>, decoder: &Decoder, size: usize, x: Value<'g>) -> Value<'g> {
    let total = decoder.layers * size;
    let looked_up = decoder.embed_tokens(s, "per_layer_token_embd", total) * (size as f32).sqrt();
    let projected = s.linear("per_layer_model_proj", x, total) * (decoder.width as f32).sqrt().recip();
    let projected = decoder.norm(s, "per_layer_proj_norm", projected.reshape(&[decoder.layers, size]));
    (projected.flatten() + looked_up) * std::f32::consts::FRAC_1_SQRT_2
}

pub(crate) struct Config {
    pub decoder: Decoder,
    pub num_attention_heads: usize,
    /// The number of KV heads in each layer that has a KV cache.
    pub num_key_value_heads: Vec<usize>,
    /// The size of the dense MLP in each layer.
    pub intermediate_sizes: Vec<usize>,
    /// Whether each layer is `sliding_attention`. Otherwise it is `full_attention`.
    pub is_sliding: Vec<bool>,
    pub sliding: LayerType,
    pub global: LayerType,
    /// Whether the values have an RMSNorm without a weight.
    pub norms_values: bool,
    /// From here on, a layer reads the KV cache of the last earlier layer of its type, of which there must be one.
    pub first_shared_layer: usize,
    pub moe: Option<MoeConfig>,
    pub hidden_size_per_layer_input: Option<usize>,
    pub final_logit_softcapping: Option<f32>,
}

/// The settings in which sliding-window layers and global layers differ.
pub(crate) struct LayerType {
    pub head_dim: usize,
    pub extent: Extent,
    pub rope: RopeFrequencies,
    pub attention: Attention,
}

pub(crate) struct MoeConfig {
    pub num_experts: usize,
    pub top_k_experts: usize,
    pub moe_intermediate_size: usize,
}

pub(crate) const NAMES: NameTable = &[
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
];
