//! The gated delta rule: a linear-attention scan with a matrix of state per head.

use serde::{Deserialize, Serialize};
use tensorweld_graph::{Anchor, Call, Cost, Node, Result, Scope, StateKind, Type, Value, Workload, arity, ensure};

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
/// `S ← decay · S;  S ← S + k ⊗ beta · (v − Sᵀk);  y = Sᵀq`
///
/// `q` and `k` are `[key heads, key width]`, `v` and `y` are `[value heads, value width]`, and `decay` and `beta` are
/// `[value heads]`.
pub fn delta_rule<'g>(
    s: Scope<'g>,
    [q, k, v]: [Value<'g>; 3],
    decay: Value<'g>,
    beta: Value<'g>,
    order: HeadOrder,
) -> Value<'g> {
    let (s, [_, heads, value_width]) = (s.child("scan"), v.shape().padded());
    let memory = s.state(StateKind::Recurrent, &[heads, k.shape().last(), value_width]);
    s.anchor(DeltaRule { order }, &[q, k, v, decay, beta, memory])
}

/// See [`delta_rule`].
#[derive(Debug, Serialize, Deserialize)]
pub struct DeltaRule {
    /// How value heads share key heads.
    pub order: HeadOrder,
}

impl DeltaRule {
    /// The name in dumps and registries.
    pub const NAME: &str = "delta_rule";
}

impl Anchor for DeltaRule {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn attributes(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let [q, k, v, decay, beta, memory] = arity(inputs)?;
        let ([key_heads, key_width], [heads, value_width]) = (token_axes(k, "keys")?, token_axes(v, "values")?);
        ensure!(q == k, "queries {q} and keys {k} differ");
        ensure!(heads.is_multiple_of(key_heads), "{heads} value heads cannot share {key_heads} key heads evenly");
        ensure!(decay == beta && token_axes(beta, "beta")? == [heads], "decay and beta need one value per value head");
        expect_state(memory, &[heads, key_width, value_width])?;
        Ok(v)
    }

    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let memory = inputs[5].ty.width() as u64;
        Cost { macs: work.rows * 4 * memory, bytes: 2 * 4 * memory }
    }

    fn reference(&self, call: Call<'_, '_>) {
        let [q, k, v, decay, beta] = [0, 1, 2, 3, 4].map(|operand| call.floats(operand));
        let ([_, key_heads, _], [heads, key_width, value_width]) =
            (call.types[1].shape.padded(), call.types[5].shape.padded());
        for (head, kept) in call.state.value().chunks_mut(key_width * value_width).enumerate() {
            let mut memory = tensor(kept, [key_width, value_width]);
            for token in 0..call.segment.tokens.len() {
                let (at, key_at) =
                    (token * heads + head, token * key_heads + self.order.key_head(head, key_heads, heads));
                let [q, k] = [q, k].map(|x| tensor(&x[key_at * key_width..][..key_width], [1, key_width]));
                let v = tensor(&v[at * value_width..][..value_width], [1, value_width]);

                memory = memory * decay[at];
                let correction = (v - k.clone().matmul(memory.clone())) * beta[at];
                memory = memory + k.transpose().matmul(correction);
                store(q.matmul(memory.clone()), &mut call.output[at * value_width..][..value_width]);
            }
            store(memory, kept);
        }
    }
}
