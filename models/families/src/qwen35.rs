//! Qwen3.5 and Qwen3.8, the base of Bonsai 2: Gated DeltaNet layers, with gated attention in every few. The
//! feed-forward networks are dense or, in `qwen35moe`, mixtures of experts.

use tensorweld_extend::{
    Activation, Attention, BuildResult, Decoder, EXPERT_NAMES, Family, Heads, LAYER_NAMES, Layers,
};
use tensorweld_extend::{HeadOrder, NameTable, Pairing, Rope, RopeSettings, Routing, Scope, Source, Transform, Value};
use tensorweld_extend::{Key, append, bail, ensure, gated_mlp, mtp_head, read_intermediate_size, read_rope};
use tensorweld_extend::{
    refuse_expert_groups, routed_experts, router_logits, select_rows, shared_expert, silu, softmax,
};

use crate::layers::gated_delta_net::GatedDeltaNet;
use crate::layers::mrope::MropeSections;
use crate::layers::state_space::decay_transforms;

pub(crate) const FAMILY: Family = Family::new("qwen35", build_dense)
    .with_safetensors(&["qwen3_5", "qwen3_5_text", "prism_hadamard_qwen35"], &[LAYER_NAMES, NAMES])
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_transforms(transforms)
    .with_reorderings(GatedDeltaNet::tiled_heads)
    .with_strict_checks(&[]);

pub(crate) const MOE_FAMILY: Family = Family::new("qwen35moe", build_moe)
    .with_safetensors(&["qwen3_5_moe", "qwen3_5_moe_text"], &[LAYER_NAMES, NAMES, EXPERT_NAMES])
    .with_config_defaults(MOE_CONFIG_DEFAULTS)
    .with_transforms(transforms)
    .with_reorderings(GatedDeltaNet::tiled_heads)
    .with_strict_checks(&[]);

fn build_dense<'g>(s: Scope<'g>, source: &Source<'_>) -> BuildResult<Value<'g>> {
    let intermediate_size = read_intermediate_size(source)?;
    build(s, source, &Config::read(source)?, |s, x| gated_mlp(s, x, intermediate_size))
}

fn build_moe<'g>(s: Scope<'g>, source: &Source<'_>) -> BuildResult<Value<'g>> {
    // transformers always normalises this family's routing weights.
    let moe = SparseMoe::read(source, ("expert_weights_norm", &[]))?;
    build(s, source, &Config::read(source)?, |s, x| moe.apply(s, x))
}

pub(crate) fn build<'g>(
    s: Scope<'g>,
    source: &Source<'_>,
    config: &Config,
    feed_forward: impl Fn(Scope<'g>, Value<'g>) -> Value<'g>,
) -> BuildResult<Value<'g>> {
    let decoder = &config.decoder;
    let attention = Attention::for_head_dim(config.heads.width);
    let full_attention = |s, rope: &Rope<'g>, attention: Attention, x| {
        gated_attention(s, config, rope, x, |q, k, v| attention.over(q, append(s, k, v)))
    };
    let add_feed_forward = |s, x: Value<'g>| x + feed_forward(s, decoder.norm(s, "post_attention_norm", x));

    let rope = config.rope(s, source)?;
    let mut x = decoder.embedding(s);
    for (s, layer_type) in decoder.blocks(s).zip(&config.layer_types) {
        let normed = decoder.norm(s, "attn_norm", x);
        x = x + match layer_type {
            LayerType::LinearAttention => config.linear_attention.apply(s, normed, silu),
            LayerType::FullAttention => full_attention(s, &rope, attention, normed),
        };
        x = s.tap(add_feed_forward(s, x));
    }
    let logits = decoder.head(s, decoder.norm(s, "output_norm", select_rows(x)));

    if source.uses_mtp_head()? {
        mtp_head(s, decoder, decoder.norm(s, "output_norm", x), |s, x| {
            let rope = config.rope(s.root(), source)?;
            let x = x + full_attention(s, &rope, attention.skipping_first_token(), decoder.norm(s, "attn_norm", x));
            Ok(add_feed_forward(s, x))
        })?;
    }
    Ok(logits)
}

/// Attention with query and key norms, whose output is gated by the second half of each head of `attn_q`.
///
/// `attend` takes the queries, the keys and the values.
pub(crate) fn gated_attention<'g>(
    s: Scope<'g>,
    config: &Config,
    rope: &Rope<'g>,
    x: Value<'g>,
    attend: impl FnOnce(Value<'g>, Value<'g>, Value<'g>) -> Value<'g>,
) -> Value<'g> {
    let Config { decoder, heads, .. } = config;
    let query_and_gate = s.linear("attn_q", x, heads.queries * 2 * heads.width);
    let [q, gate] = query_and_gate.reshape(&[heads.queries, 2 * heads.width]).split([heads.width; 2]);
    let q = rope.apply(decoder.norm(s, "attn_q_norm", q));
    let k = rope.apply(decoder.norm(s, "attn_k_norm", heads.project(s, "attn_k", x, heads.keys)));
    let v = heads.project(s, "attn_v", x, heads.keys);
    let gated = attend(q, k, v) * gate.within(s.child("attn_gate")).sigmoid();
    s.linear("attn_output", gated.flatten(), decoder.width)
}

/// Qwen's mixture of experts: softmax routing, and a shared expert with a sigmoid gate.
pub(crate) struct SparseMoe {
    num_experts: usize,
    num_experts_per_tok: usize,
    moe_intermediate_size: usize,
    shared_expert_intermediate_size: usize,
    norm_topk_prob: bool,
}

impl SparseMoe {
    pub fn apply<'g>(&self, s: Scope<'g>, x: Value<'g>) -> Value<'g> {
        let mut routing = Routing::top(softmax(router_logits(s, x, self.num_experts)), None, self.num_experts_per_tok);
        if self.norm_topk_prob {
            routing = routing.normalised();
        }
        // The gate's weight may be a vector or a matrix of one row.
        let weight = s.weight("ffn_gate_inp_shexp");
        let shared_gate = weight.declare_linear(x, (x * weight.flatten().expect_shape(x.shape().axes())).sum());
        routed_experts(s, routing, x, self.moe_intermediate_size, Activation::Silu)
            + shared_expert(s, x, self.shared_expert_intermediate_size, Activation::Silu) * shared_gate.sigmoid()
    }

    /// `norm_topk_prob` is the key of that setting, which is true if it is absent.
    pub fn read(source: &Source<'_>, norm_topk_prob: Key<'_>) -> BuildResult<Self> {
        refuse_expert_groups(source, ("expert_group_count", &[]))?;
        source.require_if_present(("expert_gating_func", &[]), 1u32)?;
        source.require_if_present(("expert_weights_scale", &[]), 1f32)?;
        Ok(Self {
            norm_topk_prob: source.get(norm_topk_prob)?.unwrap_or(true),
            num_experts: source.size(("expert_count", &["num_experts", "num_local_experts"]))?,
            num_experts_per_tok: source.size(("expert_used_count", &["num_experts_per_tok"]))?,
            moe_intermediate_size: source.size(("expert_feed_forward_length", &["moe_intermediate_size"]))?,
            shared_expert_intermediate_size: source
                .size(("expert_shared_feed_forward_length", &["shared_expert_intermediate_size"]))?,
        })
    }
}

pub(crate) struct Config {
    pub decoder: Decoder,
    /// The heads of the full-attention layers.
    pub heads: Heads,
    pub linear_attention: GatedDeltaNet,
    pub layer_types: Vec<LayerType>,
    mrope: MropeSections,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LayerType {
    LinearAttention,
    FullAttention,
}

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "num_key_value_heads": 4,
    "num_attention_heads": 16, "max_position_embeddings": 32768, "rms_norm_eps": 1e-06, "head_dim": 256,
    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "partial_rotary_factor": 0.25
}"#;

const MOE_CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_attention_heads": 16,
    "max_position_embeddings": 32768, "rms_norm_eps": 1e-06, "head_dim": 256, "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
    "linear_num_value_heads": 32, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    "num_experts": 256, "num_experts_per_tok": 8, "partial_rotary_factor": 0.25
}"#;

impl Config {
    pub fn read(source: &Source<'_>) -> BuildResult<Self> {
        // llama.cpp's converter permutes the value heads. The scan takes them in that order, so no weight is moved.
        let config = Self::read_with(source, if source.is_gguf() { HeadOrder::Tiled } else { HeadOrder::Grouped })?;
        // llama.cpp gives a pair outside the sections a fourth coordinate, which stays at zero in text.
        if source.is_gguf() && MropeSections::has_usual_order(source)? {
            let pairs = RopeSettings::read(source)?.rotary_dim(config.heads.width)? / 2;
            let sections = &config.mrope.sections;
            let is_covered = (0..pairs).all(|pair| config.mrope.covers(pair));
            ensure!(is_covered, "rope.dimension_sections is {sections:?}, which leaves pairs to a fourth coordinate");
        }
        Ok(config)
    }

    /// `head_order` is the order in which the file has the DeltaNet's value heads.
    pub fn read_with(source: &Source<'_>, head_order: HeadOrder) -> BuildResult<Self> {
        let decoder = Decoder::read(source)?;
        let linear_attention = GatedDeltaNet::read(source, head_order, decoder.eps)?;
        let heads = Heads::read(source, &decoder)?;
        Ok(Self {
            layer_types: read_layer_types(source, decoder.layers)?,
            mrope: MropeSections::read(source, [11, 11, 10])?,
            decoder,
            heads,
            linear_attention,
        })
    }

    /// Builds the RoPE of the full-attention layers, in the outermost scope `s`.
    pub fn rope<'g>(&self, s: Scope<'g>, source: &Source<'_>) -> BuildResult<Rope<'g>> {
        read_rope(s, source, self.heads.width, Pairing::Halves, |pair| self.mrope.axis(pair))
    }
}

/// Reads each layer's type from a list of flags, a list of names, or the interval between full-attention layers.
fn read_layer_types(source: &Source<'_>, layers: usize) -> BuildResult<Vec<LayerType>> {
    let linear_if = |is_linear| if is_linear { LayerType::LinearAttention } else { LayerType::FullAttention };
    let by_name = |name: &str| match name {
        "linear_attention" => Ok(LayerType::LinearAttention),
        "full_attention" | "indexed_attention" | "qwen_sparse_attention" => Ok(LayerType::FullAttention),
        other => bail!("layer_types holds {other:?}; expected linear_attention or full_attention"),
    };
    let types: Vec<LayerType> = if let Some(flags) = source.get::<Vec<bool>>(("attention.recurrent_layers", &[]))? {
        flags.into_iter().map(linear_if).collect()
    } else if let Some(names) = source.get::<Vec<&str>>(("", &["layer_types"]))? {
        names.into_iter().map(by_name).collect::<BuildResult<_>>()?
    } else {
        let interval = source.size_or(("full_attention_interval", &["full_attention_interval"]), 4)?;
        (1..=layers).map(|nth| linear_if(nth % interval != 0)).collect()
    };
    ensure!(types.len() >= layers, "the file gives the kinds of {} of its {layers} layers", types.len());
    Ok(types)
}

pub(crate) const NAMES: NameTable = &[
    ("post_attention_norm", "post_attention_layernorm"),
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_a", "linear_attn.A_log"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
    ("nextn.enorm", "mtp.pre_fc_norm_embedding"),
    ("nextn.hnorm", "mtp.pre_fc_norm_hidden"),
    ("nextn.eh_proj", "mtp.fc"),
    ("nextn.shared_head_norm", "mtp.norm"),
];

/// The norms that scale by `1 + weight` in transformers, which are all but `ssm_norm`.
const ZERO_CENTRED_NORMS: &[&str] = &[
    "attn_norm",
    "attn_q_norm",
    "attn_k_norm",
    "post_attention_norm",
    "output_norm",
    "nextn.enorm",
    "nextn.hnorm",
    "nextn.shared_head_norm",
];

/// llama.cpp's converter and MLX's have both added the 1 to the norms' weights already.
pub(crate) fn transforms(source: &Source<'_>) -> BuildResult<Vec<(&'static str, Transform)>> {
    let is_from_transformers = !source.is_gguf() && !is_from_mlx(source)?;
    transforms_with_norms(source, if is_from_transformers { ZERO_CENTRED_NORMS } else { &[] })
}

/// The transforms of the DeltaNet's weights, and an added 1 for each of `zero_centred_norms`.
pub(crate) fn transforms_with_norms(
    source: &Source<'_>,
    zero_centred_norms: &[&'static str],
) -> BuildResult<Vec<(&'static str, Transform)>> {
    let mut transforms = decay_transforms(source)?;
    if !source.is_gguf() {
        transforms.push(("ssm_conv1d", Transform::Squeeze));
    }
    transforms.extend(zero_centred_norms.iter().map(|&norm| (norm, Transform::AddOne)));
    Ok(transforms)
}

/// Whether MLX converted a folder. The only sign is that a convolution is `[channels, taps, 1]`, where transformers has
/// `[channels, 1, taps]`.
pub(crate) fn is_from_mlx(source: &Source<'_>) -> BuildResult<bool> {
    let first_conv = (0..source.layers()?).find_map(|layer| source.tensor_shape(layer, "ssm_conv1d.weight").ok());
    Ok(first_conv.is_some_and(|shape| shape.last() == 1))
}
