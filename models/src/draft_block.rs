//! Multi-token prediction: one more layer, which guesses the token after next from a token and the trunk's last vector.

use tensorweld_graph::{Scope, Value};
use tensorweld_ops::{Layers, previous, select_rows};

use crate::Result;
use crate::decoder::Decoder;
use crate::family::DRAFT_LOGITS;

/// Adds the block after the trunk, whose normalised vector for each token is `hidden`.
///
/// `layer` takes the outermost scope, the block's scope and its input. It is built twice. The trunk's steps need only
/// what it appends to its cache. Drafting steps run it whole, and its result stands in for the trunk's until that comes.
pub(crate) fn draft_block<'g>(
    root: Scope<'g>,
    decoder: &Decoder,
    hidden: Value<'g>,
    norm: impl Fn(Scope<'g>, &str, Value<'g>) -> Value<'g>,
    layer: impl Fn(Scope<'g>, Scope<'g>, Value<'g>) -> Result<Value<'g>>,
) -> Result<()> {
    let block = |root: Scope<'g>, hidden: Option<Value<'g>>| -> Result<_> {
        let s = root.child(&format!("blk.{}", decoder.layers));
        let nextn = s.child("nextn");
        let has_own = nextn.has("embed_tokens.weight");
        let token = if has_own { decoder.look_up(nextn, "embed_tokens") } else { decoder.embedding(root) };
        // A drafting step has no vector yet. What it leaves here, it replaces below.
        let before = previous(nextn, hidden.unwrap_or(token));
        let joined = norm(nextn, "enorm", token).concat(norm(nextn, "hnorm", before));
        Ok((nextn, layer(root, s, nextn.linear("eh_proj", joined, decoder.width))?))
    };
    block(root, Some(hidden))?;

    let root = root.drafting();
    let (nextn, x) = block(root, None)?;
    let hidden = norm(nextn, "shared_head_norm", x);
    previous(nextn, hidden);
    let logits = if nextn.has("shared_head_head.weight") {
        nextn.linear("shared_head_head", select_rows(hidden), root.weight("token_embd").shape().axes()[0])
    } else {
        decoder.head(root, select_rows(hidden))
    };
    root.output(DRAFT_LOGITS, logits);
    Ok(())
}
