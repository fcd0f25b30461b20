//! Compresses each block of tokens into one row, as a softmax-weighted mean for each channel. A channel's terms are
//! summed from the oldest token to the newest.

#![allow(unsafe_code)]

use std::ops::Range;

use tensorweld_graph::{Segment, Type};

use crate::conv::{RecentRows, for_strips};
use crate::kernel::{Kernel, Launch};
use crate::math::{self, load_partial, store_partial};
use crate::shared::Grid;
use crate::simd::{LANES, Simd};

/// The number of channels in a task.
const STRIP: usize = 128;

pub(crate) struct BlockPooling<S> {
    s: S,
    /// The number of tokens in a block.
    block: usize,
    /// The number of consecutive blocks that one pooled row covers.
    parts: usize,
    width: usize,
}

/// One token's part in a pooled row, for a strip of channels.
struct Term<'a> {
    values: &'a [f32],
    scores: &'a [f32],
    /// What is added to the scores, which depends on the token's place in the block.
    bias: &'a [f32],
}

impl<S: Simd> BlockPooling<S> {
    pub fn new(s: S, operands: &[Type]) -> Self {
        let [block, parts, width] = operands[2].shape.padded();
        Self { s, block, parts, width }
    }

    /// Writes the mean of the terms' values, weighted by the softmax of their biased scores.
    fn mean<'a>(&self, terms: Range<usize>, term: &dyn Fn(usize) -> Term<'a>, y: &mut [f32]) {
        let s = self.s;
        s.enter(
            #[inline(always)]
            move || {
                for (at, y) in (0..).step_by(LANES).zip(y.chunks_mut(LANES)) {
                    let mut row_max = s.splat(f32::NEG_INFINITY);
                    let mut row_sum = s.splat(0.0);
                    let mut sum = s.splat(0.0);
                    for Term { scores, bias, .. } in terms.clone().map(term) {
                        let score = s.add(load_partial(s, &scores[at..], 0.0), load_partial(s, &bias[at..], 0.0));
                        row_max = s.max(row_max, score);
                    }
                    for Term { values, scores, bias } in terms.clone().map(term) {
                        let score = s.add(load_partial(s, &scores[at..], 0.0), load_partial(s, &bias[at..], 0.0));
                        let weight = math::exp(s, s.sub(score, row_max));
                        row_sum = s.add(row_sum, weight);
                        sum = s.mul_add(weight, load_partial(s, &values[at..], 0.0), sum);
                    }
                    store_partial(s, s.div(sum, row_sum), y);
                }
            },
        );
    }

    /// Pools a strip of channels for a whole segment, then keeps its last rows in the ring of `kept` rows.
    ///
    /// # Safety
    /// Nothing else may use these channels of `ring`, or of the segment's rows of `output`, meanwhile.
    unsafe fn pool(
        &self,
        segment: &Segment,
        strip: Range<usize>,
        inputs: &[&[f32]],
        &RecentRows { ref ring, kept }: &RecentRows<'_>,
        output: &Grid,
    ) {
        let Self { block, parts, width, .. } = *self;
        let window = parts * block;
        let columns = |nth: usize| nth * width + strip.start..nth * width + strip.end;
        let of_input = |operand: usize, row: usize, part: usize| &inputs[operand][columns(row * parts + part)];
        for (position, row) in segment.positions().zip(segment.tokens.clone()) {
            // SAFETY: the caller has the channels, and this is the only slice of `output`.
            let y = unsafe { output.cells(row, strip.clone()) };
            let term = |nth: usize| {
                let part = nth / block;
                let age = window - 1 - nth;
                let of_token = |operand: usize| match row - segment.tokens.start >= age {
                    true => of_input(operand, row - age, part),
                    // SAFETY: as above, for `ring`, which is not written meanwhile.
                    false => unsafe { ring.shared_cells((position - age) % kept, columns(operand * parts + part)) },
                };
                Term { values: of_token(0), scores: of_token(1), bias: of_input(2, nth % block, part) }
            };
            if (position + 1).is_multiple_of(block) {
                self.mean(window.saturating_sub(position + 1)..window, &term, y);
            } else {
                y.fill(0.0);
            }
        }
        for (position, row) in segment.positions().zip(segment.tokens.clone()).rev().take(window - 1 + segment.drafts) {
            for nth in 0..2 * parts {
                // SAFETY: as above.
                let to = unsafe { ring.cells(position % kept, columns(nth)) };
                to.copy_from_slice(of_input(nth / parts, row, nth % parts));
            }
        }
    }
}

impl<S: Simd> Kernel for BlockPooling<S> {
    fn describe(&self) -> String {
        format!("pooling in strips of {STRIP} channels")
    }

    fn run(&self, launch: Launch<'_, '_>) {
        let Launch { pool, batch, inputs, outputs, state, .. } = launch;
        let recent = state.expect("pooling has state");
        let output = Grid::new(outputs[0], self.width);
        for_strips(pool, batch, recent, self.width, STRIP, |segment, strip, ring| {
            // SAFETY: each call has a strip of its own, of one segment's ring and rows.
            unsafe { self.pool(segment, strip, inputs, ring, &output) };
        });
    }
}
