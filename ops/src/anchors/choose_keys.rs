//! The top-k selection of sparse attention, as in DeepSeek's lightning indexer: it scores every earlier token cheaply,
//! and keeps the best.

use burn_tensor::activation::relu;
use serde::{Deserialize, Serialize};
use tensorweld_graph::{Anchor, Call, Cost, DType, Extent, Node, Result, Rows, Shape, Type, Value};
use tensorweld_graph::{Workload, arity, ensure};

use super::operands::token_axes;
use super::top_k::ranking;
use crate::dense::{store, tensor};

/// The indices of the `k` rows of a key cache with the highest score `Σⱼ weightsⱼ · max(0, queriesⱼ · key)`, in
/// ascending order.
///
/// `queries` is `[heads, head_dim]`, `weights` is `[heads]`, and `key_cache` comes from
/// [`append_keys`](crate::append_keys). Ties go to the earlier row. While the cache has fewer than `k` rows, the
/// remaining indices are `u32::MAX`.
pub fn choose_keys<'g>(queries: Value<'g>, weights: Value<'g>, key_cache: Value<'g>, k: usize) -> Value<'g> {
    key_cache.scope().anchor(ChooseKeys { k, extent: key_cache.extent() }, &[queries, weights, key_cache])
}

/// The anchor of [`choose_keys`].
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct ChooseKeys {
    /// The number of rows that are chosen.
    pub k: usize,
    /// Which tokens the key cache has rows for. It cannot be a sliding window.
    #[serde(default, skip_serializing_if = "Extent::is_whole")]
    pub extent: Extent,
}

impl ChooseKeys {
    /// The op's name in dumps and registries.
    pub const NAME: &str = "choose_keys";
    /// The index that pads a token's list while the cache has fewer than `k` rows.
    pub const NONE: u32 = u32::MAX;
}

impl Anchor for ChooseKeys {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn attributes(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let [queries, weights, key_cache] = arity(inputs)?;
        let [heads, width] = token_axes(queries, "queries")?;
        ensure!(token_axes(weights, "weights")? == [heads], "{heads} heads do not match the weights {weights}");
        ensure!(
            key_cache.dtype == DType::State && key_cache.width() == width,
            "{key_cache} is no key cache for {queries}"
        );
        self.extent.check()?;
        ensure!(!self.extent.is_window(), "keys cannot be chosen from a window");
        Ok(Type { rows: Rows::Tokens, shape: Shape::new(&[self.k])?, dtype: DType::U32 })
    }

    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let cached_rows = work.context / self.extent.block() as u64;
        // While all rows are chosen, none needs a score.
        let scored_rows = if cached_rows > self.k as u64 { cached_rows } else { 0 };
        let query_elements = inputs[0].ty.width() as u64;
        let key_bytes = inputs[2].ty.width() as u64 * work.cache_element_bytes;
        Cost { macs: work.rows * scored_rows * query_elements, bytes: scored_rows * key_bytes }
    }

    fn reference(&self, call: Call<'_, '_>) {
        let [_, heads, head_dim] = call.types[0].shape.padded();
        let positions = call.segment.positions();
        let tokens = call.floats(0).chunks(heads * head_dim).zip(call.floats(1).chunks(heads));
        let cache = call.state.rows();
        let mut keys = vec![0.0; self.extent.rows(positions.end - 1).end * head_dim];
        for (row, key) in keys.chunks_mut(head_dim).enumerate() {
            cache.read(self.extent.position(row), key);
        }

        for ((position, (queries, weights)), output) in positions.zip(tokens).zip(call.output.chunks_mut(self.k)) {
            let mut scores = vec![0.0; self.extent.rows(position).end];
            if !scores.is_empty() {
                let visible_keys = tensor(&keys[..scores.len() * head_dim], [scores.len(), head_dim]);
                let head_scores = relu(tensor(queries, [heads, head_dim]).matmul(visible_keys.transpose()));
                store(tensor(weights, [1, heads]).matmul(head_scores), &mut scores);
            }
            let mut chosen = ranking(&scores);
            chosen.resize(self.k, Self::NONE);
            chosen.sort();
            output.copy_from_slice(bytemuck::cast_slice(&chosen));
        }
    }
}
