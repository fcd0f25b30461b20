//! What LoRA adapters add to the result of a linear layer.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tensorweld_graph::{Anchor, Call, Cost, DType, Error, Node, Result, Type, Weight, Workload, ensure};

use super::Linear;

/// `B · (scales ⊙ (A · x))`, with the matrices of the adapter that each token's sequence has chosen. In a sequence
/// whose adapter has none, it is zero.
///
/// Its operands are `x`, `A`, `B` and the scales, and for a mixture of experts the chosen experts. `x` and the result
/// are those of the [`Linear`] that is adapted.
///
/// The rows of `A` and the columns of `B` are stored in *groups* of four, so that one load serves four sums. `A` is
/// `[groups, inputs, 4]`, `B` is `[groups, outputs, 4]`, and the scales are `[groups, 4]`. The groups of one adapter
/// follow each other, matrix after matrix, so no adapter is padded to the rank of another.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Lora {
    /// For each [adapter](tensorweld_graph::Segment::adapter), its number of groups for one matrix.
    pub groups: Vec<usize>,
    /// The number of heads or experts, if the layer has a matrix for each.
    pub stack: Option<usize>,
}

impl Lora {
    /// The op's name in dumps and registries.
    pub const NAME: &str = "lora";
    /// The ranks in a group.
    pub const GROUP: usize = 4;

    /// The number of matrices in the layer.
    pub fn matrices(&self) -> usize {
        self.stack.unwrap_or(1)
    }

    /// The most groups that one input is multiplied by.
    pub fn max_groups(&self) -> usize {
        self.groups.iter().copied().max().unwrap_or(0)
    }

    /// The groups with which an adapter changes one matrix. An index past the last matrix means the last.
    pub fn groups_of(&self, adapter: usize, matrix: usize) -> Range<usize> {
        let Some(&count) = self.groups.get(adapter) else { return 0..0 };
        let earlier: usize = self.groups[..adapter].iter().sum();
        let first = earlier * self.matrices() + matrix.min(self.matrices() - 1) * count;
        first..first + count
    }
}

impl Anchor for Lora {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn attributes(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let [x, a, b, scales, ref chosen @ ..] = *inputs else {
            return Err(Error(format!("expected 4 or 5 operands, found {}", inputs.len())));
        };
        let per_matrix = self.groups.iter().fold(0, |sum: usize, &count| sum.saturating_add(count));
        let groups = per_matrix.saturating_mul(self.matrices());
        let [_, width, _] = a.float_axes("A")?;
        let [_, outputs, _] = b.float_axes("B")?;
        let fits = a.shape.axes() == [groups, width, Self::GROUP]
            && b.shape.axes() == [groups, outputs, Self::GROUP]
            && scales.float_axes("the scales")? == [groups, Self::GROUP];
        ensure!(fits, "A, B and the scales must each have {groups} groups of {}", Self::GROUP);
        ensure!(x.dtype == DType::F32, "expected floats, found {x}");
        let adapted = a.with_shape(&[self.stack.as_slice(), &[outputs, width]].concat())?;
        Linear.infer(&[&[x, adapted], chosen].concat())
    }

    fn reads_packed(&self, operand: usize) -> bool {
        matches!(operand, 1 | 2)
    }

    /// The cost for the adapter with the highest rank.
    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let matmuls = inputs.get(4).map_or(self.matrices(), |chosen| chosen.ty.width()) as u64 * work.rows;
        let factors = || inputs[1..3].iter().filter_map(|factor| factor.op.weight());
        let of_one_matrix = |total: usize| (total / inputs[1].ty.shape.axes()[0] * self.max_groups()) as u64;
        Cost {
            macs: matmuls * of_one_matrix(factors().map(|factor| factor.shape.width()).sum()),
            bytes: matmuls.min(self.matrices() as u64) * of_one_matrix(factors().map(Weight::byte_len).sum()),
        }
    }

    fn reference(&self, call: Call<'_, '_>) {
        let xs = call.floats(0);
        let [a, b] = [1, 2].map(|operand| call.matrix(operand));
        let [inputs, outputs] = [a, b].map(|factor| factor.weight.shape.axes()[1]);
        let scales = call.floats(3);
        let chosen = (call.types.len() > 4).then(|| call.indices(4));
        let results_per_input = call.output.len() / outputs / (xs.len() / inputs).max(1);

        let mut a_group = vec![0.0; inputs * Self::GROUP];
        let mut b_group = vec![0.0; outputs * Self::GROUP];
        for (index, y) in call.output.chunks_mut(outputs).enumerate() {
            let x = &xs[index / results_per_input * inputs..][..inputs];
            let matrix = chosen.map_or(index % self.matrices(), |chosen| chosen[index] as usize);
            y.fill(0.0);
            for group in self.groups_of(call.segment.adapter, matrix) {
                a.decode_rows(group * inputs, &mut a_group);
                b.decode_rows(group * outputs, &mut b_group);
                for rank in 0..Self::GROUP {
                    let dot: f32 = x.iter().zip(a_group.chunks(Self::GROUP)).map(|(x, a)| x * a[rank]).sum();
                    let hidden = scales[group * Self::GROUP + rank] * dot;
                    for (y, b) in y.iter_mut().zip(b_group.chunks(Self::GROUP)) {
                        *y += b[rank] * hidden;
                    }
                }
            }
        }
    }
}
