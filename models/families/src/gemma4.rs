//! Gemma 4: sliding-window attention with a global layer in every few, and a dense MLP that, in the 26B, has a mixture
//! of experts beside it. Every sublayer has a norm before it and another after it.

use tensorweld_extend::{Activation, Attention, BuildResult, Decoder, Extent, Family, Heads, Key, LAYER_NAMES, Layers};
use tensorweld_extend::{NameTable, Pairing, Rope, RopeFrequencies, RopeSettings, Routing, Scope, Source, Value};
use tensorweld_extend::{append_within, check_rotary_dim, ensure, mlp, refuse_expert_groups, rms_norm, routed_experts};
use tensorweld_extend::{router_logits, select_rows, softcap, softmax, unit_rms};

pub(crate) const FAMILY: Family = Family::new("gemma4", build)
    .with_safetensors(&["gemma4", "gemma4_text"], &[NAMES, LAYER_NAMES])
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_strict_checks(&[]);

fn build<'g>(s: Scope<'g>, source: &Source<'_>) -> BuildResult<Value<'g>> {
    let config = Config::read(source)?;
    let decoder = &config.decoder;
    let global_rope = config.global.rope.build(s, Pairing::Halves, |_| 0);
    let sliding_rope = config.sliding.rope.build(s, Pairing::Halves, |_| 0);

    let mut x = decoder.embedding(s) * (decoder.width as f32).sqrt();
    for (layer, s) in decoder.blocks(s).enumerate() {
        let is_sliding = config.is_sliding[layer];
        let layer_type = if is_sliding { &config.sliding } else { &config.global };
        let rope = if is_sliding { &sliding_rope } else { &global_rope };
        let heads = Heads::new(config.num_attention_heads, config.num_key_value_heads[layer], layer_type.head_dim);
        let attended = attention(s, decoder, heads, rope, layer_type.extent, decoder.norm(s, "attn_norm", x));
        x = x + decoder.norm(s, "post_attention_norm", attended);

        let mut y = mlp(s, decoder.norm(s, "ffn_norm", x), config.intermediate_sizes[layer], Activation::Gelu);
        if let Some(moe) = config.moe.as_ref().filter(|_| s.has("ffn_gate_inp.weight")) {
            y = decoder.norm(s, "post_ffw_norm_1", y) + decoder.norm(s, "post_ffw_norm_2", experts(s, decoder, moe, x));
        }
        x = x + decoder.norm(s, "post_ffw_norm", y);
        if s.has("layer_output_scale.weight") {
            x = x * s.weight("layer_output_scale").expect_shape(&[1]);
        }
        x = s.tap(x);
    }
    let logits = decoder.head(s, decoder.norm(s, "output_norm", select_rows(x)));
    Ok(config.final_logit_softcapping.map_or(logits, |cap| softcap(logits, cap)))
}

/// Attention with unscaled scores, and norms on queries, keys and values. A layer without `attn_v` takes its values
/// from the key projection.
fn attention<'g>(
    s: Scope<'g>,
    decoder: &Decoder,
    heads: Heads,
    rope: &Rope<'g>,
    extent: Extent,
    x: Value<'g>,
) -> Value<'g> {
    let q = heads.project(s, "attn_q", x, heads.queries);
    let k = heads.project(s, "attn_k", x, heads.keys);
    let v = if s.has("attn_v.weight") { heads.project(s, "attn_v", x, heads.keys) } else { k };
    let v = unit_rms(v, decoder.eps);
    let q = rope.apply(decoder.norm(s, "attn_q_norm", q));
    let k = rope.apply(decoder.norm(s, "attn_k_norm", k));
    let attended = Attention::with_scale(1.0).over(q, append_within(s, extent, k, v));
    s.linear("attn_output", attended.flatten(), decoder.width)
}

/// The mixture of experts. The router and the experts each apply their own norm to the residual stream `x`.
fn experts<'g>(s: Scope<'g>, decoder: &Decoder, moe: &MoeConfig, x: Value<'g>) -> Value<'g> {
    let router_gain = s.child("ffn_gate_inp").tensor("scale") / (decoder.width as f32).sqrt();
    let scores = softmax(router_logits(s, rms_norm(x, router_gain, decoder.eps), moe.num_experts));
    let mut routing = Routing::top(scores, None, moe.top_k_experts).normalised();
    if s.has("ffn_down_exps.scale") {
        routing = routing.scaled_each(s.tensor("ffn_down_exps.scale"));
    }
    routed_experts(s, routing, decoder.norm(s, "pre_ffw_norm_2", x), moe.moe_intermediate_size, Activation::Gelu)
}

struct Config {
    decoder: Decoder,
    num_attention_heads: usize,
    /// The number of KV heads in each layer.
    num_key_value_heads: Vec<usize>,
    /// The size of the dense MLP in each layer.
    intermediate_sizes: Vec<usize>,
    /// Whether each layer is `sliding_attention`. Otherwise it is `full_attention`.
    is_sliding: Vec<bool>,
    sliding: LayerType,
    global: LayerType,
    moe: Option<MoeConfig>,
    final_logit_softcapping: Option<f32>,
}

/// The settings in which sliding-window layers and global layers differ.
struct LayerType {
    head_dim: usize,
    extent: Extent,
    rope: RopeFrequencies,
}

struct MoeConfig {
    num_experts: usize,
    top_k_experts: usize,
    moe_intermediate_size: usize,
}

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30, "num_attention_heads": 8,
    "head_dim": 256, "max_position_embeddings": 131072, "rms_norm_eps": 1e-06, "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000000.0}
    }
}"#;

impl Config {
    fn read(source: &Source<'_>) -> BuildResult<Self> {
        refuse_variants(source)?;
        let decoder = Decoder::read(source)?;
        let layers = decoder.layers;
        if !source.is_gguf() {
            check_flag(source, "enable_moe_block", source.layer_has(0, "ffn_gate_inp.weight"))?;
            check_flag(source, "attention_k_eq_v", !source.layer_has(layers - 1, "attn_v.weight"))?;
        }
        // llama.cpp has a cap of its own for a file that gives none.
        let cap = source.get::<f32>(("final_logit_softcapping", &["final_logit_softcapping"]))?;
        let cap = cap.or(source.is_gguf().then_some(30.0));
        Ok(Self {
            moe: MoeConfig::read(source)?,
            intermediate_sizes: source.sizes_per_layer(("feed_forward_length", &["intermediate_size"]))?,
            num_key_value_heads: read_kv_heads(source, layers)?,
            num_attention_heads: source.size(("attention.head_count", &["num_attention_heads"]))?,
            global: LayerType::read_global(source, layers)?,
            sliding: LayerType::read_sliding(source)?,
            is_sliding: read_is_sliding(source, layers)?,
            final_logit_softcapping: cap.filter(|&cap| cap > 0.0),
            decoder,
        })
    }
}

impl LayerType {
    /// Most pairs of a global layer's RoPE do not rotate, which GGUF says in the tensor `rope_freqs`.
    fn read_global(source: &Source<'_>, layers: usize) -> BuildResult<Self> {
        let head_dim = if source.is_gguf() {
            source.size(("attention.key_length", &[]))?
        } else {
            head_dim_of(source, layers - 1)?
        };
        source.require_if_present(("attention.value_length", &[]), head_dim)?;
        let rope = read_whole_head_rope(&RopeSettings::for_layer_type(source, "full_attention"), head_dim)?;
        Ok(Self { head_dim, extent: Extent::Whole, rope })
    }

    fn read_sliding(source: &Source<'_>) -> BuildResult<Self> {
        let head_dim = source.size(("attention.key_length_swa", &["head_dim"]))?;
        source.require_if_present(("attention.value_length_swa", &[]), head_dim)?;
        let settings = RopeSettings::for_layer_type(source, "sliding_attention");
        let rope = if source.is_gguf() {
            // In GGUF, RoPE scaling applies only to the global layers.
            let rotary_dim = source.size_or(("rope.dimension_count_swa", &[]), head_dim)?;
            check_rotary_dim(rotary_dim, head_dim)?;
            let theta = source.positive(("rope.freq_base_swa", &[]), Some(10_000.0))?;
            RopeFrequencies::unscaled(rotary_dim, theta).with_attention_factor(settings.attn_factor()?)
        } else {
            read_whole_head_rope(&settings, head_dim)?
        };
        let sliding_window = source.size(("attention.sliding_window", &["sliding_window"]))?;
        Ok(Self { head_dim, extent: Extent::Window(sliding_window), rope })
    }
}

impl MoeConfig {
    fn read(source: &Source<'_>) -> BuildResult<Option<Self>> {
        let num_experts: Key<'_> = ("expert_count", &["num_local_experts", "num_experts", "n_routed_experts"]);
        if source.get(num_experts)?.unwrap_or(0usize) == 0 {
            return Ok(None);
        }
        refuse_expert_groups(source, ("expert_group_count", &["n_group"]))?;
        Ok(Some(Self {
            num_experts: source.size(num_experts)?,
            top_k_experts: source.size(("expert_used_count", &["num_experts_per_tok", "top_k_experts"]))?,
            moe_intermediate_size: source.size(("expert_feed_forward_length", &["moe_intermediate_size"]))?,
        }))
    }
}

fn refuse_variants(source: &Source<'_>) -> BuildResult<()> {
    source.require_if_present(("", &["hidden_activation"]), "gelu_pytorch_tanh")?;
    source.require_if_present(("", &["use_bidirectional_attention"]), "vision")?;
    let per_layer_input: Key<'_> = ("embedding_length_per_layer_input", &["hidden_size_per_layer_input"]);
    source.refuse_variant(per_layer_input, "per-layer embeddings, such as Gemma's E2B and E4B,")?;
    let shared_kv_layers: Key<'_> = ("attention.shared_kv_layers", &["num_kv_shared_layers"]);
    source.refuse_variant(shared_kv_layers, "layers that share their keys and values")
}

/// Refuses a flag in `config.json` that contradicts the tensors.
fn check_flag(source: &Source<'_>, field: &str, by_tensors: bool) -> BuildResult<()> {
    let stated = source.get(("", &[field]))?.unwrap_or(false);
    ensure!(stated == by_tensors, "{field} is {stated}, but the tensors are those of a model where it is {by_tensors}");
    Ok(())
}

fn read_whole_head_rope(settings: &RopeSettings<'_, '_>, head_dim: usize) -> BuildResult<RopeFrequencies> {
    settings.require_whole_heads()?;
    settings.frequencies(settings.rotary_dim(head_dim)?)
}

/// A layer's head dim, from the size of its query norm.
fn head_dim_of(source: &Source<'_>, layer: usize) -> BuildResult<usize> {
    Ok(source.tensor_shape(layer, "attn_q_norm.weight")?.axes()[0])
}

/// The number of KV heads in each layer. In a folder, the tensors' shapes give it.
fn read_kv_heads(source: &Source<'_>, layers: usize) -> BuildResult<Vec<usize>> {
    if source.is_gguf() {
        return source.sizes_per_layer(("attention.head_count_kv", &[]));
    }
    let kv_heads = |layer| Ok(source.tensor_shape(layer, "attn_k.weight")?.axes()[0] / head_dim_of(source, layer)?);
    (0..layers).map(kv_heads).collect()
}

fn read_is_sliding(source: &Source<'_>, layers: usize) -> BuildResult<Vec<bool>> {
    if source.is_gguf() {
        let pattern: Key<'_> = ("attention.sliding_window_pattern", &[]);
        return source.per_layer(pattern)?.map_or_else(|| source.require(pattern), Ok);
    }
    let mut is_sliding: Vec<bool> = match source.get::<Vec<&str>>(("", &["layer_types"]))? {
        Some(layer_types) => layer_types.iter().map(|&layer_type| layer_type == "sliding_attention").collect(),
        None => (1..=layers).map(|nth| nth % 6 != 0).collect(),
    };
    ensure!(is_sliding.len() >= layers, "layer_types covers {} of the {layers} layers", is_sliding.len());
    // transformers always makes the last layer global.
    is_sliding[layers - 1] = false;
    Ok(is_sliding)
}

const NAMES: NameTable = &[
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
    ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    ("layer_output_scale.weight", "layer_scalar"),
    ("ffn_gate_inp.scale", "router.scale"),
    ("ffn_gate_inp", "router.proj"),
    ("ffn_down_exps.scale", "router.per_expert_scale"),
    ("ffn_gate_up_exps.weight", "experts.gate_up_proj"),
    ("ffn_down_exps.weight", "experts.down_proj"),
    ("ffn_gate_exps", "experts.switch_glu.gate_proj"),
    ("ffn_up_exps", "experts.switch_glu.up_proj"),
    ("ffn_down_exps", "experts.switch_glu.down_proj"),
    ("ffn_gate_exps", "experts.gate_proj"),
    ("ffn_up_exps", "experts.up_proj"),
    ("ffn_down_exps", "experts.down_proj"),
];
