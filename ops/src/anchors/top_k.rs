//! Top-k: the indices of a row's highest scores.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};
use tensorweld_graph::{Anchor, Call, DType, Result, Shape, Type, Value, arity, ensure};

/// The indices of the `k` highest of `scores`, best first. Ties go to the lower index.
pub fn top_k(scores: Value<'_>, k: usize) -> Value<'_> {
    scores.scope().anchor(TopK { k }, &[scores])
}

/// An integer key that sorts as the score does. Both zeros have the same key, and NaNs have a place in the order too.
#[inline]
pub fn score_order(score: f32) -> u32 {
    let bits = (score + 0.0).to_bits();
    if bits >> 31 == 0 { bits | 1 << 31 } else { !bits }
}

/// The indices of `scores`, best first.
pub(super) fn ranking(scores: &[f32]) -> Vec<u32> {
    let mut order: Vec<u32> = (0..scores.len() as u32).collect();
    // The sort is stable, which gives the tie rule.
    order.sort_by_key(|&index| Reverse(score_order(scores[index as usize])));
    order
}

/// The anchor of [`top_k`].
#[derive(Debug, Serialize, Deserialize)]
pub struct TopK {
    /// The number of indices in the result.
    pub k: usize,
}

impl TopK {
    /// The op's name in dumps and registries.
    pub const NAME: &str = "top_k";
}

impl Anchor for TopK {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn attributes(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let [scores] = arity(inputs)?;
        let [width] = scores.float_axes("the scores")?;
        ensure!(self.k <= width, "cannot pick {} of {width} scores", self.k);
        Ok(Type { shape: Shape::new(&[self.k])?, dtype: DType::U32, ..scores })
    }

    fn reference(&self, call: Call<'_, '_>) {
        for (scores, best) in call.floats(0).chunks(call.types[0].width()).zip(call.output.chunks_mut(self.k)) {
            for (word, index) in best.iter_mut().zip(ranking(scores)) {
                *word = f32::from_bits(index);
            }
        }
    }
}
