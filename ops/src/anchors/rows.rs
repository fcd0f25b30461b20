//! Anchors that only fetch rows: from a table by id, or from elsewhere in the step.

use serde::{Deserialize, Serialize};
use tensorweld_graph::{Anchor, Call, Cost, DType, Node, Result, Rows, Shape, Type, Value, Workload, arity, ensure};

use super::token_axes;

/// The row of `table`, which is `[vocabulary, width]`, for each id. Several ids in a row give `[ids, width]`.
pub fn embed<'g>(tokens: Value<'g>, table: Value<'g>) -> Value<'g> {
    table.scope().anchor(Embed, &[tokens, table])
}

/// See [`embed`]. Ids must lie within the table.
#[derive(Debug, Deserialize)]
pub struct Embed;

impl Embed {
    /// The name in dumps and registries.
    pub const NAME: &str = "embed";
}

impl Anchor for Embed {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let [ids, table] = arity(inputs)?;
        ensure!(ids.dtype == DType::U32, "expected ids, found {ids}");
        let [_, width] = table.float_axes("the table")?;
        Ok(Type::f32(ids.rows, Shape::new(&[ids.width(), width][usize::from(ids.width() == 1)..])?))
    }

    fn reads_packed(&self, operand: usize) -> bool {
        operand == 1
    }

    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let row_bytes = inputs[1].op.weight().map_or(0, |table| table.format.row_bytes(table.shape.last()));
        Cost { macs: 0, bytes: work.rows * (inputs[0].ty.width() * row_bytes) as u64 }
    }

    fn reference(&self, call: Call<'_, '_>) {
        let (ids, table) = (call.indices(0), call.matrix(1));
        for (&id, row) in ids.iter().zip(call.output.chunks_mut(table.weight.shape.last())) {
            table.decode_rows(id as usize, row);
        }
    }
}

/// The same for a small table of whole numbers, which it gives as indices. An id past the table's end means its last row.
pub fn look_up<'g>(tokens: Value<'g>, table: Value<'g>) -> Value<'g> {
    table.scope().anchor(LookUp, &[tokens, table])
}

/// See [`look_up`].
#[derive(Debug, Deserialize)]
pub struct LookUp;

impl LookUp {
    /// The name in dumps and registries.
    pub const NAME: &str = "look_up";

    /// The rows of `width` indices for these ids.
    pub fn fill(ids: &[u32], table: &[f32], width: usize, indices: &mut [f32]) {
        for (&id, indices) in ids.iter().zip(indices.chunks_mut(width)) {
            let row = &table[(id as usize * width).min(table.len() - width)..];
            indices.iter_mut().zip(row).for_each(|(word, &index)| *word = f32::from_bits(index as u32));
        }
    }
}

impl Anchor for LookUp {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let rows = Embed.infer(inputs)?;
        ensure!(inputs[0].width() == 1, "expected one id per row, found {}", inputs[0]);
        ensure!(inputs[1].rows == Rows::Shared, "the table must be the same for every token");
        Ok(Type { dtype: DType::U32, ..rows })
    }

    fn reference(&self, call: Call<'_, '_>) {
        Self::fill(call.indices(0), call.floats(1), call.types[1].shape.last(), call.output);
    }
}

/// Keeps the rows of the tokens whose outputs were requested, so that only those reach the head.
pub fn select_rows(x: Value<'_>) -> Value<'_> {
    x.scope().anchor(SelectRows, &[x])
}

/// See [`select_rows`].
#[derive(Debug, Deserialize)]
pub struct SelectRows;

impl SelectRows {
    /// The name in dumps and registries.
    pub const NAME: &str = "select_rows";
}

impl Anchor for SelectRows {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let [x] = arity(inputs)?;
        ensure!(x.rows == Rows::Tokens && x.dtype == DType::F32, "expected a row of floats per token, found {x}");
        Ok(Type { rows: Rows::Outputs, ..x })
    }

    fn reference(&self, call: Call<'_, '_>) {
        let rows = call.floats(0);
        call.output.copy_from_slice(&rows[rows.len() - call.output.len()..]);
    }
}

/// Makes an output's row, `[run, width]`, of each `run` tokens' rows. Every segment requests an output for each run.
pub fn join_rows(x: Value<'_>, run: usize) -> Value<'_> {
    x.scope().anchor(JoinRows { run }, &[x])
}

/// See [`join_rows`].
#[derive(Debug, Serialize, Deserialize)]
pub struct JoinRows {
    /// The tokens of an output.
    pub run: usize,
}

impl JoinRows {
    /// The name in dumps and registries.
    pub const NAME: &str = "join_rows";
}

impl Anchor for JoinRows {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn attributes(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let rows = SelectRows.infer(inputs)?;
        rows.with_shape(&[self.run, rows.width()])
    }

    fn reference(&self, call: Call<'_, '_>) {
        SelectRows.reference(call);
    }
}

/// For each token, the row of the one that is `lag` before it in the same step, or zero if the step has none.
pub fn earlier_in_step(x: Value<'_>, lag: usize) -> Value<'_> {
    x.scope().anchor(Earlier { lag }, &[x])
}

/// See [`earlier_in_step`]. Its result depends on where steps begin, so it is only for blocks that are drafted whole.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Earlier {
    /// In tokens.
    pub lag: usize,
}

impl Earlier {
    /// The name in dumps and registries.
    pub const NAME: &str = "earlier";

    /// Fills one segment's rows of `width`.
    pub fn fill(&self, rows: &[f32], width: usize, result: &mut [f32]) {
        let (zeros, rest) = result.split_at_mut(self.lag.saturating_mul(width).min(rows.len()));
        zeros.fill(0.0);
        rest.copy_from_slice(&rows[..rest.len()]);
    }
}

impl Anchor for Earlier {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn attributes(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let [x] = arity(inputs)?;
        token_axes::<1>(x, "the signal").map(|_| x)
    }

    fn reference(&self, call: Call<'_, '_>) {
        self.fill(call.floats(0), call.types[0].width(), call.output);
    }
}
