//! The indexer of sparse attention: it scores every earlier token cheaply, and keeps the best.

use burn_tensor::activation::relu;
use serde::{Deserialize, Serialize};
use tensorweld_graph::{Anchor, Call, Cost, DType, Extent, Node, Result, Rows, Shape, State, Type, Value};
use tensorweld_graph::{Workload, arity, ensure};

use super::token_axes;
use super::top_k::ranking;
use crate::dense::{store, tensor};

/// The `k` rows of a history with the highest `Σⱼ weightsⱼ · max(0, queriesⱼ · key)`, in ascending order.
///
/// `queries` is `[heads, width]`, `weights` is `[heads]`, and `history` is from [`append_keys`](crate::append_keys). Ties
/// go to the earlier row. While there are fewer than `k`, the rest are [`ChooseKeys::NONE`].
pub fn choose_keys<'g>(queries: Value<'g>, weights: Value<'g>, history: Value<'g>, k: usize) -> Value<'g> {
    let extent = history.declaration().map_or(Extent::Whole, State::extent);
    history.scope().anchor(ChooseKeys { k, extent }, &[queries, weights, history])
}

/// See [`choose_keys`].
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct ChooseKeys {
    /// How many it keeps.
    pub k: usize,
    /// That of its history, which is no window.
    #[serde(default, skip_serializing_if = "Extent::is_whole")]
    pub extent: Extent,
}

impl ChooseKeys {
    /// The name in dumps and registries.
    pub const NAME: &str = "choose_keys";
    /// No row.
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
        let [queries, weights, history] = arity(inputs)?;
        let [heads, width] = token_axes(queries, "queries")?;
        ensure!(token_axes(weights, "weights")? == [heads], "{heads} heads do not match the weights {weights}");
        ensure!(history.dtype == DType::State && history.width() == width, "{history} is no history for {queries}");
        self.extent.check()?;
        ensure!(!self.extent.is_window(), "keys cannot be chosen from a window");
        Ok(Type { rows: Rows::Tokens, shape: Shape::new(&[self.k])?, dtype: DType::U32 })
    }

    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let scored = Some(work.context / self.extent.block() as u64).filter(|&rows| rows > self.k as u64).unwrap_or(0);
        let (queries, key) = (inputs[0].ty.width() as u64, inputs[2].ty.width() as u64);
        Cost { macs: work.rows * scored * queries, bytes: scored * key * work.cache_element_bytes }
    }

    fn reference(&self, call: Call<'_, '_>) {
        let ([_, heads, width], positions) = (call.types[0].shape.padded(), call.segment.positions());
        let tokens = call.floats(0).chunks(heads * width).zip(call.floats(1).chunks(heads));
        let (cache, mut keys) = (call.state.rows(), vec![0.0; self.extent.rows(positions.end - 1).end * width]);
        keys.chunks_mut(width).enumerate().for_each(|(row, key)| cache.read(self.extent.position(row), key));

        for ((position, (queries, weights)), output) in positions.zip(tokens).zip(call.output.chunks_mut(self.k)) {
            let mut scores = vec![0.0; self.extent.rows(position).end];
            if !scores.is_empty() {
                let seen = tensor(&keys[..scores.len() * width], [scores.len(), width]);
                let affinities = relu(tensor(queries, [heads, width]).matmul(seen.transpose()));
                store(tensor(weights, [1, heads]).matmul(affinities), &mut scores);
            }
            let mut chosen = ranking(&scores);
            chosen.resize(self.k, Self::NONE);
            chosen.sort();
            output.copy_from_slice(bytemuck::cast_slice(&chosen));
        }
    }
}
