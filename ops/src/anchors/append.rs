//! Writes each token's keys and values to a paged KV cache. Attention then reads every key from the cache, including
//! those of the current batch.

use serde::Deserialize;
use tensorweld_graph::{
    Anchor, Call, Cost, Extent, Node, Op, Result, Rows, Scope, StateKind, Type, Value, Workload, ensure,
};

use super::operands::{expect_state, token_axes};

/// Declares a KV cache in `s`, appends each token's `[kv_heads, head_dim]` keys and values to it, and returns the
/// cache.
pub fn append<'g>(s: Scope<'g>, keys: Value<'g>, values: Value<'g>) -> Value<'g> {
    append_within(s, Extent::Whole, keys, values)
}

/// Like [`append`], for a KV cache of any [`Extent`], such as a sliding window.
///
/// A cache of blocks keeps only the row of each block's last token.
pub fn append_within<'g>(s: Scope<'g>, extent: Extent, keys: Value<'g>, values: Value<'g>) -> Value<'g> {
    declare(s.child("kv"), StateKind::Paged { key_width: keys.shape().last(), extent }, &[keys, values])
}

/// The KV cache that [`append`] declared in a scope with the path of `s`, for a drafter to read.
pub fn kv_cache_of(s: Scope<'_>) -> Value<'_> {
    s.child("kv").declared_state()
}

/// Overwrites what this forward pass has appended to a KV cache, after that has been attended to. This lets the layers
/// of a graph that takes a whole sequence in one batch, such as a vision tower, share one cache.
pub fn append_over<'g>(s: Scope<'g>, kv_cache: Value<'g>, keys: Value<'g>, values: Value<'g>) -> Value<'g> {
    s.child("kv").anchor(Append, &[kv_cache, keys, values])
}

/// Declares a cache with one key for each token or block and no value, appends to it, and returns it. It is laid out
/// for [`choose_keys`](crate::choose_keys) to score from end to end.
pub fn append_keys<'g>(s: Scope<'g>, extent: Extent, keys: Value<'g>) -> Value<'g> {
    let key_width = keys.shape().width();
    declare(s.child("keys"), StateKind::Paged { key_width, extent }, &[keys.reshape(&[1, key_width])])
}

/// Declares a cache of latents, which serve as both keys and values, appends to it, and returns it.
///
/// `latents` is `[latent_dim]` or `[kv_heads, latent_dim]`. The cache is laid out so that single rows can be gathered.
pub fn append_latents<'g>(s: Scope<'g>, extent: Extent, latents: Value<'g>) -> Value<'g> {
    let [_, heads, width] = latents.shape().padded();
    declare(s.child("latents"), StateKind::Paged { key_width: 0, extent }, &[latents.reshape(&[heads, width])])
}

/// Declares a cache whose heads are the concatenation of those of `parts`, and appends to it.
fn declare<'g>(s: Scope<'g>, kind: StateKind, parts: &[Value<'g>]) -> Value<'g> {
    let [_, heads, _] = parts[0].shape().padded();
    let width = parts.iter().map(|part| part.shape().last()).sum();
    s.anchor(Append, &[&[s.state(kind, &[heads, width])], parts].concat())
}

/// The anchor of [`append`]. Its operands are the cache and then the keys and the values, or only the one of them that
/// the cache has.
#[derive(Debug, Deserialize)]
pub struct Append;

impl Append {
    /// The op's name in dumps and registries.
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
        // In the cache, each head's key is followed by its value.
        let total_heads = call.floats(1).len() / call.types[1].shape.last();
        let mut rows = Vec::new();
        for head in 0..total_heads {
            for operand in 1..call.types.len() {
                let head_dim = call.types[operand].shape.last();
                rows.extend_from_slice(&call.floats(operand)[head * head_dim..][..head_dim]);
            }
        }
        let cache = call.state.rows();
        for (position, row) in call.segment.positions().zip(rows.chunks(call.types[0].width())) {
            cache.write(position, row);
        }
    }
}
