//! Pools each block of tokens into one row, for a compressed cache.

use serde::Deserialize;
use tensorweld_graph::{Anchor, Call, Cost, Node, Result, Rows, Scope, Type, Value, Workload, arity, ensure};

use super::operands::{expect_state, token_axes};

/// Softmax pooling over blocks of tokens. A token that completes a block gets each channel's mean of `values` over the
/// block, weighted by the softmax of `scores + bias[index in the block]`. Other tokens get zero.
///
/// `values` and `scores` are `[parts, width]`, `bias` is `[block, parts, width]`, and the result is `[width]`. With
/// several parts, a row covers that many blocks: the earliest block gives its first part, the next its second, and so
/// on.
pub fn pool<'g>(s: Scope<'g>, values: Value<'g>, scores: Value<'g>, bias: Value<'g>) -> Value<'g> {
    let s = s.child("blocks");
    let [block, parts, width] = bias.shape().padded();
    s.anchor(Pool, &[values, scores, bias, s.recent((parts * block).max(2) - 1, &[2, parts, width])])
}

/// Mean pooling over blocks of `block` tokens, for `x` of `[width]`. It is [`pool`] with equal weights.
pub fn mean_pool<'g>(s: Scope<'g>, x: Value<'g>, block: usize) -> Value<'g> {
    let width = x.shape().width();
    let bias = s.constant(&vec![0.0; block]).reshape(&[block, 1, 1]) * s.constant(&vec![0.0; width]);
    pool(s, x.reshape(&[1, width]), x.reshape(&[1, width]) * 0.0, bias)
}

/// The anchor of [`pool`]. Its state is a ring buffer of the last tokens' values and scores.
#[derive(Debug, Deserialize)]
pub struct Pool;

impl Pool {
    /// The op's name in dumps and registries.
    pub const NAME: &str = "pool";
}

/// One token's contribution to a pooled row: a value and a biased score for each channel.
struct Term {
    values: Vec<f32>,
    scores: Vec<f32>,
}

impl Anchor for Pool {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let [values, scores, bias, recent] = arity(inputs)?;
        let [parts, width] = token_axes(values, "the values")?;
        let [_, bias_axes @ ..] = bias.float_axes::<3>("the bias")?;
        ensure!(scores == values, "the scores {scores} and the values {values} differ");
        ensure!(bias.rows == Rows::Shared && bias_axes == [parts, width], "{bias} is no bias for {values}");
        expect_state(recent, &[2, parts, width])?;
        values.with_shape(&[width])
    }

    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let row = inputs[0].ty.width() as u64;
        Cost { macs: work.rows * row, bytes: 4 * 4 * row }
    }

    fn reference(&self, call: Call<'_, '_>) {
        let bias = call.floats(2);
        let [block, parts, width] = call.types[2].shape.padded();
        let rows = call.floats(0).chunks(parts * width).zip(call.floats(1).chunks(parts * width));
        let tokens = call.segment.positions().zip(rows);
        let recent = call.state.rows();
        for ((position, (values, scores)), y) in tokens.zip(call.output.chunks_mut(width)) {
            recent.write(position, &[values, scores].concat());
            y.fill(0.0);
            if !(position + 1).is_multiple_of(block) {
                continue;
            }
            // What the `nth` of the covered tokens contributes, unless it would lie before the sequence's first.
            let term = |nth: usize| {
                let part = nth / block;
                let mut row = vec![0.0; 2 * parts * width];
                recent.read((position + 1 + nth).checked_sub(parts * block)?, &mut row);
                let scores = &row[(parts + part) * width..][..width];
                let biases = &bias[(nth % block * parts + part) * width..][..width];
                Some(Term {
                    values: row[part * width..][..width].to_vec(),
                    scores: scores.iter().zip(biases).map(|(score, bias)| score + bias).collect(),
                })
            };
            let terms: Vec<Term> = (0..parts * block).filter_map(term).collect();
            for (channel, y) in y.iter_mut().enumerate() {
                let max_score = terms.iter().map(|term| term.scores[channel]).fold(f32::NEG_INFINITY, f32::max);
                let weight = |term: &Term| (term.scores[channel] - max_score).exp();
                let weighted_sum: f32 = terms.iter().map(|term| weight(term) * term.values[channel]).sum();
                *y = weighted_sum / terms.iter().map(weight).sum::<f32>();
            }
        }
    }
}
