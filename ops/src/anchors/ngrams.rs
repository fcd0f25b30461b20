//! Embeds the last few tokens by their hashes, in a table that may be far larger than memory.

use serde::{Deserialize, Serialize};
use tensorweld_graph::{Anchor, Call, Cost, CpuKernel, DType, Node, Result, Rows, Shape, Threads, Type, Value};
use tensorweld_graph::{Workload, arity, ensure};

use super::expect_state;

/// A row of a table for each head, side by side. The heads are dealt evenly to the n-grams of 2, 3 and more tokens.
///
/// It runs on the CPU whatever the device, since the table stays in its file and a GPU may lack 64-bit integers.
#[derive(Debug, Serialize, Deserialize)]
pub struct NGrams {
    /// A hash is the XOR of each token's id times its multiplier. The first is for the newest token.
    pub multipliers: Vec<i64>,
    /// Each head's first row, and its number of rows.
    pub heads: Vec<[usize; 2]>,
    /// The id that ends a document. It stands in for the tokens before it, and for those before the first.
    pub boundary: u32,
}

impl NGrams {
    /// The name in dumps and registries.
    pub const NAME: &str = "ngrams";

    /// `[heads · width]`, from a `table` of `[rows, width]`.
    pub fn embed<'g>(self, tokens: Value<'g>, table: Value<'g>) -> Value<'g> {
        let (s, earlier) = (table.scope(), self.multipliers.len().max(2) - 1);
        s.anchor(self, &[tokens, table, s.recent(earlier, &[1])])
    }

    /// Notes a segment's tokens in its state, and writes each head's row number over the first two words of its result.
    fn hash(&self, call: Call<'_, '_>) {
        let (ids, width) = (call.indices(0), call.types[1].shape.last());
        let (recent, each) = (call.state.rows(), self.heads.len() / (self.multipliers.len() - 1));
        let mut results = call.output.chunks_mut(width);
        for (position, &id) in call.segment.positions().zip(ids) {
            let (mut hash, mut has_ended) = (self.multipliers[0].wrapping_mul(id.into()), false);
            for (age, (multiplier, heads)) in (1..).zip(self.multipliers[1..].iter().zip(self.heads.chunks(each))) {
                let mut earlier = [f32::from_bits(self.boundary)];
                if let Some(position) = position.checked_sub(age).filter(|_| !has_ended) {
                    recent.read(position, &mut earlier);
                }
                has_ended = earlier[0].to_bits() == self.boundary;
                hash ^= multiplier.wrapping_mul(earlier[0].to_bits().into());
                for (&[first, rows], result) in heads.iter().zip(&mut results) {
                    let row = first as u64 + hash.rem_euclid(rows as i64) as u64;
                    result[..2].copy_from_slice(&bytemuck::cast::<u64, [f32; 2]>(row));
                }
            }
            recent.write(position, &[f32::from_bits(id)]);
        }
    }
}

impl Anchor for NGrams {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn attributes(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let [ids, table, recent] = arity(inputs)?;
        let ([rows, width], orders) = (table.float_axes("the table")?, self.multipliers.len().saturating_sub(1));
        ensure!(ids.dtype == DType::U32 && ids.rows == Rows::Tokens && ids.width() == 1, "expected ids, found {ids}");
        ensure!(width >= 2, "the table's rows are too short");
        let heads = self.heads.len();
        ensure!(orders > 0 && heads.is_multiple_of(orders), "{heads} heads cannot be dealt to {orders} lengths");
        for &[first, count] in &self.heads {
            ensure!(count > 0 && first.saturating_add(count) <= rows, "{table} has no {count} rows from {first}");
        }
        expect_state(recent, &[1])?;
        Ok(Type::f32(Rows::Tokens, Shape::new(&[heads * width])?))
    }

    fn reads_packed(&self, operand: usize) -> bool {
        operand == 1
    }

    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let row_bytes = inputs[1].op.weight().map_or(0, |table| table.format.row_bytes(table.shape.last()));
        Cost { macs: 0, bytes: work.rows * (self.heads.len() * row_bytes) as u64 }
    }

    fn reference(&self, call: Call<'_, '_>) {
        self.run(call, &mut OneThread);
    }

    fn cpu_kernel(&self) -> Option<&dyn CpuKernel> {
        Some(self)
    }
}

impl CpuKernel for NGrams {
    /// A row may have to come from the disk, so threads wait for theirs side by side.
    fn run(&self, call: Call<'_, '_>, threads: &mut dyn Threads) {
        let (table, Call { segment, types, operands, state, output, .. }) = (call.matrix(1), call);
        self.hash(Call::new(segment, types, operands, state, output));
        threads.for_chunks(output, table.weight.shape.last(), &|_, result| {
            table.decode_rows(bytemuck::cast::<[f32; 2], u64>([result[0], result[1]]) as usize, result);
        });
    }
}

struct OneThread;

impl Threads for OneThread {
    fn for_chunks(&mut self, values: &mut [f32], size: usize, work: &(dyn Fn(usize, &mut [f32]) + Sync)) {
        values.chunks_mut(size).enumerate().for_each(|(index, chunk)| work(index, chunk));
    }
}
