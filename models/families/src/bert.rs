//! BERT, RoBERTa and XLM-R, the encoders behind most embedding models and rerankers: learnt positions, bidirectional
//! attention, and LayerNorm after each residual sum.

use tensorweld_extend::{BuildResult, Decoder, Family, FullAttention, Key, Layers, NameTable, Scope, Source, Value};
use tensorweld_extend::{biased_norm, embed_positions, embed_token_types, ensure, exact_gelu, gelu, select_rows, tanh};

pub(crate) const FAMILY: Family = Family::new("bert", |s, source| build(s, &Config::read(source, s)?))
    .encoding()
    .with_safetensors(&["bert", "roberta", "xlm-roberta", "camembert"], &[NAMES])
    .with_config_defaults(CONFIG_DEFAULTS)
    .with_strict_checks(&[]);

fn build<'g>(s: Scope<'g>, config: &Config) -> BuildResult<Value<'g>> {
    let Config { sizes, num_attention_heads, .. } = config;
    let hidden_size = sizes.width;
    let norm = |s: Scope<'g>, name: &str, x| biased_norm(s, name, x, sizes.eps);

    let embedded = sizes.embed_tokens(s, "token_embd", hidden_size) + embed_token_types(s.weight("token_types"));
    let mut x = norm(s, "token_embd_norm", embedded + embed_positions(position_table(s, config)));
    let mut attention = FullAttention::default();
    for s in sizes.blocks(s) {
        let project = |name| s.linear(name, x, hidden_size).reshape(&[*num_attention_heads, config.head_dim()]);
        let attended = attention.apply(s, ["attn_q", "attn_k", "attn_v"].map(project));
        x = norm(s, "attn_output_norm", x + s.linear("attn_output", attended, hidden_size));
        let activated = (config.hidden_act)(s.linear("ffn_up", x, config.intermediate_size));
        x = norm(s, "layer_output_norm", x + s.linear("ffn_down", activated, hidden_size));
    }
    x = select_rows(x);
    if sizes.is_reranker() {
        x = tanh(s.linear("cls", x, hidden_size));
    }
    Ok(sizes.head(s, x))
}

/// `[context, hidden_size]`: the position embeddings, from that of the first token.
fn position_table<'g>(s: Scope<'g>, config: &Config) -> Value<'g> {
    if config.first_position == 0 {
        return s.weight("position_embd").expect_shape(&[config.positions, config.sizes.width]);
    }
    let [_, table] = s.stacked("position_embd", [("padding", config.first_position), ("positions", config.positions)]);
    table
}

struct Config {
    sizes: Decoder,
    num_attention_heads: usize,
    intermediate_size: usize,
    hidden_act: for<'g> fn(Value<'g>) -> Value<'g>,
    /// The row of the position table that the first token has. RoBERTa's follows that of its padding token.
    first_position: usize,
    /// The number of rows from there on.
    positions: usize,
}

const LAYER_NORM_EPS: Key<'static> = ("attention.layer_norm_epsilon", &["layer_norm_eps"]);

const CONFIG_DEFAULTS: &str = r#"{
    "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
    "max_position_embeddings": 512, "layer_norm_eps": 1e-12
}"#;

impl Config {
    fn read(source: &Source<'_>, s: Scope<'_>) -> BuildResult<Self> {
        source.require_if_present(("attention.causal", &["is_decoder"]), false)?;
        source.require_if_present(("", &["position_embedding_type"]), "absolute")?;
        let sizes = Decoder::read_sizes(source, LAYER_NORM_EPS)?;
        ensure!(
            !sizes.is_reranker() || s.has("cls.weight"),
            "the reranker lacks the layer in front of its classifier (cls.weight, or pooler.dense.weight), so its scores \
             would be wrong; llama.cpp's converter drops that layer from BERT, so use the safetensors folder"
        );
        let num_attention_heads = source.size(("attention.head_count", &["num_attention_heads"]))?;
        let hidden_size = sizes.width;
        ensure!(
            hidden_size.is_multiple_of(num_attention_heads),
            "{num_attention_heads} heads do not divide {hidden_size}"
        );

        let activation: Key<'_> = ("", &["hidden_act"]);
        let hidden_act = if matches!(source.get(activation)?, Some("gelu_new" | "gelu_pytorch_tanh")) {
            gelu
        } else {
            source.require_if_present(activation, "gelu")?;
            exact_gelu
        };

        // llama.cpp's converter cuts the rows of padding off the table.
        let is_roberta = source.get::<&str>(("", &["model_type"]))?.is_some_and(|model_type| model_type != "bert");
        let padding_token = source.get::<u32>(("", &["pad_token_id"]))?.unwrap_or(1);
        let first_position = if is_roberta { padding_token as usize + 1 } else { 0 };
        let positions = source.context_length()?.saturating_sub(first_position);
        ensure!(positions > 0, "max_position_embeddings leaves no position after that of the padding token");
        source.limit_context(positions);
        Ok(Self {
            intermediate_size: source.size(("feed_forward_length", &["intermediate_size"]))?,
            sizes,
            num_attention_heads,
            hidden_act,
            first_position,
            positions,
        })
    }

    fn head_dim(&self) -> usize {
        self.sizes.width / self.num_attention_heads
    }
}

const NAMES: NameTable = &[
    ("token_embd", "embeddings.word_embeddings"),
    ("token_types", "embeddings.token_type_embeddings"),
    ("position_embd", "embeddings.position_embeddings"),
    ("token_embd_norm", "embeddings.LayerNorm"),
    ("attn_q", "attention.self.query"),
    ("attn_k", "attention.self.key"),
    ("attn_v", "attention.self.value"),
    ("attn_output", "attention.output.dense"),
    ("attn_output_norm", "attention.output.LayerNorm"),
    ("ffn_up", "intermediate.dense"),
    ("ffn_down", "output.dense"),
    ("layer_output_norm", "output.LayerNorm"),
    // RoBERTa's classifier has both of its layers. BERT's follows the encoder's own pooler.
    ("cls.output", "classifier.out_proj"),
    ("cls.output", "classifier"),
    ("cls", "classifier.dense"),
    ("cls", "pooler.dense"),
    // The first checkpoints had TensorFlow's names for a norm's weight and bias.
    ("token_embd_norm.weight", "embeddings.LayerNorm.gamma"),
    ("token_embd_norm.bias", "embeddings.LayerNorm.beta"),
    ("attn_output_norm.weight", "attention.output.LayerNorm.gamma"),
    ("attn_output_norm.bias", "attention.output.LayerNorm.beta"),
    ("layer_output_norm.weight", "output.LayerNorm.gamma"),
    ("layer_output_norm.bias", "output.LayerNorm.beta"),
];
