//! The scan of linear attention, with a matrix of state per head: the gated delta rule and Mamba-2.

use serde::{Deserialize, Serialize};
use tensorweld_graph::{Anchor, Call, Cost, Error, Node, Result, Scope, StateKind, Type, Value, Workload, ensure};

use super::{expect_state, token_axes};
use crate::dense::{store, tensor};

/// Which key head serves each value head, when there are `r` value heads to each of `n` key heads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HeadOrder {
    /// Value head `j` uses key head `j mod n`.
    Tiled,
    /// Value head `j` uses key head `j / r`.
    Grouped,
}

impl HeadOrder {
    /// The key head of value head `head`.
    pub fn key_head(self, head: usize, key_heads: usize, value_heads: usize) -> usize {
        match self {
            Self::Tiled => head % key_heads,
            Self::Grouped => head / (value_heads / key_heads),
        }
    }
}

/// Scans the tokens in order. Per value head, with state `S` of key width by value width:
///
/// `S ← decay · S;  S ← S + k ⊗ u;  y = Sᵀq`
///
/// With `beta`, `u = beta · (v − Sᵀk)`, which is the delta rule. Without, `u = v`.
///
/// `q` and `k` are `[key heads, key width]`, `v` and `y` are `[value heads, value width]`, and `beta` is `[value heads]`.
/// `decay` is shaped like `beta` or, to give each row of `S` its own, like `k`.
pub fn scan<'g>(
    s: Scope<'g>,
    [q, k, v]: [Value<'g>; 3],
    decay: Value<'g>,
    beta: Option<Value<'g>>,
    order: HeadOrder,
) -> Value<'g> {
    let (s, [_, heads, value_width]) = (s.child("memory"), v.shape().padded());
    let memory = s.state(StateKind::Recurrent, &[heads, k.shape().last(), value_width]);
    s.anchor(Scan { order }, &Vec::from_iter([q, k, v, decay].into_iter().chain(beta).chain([memory])))
}

/// See [`scan`]. The state is its last operand.
#[derive(Debug, Serialize, Deserialize)]
pub struct Scan {
    /// How value heads share key heads.
    pub order: HeadOrder,
}

/// The sizes and the form of a scan.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs, reason = "the function's text names them")]
pub struct ScanShape {
    pub key_heads: usize,
    pub key_width: usize,
    pub heads: usize,
    pub value_width: usize,
    pub order: HeadOrder,
    /// Whether the decay is shaped like the keys.
    pub decays_by_row: bool,
    pub has_beta: bool,
}

impl Scan {
    /// The name in dumps and registries.
    pub const NAME: &str = "scan";

    /// For operands that passed the type rule.
    pub fn shape(&self, operands: &[Type]) -> ScanShape {
        let ([_, key_heads, key_width], [_, heads, value_width]) =
            (operands[1].shape.padded(), operands[2].shape.padded());
        let (decays_by_row, has_beta) = (operands[3].shape.rank() == 2, operands.len() == 6);
        ScanShape { key_heads, key_width, heads, value_width, order: self.order, decays_by_row, has_beta }
    }
}

impl Anchor for Scan {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn attributes(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let ([q, k, v, decay, memory] | [q, k, v, decay, _, memory]) = *inputs else {
            return Err(Error(format!("expected 5 or 6 operands, found {}", inputs.len())));
        };
        let ([key_heads, key_width], [heads, value_width]) = (token_axes(k, "keys")?, token_axes(v, "values")?);
        let each_head = v.with_shape(&[heads])?;
        ensure!(q == k, "queries {q} and keys {k} differ");
        ensure!(heads.is_multiple_of(key_heads), "{heads} value heads cannot share {key_heads} key heads evenly");
        ensure!(decay == each_head || decay == k, "the decay needs one value per value head, or per element of a key");
        ensure!(inputs.len() == 5 || inputs[4] == each_head, "beta needs one value per value head");
        expect_state(memory, &[heads, key_width, value_width])?;
        Ok(v)
    }

    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let (memory, passes) = (inputs[inputs.len() - 1].ty.width() as u64, if inputs.len() == 6 { 4 } else { 3 });
        Cost { macs: work.rows * passes * memory, bytes: 2 * 4 * memory }
    }

    fn reference(&self, call: Call<'_, '_>) {
        let ScanShape { key_heads, key_width, heads, value_width, order, decays_by_row, has_beta } =
            self.shape(call.types);
        let ([q, k, v, decay], beta) = ([0, 1, 2, 3].map(|at| call.floats(at)), has_beta.then(|| call.floats(4)));
        for (head, kept) in call.state.value().chunks_mut(key_width * value_width).enumerate() {
            let mut memory = tensor(kept, [key_width, value_width]);
            for token in 0..call.segment.tokens.len() {
                let (at, key_at) = (token * heads + head, token * key_heads + order.key_head(head, key_heads, heads));
                let of_key = |x: &[f32]| tensor(&x[key_at * key_width..][..key_width], [1, key_width]);
                let mut update = tensor(&v[at * value_width..][..value_width], [1, value_width]);

                memory = if decays_by_row { memory * of_key(decay).transpose() } else { memory * decay[at] };
                if let Some(beta) = beta {
                    update = (update - of_key(k).matmul(memory.clone())) * beta[at];
                }
                memory = memory + of_key(k).transpose().matmul(update);
                store(of_key(q).matmul(memory.clone()), &mut call.output[at * value_width..][..value_width]);
            }
            store(memory, kept);
        }
    }
}
