//! Anchors that only fetch rows: from a table by id, or from the step by request.

use serde::Deserialize;
use tensorweld_graph::{Anchor, Call, Cost, DType, Node, Result, Rows, Shape, Type, Value, Workload, arity, ensure};

/// The row of `table`, which is `[vocabulary, width]`, for each token id.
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
        ensure!(ids.dtype == DType::U32 && ids.width() == 1, "expected one id per row, found {ids}");
        let [_, width] = table.float_axes("the table")?;
        Ok(Type::f32(ids.rows, Shape::new(&[width])?))
    }

    fn reads_packed(&self, operand: usize) -> bool {
        operand == 1
    }

    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let row_bytes = inputs[1].op.weight().map_or(0, |table| table.format.row_bytes(table.shape.last()));
        Cost { macs: 0, bytes: work.rows * row_bytes as u64 }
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
