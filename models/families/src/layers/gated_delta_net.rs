//! Gated DeltaNet, the linear attention of Qwen3.5 and its successors.

use tensorweld_extend::{BuildResult, HeadOrder, Layers, Reordering, Scope, Source, Value};
use tensorweld_extend::{causal_conv, l2_norm, rms_norm, scan, silu};

use super::projections::project_all;

/// The epsilon of the L2 norms of queries and keys, which transformers fixes.
pub(crate) const L2_NORM_EPS: f32 = 1e-6;

/// A Gated DeltaNet layer. Its fields are transformers' `linear_*` settings.
pub(crate) struct GatedDeltaNet {
    num_key_heads: usize,
    num_value_heads: usize,
    key_head_dim: usize,
    value_head_dim: usize,
    conv_kernel_dim: usize,
    /// The order in which the weights have their value heads.
    head_order: HeadOrder,
    /// The epsilon of the output's norm.
    eps: f32,
}

impl GatedDeltaNet {
    /// The layer's output for the normalised hidden states `x`. `gate_activation` is applied to the output gate.
    pub fn apply<'g>(&self, s: Scope<'g>, x: Value<'g>, gate_activation: fn(Value<'g>) -> Value<'g>) -> Value<'g> {
        let heads = self.num_value_heads;
        let key_dim = self.num_key_heads * self.key_head_dim;
        let value_dim = heads * self.value_head_dim;
        let conv_dim = 2 * key_dim + value_dim;
        let [qkv, gate] = if s.has("ssm_in.weight") {
            let [q, k, v, gate] = self.project_by_key_head(s, "ssm_in", [key_dim, key_dim, value_dim, value_dim], x);
            [q.concat(k).concat(v), gate]
        } else {
            project_all(s, "attn_qkv_gate", [("attn_qkv", conv_dim), ("attn_gate", value_dim)], x)
        };
        let [beta, alpha] = if s.has("ssm_ba.weight") {
            self.project_by_key_head(s, "ssm_ba", [heads; 2], x)
        } else {
            project_all(s, "ssm_beta_alpha", [("ssm_beta", heads), ("ssm_alpha", heads)], x)
        };

        let taps = s.weight("ssm_conv1d").expect_shape(&[conv_dim, self.conv_kernel_dim]);
        let [q, k, v] = silu(causal_conv(qkv, taps)).split([key_dim, key_dim, value_dim]);
        let [q, k] = [q, k].map(|x| l2_norm(x.reshape(&[self.num_key_heads, self.key_head_dim]), L2_NORM_EPS));
        let q = q * (self.key_head_dim as f32).sqrt().recip();

        let a = s.tensor("ssm_a").expect_shape(&[heads]);
        let dt_bias = s.tensor("ssm_dt.bias").expect_shape(&[heads]);
        let decay = (a * (alpha + dt_bias).softplus()).exp();

        let value_shape = [heads, self.value_head_dim];
        let y = scan(s, [q, k, v.reshape(&value_shape)], decay, Some(beta.sigmoid()), self.head_order);
        let y = rms_norm(y, s.weight("ssm_norm"), self.eps) * gate_activation(gate.reshape(&value_shape));
        s.linear("ssm_out", y.flatten(), x.shape().last())
    }

    /// Qwen3-Next's fused projections, which have every part for one key head, and then every part for the next. `sizes`
    /// has each part's size over all heads.
    fn project_by_key_head<'g, const N: usize>(
        &self,
        s: Scope<'g>,
        name: &str,
        sizes: [usize; N],
        x: Value<'g>,
    ) -> [Value<'g>; N] {
        let key_heads = self.num_key_heads;
        let total: usize = sizes.iter().sum();
        let by_head = s.linear(name, x, total).reshape(&[key_heads, total / key_heads]);
        by_head.split(sizes.map(|size| size / key_heads)).map(Value::flatten)
    }

    /// How llama.cpp's converter puts Qwen3.5's value heads into [tiled](HeadOrder::Tiled) order.
    pub fn tiled_heads(source: &Source<'_>) -> BuildResult<Vec<Reordering>> {
        let Self { num_key_heads, num_value_heads, key_head_dim, value_head_dim, .. } = Self::read_sizes(source)?;
        let grouped =
            move |head: usize| head % num_key_heads * (num_value_heads / num_key_heads) + head / num_key_heads;
        let tiled = |dim: usize| (0..num_value_heads * dim).map(move |at| grouped(at / dim) * dim + at % dim);
        let values_start = 2 * num_key_heads * key_head_dim;
        Ok(vec![
            Reordering::of_rows("attn_qkv", (0..values_start).chain(tiled(value_head_dim).map(|at| values_start + at))),
            Reordering::of_rows("attn_gate", tiled(value_head_dim)),
            Reordering::of_rows("ssm_alpha", tiled(1)),
            Reordering::of_rows("ssm_beta", tiled(1)),
            Reordering::of_columns("ssm_out", tiled(value_head_dim)),
        ])
    }

    /// How it splits Qwen3-Next's `ssm_in`, whose rows are [by key head](Self::project_by_key_head).
    pub fn unpacked_projections(source: &Source<'_>) -> BuildResult<Vec<Reordering>> {
        let Self { num_key_heads, num_value_heads, key_head_dim: keys, value_head_dim, .. } = Self::read_sizes(source)?;
        let values = num_value_heads / num_key_heads * value_head_dim;
        let stride = 2 * (keys + values);
        let part = |start: usize, len: usize| {
            (0..num_key_heads).flat_map(move |head| head * stride + start..head * stride + start + len)
        };
        let qkv = Reordering::of_rows("attn_qkv", part(0, keys).chain(part(keys, keys)).chain(part(2 * keys, values)));
        let gate = Reordering::of_rows("attn_gate", part(2 * keys + values, values));
        Ok([qkv, gate].map(|part| part.taken_from("ssm_in", num_key_heads * stride)).into())
    }

    /// The layer, for a caller that needs only its sizes.
    fn read_sizes(source: &Source<'_>) -> BuildResult<Self> {
        Self::read(source, HeadOrder::Grouped, 0.0)
    }

    pub fn read(source: &Source<'_>, head_order: HeadOrder, eps: f32) -> BuildResult<Self> {
        let key_head_dim = source.size(("ssm.state_size", &["linear_key_head_dim"]))?;
        let num_value_heads = source.size(("ssm.time_step_rank", &["linear_num_value_heads"]))?;
        let value_head_dim = source.size_or(("", &["linear_value_head_dim"]), key_head_dim)?;
        source.require_if_present(("ssm.inner_size", &[]), num_value_heads * value_head_dim)?;
        Ok(Self {
            num_key_heads: source.size(("ssm.group_count", &["linear_num_key_heads"]))?,
            num_value_heads,
            key_head_dim,
            value_head_dim,
            conv_kernel_dim: source.size(("ssm.conv_kernel", &["linear_conv_kernel_dim"]))?,
            head_order,
            eps,
        })
    }
}
