//! Softmax attention over a cache: all of it, a window, or the rows that an indexer chose.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tensorweld_graph::{Anchor, Call, Cost, DType, Error, Extent, Node, Result, Rows, Segment, Shape, State, Type};
use tensorweld_graph::{Value, Workload, ensure};

use super::{is_default, token_axes};
use crate::dense::{store, tensor};

/// Causal softmax attention of `[heads, width]` queries, scaled by `1 / √width`, over a history from [`append`](crate::append).
///
/// Consecutive query heads share a key head. The result is `[heads, value width]`.
pub fn attend<'g>(queries: Value<'g>, history: Value<'g>) -> Value<'g> {
    Attend::for_width(queries.shape().last()).over(queries, history, None)
}

/// How a token attends. See [`attend`].
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Attend {
    /// Multiplies the scores before the softmax.
    pub scale: f32,
    /// Whether later tokens cannot see the first. Some draft blocks' histories begin with the second.
    pub skips_first: bool,
    /// For a history from [`append_latents`](crate::append_latents): how many leading elements of a latent are its value.
    /// Its key is as many trailing ones as a query has, so the two may overlap.
    #[serde(skip_serializing_if = "is_default")]
    pub value_width: Option<usize>,
    /// If each chosen index names a run of this many rows. The unfinished run at the end is then seen too.
    #[serde(skip_serializing_if = "is_default")]
    pub run: Option<usize>,
    /// Whether each head's result is followed by a [`TRAILER`](Self::TRAILER), so that it can be [merged](crate::merge).
    #[serde(skip_serializing_if = "is_default")]
    pub is_partial: bool,
    /// Whether a token also sees those after it in its step. Then its result depends on where steps end.
    #[serde(skip_serializing_if = "is_default")]
    pub sees_ahead: bool,
    /// A window, for a history that is kept whole.
    #[serde(skip_serializing_if = "is_default")]
    pub reach: Option<usize>,
    /// That of its history.
    #[serde(skip_serializing_if = "is_default")]
    pub extent: Extent,
}

impl Attend {
    /// The name in dumps and registries.
    pub const NAME: &str = "attend";
    /// The highest score, the sum of `exp(score − highest)`, and two zeros that keep heads aligned.
    pub const TRAILER: usize = 4;
    /// The highest score of a token that sees nothing, whose result is zero. Some GPUs take every value to be finite.
    pub const NO_SCORE: f32 = -1e30;

    /// With the usual scale for heads of this width.
    pub fn for_width(width: usize) -> Self {
        Self { scale: (width as f32).sqrt().recip(), ..Self::default() }
    }

    /// Attends to a history or, if it holds latents, to the rows that [`choose_keys`](crate::choose_keys) gave.
    pub fn over<'g>(self, queries: Value<'g>, history: Value<'g>, chosen: Option<Value<'g>>) -> Value<'g> {
        let operands: Vec<Value<'g>> = [queries, history].into_iter().chain(chosen).collect();
        let extent = history.declaration().map_or(Extent::Whole, State::extent);
        history.scope().anchor(Self { extent, ..self }, &operands)
    }

    /// How many tokens it sees up to its own, if that is limited.
    pub fn window(&self) -> Option<usize> {
        if let Extent::Window(tokens) = self.extent { Some(tokens) } else { self.reach }
    }

    /// The rows that a segment's token at `position` may see.
    pub fn visible(&self, segment: &Segment, position: usize) -> Range<usize> {
        let rows = self.window().map_or(self.extent, Extent::Window).rows(position);
        let end = if self.sees_ahead { segment.positions().end } else { rows.end };
        rows.start.max(usize::from(self.skips_first && rows.end > 1))..end
    }

    /// The rows that it does see, given its list if it has one.
    pub fn attended_rows<'a>(&self, segment: &Segment, position: usize, list: Option<&'a [u32]>) -> AttendedRows<'a> {
        let (visible, run) = (self.visible(segment, position), self.run.unwrap_or(1));
        let Some(list) = list else { return AttendedRows { list: &[], run, rest: visible } };
        let runs = visible.end / run;
        AttendedRows { list: &list[..list.len().min(runs)], run, rest: runs * run..visible.end }
    }

    /// The most rows that a token sees up to its own, with a list of this length.
    pub fn most_seen(&self, listed: Option<usize>) -> Option<usize> {
        listed.map(|listed| (listed + 1) * self.run.unwrap_or(1) - 1).or(self.window())
    }

    /// The width of a key and of a value, for operands that passed the type rule.
    pub fn widths(&self, queries: Type, history: Type) -> [usize; 2] {
        [queries.shape.last(), self.value_width.unwrap_or_else(|| history.shape.last() - queries.shape.last())]
    }

    /// What follows each head's result.
    pub fn trailer(&self) -> usize {
        if self.is_partial { Self::TRAILER } else { 0 }
    }
}

/// The rows that one token attends to: the runs that it chose, and then a range.
#[derive(Debug, Clone)]
pub struct AttendedRows<'a> {
    list: &'a [u32],
    run: usize,
    rest: Range<usize>,
}

impl AttendedRows<'_> {
    /// How many there are.
    pub fn count(&self) -> usize {
        self.list.len() * self.run + self.rest.len()
    }

    /// The `nth` of them. An index past the last run means the last.
    pub fn row(&self, nth: usize) -> usize {
        match self.list.get(nth / self.run) {
            Some(&chosen) => (chosen as usize * self.run).min(self.rest.start - self.run) + nth % self.run,
            None => self.rest.start + nth - self.list.len() * self.run,
        }
    }
}

impl Anchor for Attend {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn attributes(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let ([queries, history] | [queries, history, _]) = *inputs else {
            return Err(Error(format!("expected 2 or 3 operands, found {}", inputs.len())));
        };
        let ([heads, key_width], [_, kv_heads, width]) = (token_axes(queries, "queries")?, history.shape.padded());
        let fits = self.value_width.map_or(key_width < width, |value_width| key_width.max(value_width) <= width);
        ensure!(history.dtype == DType::State && fits, "{history} is no history for {queries}");
        ensure!(heads.is_multiple_of(kv_heads), "{heads} query heads cannot share {kv_heads} key heads evenly");
        self.extent.check()?;
        Extent::Blocks(self.run.unwrap_or(1)).check()?;
        Extent::Window(self.reach.unwrap_or(1)).check()?;
        let is_plain = !self.sees_ahead && self.reach.is_none();
        ensure!(is_plain || self.value_width.is_none(), "attention to latents is causal, and has its history's extent");
        let is_gathered = inputs.len() == 3 || self.extent.block() > 1;
        ensure!(self.value_width.is_some() || !is_gathered, "only latents can be chosen, or kept for blocks");
        if let Some(chosen) = inputs.get(2) {
            ensure!(chosen.dtype == DType::U32 && chosen.rows == Rows::Tokens, "rows must be chosen by indices");
            ensure!(!self.skips_first && !self.extent.is_window(), "a choice cannot be limited further");
        }
        Ok(Type::f32(Rows::Tokens, Shape::new(&[heads, self.widths(queries, history)[1] + self.trailer()])?))
    }

    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let ([_, heads, _], history) = (inputs[0].ty.shape.padded(), inputs[1].ty);
        let (rows, most) = (work.context / self.extent.block() as u64, inputs.get(2).map(|chosen| chosen.ty.width()));
        let seen = self.most_seen(most).map_or(rows, |most| rows.min(most as u64));
        let read = rows.min(if most.is_some() { work.rows * seen } else { seen + work.rows - 1 });
        Cost {
            macs: work.rows * seen * (heads * self.widths(inputs[0].ty, history).iter().sum::<usize>()) as u64,
            bytes: read * history.width() as u64 * work.cache_element_bytes,
        }
    }

    fn reference(&self, call: Call<'_, '_>) {
        let ([_, heads, _], [_, kv_heads, width]) = (call.types[0].shape.padded(), call.types[1].shape.padded());
        let [key_width, value_width] = self.widths(call.types[0], call.types[1]);
        let [key_start, value_start] = if self.value_width.is_some() { [width - key_width, 0] } else { [0, key_width] };
        let mut lists = call.types.get(2).map(|chosen| call.indices(2).chunks(chosen.width()));
        let tokens = call.segment.positions().zip(call.floats(0).chunks(heads * key_width));
        let (cache, result_width) = (call.state.rows(), value_width + self.trailer());

        let kept =
            self.extent.rows(call.segment.position).start..self.extent.rows(call.segment.positions().end - 1).end;
        let mut rows = vec![0.0; kept.len() * kv_heads * width];
        for (row, to) in kept.clone().zip(rows.chunks_mut(kv_heads * width)) {
            cache.read(self.extent.position(row), to);
        }

        for ((position, queries), output) in tokens.zip(call.output.chunks_mut(heads * result_width)) {
            let sight = self.attended_rows(call.segment, position, lists.as_mut().and_then(Iterator::next));
            let (mut values, mut peaks, mut masses) =
                (vec![0.0; heads * value_width], vec![Self::NO_SCORE; heads], vec![0.0; heads]);
            if sight.count() > 0 {
                let row = |nth| &rows[(sight.row(nth) - kept.start) * kv_heads * width..][..kv_heads * width];
                let seen = Vec::from_iter((0..sight.count()).map(row)).concat();
                let seen = tensor(&seen, [sight.count(), kv_heads, width]).swap_dims(0, 1);
                let keys = seen.clone().narrow(2, key_start, key_width).transpose();
                let scores = tensor(queries, [kv_heads, heads / kv_heads, key_width]).matmul(keys) * self.scale;
                let peak = scores.clone().max_dim(2);
                let weights = (scores - peak.clone()).exp();
                let mass = weights.clone().sum_dim(2);
                store((weights / mass.clone()).matmul(seen.narrow(2, value_start, value_width)), &mut values);
                store(peak, &mut peaks);
                store(mass, &mut masses);
            }
            for (head, (output, values)) in output.chunks_mut(result_width).zip(values.chunks(value_width)).enumerate()
            {
                output.copy_from_slice(&[values, &[peaks[head], masses[head], 0.0, 0.0][..self.trailer()]].concat());
            }
        }
    }
}
