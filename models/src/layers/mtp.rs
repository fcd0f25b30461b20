//! The multi-token prediction (MTP) head: one more layer, which drafts tokens for speculative decoding.
//!
//! From a token and the hidden state of the token before it, the head predicts the token after it. It is part of its
//! model's graph, and is built twice. The main entry point keeps its KV cache up to date, and leaves each token's
//! hidden state in a ring buffer. The draft entry point runs all of it on one token, taking the hidden state before
//! that token from the ring and leaving its own there for the next draft.

use tensorweld_graph::{Scope, Value};
use tensorweld_ops::{Layers, previous, select_rows};

use super::Decoder;
use crate::{NameTable, Result};

/// The name of the graph output that holds the logits of the draft entry point.
pub const DRAFT_LOGITS: &str = "draft_logits";

/// The usual safetensors names of an MTP head's tensors outside its decoder layer.
pub const MTP_NAMES: NameTable = &[
    ("nextn.enorm", "enorm"),
    ("nextn.hnorm", "hnorm"),
    ("nextn.eh_proj", "eh_proj"),
    ("nextn.e_proj", "e_proj"),
    ("nextn.h_proj", "h_proj"),
    ("nextn.shared_head_norm", "shared_head.norm"),
];

/// Adds an MTP head to the graph. A family calls this if [`Source::uses_mtp_head`](crate::Source::uses_mtp_head).
///
/// `root` is the outermost scope, and `hidden` is every token's hidden state after the final norm. `layer` builds the
/// head's decoder layer from its scope and its input. It is called once for each entry point, so it must build its RoPE
/// itself, in [`Scope::root`].
pub fn mtp_head<'g>(
    root: Scope<'g>,
    decoder: &Decoder,
    hidden: Value<'g>,
    layer: impl Fn(Scope<'g>, Value<'g>) -> Result<Value<'g>>,
) -> Result<()> {
    let finish = |nextn, x| {
        let hidden = mtp_final_norm(nextn, decoder, x);
        MtpOutput { hidden, lm_head_input: hidden }
    };
    mtp_head_with(root, decoder, hidden, |s, name, x| decoder.norm(s, name, x), layer, finish)
}

/// The final norm of an MTP head whose own tensors are in the scope `nextn`. It uses the head's `shared_head_norm`, or
/// else the model's `output_norm`.
pub fn mtp_final_norm<'g>(nextn: Scope<'g>, decoder: &Decoder, x: Value<'g>) -> Value<'g> {
    if nextn.has("shared_head_norm.weight") {
        decoder.norm(nextn, "shared_head_norm", x)
    } else {
        decoder.norm(nextn.root(), "output_norm", x)
    }
}

/// What an MTP head makes of its layer's output.
#[derive(Clone, Copy)]
pub struct MtpOutput<'g> {
    /// The hidden state from which the next token is drafted, in the shape of the model's own.
    pub hidden: Value<'g>,
    /// `[hidden_size]`: what the LM head reads.
    pub lm_head_input: Value<'g>,
}

/// Like [`mtp_head`], for a family with its own norms or with several residual streams.
///
/// `hidden` is `[hidden_size]`, or `[streams, hidden_size]` with one projection for all streams. `norm` applies the
/// norm of a given name in a scope. `finish` takes the scope `nextn`, which has the head's own tensors, and the layer's
/// output.
pub fn mtp_head_with<'g>(
    root: Scope<'g>,
    decoder: &Decoder,
    hidden: Value<'g>,
    norm: impl Fn(Scope<'g>, &str, Value<'g>) -> Value<'g>,
    layer: impl Fn(Scope<'g>, Value<'g>) -> Result<Value<'g>>,
    finish: impl Fn(Scope<'g>, Value<'g>) -> MtpOutput<'g>,
) -> Result<()> {
    let shape = hidden.shape();
    let [_, streams, _] = shape.padded();
    let run_layer = |s: Scope<'g>, hidden: Option<Value<'g>>| {
        let nextn = s.child("nextn");
        let embedding = if nextn.has("embed_tokens.weight") {
            decoder.embed_tokens(nextn, "embed_tokens", decoder.width)
        } else {
            decoder.embedding(s.root())
        };
        // A draft token has no hidden state yet, so a placeholder of the same size is stored, and overwritten below.
        let placeholder = || (1..streams).fold(embedding, |all, _| all.concat(embedding));
        let previous_hidden = previous(nextn, hidden.map_or_else(placeholder, Value::flatten)).reshape(shape.axes());
        let embedding = norm(nextn, "enorm", embedding);
        let previous_hidden = norm(nextn, "hnorm", previous_hidden).flatten();
        let x = project_inputs(nextn, embedding, previous_hidden, streams, decoder.width);
        layer(s, x.reshape(shape.axes()))
    };
    let s = root.child(&format!("blk.{}", decoder.layers));
    run_layer(s, Some(hidden))?;

    let s = s.drafting();
    let x = run_layer(s, None)?;
    let nextn = s.child("nextn");
    let output = finish(nextn, x);
    previous(nextn, output.hidden.flatten());
    let rows = select_rows(output.lm_head_input);
    let logits = if nextn.has("shared_head_head.weight") {
        nextn.linear("shared_head_head", rows, s.root().weight("token_embd").shape().axes()[0])
    } else {
        decoder.head(s.root(), rows)
    };
    s.output(DRAFT_LOGITS, logits);
    Ok(())
}

/// `[streams · hidden_size]`: the projection of the token's embedding together with each stream of the flattened
/// `hidden`.
fn project_inputs<'g>(
    nextn: Scope<'g>,
    embedding: Value<'g>,
    hidden: Value<'g>,
    streams: usize,
    hidden_size: usize,
) -> Value<'g> {
    // Some folders store the two halves of `eh_proj` apart.
    let projected_embedding = nextn.has("e_proj.weight").then(|| nextn.linear("e_proj", embedding, hidden_size));
    let project = |index: usize| {
        let stream = hidden.slice(index * hidden_size..(index + 1) * hidden_size);
        match projected_embedding {
            Some(projected_embedding) => projected_embedding + nextn.linear("h_proj", stream, hidden_size),
            None => nextn.linear("eh_proj", embedding.concat(stream), hidden_size),
        }
    };
    (1..streams).fold(project(0), |all, index| all.concat(project(index)))
}
