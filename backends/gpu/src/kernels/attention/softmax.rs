//! The state of an online softmax, the merge of two such states, and the store of a result.

use cubecl::prelude::*;

use super::AttentionShape;
use crate::definition::Quad;
use crate::kernels::quads::quad;

/// The row max of no keys, which is below every score.
pub(super) const NO_SCORE: f32 = tensorweld_ops::Attend::NO_SCORE;

/// The statistics that normalise one query's attention to some keys.
#[derive(CubeType, Clone, Copy)]
pub(super) struct SoftmaxStats {
    /// The highest score.
    pub row_max: f32,
    /// The sum of `exp(score − row_max)`.
    pub row_sum: f32,
}

/// The statistics of two softmaxes together, and the factors that rescale the sums of each.
#[derive(CubeType)]
pub(super) struct Merged {
    pub total: SoftmaxStats,
    pub old_scale: f32,
    pub new_scale: f32,
}

#[cube]
impl SoftmaxStats {
    /// Merges the statistics of these keys with those of `later` ones.
    pub fn merge(&self, later: SoftmaxStats) -> Merged {
        let row_max = self.row_max.max(later.row_max);
        let old_scale = (self.row_max - row_max).exp();
        let new_scale = (later.row_max - row_max).exp();
        Merged {
            total: SoftmaxStats { row_max, row_sum: fma(later.row_sum, new_scale, self.row_sum * old_scale) },
            old_scale,
            new_scale,
        }
    }

    /// The factor that turns weighted sums of values into results. The row sum is at least one, unless no key was seen.
    pub fn inverse(&self) -> f32 {
        1.0 / self.row_sum.max(0.5)
    }
}

/// One query's attention to some keys, before it is normalised.
#[derive(CubeType, Clone, Copy)]
pub(super) struct OnlineSoftmax {
    pub stats: SoftmaxStats,
    /// One quad of the values, summed with the weights `exp(score − row_max)`.
    pub sums: Quad<f32>,
}

#[cube]
impl OnlineSoftmax {
    /// The softmax of no keys, in registers that can be assigned to.
    pub fn empty() -> OnlineSoftmax {
        let mut softmax =
            OnlineSoftmax { stats: SoftmaxStats { row_max: NO_SCORE, row_sum: 0.0f32 }, sums: Quad::new(0.0f32) };
        softmax.stats.row_sum = 0.0f32;
        softmax
    }

    /// Merges in the softmax of later keys.
    pub fn merge(&mut self, later: OnlineSoftmax) {
        let merged = self.stats.merge(later.stats);
        self.sums = fma(later.sums, Quad::new(merged.new_scale), self.sums * Quad::new(merged.old_scale));
        self.stats.row_max = merged.total.row_max;
        self.stats.row_sum = merged.total.row_sum;
    }

    /// The normalised result. Adding zero drops the sign of a zero, which masked keys can change.
    pub fn result(&self) -> Quad<f32> {
        fma(self.sums, Quad::new(self.stats.inverse()), Quad::new(0.0f32))
    }

    /// The *trailer* that follows the values in a partial result: the row max and the row sum.
    pub fn trailer(&self) -> Quad<f32> {
        quad::<f32>(self.stats.row_max, self.stats.row_sum, 0.0f32, 0.0f32)
    }

    /// Stores the `nth` quad of the result of the batch's query with this index. The unit with the first quad also
    /// stores any trailer.
    #[allow(clippy::collapsible_if, reason = "the outer one is settled at compile time")]
    pub fn store(&self, output: &mut Array<f32>, query: usize, nth: usize, #[comptime] attention: AttentionShape) {
        let width = comptime![attention.value_width];
        let trailer_width = comptime![attention.settings.trailer()];
        let first = query * comptime![width + trailer_width];
        let result = self.result();
        #[unroll]
        for lane in 0..4usize {
            if 4 * nth + lane < width {
                output[first + 4 * nth + lane] = result[lane];
            }
        }
        if comptime![trailer_width > 0] {
            if nth == 0 {
                let trailer = self.trailer();
                #[unroll]
                for lane in 0..trailer_width {
                    output[first + comptime![width + lane]] = trailer[lane];
                }
            }
        }
    }
}
