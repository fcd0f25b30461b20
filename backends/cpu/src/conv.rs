//! The causal convolution. Taps are summed from the oldest to the newest, with one FMA each.

#![allow(unsafe_code)]

use std::ops::Range;

use smallvec::SmallVec;
use tensorweld_graph::{Batch, Segment, Type};

use crate::kernel::{Kernel, Launch, SEGMENTS_PER_JOB};
use crate::math::{load_partial, store_partial};
use crate::pool::Pool;
use crate::shared::Grid;
use crate::simd::{LANES, Simd};
use tensorweld_reference::host::StateView;

/// The channels in a task. Its taps and latest rows stay in L1.
const STRIP: usize = 512;

pub(crate) struct Conv<S> {
    s: S,
    length: usize,
    spacing: usize,
    channels: usize,
}

impl<S: Simd> Conv<S> {
    pub fn new(s: S, spacing: usize, operands: &[Type]) -> Self {
        let [_, length, channels] = operands[1].shape.padded();
        Self { s, length, spacing, channels }
    }

    /// `y += taps ⊙ x`
    fn accumulate(&self, taps: &[f32], x: &[f32], y: &mut [f32]) {
        let s = self.s;
        s.enter(
            #[inline(always)]
            move || {
                let ((taps, taps_tail), (x, x_tail), (y, y_tail)) =
                    (taps.as_chunks::<LANES>(), x.as_chunks(), y.as_chunks_mut());
                for ((taps, x), y) in taps.iter().zip(x).zip(y) {
                    s.store(s.mul_add(s.load(taps), s.load(x), s.load(y)), y);
                }
                if !y_tail.is_empty() {
                    let sum = s.mul_add(
                        load_partial(s, taps_tail, 0.0),
                        load_partial(s, x_tail, 0.0),
                        load_partial(s, y_tail, 0.0),
                    );
                    store_partial(s, sum, y_tail);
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
        (ring, kept): (&Grid, usize),
        output: &Grid,
    ) {
        let row_of = |operand: usize, row: usize| &inputs[operand][row * self.channels..][strip.clone()];
        for (token, row) in segment.tokens.clone().enumerate() {
            // SAFETY: the caller has the columns, and this is the only slice of `output`.
            let y = unsafe { output.cells(row, strip.clone()) };
            y.fill(0.0);
            for (tap, age) in (0..self.length).rev().map(|nth| nth * self.spacing).enumerate() {
                let x = match token.checked_sub(age) {
                    Some(_) => row_of(0, row - age),
                    // SAFETY: as above, for `ring`. Before the sequence's start, its rows are still zero.
                    None => unsafe { ring.cells((segment.position + token + kept - age) % kept, strip.clone()) },
                };
                self.accumulate(row_of(1, tap), x, y);
            }
        }
        let needed = (self.length - 1) * self.spacing + segment.drafts;
        for (position, row) in segment.positions().zip(segment.tokens.clone()).rev().take(needed) {
            // SAFETY: as above.
            unsafe { ring.cells(position % kept, strip.clone()) }.copy_from_slice(row_of(0, row));
        }
    }
}

impl<S: Simd> Kernel for Conv<S> {
    fn describe(&self) -> String {
        format!("convolution in strips of {STRIP} channels")
    }

    fn run(&self, launch: Launch<'_, '_>) {
        let Launch { pool, batch, inputs, outputs, state, .. } = launch;
        let (history, output) = (state.expect("a convolution has state"), Grid::new(outputs[0], self.channels));
        for_strips(pool, batch, history, [self.channels, STRIP], |segment, strip, ring| {
            // SAFETY: each call has a strip of its own, of one segment's ring and rows.
            unsafe { self.filter(segment, strip, inputs, ring, &output) };
        });
    }
}

/// Calls `work` side by side for each `strip` of each segment's `channels`, with its ring of recent rows and their number.
pub(crate) fn for_strips(
    pool: &mut Pool,
    batch: &Batch,
    mut recent: StateView<'_>,
    [channels, strip]: [usize; 2],
    work: impl Fn(&Segment, Range<usize>, (&Grid, usize)) + Sync,
) {
    let (strips, width) = (channels.div_ceil(strip), recent.state.shape.width());
    for segments in batch.segments().chunks(SEGMENTS_PER_JOB) {
        let rings: SmallVec<[_; SEGMENTS_PER_JOB]> = (recent.slots_mut(segments))
            .map(|(segment, ring)| (segment, ring.len() / width, Grid::new(ring, width)))
            .collect();
        pool.run(rings.len() * strips, &|task, _| {
            let ((segment, kept, ring), first) = (&rings[task / strips], task % strips * strip);
            work(segment, first..channels.min(first + strip), (ring, *kept));
        });
    }
}
