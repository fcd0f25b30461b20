//! The recurrent scan of linear attention, with a state matrix for each head: the gated delta rule, Kimi delta
//! attention and Mamba-2.

use serde::{Deserialize, Serialize};
use tensorweld_graph::{Anchor, Call, Cost, Error, Node, Result, Scope, StateKind, Type, Value, Workload, ensure};

use super::operands::{expect_state, token_axes};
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
    #[inline]
    pub fn key_head(self, head: usize, key_heads: usize, value_heads: usize) -> usize {
        match self {
            Self::Tiled => head % key_heads,
            Self::Grouped => head / (value_heads / key_heads),
        }
    }
}

/// Scans each sequence's tokens in order. Each value head has a recurrent state `S` of `[key_dim, value_dim]`:
///
/// `S ← decay · S; S ← S + k ⊗ u; y = Sᵀq`
///
/// With `beta`, `u = beta · (v − Sᵀk)`, which is the delta rule. Without it, `u = v`, as in Mamba-2.
///
/// `q` and `k` are `[key_heads, key_dim]`, `v` and the result `y` are `[value_heads, value_dim]`, and `beta` is
/// `[value_heads]`. `decay` is shaped like `beta` or, to give each row of `S` its own decay, like `k`.
pub fn scan<'g>(
    s: Scope<'g>,
    [q, k, v]: [Value<'g>; 3],
    decay: Value<'g>,
    beta: Option<Value<'g>>,
    order: HeadOrder,
) -> Value<'g> {
    let s = s.child("memory");
    let [_, heads, value_width] = v.shape().padded();
    let state = s.state(StateKind::Recurrent, &[heads, k.shape().last(), value_width]);
    s.anchor(Scan { order }, &Vec::from_iter([q, k, v, decay].into_iter().chain(beta).chain([state])))
}

/// The anchor of [`scan`]. Its operands are `q`, `k`, `v`, `decay`, `beta` if there is one, and the recurrent state.
#[derive(Debug, Serialize, Deserialize)]
pub struct Scan {
    /// How value heads share key heads.
    pub order: HeadOrder,
}

/// The sizes and the form of a scan.
#[derive(Debug, Clone, Copy)]
pub struct ScanShape {
    /// The number of query and key heads.
    pub key_heads: usize,
    /// The size of a query or key head, which is the number of rows of a head's state.
    pub key_width: usize,
    /// The number of value heads, each of which has a state.
    pub heads: usize,
    /// The size of a value head, which is the number of columns of a head's state.
    pub value_width: usize,
    /// How value heads share key heads.
    pub order: HeadOrder,
    /// Whether each row of the state has its own decay. Otherwise each head has one.
    pub decays_by_row: bool,
    /// Whether the update follows the delta rule.
    pub has_beta: bool,
}

impl Scan {
    /// The op's name in dumps and registries.
    pub const NAME: &str = "scan";

    /// The sizes and the form of the scan, for operands that passed the type rule.
    pub fn shape(&self, operands: &[Type]) -> ScanShape {
        let [_, key_heads, key_width] = operands[1].shape.padded();
        let [_, heads, value_width] = operands[2].shape.padded();
        let decays_by_row = operands[3].shape.rank() == 2;
        let has_beta = operands.len() == 6;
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
        let ([q, k, v, decay, state] | [q, k, v, decay, _, state]) = *inputs else {
            return Err(Error(format!("expected 5 or 6 operands, found {}", inputs.len())));
        };
        let [key_heads, key_width] = token_axes(k, "keys")?;
        let [heads, value_width] = token_axes(v, "values")?;
        let each_head = v.with_shape(&[heads])?;
        ensure!(q == k, "queries {q} and keys {k} differ");
        ensure!(heads.is_multiple_of(key_heads), "{heads} value heads cannot share {key_heads} key heads evenly");
        ensure!(decay == each_head || decay == k, "the decay needs one value per value head, or per element of a key");
        ensure!(inputs.len() == 5 || inputs[4] == each_head, "beta needs one value per value head");
        expect_state(state, &[heads, key_width, value_width])?;
        Ok(v)
    }

    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let state_elements = inputs[inputs.len() - 1].ty.width() as u64;
        // The decay, the update and the output each take one multiplication per element, and the delta rule another.
        let macs_per_element = if inputs.len() == 6 { 4 } else { 3 };
        // The state is read and written once, as f32.
        Cost { macs: work.rows * macs_per_element * state_elements, bytes: 2 * 4 * state_elements }
    }

    fn reference(&self, call: Call<'_, '_>) {
        let ScanShape { key_heads, key_width, heads, value_width, order, decays_by_row, has_beta } =
            self.shape(call.types);
        let [q, k, v, decay] = [0, 1, 2, 3].map(|operand| call.floats(operand));
        let beta = has_beta.then(|| call.floats(4));
        for (head, stored_state) in call.state.value().chunks_mut(key_width * value_width).enumerate() {
            let mut state = tensor(stored_state, [key_width, value_width]);
            for token in 0..call.segment.tokens.len() {
                let value_index = token * heads + head;
                let key_index = token * key_heads + order.key_head(head, key_heads, heads);
                let key_row = |x: &[f32]| tensor(&x[key_index * key_width..][..key_width], [1, key_width]);
                let mut update = tensor(&v[value_index * value_width..][..value_width], [1, value_width]);

                state = if decays_by_row { state * key_row(decay).transpose() } else { state * decay[value_index] };
                if let Some(beta) = beta {
                    update = (update - key_row(k).matmul(state.clone())) * beta[value_index];
                }
                state = state + key_row(k).transpose().matmul(update);
                store(key_row(q).matmul(state.clone()), &mut call.output[value_index * value_width..][..value_width]);
            }
            store(state, stored_state);
        }
    }
}
