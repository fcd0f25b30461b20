//! EAGLE-3, a drafter for speculative decoding: one Llama layer that reads a token beside the hidden state of the token
//! before it. That state is a projection of several of the model's layers or, within a draft, the layer's own output.
//!
//! It is built twice, as an [MTP head](crate::layers::mtp_head) is: the main entry point fills its KV cache and leaves
//! the hidden states in a ring buffer, and the draft entry point runs it on one token.

use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Builder, Scope, Value, Weights, ensure};
use tensorweld_ops::{Attention, Layers, Pairing, append, look_up, previous, select_rows, top_k};

use crate::layers::{Decoder, Heads, LAYER_NAMES, gated_mlp, read_intermediate_size, read_rope};
use crate::names::Names;
use crate::target::{check_made_for, layer_outputs};
use crate::{Key, NameTable, Result, Source};

/// The scope of the drafter within its model's graph, which is also its architecture in GGUF.
pub(crate) const SCOPE: &str = "eagle3";
/// The object in which speculators' `config.json` has the settings of the layer.
pub(crate) const LAYER_CONFIG: &str = "transformer_layer_config";
/// The tensor that says which of the model's tokens a reduced vocabulary has.
pub(crate) const DRAFT_VOCABULARY: &str = "d2t";
/// The logit of a token outside a reduced vocabulary. It is finite because some GPUs assume that every value is.
const NEVER: f32 = -1e4;

/// Whether a file holds an EAGLE-3 drafter. Its authors' folders have the `model_type` of the layer.
pub(crate) fn is_in(checkpoint: &Checkpoint) -> bool {
    let config = checkpoint.metadata();
    checkpoint.architecture() == SCOPE
        || config.contains("draft_vocab_size") && !config.contains("speculators_model_type")
}

/// Adds the drafter to a graph that already has its model, and returns its logits over the model's vocabulary.
pub(crate) fn build<'g>(
    builder: &'g Builder<'g>,
    target: &Decoder,
    source: &Source<'_>,
    vocab_size: usize,
) -> Result<Value<'g>> {
    let config = Config::read(source, target, vocab_size)?;
    let decoder = &config.decoder;
    let s = builder.root().child(SCOPE);
    let embedding = |s: Scope<'g>| {
        decoder.embed_tokens(if s.has("token_embd.weight") { s } else { s.root() }, "token_embd", decoder.width)
    };
    let features = project_features(s, &config, layer_outputs(builder, &config.target_layers)?);
    layer(s, source, &config, embedding(s), previous(s, features))?;

    // A draft token has no hidden state yet, so its embedding is stored in that place, and overwritten below.
    let s = s.drafting();
    let token = embedding(s);
    let x = layer(s, source, &config, token, previous(s, token))?;
    let normed = decoder.norm(s, "output_norm", x);
    previous(s, if config.norm_output { normed } else { x });
    let rows = select_rows(normed);
    Ok(match &config.draft_index_of_token {
        Some(indices) => expand_vocabulary(s, s.linear("output", rows, config.draft_vocab_size), indices),
        None if s.has("output.weight") => s.linear("output", rows, vocab_size),
        None => target.head(s.root(), rows),
    })
}

/// `[hidden_size]`: the hidden state that stands for the concatenated outputs of the model's layers.
fn project_features<'g>(s: Scope<'g>, config: &Config, mut features: Value<'g>) -> Value<'g> {
    let decoder = &config.decoder;
    if config.norm_before_fc {
        features = decoder.norm(s, "enc.output_norm", features);
    }
    if config.fc_norm {
        let width = features.shape().width() / config.target_layers.len();
        let normed = |nth| decoder.norm(s, &format!("fc_norm.{nth}"), features.slice(nth * width..(nth + 1) * width));
        features = (1..config.target_layers.len()).fold(normed(0), |all, nth| all.concat(normed(nth)));
    }
    s.linear("fc", features, decoder.width)
}

/// The layer, whose attention reads a token's `embedding` and the `hidden` state before it side by side.
fn layer<'g>(
    s: Scope<'g>,
    source: &Source<'_>,
    config: &Config,
    embedding: Value<'g>,
    hidden: Value<'g>,
) -> Result<Value<'g>> {
    let Config { decoder, heads, .. } = config;
    let pairing = if source.is_gguf() { Pairing::Adjacent } else { Pairing::Halves };
    let rope = read_rope(s, source, heads.width, pairing, |_| 0)?;
    let s = s.child("blk.0");
    let normed_hidden = decoder.norm(s, "attn_norm_2", hidden);
    let both = decoder.norm(s, "attn_norm", embedding).concat(normed_hidden);
    let rotated = |name: &str, count| {
        let norm = format!("{name}_norm");
        let projected = heads.project(s, name, both, count);
        rope.apply(if s.has(&format!("{norm}.weight")) { decoder.norm(s, &norm, projected) } else { projected })
    };
    let kv_cache = append(s, rotated("attn_k", heads.keys), heads.project(s, "attn_v", both, heads.keys));
    let attention = Attention::for_head_dim(heads.width).skipping_first_token();
    let attended = attention.over(rotated("attn_q", heads.queries), kv_cache);

    let residual = if config.norm_before_residual { normed_hidden } else { hidden };
    let x = residual + s.linear("attn_output", attended.flatten(), decoder.width);
    Ok(x + gated_mlp(s, decoder.norm(s, "ffn_norm", x), config.intermediate_size))
}

/// The logits of the model's whole vocabulary, so that a draft is sampled with the noise that the model will use.
fn expand_vocabulary<'g>(s: Scope<'g>, logits: Value<'g>, draft_index_of_token: &[f32]) -> Value<'g> {
    let table = s.constant(draft_index_of_token).reshape(&[1, draft_index_of_token.len()]);
    // The table has one row, which any index therefore looks up.
    let indices = look_up(top_k(logits.slice(0..1), 1), table);
    logits.concat(s.constant(&[NEVER])).gather(indices)
}

struct Config {
    decoder: Decoder,
    heads: Heads,
    intermediate_size: usize,
    /// The layers of the model whose outputs the drafter reads, counted from 0.
    target_layers: Vec<usize>,
    /// Whether those outputs are normalised together.
    norm_before_fc: bool,
    /// Whether they are normalised one by one.
    fc_norm: bool,
    /// Whether the residual stream begins with the normalised hidden state.
    norm_before_residual: bool,
    /// Whether the next draft token reads the hidden state after the final norm.
    norm_output: bool,
    draft_vocab_size: usize,
    /// If the vocabulary is reduced: each of the model's tokens' index in it, or `draft_vocab_size` if it has none.
    draft_index_of_token: Option<Vec<f32>>,
}

impl Config {
    fn read(source: &Source<'_>, target: &Decoder, vocab_size: usize) -> Result<Self> {
        let decoder = Decoder::read(source)?;
        ensure!(decoder.layers == 1, "it has {} layers; only one is supported", decoder.layers);
        let layer_types: Vec<&str> = source.get(("", &["layer_types"]))?.unwrap_or_default();
        ensure!(!layer_types.contains(&"sliding_attention"), "a sliding window in layer_types is not supported");
        check_made_for("a width", source.get(("target_hidden_size", &["target_hidden_size"]))?, target.width)?;
        match source.find("token_embd.weight") {
            Ok(table) => check_made_for("a vocabulary", Some(table.shape.axes()[0].min(vocab_size)), vocab_size)?,
            Err(_) => check_made_for("a width", Some(decoder.width), target.width)?,
        }
        let flag = |name: &str| Ok::<_, crate::Error>(source.get((name, &[name]))?.unwrap_or(false));
        let draft_tokens = read_draft_tokens(source)?;
        Ok(Self {
            heads: Heads::read(source, &decoder)?,
            intermediate_size: read_intermediate_size(source)?,
            target_layers: read_target_layers(source, target.layers)?,
            norm_before_fc: flag("norm_before_fc")?,
            fc_norm: flag("fc_norm")?,
            norm_before_residual: flag("norm_before_residual")?,
            norm_output: flag("norm_output")?,
            draft_vocab_size: draft_tokens.as_ref().map_or(vocab_size, Vec::len),
            draft_index_of_token: draft_tokens.map(|tokens| invert(&tokens, vocab_size)).transpose()?,
            decoder,
        })
    }
}

/// Most files name the layers whose inputs are read. ModelOpt's and SpecForge's `eagle_config` names outputs.
fn read_target_layers(source: &Source<'_>, layers: usize) -> Result<Vec<usize>> {
    let key: Key<'_> = ("target_layers", &["eagle_aux_hidden_state_layer_ids"]);
    let inputs: Vec<usize> = match source.get(key)? {
        Some(inputs) => inputs,
        None => match source.get(("", &["eagle_config.eagle_aux_hidden_state_layer_ids"]))? {
            Some(outputs) => return Ok(outputs),
            None => vec![2, layers / 2, layers.saturating_sub(3)],
        },
    };
    ensure!(!inputs.contains(&0), "{} names the input of layer 0, which is not offered", source.spelling(key));
    Ok(inputs.into_iter().map(|layer| layer - 1).collect())
}

/// The model's id of each token of a reduced vocabulary. A folder stores how far that id lies beyond the token's index.
fn read_draft_tokens(source: &Source<'_>) -> Result<Option<Vec<f32>>> {
    let Ok(weight) = source.find(DRAFT_VOCABULARY) else { return Ok(None) };
    let mut ids = vec![0.0; weight.shape.width()];
    weight.format.decode(&weight.bytes(source.checkpoint)?, &mut ids);
    if !source.is_gguf() {
        ids.iter_mut().enumerate().for_each(|(index, id)| *id += index as f32);
    }
    Ok(Some(ids))
}

fn invert(draft_tokens: &[f32], vocab_size: usize) -> Result<Vec<f32>> {
    let mut indices = vec![draft_tokens.len() as f32; vocab_size];
    for (index, &id) in draft_tokens.iter().enumerate() {
        let is_known = (0.0..vocab_size as f32).contains(&id);
        ensure!(is_known, "{DRAFT_VOCABULARY} has the token {id}, outside the vocabulary of {vocab_size}");
        indices[id as usize] = index as f32;
    }
    Ok(indices)
}

const NAMES: NameTable = &[
    ("fc", "fc"),
    ("fc_norm", "fc_norm"),
    ("enc.output_norm", "input_norm"),
    ("attn_norm_2", "hidden_norm"),
    (DRAFT_VOCABULARY, DRAFT_VOCABULARY),
];

pub(crate) fn names(checkpoint: &Checkpoint) -> Names {
    Names::of_decoder(checkpoint, &[LAYER_NAMES, NAMES])
}
