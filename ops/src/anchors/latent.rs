//! Latent attention: all heads read one cached row per token, which is the key and, in its first part, the value.

use burn_tensor::activation::softmax;
use serde::{Deserialize, Serialize};
use tensorweld_graph::{Anchor, Call, Cost, DType, Error, Node, Result, Rows, Shape, Type, Value, Workload, ensure};

use super::token_axes;
use crate::dense::{store, tensor};

/// Softmax attention of `[heads, width]` queries over a history from [`append_latents`](crate::append_latents).
///
/// It sees the positions that [`choose_keys`](crate::choose_keys) gave or, with none, all up to each token's own.
pub fn attend_latents<'g>(
    queries: Value<'g>,
    history: Value<'g>,
    chosen: Option<Value<'g>>,
    settings: AttendLatents,
) -> Value<'g> {
    let operands: Vec<Value<'g>> = [queries, history].into_iter().chain(chosen).collect();
    history.scope().anchor(settings, &operands)
}

/// See [`attend_latents`].
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct AttendLatents {
    /// Multiplies the scores before the softmax.
    pub scale: f32,
    /// How many leading elements of a latent are its value. The result is `[heads, value_width]`.
    pub value_width: usize,
    /// As [`Attend::skips_first`](crate::Attend::skips_first). There must then be no choice of keys.
    #[serde(default)]
    pub skips_first: bool,
}

impl AttendLatents {
    /// The name in dumps and registries.
    pub const NAME: &str = "attend_latents";
}

impl Anchor for AttendLatents {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn attributes(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let ([queries, history] | [queries, history, _]) = *inputs else {
            return Err(Error(format!("expected 2 or 3 operands, found {}", inputs.len())));
        };
        let [heads, width] = token_axes(queries, "queries")?;
        ensure!(history.dtype == DType::State && history.width() == width, "{history} is no history for {queries}");
        ensure!(self.value_width <= width, "latents of {width} have no value of {}", self.value_width);
        let lists = |chosen: &Type| chosen.dtype == DType::U32 && chosen.rows == Rows::Tokens;
        ensure!(inputs.get(2).is_none_or(lists), "the keys must be chosen by indices for each token");
        ensure!(!self.skips_first || inputs.len() == 2, "a choice of keys cannot also skip the first");
        Ok(Type::f32(Rows::Tokens, Shape::new(&[heads, self.value_width])?))
    }

    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let [_, heads, width] = inputs[0].ty.shape.padded();
        let seen = inputs.get(2).map_or(work.context, |chosen| work.context.min(chosen.ty.width() as u64));
        Cost {
            macs: work.rows * seen * (heads * (width + self.value_width)) as u64,
            bytes: work.context.min(work.rows * seen) * width as u64 * work.cache_element_bytes,
        }
    }

    fn reference(&self, call: Call<'_, '_>) {
        let [_, heads, width] = call.types[0].shape.padded();
        let mut lists = call.types.get(2).map(|chosen| call.indices(2).chunks(chosen.width()));
        let tokens = call.segment.positions().zip(call.floats(0).chunks(heads * width));
        let cache = call.state.rows();
        for ((position, queries), output) in tokens.zip(call.output.chunks_mut(heads * self.value_width)) {
            let seen: Vec<usize> = match lists.as_mut().and_then(Iterator::next) {
                Some(chosen) => chosen.iter().take(position + 1).map(|&at| position.min(at as usize)).collect(),
                None => (usize::from(self.skips_first).min(position)..=position).collect(),
            };
            let mut latents = vec![0.0; seen.len() * width];
            seen.iter().zip(latents.chunks_mut(width)).for_each(|(&at, latent)| cache.read(at, latent));

            let latents = tensor(&latents, [seen.len(), width]);
            let scores = tensor(queries, [heads, width]).matmul(latents.clone().transpose());
            store(softmax(scores * self.scale, 1).matmul(latents.narrow(1, 0, self.value_width)), output);
        }
    }
}
