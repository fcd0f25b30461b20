//! The gated delta rule, token by token.
//!
//! The columns of a head's state never mix, so it is stored and scanned as strips one vector wide, each of which stays in
//! L1. A sum over the key's elements runs as four interleaved chains, joined as `(0 + 1) + (2 + 3)`.

use tensorweld_graph::Type;
use tensorweld_ops::HeadOrder;

use super::kernel::{Kernel, Launch};
use super::shared::Grid;
use super::simd::{LANES, Lanes, Simd};

const CHAINS: usize = 4;
/// The tokens that each strip takes in turn, so that their queries and keys stay in cache.
const TOKENS: usize = 16;

pub(super) struct Delta<S> {
    s: S,
    order: HeadOrder,
    key_heads: usize,
    heads: usize,
    key_width: usize,
    value_width: usize,
}

/// One token's operands for one strip of one head.
struct Token<'a> {
    query: &'a [[f32; CHAINS]],
    key: &'a [[f32; CHAINS]],
    value: &'a Lanes,
    decay: f32,
    beta: f32,
}

impl<S: Simd> Delta<S> {
    /// `None` for head widths that do not fill whole vectors.
    pub fn new(s: S, order: HeadOrder, operands: &[Type]) -> Option<Self> {
        let ([_, key_heads, _], [heads, key_width, value_width]) =
            (operands[1].shape.padded(), operands[5].shape.padded());
        let fits = key_width.is_multiple_of(CHAINS) && value_width.is_multiple_of(LANES);
        fits.then_some(Self { s, order, key_heads, heads, key_width, value_width })
    }

    fn update(&self, strip: &mut [[Lanes; CHAINS]], token: &Token<'_>, output: &mut Lanes) {
        let s = self.s;
        s.enter(
            #[inline(always)]
            move || {
                let mut recalled = [s.splat(0.0); CHAINS];
                for (rows, key) in strip.iter().zip(token.key) {
                    for chain in 0..CHAINS {
                        recalled[chain] = s.mul_add(s.load(&rows[chain]), s.splat(key[chain]), recalled[chain]);
                    }
                }
                let decay = s.splat(token.decay);
                let correction =
                    s.mul(s.sub(s.load(token.value), s.mul(join(s, recalled), decay)), s.splat(token.beta));

                let mut read = [s.splat(0.0); CHAINS];
                let next_strip = size_of_val(strip);
                for ((rows, key), query) in strip.iter_mut().zip(token.key).zip(token.query) {
                    for chain in 0..CHAINS {
                        s.prefetch(rows[chain].as_ptr().cast::<u8>().wrapping_add(next_strip));
                        let row = s.mul_add(correction, s.splat(key[chain]), s.mul(s.load(&rows[chain]), decay));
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

impl<S: Simd> Kernel for Delta<S> {
    fn describe(&self) -> String {
        format!("delta rule in strips of {LANES} columns")
    }

    #[allow(unsafe_code)]
    fn run(&self, launch: Launch<'_, '_>) {
        let Launch { pool, batch, inputs, outputs, state, .. } = launch;
        let &[queries, keys, values, decays, betas, _] = inputs else {
            unreachable!("the type rule takes six operands")
        };
        let (strips, depth) = (self.value_width / LANES, self.key_width / CHAINS);
        let (queries, keys, values) = (queries.as_chunks().0, keys.as_chunks().0, values.as_chunks().0);
        let (mut memory, output) = (state.expect("a scan has state"), Grid::new(outputs[0].as_chunks_mut().0, strips));

        for segment in batch.segments() {
            pool.for_chunks(memory.part_mut(segment.slot), strips * depth, |head, memory, _| {
                let key_head = self.order.key_head(head, self.key_heads, self.heads);
                for first in segment.tokens.clone().step_by(TOKENS) {
                    for (column, strip) in memory.chunks_mut(depth).enumerate() {
                        for row in (first..segment.tokens.end).take(TOKENS) {
                            let (at, key_at) = (row * self.heads + head, (row * self.key_heads + key_head) * depth);
                            let (query, key) = (&queries[key_at..][..depth], &keys[key_at..][..depth]);
                            let token = Token {
                                query,
                                key,
                                value: &values[at * strips + column],
                                decay: decays[at],
                                beta: betas[at],
                            };
                            // SAFETY: each head belongs to one task.
                            self.update(strip, &token, unsafe { &mut output.cells(at, column..column + 1)[0] });
                        }
                    }
                }
            });
        }
    }
}
