//! Multi-token prediction: one more layer, which guesses the token after next from a token and the trunk's last vector.

use tensorweld_graph::{Scope, Value};
use tensorweld_ops::{Layers, previous, select_rows};

use crate::Result;
use crate::decoder::Decoder;
use crate::family::DRAFT_LOGITS;

/// Adds the block after the trunk, whose normalised vector for each token is `hidden`.
///
/// `layer` takes the outermost scope, the block's scope and its input.
pub(crate) fn draft_block<'g>(
    root: Scope<'g>,
    decoder: &Decoder,
    hidden: Value<'g>,
    norm: impl Fn(Scope<'g>, &str, Value<'g>) -> Value<'g>,
    layer: impl Fn(Scope<'g>, Scope<'g>, Value<'g>) -> Result<Value<'g>>,
) -> Result<()> {
    draft_block_over(root, decoder, hidden, &norm, layer, |root, nextn, x| [last_norm(root, nextn, &norm, x); 2])
}

/// The block's own last norm, or else the trunk's.
pub(crate) fn last_norm<'g>(
    root: Scope<'g>,
    nextn: Scope<'g>,
    norm: impl Fn(Scope<'g>, &str, Value<'g>) -> Value<'g>,
    x: Value<'g>,
) -> Value<'g> {
    if nextn.has("shared_head_norm.weight") { norm(nextn, "shared_head_norm", x) } else { norm(root, "output_norm", x) }
}

/// The same for any `carried` value of the trunk: `[width]`, or `[streams, width]` with one projection for all.
///
/// From the outermost scope, the scope `nextn` and the layer's result, `finish` gives what stands in for `carried` and
/// what the head reads. The layer is built twice. The trunk's steps need only what it appends to its cache, and drafting
/// steps run it whole.
pub(crate) fn draft_block_over<'g>(
    root: Scope<'g>,
    decoder: &Decoder,
    carried: Value<'g>,
    norm: impl Fn(Scope<'g>, &str, Value<'g>) -> Value<'g>,
    layer: impl Fn(Scope<'g>, Scope<'g>, Value<'g>) -> Result<Value<'g>>,
    finish: impl Fn(Scope<'g>, Scope<'g>, Value<'g>) -> [Value<'g>; 2],
) -> Result<()> {
    let (shape, width) = (carried.shape(), decoder.width);
    let streams = shape.padded()[1];
    let block = |root: Scope<'g>, carried: Option<Value<'g>>| -> Result<_> {
        let s = root.child(&format!("blk.{}", decoder.layers));
        let nextn = s.child("nextn");
        let has_own = nextn.has("embed_tokens.weight");
        let token = if has_own { decoder.look_up(nextn, "embed_tokens") } else { decoder.embedding(root) };
        // A drafting step has no vector yet. What it leaves here, it replaces below.
        let stand_in = || (1..streams).fold(token, |all, _| all.concat(token));
        let before = previous(nextn, carried.map_or_else(stand_in, Value::flatten)).reshape(shape.axes());
        let (token, before) = (norm(nextn, "enorm", token), norm(nextn, "hnorm", before).flatten());
        // Some folders hold the two halves of the projection apart.
        let of_token = nextn.has("e_proj.weight").then(|| nextn.linear("e_proj", token, width));
        let project = |at: usize| match (of_token, before.slice(at * width..(at + 1) * width)) {
            (Some(of_token), stream) => of_token + nextn.linear("h_proj", stream, width),
            (None, stream) => nextn.linear("eh_proj", token.concat(stream), width),
        };
        let x = (1..streams).fold(project(0), |all, at| all.concat(project(at)));
        Ok((nextn, layer(root, s, x.reshape(shape.axes()))?))
    };
    block(root, Some(carried))?;

    let root = root.drafting();
    let (nextn, x) = block(root, None)?;
    let [carried, hidden] = finish(root, nextn, x);
    previous(nextn, carried.flatten());
    let logits = if nextn.has("shared_head_head.weight") {
        nextn.linear("shared_head_head", select_rows(hidden), root.weight("token_embd").shape().axes()[0])
    } else {
        decoder.head(root, select_rows(hidden))
    };
    root.output(DRAFT_LOGITS, logits);
    Ok(())
}
