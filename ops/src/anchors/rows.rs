//! Anchors that only fetch rows: from a table by id, or from other tokens of the batch.

use serde::{Deserialize, Serialize};
use tensorweld_graph::{Anchor, Call, Cost, DType, Node, Result, Rows, Shape, Type, Value, Workload, arity, ensure};

use super::operands::token_axes;

/// The embedding lookup: each id's row of `table`, which is `[vocab_size, width]`. A row of several ids gives `[ids,
/// width]`.
pub fn embed<'g>(tokens: Value<'g>, table: Value<'g>) -> Value<'g> {
    table.scope().anchor(Embed, &[tokens, table])
}

/// The anchor of [`embed`]. Every id must lie within the table.
#[derive(Debug, Deserialize)]
pub struct Embed;

impl Embed {
    /// The op's name in dumps and registries.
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
        let shape = if ids.width() == 1 { Shape::new(&[width]) } else { Shape::new(&[ids.width(), width]) };
        Ok(Type::f32(ids.rows, shape?))
    }

    fn reads_packed(&self, operand: usize) -> bool {
        operand == 1
    }

    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let row_bytes = inputs[1].op.weight().map_or(0, |table| table.format.row_bytes(table.shape.last()));
        Cost { macs: 0, bytes: work.rows * (inputs[0].ty.width() * row_bytes) as u64 }
    }

    fn reference(&self, call: Call<'_, '_>) {
        let ids = call.indices(0);
        let table = call.matrix(1);
        for (&id, row) in ids.iter().zip(call.output.chunks_mut(table.weight.shape.last())) {
            table.decode_rows(id as usize, row);
        }
    }
}

/// Each id's row of a small table of whole numbers, as indices, such as the experts that hash routing gives to a token.
/// An id past the table's end means its last row.
pub fn look_up<'g>(tokens: Value<'g>, table: Value<'g>) -> Value<'g> {
    table.scope().anchor(LookUp, &[tokens, table])
}

/// The anchor of [`look_up`].
#[derive(Debug, Deserialize)]
pub struct LookUp;

impl LookUp {
    /// The op's name in dumps and registries.
    pub const NAME: &str = "look_up";

    /// Writes each id's row of `table`, which has `width` numbers in a row, to `indices`. An index is held in a float's
    /// bits.
    pub fn fill(ids: &[u32], table: &[f32], width: usize, indices: &mut [f32]) {
        for (&id, indices) in ids.iter().zip(indices.chunks_mut(width)) {
            let row = &table[(id as usize * width).min(table.len() - width)..];
            for (word, &index) in indices.iter_mut().zip(row) {
                *word = f32::from_bits(index as u32);
            }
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

/// Keeps the rows of the tokens whose outputs were requested, so that the LM head runs only on those.
pub fn select_rows(x: Value<'_>) -> Value<'_> {
    x.scope().anchor(SelectRows, &[x])
}

/// The anchor of [`select_rows`].
#[derive(Debug, Deserialize)]
pub struct SelectRows;

impl SelectRows {
    /// The op's name in dumps and registries.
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

/// Joins the rows of every `run` consecutive tokens into one output row of `[run, width]`, as a vision tower's patch
/// merger does. Every segment must request one output for each run.
pub fn join_rows(x: Value<'_>, run: usize) -> Value<'_> {
    x.scope().anchor(JoinRows { run }, &[x])
}

/// The anchor of [`join_rows`].
#[derive(Debug, Serialize, Deserialize)]
pub struct JoinRows {
    /// The number of tokens that make one output row.
    pub run: usize,
}

impl JoinRows {
    /// The op's name in dumps and registries.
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

/// For each token, the row of the token that is `lag` before it in the same segment, or zero if the segment has none.
pub fn earlier_in_step(x: Value<'_>, lag: usize) -> Value<'_> {
    x.scope().anchor(Earlier { lag }, &[x])
}

/// The anchor of [`earlier_in_step`]. Its result depends on where segments begin, so it suits only a drafter that runs
/// a whole block of draft tokens in one forward pass.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Earlier {
    /// The distance to the earlier token, in tokens.
    pub lag: usize,
}

impl Earlier {
    /// The op's name in dumps and registries.
    pub const NAME: &str = "earlier";

    /// Computes one segment, whose `rows` have `width` floats each.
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
