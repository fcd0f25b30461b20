//! Adds each token's row to a paged cache. Attention then reads every key from there, the token's own too.

use serde::Deserialize;
use tensorweld_graph::{
    Anchor, Call, Cost, Extent, Node, Op, Result, Rows, Scope, StateKind, Type, Value, Workload, ensure,
};

use super::{expect_state, token_axes};

/// Declares a cache, adds each token's `[heads, width]` keys and values to it, and returns the history so far.
pub fn append<'g>(s: Scope<'g>, keys: Value<'g>, values: Value<'g>) -> Value<'g> {
    append_within(s, Extent::Whole, keys, values)
}

/// The same for a cache of any extent. One of blocks takes the row of each block's last token, here and below.
pub fn append_within<'g>(s: Scope<'g>, extent: Extent, keys: Value<'g>, values: Value<'g>) -> Value<'g> {
    declare(s.child("kv"), StateKind::Paged { key_width: keys.shape().last(), extent }, &[keys, values])
}

/// Writes over what the step has added to a history, once that has been attended to. So the layers of a graph that reads a
/// whole sequence in one step can share one cache.
pub fn append_over<'g>(s: Scope<'g>, history: Value<'g>, keys: Value<'g>, values: Value<'g>) -> Value<'g> {
    s.child("kv").anchor(Append, &[history, keys, values])
}

/// As [`append_within`], for one key per token, with no value. Such a cache is laid out to be scored from end to end.
pub fn append_keys<'g>(s: Scope<'g>, extent: Extent, keys: Value<'g>) -> Value<'g> {
    let key_width = keys.shape().width();
    declare(s.child("keys"), StateKind::Paged { key_width, extent }, &[keys.reshape(&[1, key_width])])
}

/// The same for a latent per token, or one for each head. Such a cache is laid out to be read row by row.
pub fn append_latents<'g>(s: Scope<'g>, extent: Extent, latents: Value<'g>) -> Value<'g> {
    let [_, heads, width] = latents.shape().padded();
    declare(s.child("latents"), StateKind::Paged { key_width: 0, extent }, &[latents.reshape(&[heads, width])])
}

fn declare<'g>(s: Scope<'g>, kind: StateKind, parts: &[Value<'g>]) -> Value<'g> {
    let ([_, heads, _], width) = (parts[0].shape().padded(), parts.iter().map(|part| part.shape().last()).sum());
    s.anchor(Append, &[&[s.state(kind, &[heads, width])], parts].concat())
}

/// See [`append`]. After the cache come the keys and the values, or only those that it has.
#[derive(Debug, Deserialize)]
pub struct Append;

impl Append {
    /// The name in dumps and registries.
    pub const NAME: &str = "append";
}

impl Anchor for Append {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type> {
        ensure!((2..=3).contains(&inputs.len()), "expected 2 or 3 operands, found {}", inputs.len());
        let [heads, mut width] = token_axes(inputs[1], "keys")?;
        if let Some(&values) = inputs.get(2) {
            let [value_heads, value_width] = token_axes(values, "values")?;
            ensure!(heads == value_heads, "there are {heads} key heads but {value_heads} value heads");
            width += value_width;
        }
        expect_state(inputs[0], &[heads, width])?;
        Ok(Type { rows: Rows::Tokens, ..inputs[0] })
    }

    fn cost(&self, inputs: &[&Node], work: Workload) -> Cost {
        let block = if let Op::State(state) = inputs[0].op { state.extent().block() } else { 1 };
        Cost { macs: 0, bytes: work.rows * inputs[0].ty.width() as u64 * work.cache_element_bytes / block as u64 }
    }

    fn reference(&self, call: Call<'_, '_>) {
        let parts = || (1..call.types.len()).map(|part| call.floats(part).chunks(call.types[part].shape.last()));
        let head = |at: usize| parts().flat_map(move |mut heads| heads.nth(at)).flatten().copied();
        let rows: Vec<f32> = (0..call.floats(1).len() / call.types[1].shape.last()).flat_map(head).collect();
        let cache = call.state.rows();
        for (position, row) in call.segment.positions().zip(rows.chunks(call.types[0].width())) {
            cache.write(position, row);
        }
    }
}
