//! The recurrence of linear attention, such as the gated delta rule, computed token by token.
//!
//! The columns of a head's state never mix, so it is stored and scanned as strips one vector wide, each of which stays
//! in L1. A sum over the key's elements runs as four interleaved chains, joined as `(0 + 1) + (2 + 3)`.
//!
//! Draft tokens run on a copy of the state, and their operands are logged in the slot. The sequence's next segment
//! first replays those that were accepted.

use std::ops::Range;

use smallvec::SmallVec;
use tensorweld_graph::{MAX_DRAFT_TOKENS, Segment, Type};
use tensorweld_ops::ScanShape;
use tensorweld_reference::host::log;

use crate::kernel::{Kernel, Launch, SEGMENTS_PER_JOB};
use crate::shared::{Grid, carve};
use crate::simd::{LANES, Lanes, Simd};

/// The number of interleaved partial sums over a key's elements.
const CHAINS: usize = 4;
/// The tokens that each strip takes in turn, so that their queries and keys stay in cache.
const TOKENS_PER_TURN: usize = 16;
const _: () = assert!(MAX_DRAFT_TOKENS < TOKENS_PER_TURN, "a segment with draft tokens takes one turn");

pub(crate) struct Scan<S> {
    s: S,
    shape: ScanShape,
    operands: Vec<Type>,
}

/// One token's operands for one strip of one head.
struct Token<'a> {
    query: &'a [[f32; CHAINS]],
    key: &'a [[f32; CHAINS]],
    value: &'a Lanes,
    /// One decay for the whole head, or one for each row of its state.
    decay: &'a [f32],
    beta: Option<f32>,
}

/// One segment's recurrent state, with a row for each head, and the log of its draft tokens.
struct SegmentState<'a> {
    segment: &'a Segment,
    value: Grid<'a, [Lanes; CHAINS]>,
    logged: &'a mut [f32],
}

impl<S: Simd> Scan<S> {
    /// Returns `None` for head dims that do not fill whole vectors.
    pub fn new(s: S, shape: ScanShape, operands: &[Type]) -> Option<Self> {
        let fits = shape.key_width.is_multiple_of(CHAINS) && shape.value_width.is_multiple_of(LANES);
        fits.then_some(Self { s, shape, operands: operands.to_vec() })
    }

    fn token<'a>(&self, inputs: &[&'a [f32]], row: usize, head: usize, column: usize) -> Token<'a> {
        let ScanShape { key_heads, key_width, heads, value_width, order, decays_by_row, has_beta } = self.shape;
        let at = row * heads + head;
        let key_at = row * key_heads + order.key_head(head, key_heads, heads);
        let like_key = |operand: usize| &inputs[operand][key_at * key_width..][..key_width];
        Token {
            query: like_key(0).as_chunks().0,
            key: like_key(1).as_chunks().0,
            value: &inputs[2].as_chunks().0[at * (value_width / LANES) + column],
            decay: if decays_by_row { like_key(3) } else { &inputs[3][at..=at] },
            beta: has_beta.then(|| inputs[4][at]),
        }
    }

    /// Takes some strips of one head through a segment.
    ///
    /// # Safety
    /// Nothing else may use these strips of the state, or of the segment's rows of `output`, meanwhile.
    #[allow(unsafe_code)]
    unsafe fn scan(
        &self,
        SegmentState { segment, value, logged }: &SegmentState<'_>,
        head: usize,
        columns: Range<usize>,
        inputs: &[&[f32]],
        output: &Grid<'_, Lanes>,
        mut scratch: &mut [f32],
    ) {
        let depth = self.shape.key_width / CHAINS;
        let committed = segment.committed();
        let copy = carve(&mut scratch, depth);
        let logged_inputs = log::operands(logged, &self.operands, inputs);
        // SAFETY: the caller has the strips.
        let strips = unsafe { value.cells(head, columns.start * depth..columns.end * depth) };
        // A segment of nothing but draft tokens takes one turn too.
        for first in (committed.start..committed.end.max(committed.start + 1)).step_by(TOKENS_PER_TURN) {
            for (column, strip) in columns.clone().zip(strips.chunks_mut(depth)) {
                let take = |strip: &mut _, row| {
                    // SAFETY: as above.
                    let output = unsafe { &mut output.cells(row * self.shape.heads + head, column..column + 1)[0] };
                    self.update(strip, &self.token(inputs, row, head, column), output);
                };
                for row in (0..segment.replay).filter(|_| first == committed.start) {
                    self.update(strip, &self.token(&logged_inputs, row, head, column), &mut [0.0; LANES]);
                }
                for row in (first..committed.end).take(TOKENS_PER_TURN) {
                    take(strip, row);
                }
                if segment.drafts > 0 {
                    copy.copy_from_slice(strip);
                    for row in committed.end..segment.tokens.end {
                        take(copy, row);
                    }
                }
            }
        }
    }

    fn update(&self, strip: &mut [[Lanes; CHAINS]], token: &Token<'_>, output: &mut Lanes) {
        match *token.decay {
            [decay] => self.advance(strip, token, std::iter::repeat([decay; CHAINS]), Some(decay), output),
            _ => self.advance(strip, token, token.decay.as_chunks().0.iter().copied(), None, output),
        }
    }

    /// Updates a strip of state with one token, and writes that token's output. A decay that is `common` to all rows is
    /// applied once to `key · state`, and not to each row.
    fn advance(
        &self,
        strip: &mut [[Lanes; CHAINS]],
        token: &Token<'_>,
        decays: impl Iterator<Item = [f32; CHAINS]> + Clone,
        common: Option<f32>,
        output: &mut Lanes,
    ) {
        let s = self.s;
        s.enter(
            #[inline(always)]
            move || {
                let mut update = s.load(token.value);
                if let Some(beta) = token.beta {
                    let mut recalled = [s.splat(0.0); CHAINS];
                    if common.is_some() {
                        for (rows, key) in strip.iter().zip(token.key) {
                            for chain in 0..CHAINS {
                                recalled[chain] = s.mul_add(s.load(&rows[chain]), s.splat(key[chain]), recalled[chain]);
                            }
                        }
                    } else {
                        for ((rows, key), decay) in strip.iter().zip(token.key).zip(decays.clone()) {
                            for chain in 0..CHAINS {
                                let key = s.mul(s.splat(key[chain]), s.splat(decay[chain]));
                                recalled[chain] = s.mul_add(s.load(&rows[chain]), key, recalled[chain]);
                            }
                        }
                    }
                    let recalled = s.mul(join(s, recalled), s.splat(common.unwrap_or(1.0)));
                    update = s.mul(s.sub(update, recalled), s.splat(beta));
                }

                let mut read = [s.splat(0.0); CHAINS];
                let next_strip = size_of_val(strip);
                for (((rows, key), query), decay) in strip.iter_mut().zip(token.key).zip(token.query).zip(decays) {
                    for chain in 0..CHAINS {
                        s.prefetch(rows[chain].as_ptr().cast::<u8>().wrapping_add(next_strip));
                        let kept = s.mul(s.load(&rows[chain]), s.splat(decay[chain]));
                        let row = s.mul_add(update, s.splat(key[chain]), kept);
                        s.store(row, &mut rows[chain]);
                        read[chain] = s.mul_add(row, s.splat(query[chain]), read[chain]);
                    }
                }
                s.store(join(s, read), output);
            },
        );
    }
}

#[inline(always)]
fn join<S: Simd>(s: S, [a, b, c, d]: [S::Floats; CHAINS]) -> S::Floats {
    s.add(s.add(a, b), s.add(c, d))
}

impl<S: Simd> Kernel for Scan<S> {
    fn describe(&self) -> String {
        format!("scan in strips of {LANES} columns")
    }

    fn scratch_words(&self) -> usize {
        self.shape.key_width * LANES
    }

    #[allow(unsafe_code)]
    fn run(&self, launch: Launch<'_, '_>) {
        let Launch { pool, batch, inputs, outputs, state, .. } = launch;
        let strips = self.shape.value_width / LANES;
        let depth = self.shape.key_width / CHAINS;
        let mut memory = state.expect("a scan has state");
        let output = Grid::new(outputs[0].as_chunks_mut().0, strips);
        // Heads are cut into parts only when the threads would otherwise have too few tasks to finish together.
        let per_task = (self.shape.heads * strips / (4 * pool.threads())).clamp(1, strips);
        let parts = strips.div_ceil(per_task);
        let words = memory.state.shape.width();

        for segments in batch.segments().chunks(SEGMENTS_PER_JOB) {
            let scans: SmallVec<[SegmentState; SEGMENTS_PER_JOB]> = (memory.slots_mut(segments))
                .map(|(segment, slot)| {
                    let (value, logged) = slot.split_at_mut(words);
                    SegmentState { segment, value: Grid::new(bytemuck::cast_slice_mut(value), strips * depth), logged }
                })
                .collect();
            pool.run_divisible(
                scans.len() * self.shape.heads * parts,
                scans.len() * self.shape.heads * strips,
                &|task, scratch| {
                    let head = task / parts;
                    let first = task % parts * per_task;
                    let scan = &scans[head / self.shape.heads];
                    let columns = first..strips.min(first + per_task);
                    // SAFETY: each task has strips of its own, of one head in one segment.
                    unsafe { self.scan(scan, head % self.shape.heads, columns, inputs, &output, scratch) };
                },
            );
            for scan in scans {
                log::keep(scan.logged, &self.operands, inputs, scan.segment);
            }
        }
    }
}
