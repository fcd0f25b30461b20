//! What encoders have in common, whether their rows are tokens or patches: bidirectional attention, LayerNorm, and learnt
//! embeddings of positions and of token types.

use tensorweld_graph::{Input, Scope, Value};
use tensorweld_ops::{Attend, append, append_over, embed, layer_norm};

/// The width of the [`Input::Vectors`] whose first float is a token's type. The others keep rows aligned.
const TOKEN_TYPE_WIDTH: usize = 4;

/// Attention of every row of a sequence to every other. A sequence must therefore lie in one forward pass.
#[derive(Default)]
pub struct FullAttention<'g> {
    /// The factor of the scores, if it is not `1 / √head_dim`.
    scale: Option<f32>,
    /// The one KV cache, which the first layer declares and each later layer overwrites.
    kv_cache: Option<Value<'g>>,
}

impl<'g> FullAttention<'g> {
    /// Attention whose scores are multiplied by `scale`, and not by the usual `1 / √head_dim`.
    pub fn with_scale(scale: f32) -> Self {
        Self { scale: Some(scale), kv_cache: None }
    }

    /// One layer's attention, with its heads joined. The operands are `[heads, head_dim]`.
    pub fn apply(&mut self, s: Scope<'g>, [q, k, v]: [Value<'g>; 3]) -> Value<'g> {
        let kv_cache = match self.kv_cache {
            Some(kv_cache) => append_over(s, kv_cache, k, v),
            None => append(s, k, v),
        };
        self.kv_cache = Some(kv_cache);
        let usual = Attend::for_width(q.shape().last());
        Attend { sees_ahead: true, scale: self.scale.unwrap_or(usual.scale), ..usual }.over(q, kv_cache, None).flatten()
    }
}

/// LayerNorm of `x`, with the weight and the bias of `name`.
pub fn biased_norm<'g>(s: Scope<'g>, name: &str, x: Value<'g>, eps: f32) -> Value<'g> {
    layer_norm(x, s.weight(name), s.child(name).tensor("bias"), eps)
}

/// `[width]`: the row of each token's position in `table`, which is `[context, width]`.
pub fn embed_positions(table: Value<'_>) -> Value<'_> {
    embed(table.scope().input(Input::Positions), table)
}

/// `[width]`: the row of each token's type in `table`, which is `[types, width]`. The type is 1 in the second text of a
/// pair, if the tokenizer tells the two apart and the table has such a row, and otherwise 0.
pub fn embed_token_types(table: Value<'_>) -> Value<'_> {
    let width = table.shape().last();
    let row = |nth: usize| table.flatten().slice(nth * width..(nth + 1) * width);
    if table.shape().width() == width {
        return row(0);
    }
    let is_second = table.scope().input(Input::Vectors(TOKEN_TYPE_WIDTH)).slice(0..1);
    row(0) * (-is_second + 1.0) + row(1) * is_second
}
