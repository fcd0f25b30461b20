//! Gemma 4's assistant, a drafter: a few narrow Gemma layers that have no keys or values, and attend to the model's last
//! windowed and last global KV cache. It reads a token beside the hidden state of the token before it.

use tensorweld_extend::{Assistant, BuildResult, Decoder, LAYER_NAMES, Layers, NameTable, Scope, Source, Value};
use tensorweld_extend::{ensure, kv_cache_of, previous, select_rows};

use super::config as gemma4;
use crate::gemma::{self, Config, LayerType, SharedCaches, decoder_layers};
use crate::layers::feed_forward::INTERMEDIATE_SIZE;

pub(super) const ASSISTANT: Assistant = Assistant {
    architectures: &["gemma4-assistant", "gemma4_assistant", "gemma4_unified_assistant"],
    names: &[NAMES, gemma::NAMES, gemma4::NAMES, LAYER_NAMES],
    build,
};

fn build<'g>(
    s: Scope<'g>,
    last_output: Value<'g>,
    model_source: &Source<'_>,
    source: &Source<'_>,
) -> BuildResult<Value<'g>> {
    let model = gemma4::read_config(model_source)?;
    let config = read_config(source, gemma4::read_config(model_source)?)?;
    let model_width = model.decoder.width;
    // The main entry point only leaves each token's final hidden state in a ring buffer.
    previous(s, model.decoder.norm(s.root(), "output_norm", last_output));

    // A draft token has no hidden state yet, so its embedding is stored in that place, and overwritten below.
    let s = s.drafting();
    let embedding = model.decoder.scaled_embedding(s.root(), (model_width as f32).sqrt());
    let x = s.linear("nextn.pre_projection", embedding.concat(previous(s, embedding)), config.decoder.width);
    let last_cache = |is_sliding: bool| {
        let layer = model.is_sliding[..model.first_shared_layer].iter().rposition(|&kind| kind == is_sliding)?;
        Some(kv_cache_of(s.root().child(&format!("blk.{layer}"))))
    };
    let caches = SharedCaches { global: last_cache(false), sliding: last_cache(true) };
    ensure!(caches.global.and(caches.sliding).is_some(), "the model lacks either windowed or global layers");
    let hidden = config.decoder.norm(s, "output_norm", decoder_layers(s, source, &config, x, caches));
    previous(s, s.linear("nextn.post_projection", hidden, model_width));

    // transformers can score only the best clusters of tokens, to save time. All are scored here, as in llama.cpp.
    source.ignore("masked_embd_");
    Ok(config.decoder.head(s, select_rows(hidden)))
}

/// The assistant's settings. What concerns keys and values is left as its `model` has it.
fn read_config(source: &Source<'_>, model: Config) -> BuildResult<Config> {
    source.require_if_present(("", &["hidden_activation"]), "gelu_pytorch_tanh")?;
    source.refuse_variant(("embedding_length_per_layer_input", &[]), "per-layer embeddings in their assistant")?;
    let decoder = Decoder::read(source)?;
    source.require_if_present(("attention.shared_kv_layers", &[]), decoder.layers)?;
    let model_width = model.decoder.width;
    let made_for = source.size_or(("embedding_length_out", &["backbone_hidden_size"]), model_width)?;
    ensure!(made_for == model_width, "it was made for a model with a width of {made_for}, not {model_width}");

    let is_sliding = gemma4::read_is_sliding(source, decoder.layers)?;
    let global_layer = is_sliding.iter().rposition(|&is_sliding| !is_sliding).unwrap_or(0);
    Ok(Config {
        intermediate_sizes: source.sizes_per_layer(INTERMEDIATE_SIZE)?,
        num_attention_heads: source.size(("attention.head_count", &["num_attention_heads"]))?,
        global: reading_cache_of(&model.global, gemma4::read_global(source, global_layer)?)?,
        sliding: reading_cache_of(&model.sliding, gemma4::read_sliding(source)?)?,
        is_sliding,
        first_shared_layer: 0,
        moe: None,
        hidden_size_per_layer_input: None,
        decoder,
        ..model
    })
}

/// A type of layer of the assistant, set to read the KV cache of the `model`'s layers of that type.
fn reading_cache_of(model: &LayerType, own: LayerType) -> BuildResult<LayerType> {
    ensure!(own.head_dim == model.head_dim, "its heads of {} cannot read keys of {}", own.head_dim, model.head_dim);
    ensure!(own.extent == model.extent, "it attends within {:?}, but the model within {:?}", own.extent, model.extent);
    Ok(LayerType { attention: own.attention.lagging(), ..own })
}

const NAMES: NameTable = &[
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("nextn.pre_projection", "pre_projection"),
    ("nextn.post_projection", "post_projection"),
];
