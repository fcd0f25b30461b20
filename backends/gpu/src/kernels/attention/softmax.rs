//! Folds the softmaxes of some keys each into one, and stores its result.

use cubecl::prelude::*;

use super::Attention;
use crate::definition::Quad;
use crate::kernels::quads::quad;

/// Below every score.
pub(super) const NO_SCORE: f32 = tensorweld_ops::Attend::NO_SCORE;

/// What normalises one query's attention to some keys.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Summary {
    /// The highest score.
    pub max: f32,
    /// The sum of `exp(score − max)`.
    pub sum: f32,
}

/// The summary of two softmaxes, and what the sums of each are multiplied by.
#[derive(CubeType)]
pub(super) struct Merge {
    pub total: Summary,
    pub old_share: f32,
    pub new_share: f32,
}

#[cube]
impl Summary {
    pub fn merge(&self, later: Summary) -> Merge {
        let max = self.max.max(later.max);
        let old_share = (self.max - max).exp();
        let new_share = (later.max - max).exp();
        Merge { total: Summary { max, sum: fma(later.sum, new_share, self.sum * old_share) }, old_share, new_share }
    }

    /// What turns sums of values into results. The sum is at least one, unless nothing was seen.
    pub fn inverse(&self) -> f32 {
        1.0 / self.sum.max(0.5)
    }
}

/// One query's attention to some keys, before it is normalised.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Softmax {
    pub summary: Summary,
    /// One quad of the values, summed with the weights `exp(score − max)`.
    pub sums: Quad<f32>,
}

#[cube]
impl Softmax {
    /// Of no keys. It can be assigned to.
    pub fn empty() -> Softmax {
        let mut softmax = Softmax { summary: Summary { max: NO_SCORE, sum: 0.0f32 }, sums: Quad::new(0.0f32) };
        softmax.summary.sum = 0.0f32;
        softmax
    }

    /// Adds later keys.
    pub fn fold(&mut self, later: Softmax) {
        let merge = self.summary.merge(later.summary);
        self.sums = fma(later.sums, Quad::new(merge.new_share), self.sums * Quad::new(merge.old_share));
        self.summary.max = merge.total.max;
        self.summary.sum = merge.total.sum;
    }

    /// Adding zero drops the sign of a zero, which keys that are not seen can change.
    pub fn result(&self) -> Quad<f32> {
        fma(self.sums, Quad::new(self.summary.inverse()), Quad::new(0.0f32))
    }

    /// What follows the values in a partial result.
    pub fn trailer(&self) -> Quad<f32> {
        quad::<f32>(self.summary.max, self.summary.sum, 0.0f32, 0.0f32)
    }

    /// Stores it as the `nth` quad of the result for the step's query of this index, and with the first, any trailer.
    #[allow(clippy::collapsible_if, reason = "the outer one is settled at compile time")]
    pub fn store(&self, y: &mut Array<f32>, query: usize, nth: usize, #[comptime] attention: Attention) {
        let width = comptime![attention.value_width];
        let trailer_width = comptime![attention.settings.trailer()];
        let first = query * comptime![width + trailer_width];
        let result = self.result();
        #[unroll]
        for lane in 0..4usize {
            if 4 * nth + lane < width {
                y[first + 4 * nth + lane] = result[lane];
            }
        }
        if comptime![trailer_width > 0] {
            if nth == 0 {
                let trailer = self.trailer();
                #[unroll]
                for lane in 0..trailer_width {
                    y[first + comptime![width + lane]] = trailer[lane];
                }
            }
        }
    }
}
