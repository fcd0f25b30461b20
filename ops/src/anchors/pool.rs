//! Sums up each block of tokens in one row, for a cache of blocks.

use serde::Deserialize;
use tensorweld_graph::{Anchor, Call, Cost, Node, Result, Rows, Scope, Type, Value, Workload, arity, ensure};

use super::{expect_state, token_axes};

/// For a token that completes a block, each channel's mean of `values` over the block, weighted by the softmax of
/// `scores + bias[place in the block]`. For other tokens, zero.
///
/// `values` and `scores` are `[parts, width]`, `bias` is `[block, parts, width]` and the result is `[width]`. With
/// several parts a row covers as many blocks, of which the earliest gives its first part, and so on.
pub fn pool<'g>(s: Scope<'g>, values: Value<'g>, scores: Value<'g>, bias: Value<'g>) -> Value<'g> {
    let (s, [block, parts, width]) = (s.child("blocks"), bias.shape().padded());
    s.anchor(Pool, &[values, scores, bias, s.recent((parts * block).max(2) - 1, &[2, parts, width])])
}

/// The same with equal weights, for `x` of `[width]`.
pub fn mean_pool<'g>(s: Scope<'g>, x: Value<'g>, block: usize) -> Value<'g> {
    let width = x.shape().width();
    let bias = s.constant(&vec![0.0; block]).reshape(&[block, 1, 1]) * s.constant(&vec![0.0; width]);
    pool(s, x.reshape(&[1, width]), x.reshape(&[1, width]) * 0.0, bias)
}

/// See [`pool`]. Its state has the values and the scores of the last tokens.
#[derive(Debug, Deserialize)]
pub struct Pool;

impl Pool {
    /// The name in dumps and registries.
    pub const NAME: &str = "pool";
}

impl Anchor for Pool {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let [values, scores, bias, recent] = arity(inputs)?;
        let ([parts, width], [_, rest @ ..]) = (token_axes(values, "the values")?, bias.float_axes::<3>("the bias")?);
        ensure!(scores == values, "the scores {scores} and the values {values} differ");
        ensure!(bias.rows == Rows::Shared && rest == [parts, width], "{bias} is no bias for {values}");
        expect_state(recent, &[2, parts, width])?;
        values.with_shape(&[width])
    }

    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let row = inputs[0].ty.width() as u64;
        Cost { macs: work.rows * row, bytes: 4 * 4 * row }
    }

    fn reference(&self, call: Call<'_, '_>) {
        let (bias, [block, parts, width]) = (call.floats(2), call.types[2].shape.padded());
        let tokens = call.floats(0).chunks(parts * width).zip(call.floats(1).chunks(parts * width));
        let recent = call.state.rows();
        for ((position, (values, scores)), y) in call.segment.positions().zip(tokens).zip(call.output.chunks_mut(width))
        {
            recent.write(position, &[values, scores].concat());
            y.fill(0.0);
            if !(position + 1).is_multiple_of(block) {
                continue;
            }
            // Each token's values and scores for this row.
            let term = |nth: usize| {
                let (mut row, part) = (vec![0.0; 2 * parts * width], nth / block);
                recent.read((position + 1 + nth).checked_sub(parts * block)?, &mut row);
                let scores = row[(parts + part) * width..].iter().zip(&bias[(nth % block * parts + part) * width..]);
                Some((row[part * width..][..width].to_vec(), Vec::from_iter(scores.map(|(score, bias)| score + bias))))
            };
            let terms: Vec<_> = (0..parts * block).filter_map(term).collect();
            for (channel, y) in y.iter_mut().enumerate() {
                let peak = terms.iter().map(|(_, scores)| scores[channel]).fold(f32::NEG_INFINITY, f32::max);
                let weights = || terms.iter().map(|(_, scores)| (scores[channel] - peak).exp());
                let sum: f32 = weights().zip(&terms).map(|(weight, (values, _))| weight * values[channel]).sum();
                *y = sum / weights().sum::<f32>();
            }
        }
    }
}
