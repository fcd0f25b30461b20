//! Grouped-query attention over a paged cache.

use burn_tensor::activation::softmax;
use serde::{Deserialize, Serialize};
use tensorweld_graph::{Anchor, Call, Cost, DType, Node, Result, Rows, Shape, Type, Value, Workload};
use tensorweld_graph::{arity, ensure};

use super::token_axes;
use crate::dense::{store, tensor};

/// Causal softmax attention of `[heads, width]` queries, scaled by `1 / √width`, over a history from [`append`](crate::append).
///
/// Consecutive query heads share a key head. The result is `[heads, value width]`.
pub fn attend<'g>(queries: Value<'g>, history: Value<'g>) -> Value<'g> {
    attend_from(queries, history, false)
}

/// [`attend`], with the choice of [`Attend::skips_first`].
pub fn attend_from<'g>(queries: Value<'g>, history: Value<'g>, skips_first: bool) -> Value<'g> {
    let scale = (queries.shape().last() as f32).sqrt().recip();
    history.scope().anchor(Attend { scale, skips_first }, &[queries, history])
}

/// See [`attend`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Attend {
    /// Multiplies the scores before the softmax.
    pub scale: f32,
    /// Whether later tokens cannot see the first. A draft block's history begins with the second.
    #[serde(default)]
    pub skips_first: bool,
}

impl Attend {
    /// The name in dumps and registries.
    pub const NAME: &str = "attend";
}

impl Anchor for Attend {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn attributes(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let [queries, history] = arity(inputs)?;
        let ([heads, key_width], [_, kv_heads, width]) = (token_axes(queries, "queries")?, history.shape.padded());
        ensure!(history.dtype == DType::State && width > key_width, "{history} is no history for {queries}");
        ensure!(heads.is_multiple_of(kv_heads), "{heads} query heads cannot share {kv_heads} key heads evenly");
        Ok(Type::f32(Rows::Tokens, Shape::new(&[heads, width - key_width])?))
    }

    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let ([_, heads, _], history) = (inputs[0].ty.shape.padded(), inputs[1].ty.shape);
        Cost {
            macs: work.rows * work.context * (heads * history.last()) as u64,
            bytes: work.context * history.width() as u64 * work.cache_element_bytes,
        }
    }

    fn reference(&self, call: Call<'_, '_>) {
        let ([_, heads, key_width], [_, kv_heads, width]) =
            (call.types[0].shape.padded(), call.types[1].shape.padded());
        let queries = call.floats(0).chunks(heads * key_width);
        let outputs = call.output.chunks_mut(heads * (width - key_width));

        let (cache, mut rows) = (call.state.rows(), vec![0.0; call.segment.positions().end * kv_heads * width]);
        rows.chunks_mut(kv_heads * width).enumerate().for_each(|(position, row)| cache.read(position, row));

        for ((position, query), output) in call.segment.positions().zip(queries).zip(outputs) {
            let seen =
                tensor(&rows[..(position + 1) * kv_heads * width], [position + 1, kv_heads, width]).swap_dims(0, 1);
            let skipped = usize::from(self.skips_first).min(position);
            let seen = seen.narrow(1, skipped, position + 1 - skipped);
            let (keys, values) = (seen.clone().narrow(2, 0, key_width), seen.narrow(2, key_width, width - key_width));
            let scores = tensor(query, [kv_heads, heads / kv_heads, key_width]).matmul(keys.transpose());
            store(softmax(scores * self.scale, 2).matmul(values), output);
        }
    }
}
