//! The depthwise causal convolution in front of linear attention. Taps are summed from the oldest to the newest, with
//! one FMA each. A sequence's last rows are kept in its slot, in a ring that is indexed by position.

#![allow(unsafe_code)]

use std::ops::Range;

use smallvec::SmallVec;
use tensorweld_graph::{Batch, Segment, Type};
use tensorweld_reference::host::StateView;

use crate::kernel::{Kernel, Launch, SEGMENTS_PER_JOB};
use crate::math::{load_partial, store_partial};
use crate::pool::Pool;
use crate::shared::Grid;
use crate::simd::{LANES, Simd};

/// The number of channels in a task. Their taps and latest rows stay in L1.
const STRIP: usize = 512;

pub(crate) struct CausalConv<S> {
    s: S,
    kernel_size: usize,
    /// The dilation: the distance between taps, in tokens.
    spacing: usize,
    channels: usize,
}

impl<S: Simd> CausalConv<S> {
    pub fn new(s: S, spacing: usize, operands: &[Type]) -> Self {
        let [_, kernel_size, channels] = operands[1].shape.padded();
        Self { s, kernel_size, spacing, channels }
    }

    /// Computes `y += taps ⊙ x`.
    fn accumulate(&self, taps: &[f32], x: &[f32], y: &mut [f32]) {
        let s = self.s;
        s.enter(
            #[inline(always)]
            move || {
                let (taps, taps_rest) = taps.as_chunks::<LANES>();
                let (x, x_rest) = x.as_chunks();
                let (y, y_rest) = y.as_chunks_mut();
                for ((taps, x), y) in taps.iter().zip(x).zip(y) {
                    s.store(s.mul_add(s.load(taps), s.load(x), s.load(y)), y);
                }
                if !y_rest.is_empty() {
                    let sum = s.mul_add(
                        load_partial(s, taps_rest, 0.0),
                        load_partial(s, x_rest, 0.0),
                        load_partial(s, y_rest, 0.0),
                    );
                    store_partial(s, sum, y_rest);
                }
            },
        );
    }

    /// Filters a strip of channels for a whole segment, then keeps its last rows in the ring of `kept` rows.
    ///
    /// # Safety
    /// Nothing else may use these columns of `ring`, or of the segment's rows of `output`, meanwhile.
    unsafe fn filter(
        &self,
        segment: &Segment,
        strip: Range<usize>,
        inputs: &[&[f32]],
        &RecentRows { ref ring, kept }: &RecentRows<'_>,
        output: &Grid,
    ) {
        let row_of = |operand: usize, row: usize| &inputs[operand][row * self.channels..][strip.clone()];
        for (token, row) in segment.tokens.clone().enumerate() {
            // SAFETY: the caller has the columns, and this is the only slice of `output`.
            let y = unsafe { output.cells(row, strip.clone()) };
            y.fill(0.0);
            for (tap, age) in (0..self.kernel_size).rev().map(|nth| nth * self.spacing).enumerate() {
                let x = match token.checked_sub(age) {
                    Some(_) => row_of(0, row - age),
                    // SAFETY: as above, for `ring`. Before the sequence's start, its rows are still zero.
                    None => unsafe { ring.cells((segment.position + token + kept - age) % kept, strip.clone()) },
                };
                self.accumulate(row_of(1, tap), x, y);
            }
        }
        let needed = (self.kernel_size - 1) * self.spacing + segment.drafts;
        for (position, row) in segment.positions().zip(segment.tokens.clone()).rev().take(needed) {
            // SAFETY: as above.
            unsafe { ring.cells(position % kept, strip.clone()) }.copy_from_slice(row_of(0, row));
        }
    }
}

impl<S: Simd> Kernel for CausalConv<S> {
    fn describe(&self) -> String {
        format!("convolution in strips of {STRIP} channels")
    }

    fn run(&self, launch: Launch<'_, '_>) {
        let Launch { pool, batch, inputs, outputs, state, .. } = launch;
        let history = state.expect("a convolution has state");
        let output = Grid::new(outputs[0], self.channels);
        for_strips(pool, batch, history, self.channels, STRIP, |segment, strip, ring| {
            // SAFETY: each call has a strip of its own, of one segment's ring and rows.
            unsafe { self.filter(segment, strip, inputs, ring, &output) };
        });
    }
}

/// A sequence's most recent rows.
pub(crate) struct RecentRows<'a> {
    /// The row of a position is at `position % kept`.
    pub ring: Grid<'a>,
    pub kept: usize,
}

/// Calls `work(segment, channels, recent rows)` in parallel, for each run of `strip` channels of each segment.
pub(crate) fn for_strips(
    pool: &mut Pool,
    batch: &Batch,
    mut recent: StateView<'_>,
    channels: usize,
    strip: usize,
    work: impl Fn(&Segment, Range<usize>, &RecentRows<'_>) + Sync,
) {
    let strips = channels.div_ceil(strip);
    let width = recent.state.shape.width();
    for segments in batch.segments().chunks(SEGMENTS_PER_JOB) {
        let rings: SmallVec<[_; SEGMENTS_PER_JOB]> = (recent.slots_mut(segments))
            .map(|(segment, ring)| (segment, RecentRows { kept: ring.len() / width, ring: Grid::new(ring, width) }))
            .collect();
        pool.run(rings.len() * strips, &|task, _| {
            let (segment, ring) = &rings[task / strips];
            let first = task % strips * strip;
            work(segment, first..channels.min(first + strip), ring);
        });
    }
}
