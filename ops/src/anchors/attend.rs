//! Scaled dot-product attention over a paged KV cache: all of it, a sliding window, or the rows that an indexer chose.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tensorweld_graph::{Anchor, Call, Cost, DType, Error, Extent, Node, Result, Rows, Segment, Shape, Type};
use tensorweld_graph::{Value, Workload, ensure};

use super::operands::{is_default, token_axes};
use crate::dense::{store, tensor};

/// The attention anchor. Its operands are the queries, the KV cache and, for sparse attention, the chosen indices.
///
/// Models describe it through [`Attention`](crate::Attention).
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Attend {
    /// The factor that multiplies the scores before the softmax.
    pub scale: f32,
    /// Whether a sequence's first token is hidden from all later ones, as some MTP heads need.
    pub skips_first: bool,
    /// For a cache from [`append_latents`](crate::append_latents): the number of leading elements of a latent that are
    /// its value. Its key is as many trailing elements as a query has, so the two may overlap.
    #[serde(skip_serializing_if = "is_default")]
    pub value_width: Option<usize>,
    /// The number of consecutive rows that each chosen index stands for, if it is not one. The unfinished run at the
    /// end of the sequence is then attended to as well.
    #[serde(skip_serializing_if = "is_default")]
    pub run: Option<usize>,
    /// Whether each head's result is followed by a [`TRAILER`](Self::TRAILER), so that it can be
    /// [merged](crate::merge).
    #[serde(skip_serializing_if = "is_default")]
    pub is_partial: bool,
    /// Whether attention is bidirectional within a segment. A token's result then depends on where its segment ends.
    #[serde(skip_serializing_if = "is_default")]
    pub sees_ahead: bool,
    /// Whether a token of one of a segment's [`images`](Segment::images) also sees the later tokens of that image.
    #[serde(skip_serializing_if = "is_default")]
    pub sees_whole_images: bool,
    /// Whether a drafter reads its model's KV cache, which has no rows for draft tokens. A token then sees what the one
    /// that lies [`Segment::replay`] + 1 before it sees, or what the first token does if there is none so early.
    #[serde(skip_serializing_if = "is_default")]
    pub lags: bool,
    /// The size of a sliding window over a KV cache that keeps every token.
    #[serde(skip_serializing_if = "is_default")]
    pub reach: Option<usize>,
    /// Which tokens the KV cache has rows for.
    #[serde(skip_serializing_if = "is_default")]
    pub extent: Extent,
}

impl Attend {
    /// The op's name in dumps and registries.
    pub const NAME: &str = "attend";
    /// The number of floats after each head of a partial result: the softmax's row max, its row sum, and two zeros that
    /// keep the heads aligned.
    pub const TRAILER: usize = 4;
    /// The row max of a token that attends to nothing, whose result is zero. It is finite because some GPUs assume that
    /// every value is.
    pub const NO_SCORE: f32 = -1e30;

    /// Causal attention with the usual scale for heads of this size, `1 / √width`.
    pub fn for_width(width: usize) -> Self {
        Self { scale: (width as f32).sqrt().recip(), ..Self::default() }
    }

    /// Adds this anchor over a KV cache or, if `chosen` is given, over the latents that
    /// [`choose_keys`](crate::choose_keys) chose.
    pub fn over<'g>(self, queries: Value<'g>, kv_cache: Value<'g>, chosen: Option<Value<'g>>) -> Value<'g> {
        let operands: Vec<Value<'g>> = [queries, kv_cache].into_iter().chain(chosen).collect();

        kv_cache.scope().anchor(Self { extent: kv_cache.extent(), ..self }, &operands)
    }

    /// The size of the sliding window, which counts the token itself, if there is one.
    pub fn window(&self) -> Option<usize> {
        if let Extent::Window(tokens) = self.extent { Some(tokens) } else { self.reach }
    }

    /// Whether every token sees only itself and earlier ones.
    pub fn is_causal(&self) -> bool {
        !self.sees_ahead && !self.sees_whole_images
    }

    /// The position whose view of the cache a segment's token at `position` has.
    #[inline]
    fn viewpoint(&self, segment: &Segment, position: usize) -> usize {
        if self.lags { position.saturating_sub(segment.replay + 1) } else { position }
    }

    /// The rows of the cache that a segment's token at `position` may attend to.
    #[inline]
    pub fn visible(&self, segment: &Segment, position: usize) -> Range<usize> {
        let rows = self.window().map_or(self.extent, Extent::Window).rows(self.viewpoint(segment, position));
        let later_in_image = if self.sees_whole_images { segment.later_in_image(position) } else { 0 };
        let end = if self.sees_ahead { segment.positions().end } else { rows.end + later_in_image };
        rows.start.max(usize::from(self.skips_first && rows.end > 1))..end
    }

    /// The rows that a segment's token at `position` attends to. For sparse attention, `chosen` has the token's
    /// indices.
    pub fn attended_rows<'a>(&self, segment: &Segment, position: usize, chosen: Option<&'a [u32]>) -> AttendedRows<'a> {
        let visible = self.visible(segment, position);
        let run = self.run.unwrap_or(1);
        let Some(chosen) = chosen else { return AttendedRows { chosen: &[], run, rest: visible } };
        let complete_runs = visible.end / run;
        let chosen = &chosen[..chosen.len().min(complete_runs)];
        AttendedRows { chosen, run, rest: complete_runs * run..visible.end }
    }

    /// The maximum number of rows that a token attends to up to its own, if there is one. For sparse attention, `top_k`
    /// is the number of chosen indices.
    pub fn max_attended_rows(&self, top_k: Option<usize>) -> Option<usize> {
        top_k.map(|top_k| (top_k + 1) * self.run.unwrap_or(1) - 1).or(self.window())
    }

    /// The head dims `[key, value]`, for operands that passed the type rule.
    pub fn widths(&self, queries: Type, kv_cache: Type) -> [usize; 2] {
        [queries.shape.last(), self.value_width.unwrap_or_else(|| kv_cache.shape.last() - queries.shape.last())]
    }

    /// The number of floats that follow each head's result.
    pub fn trailer(&self) -> usize {
        if self.is_partial { Self::TRAILER } else { 0 }
    }
}

/// The rows that one token attends to: the runs that it chose, and then a range.
#[derive(Debug, Clone)]
pub struct AttendedRows<'a> {
    /// The indices of the chosen runs.
    chosen: &'a [u32],
    /// The number of rows in a run.
    run: usize,
    /// The rows that are attended to without having been chosen.
    rest: Range<usize>,
}

impl AttendedRows<'_> {
    /// The number of rows that the token attends to.
    pub fn count(&self) -> usize {
        self.chosen.len() * self.run + self.rest.len()
    }

    /// The index in the cache of the `nth` row that the token attends to. A chosen index past the last run means the
    /// last run.
    #[inline]
    pub fn row(&self, nth: usize) -> usize {
        match self.chosen.get(nth / self.run) {
            Some(&chosen) => (chosen as usize * self.run).min(self.rest.start - self.run) + nth % self.run,
            None => self.rest.start + nth - self.chosen.len() * self.run,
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
        let ([queries, kv_cache] | [queries, kv_cache, _]) = *inputs else {
            return Err(Error(format!("expected 2 or 3 operands, found {}", inputs.len())));
        };
        let [heads, key_width] = token_axes(queries, "queries")?;
        let [_, kv_heads, width] = kv_cache.shape.padded();
        let fits = self.value_width.map_or(key_width < width, |value_width| key_width.max(value_width) <= width);
        ensure!(kv_cache.dtype == DType::State && fits, "{kv_cache} is no KV cache for {queries}");
        ensure!(heads.is_multiple_of(kv_heads), "{heads} query heads cannot share {kv_heads} key heads evenly");
        self.extent.check()?;
        Extent::Blocks(self.run.unwrap_or(1)).check()?;
        Extent::Window(self.reach.unwrap_or(1)).check()?;
        let is_plain = self.is_causal() && !self.lags && self.reach.is_none();
        ensure!(is_plain || self.value_width.is_none(), "attention to latents is causal, and has its cache's extent");
        let is_gathered = inputs.len() == 3 || self.extent.block() > 1;
        ensure!(self.value_width.is_some() || !is_gathered, "only latents can be chosen, or kept for blocks");
        if let Some(chosen) = inputs.get(2) {
            ensure!(chosen.dtype == DType::U32 && chosen.rows == Rows::Tokens, "rows must be chosen by indices");
            ensure!(!self.skips_first && !self.extent.is_window(), "a choice cannot be limited further");
        }
        Ok(Type::f32(Rows::Tokens, Shape::new(&[heads, self.widths(queries, kv_cache)[1] + self.trailer()])?))
    }

    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let queries = inputs[0].ty;
        let kv_cache = inputs[1].ty;
        let top_k = inputs.get(2).map(|chosen| chosen.ty.width());
        let [_, heads, _] = queries.shape.padded();
        let [key_dim, value_dim] = self.widths(queries, kv_cache);
        let cached_rows = work.context / self.extent.block() as u64;
        let rows_per_token = self.max_attended_rows(top_k).map_or(cached_rows, |limit| cached_rows.min(limit as u64));
        // Each token may choose other rows, whereas the windows of consecutive tokens overlap.
        let rows_read = if top_k.is_some() { work.rows * rows_per_token } else { rows_per_token + work.rows - 1 };
        Cost {
            macs: work.rows * rows_per_token * (heads * (key_dim + value_dim)) as u64,
            bytes: rows_read.min(cached_rows) * kv_cache.width() as u64 * work.cache_element_bytes,
        }
    }

    fn reference(&self, call: Call<'_, '_>) {
        let [_, heads, _] = call.types[0].shape.padded();
        let [_, kv_heads, cached_head_dim] = call.types[1].shape.padded();
        let [key_dim, value_dim] = self.widths(call.types[0], call.types[1]);
        // A latent begins with its value and ends with its key. Any other head has its key first.
        let is_latent = self.value_width.is_some();
        let key_start = if is_latent { cached_head_dim - key_dim } else { 0 };
        let value_start = if is_latent { 0 } else { key_dim };
        let row_len = kv_heads * cached_head_dim;
        let output_head_dim = value_dim + self.trailer();
        let mut choices = call.types.get(2).map(|chosen| call.indices(2).chunks(chosen.width()));
        let tokens = call.segment.positions().zip(call.floats(0).chunks(heads * key_dim));

        // Read every row that some token of the segment can see.
        let first_row = self.extent.rows(self.viewpoint(call.segment, call.segment.position)).start;
        let end_row = self.extent.rows(call.segment.positions().end - 1).end;
        let cache = call.state.rows();
        let mut rows = vec![0.0; (end_row - first_row) * row_len];
        for (index, row) in (first_row..end_row).zip(rows.chunks_mut(row_len)) {
            cache.read(self.extent.position(index), row);
        }

        for ((position, queries), output) in tokens.zip(call.output.chunks_mut(heads * output_head_dim)) {
            let attended = self.attended_rows(call.segment, position, choices.as_mut().and_then(Iterator::next));
            let mut values = vec![0.0; heads * value_dim];
            let mut row_maxes = vec![Self::NO_SCORE; heads];
            let mut row_sums = vec![0.0; heads];
            if attended.count() > 0 {
                let row = |nth| &rows[(attended.row(nth) - first_row) * row_len..][..row_len];
                let gathered = Vec::from_iter((0..attended.count()).map(row)).concat();
                let gathered = tensor(&gathered, [attended.count(), kv_heads, cached_head_dim]).swap_dims(0, 1);
                let keys = gathered.clone().narrow(2, key_start, key_dim).transpose();
                let scores = tensor(queries, [kv_heads, heads / kv_heads, key_dim]).matmul(keys) * self.scale;
                let row_max = scores.clone().max_dim(2);
                let weights = (scores - row_max.clone()).exp();
                let row_sum = weights.clone().sum_dim(2);
                store((weights / row_sum.clone()).matmul(gathered.narrow(2, value_start, value_dim)), &mut values);
                store(row_max, &mut row_maxes);
                store(row_sum, &mut row_sums);
            }
            for (head, output) in output.chunks_mut(output_head_dim).enumerate() {
                let (result, trailer) = output.split_at_mut(value_dim);
                result.copy_from_slice(&values[head * value_dim..][..value_dim]);
                trailer.copy_from_slice(&[row_maxes[head], row_sums[head], 0.0, 0.0][..self.trailer()]);
            }
        }
    }
}
