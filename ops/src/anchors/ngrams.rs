//! Hashed n-gram embeddings, from a table that may be far larger than memory.

use serde::{Deserialize, Serialize};
use tensorweld_graph::{Anchor, Call, Cost, CpuKernel, DType, Node, Result, Rows, Shape, Threads, Type, Value};
use tensorweld_graph::{Workload, arity, ensure};

use super::operands::expect_state;

/// An embedding of the n-grams that end at each token. Each head hashes one n-gram to a row of its own part of a table,
/// and the heads' rows are concatenated. The heads are divided evenly among the n-grams of 2, 3 and more tokens.
///
/// It runs on the CPU whatever the device, since the table stays in its file and a GPU may lack 64-bit integers.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NGrams {
    /// One multiplier for each token of the longest n-gram, newest first. A hash is the XOR of each token's id times
    /// its multiplier.
    pub multipliers: Vec<i64>,
    /// Each head's part of the table, as `[first row, number of rows]`.
    pub heads: Vec<[usize; 2]>,
    /// The id of the token that ends a document. It replaces the tokens before it, and those before a sequence's first.
    pub boundary: u32,
}

impl NGrams {
    /// The op's name in dumps and registries.
    pub const NAME: &str = "ngrams";

    /// Embeds token ids as `[heads · embedding_dim]`, from a `table` of `[rows, embedding_dim]`.
    pub fn embed<'g>(self, tokens: Value<'g>, table: Value<'g>) -> Value<'g> {
        let s = table.scope();
        let earlier_tokens = s.recent(self.multipliers.len().max(2) - 1, &[1]);
        s.anchor(self, &[tokens, table, earlier_tokens])
    }

    /// Stores a segment's tokens in the state, and writes each head's row number, as a `u64`, over the first two words
    /// of that head's result.
    fn hash(&self, call: Call<'_, '_>) {
        let ids = call.indices(0);
        let embedding_dim = call.types[1].shape.last();
        let heads_per_ngram = self.heads.len() / (self.multipliers.len() - 1);
        let earlier_tokens = call.state.rows();
        let mut results = call.output.chunks_mut(embedding_dim);
        for (position, &id) in call.segment.positions().zip(ids) {
            let mut hash = self.multipliers[0].wrapping_mul(id.into());
            let mut is_past_boundary = false;
            for (age, heads) in (1..).zip(self.heads.chunks(heads_per_ngram)) {
                let mut word = [f32::from_bits(self.boundary)];
                if age <= position && !is_past_boundary {
                    earlier_tokens.read(position - age, &mut word);
                }
                let earlier_id = word[0].to_bits();
                is_past_boundary = earlier_id == self.boundary;
                hash ^= self.multipliers[age].wrapping_mul(earlier_id.into());
                for (&[first_row, rows], result) in heads.iter().zip(&mut results) {
                    let row = first_row as u64 + hash.rem_euclid(rows as i64) as u64;
                    result[..2].copy_from_slice(&bytemuck::cast::<u64, [f32; 2]>(row));
                }
            }
            earlier_tokens.write(position, &[f32::from_bits(id)]);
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
        let [rows, width] = table.float_axes("the table")?;
        let orders = self.multipliers.len().saturating_sub(1);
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
    /// A row may have to be read from the disk, so the threads fetch rows in parallel.
    fn run(&self, call: Call<'_, '_>, threads: &mut dyn Threads) {
        let table = call.matrix(1);
        let Call { segment, types, operands, state, output, .. } = call;
        self.hash(Call::new(segment, types, operands, state, output));
        threads.for_chunks(output, table.weight.shape.last(), &|_, result| {
            table.decode_rows(bytemuck::cast::<[f32; 2], u64>([result[0], result[1]]) as usize, result);
        });
    }
}

/// Runs a CPU kernel on the calling thread.
struct OneThread;

impl Threads for OneThread {
    fn for_chunks(&mut self, values: &mut [f32], size: usize, work: &(dyn Fn(usize, &mut [f32]) + Sync)) {
        for (index, chunk) in values.chunks_mut(size).enumerate() {
            work(index, chunk);
        }
    }
}
