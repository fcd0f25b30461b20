//! Mamba-2, as linear attention: `C` is the scan's query, `B` its key, and `x · dt` its value.

use tensorweld_extend::{BuildResult, HeadOrder, Key, Layers, Scope, Source, Value};
use tensorweld_extend::{causal_conv, ensure, group_rms_norm, scan, silu, stacked_linears};

/// A Mamba-2 layer's sizes.
#[derive(Clone, Copy)]
pub(crate) struct Mamba2 {
    num_heads: usize,
    /// The size of all heads together.
    inner_size: usize,
    /// The number of groups of heads that share their `B` and `C`.
    n_groups: usize,
    ssm_state_size: usize,
    conv_kernel: usize,
}

impl Mamba2 {
    /// The layer's output for the normalised hidden states. `eps` is for the norm in front of the output projection.
    pub fn apply<'g>(self, s: Scope<'g>, hidden: Value<'g>, eps: f32) -> Value<'g> {
        let Self { num_heads: heads, inner_size, n_groups, ssm_state_size, conv_kernel } = self;
        let state_dim = n_groups * ssm_state_size;
        let conv_dim = inner_size + 2 * state_dim;
        let parts = [("ssm_in_gate", inner_size), ("ssm_in_signal", conv_dim), ("ssm_in_step", heads)];
        let [gate, xbc, dt] = stacked_linears(s, "ssm_in", parts, hidden);

        let mut xbc = causal_conv(xbc, s.weight("ssm_conv1d").reshape(&[conv_dim, conv_kernel]));
        if s.has("ssm_conv1d.bias") {
            xbc = xbc + s.tensor("ssm_conv1d.bias").expect_shape(&[conv_dim]);
        }
        let [x, b, c] = silu(xbc).split([inner_size, state_dim, state_dim]);
        let x = x.reshape(&[heads, inner_size / heads]);
        let [b, c] = [b, c].map(|vector| vector.reshape(&[n_groups, ssm_state_size]));

        let dt = (dt + s.tensor("ssm_dt.bias").expect_shape(&[heads])).softplus();
        let decay = (dt * s.tensor("ssm_a").reshape(&[heads])).exp();
        let y = scan(s, [c, b, x * dt.reshape(&[heads, 1])], decay, None, HeadOrder::Grouped);
        let y = (y + x * s.tensor("ssm_d").reshape(&[heads, 1])).flatten() * silu(gate);
        let y = group_rms_norm(y.reshape(&[n_groups, inner_size / n_groups]), s.weight("ssm_norm"), eps);
        s.linear("ssm_out", y.flatten(), hidden.shape().last())
    }

    /// `folder_inner_size` reads the size of all heads from `config.json`, where each family states it in its own way.
    pub fn read(source: &Source<'_>, folder_inner_size: impl FnOnce() -> BuildResult<usize>) -> BuildResult<Self> {
        refuse_time_step_limits(source)?;
        let num_heads = source.size(("ssm.time_step_rank", &["mamba_num_heads", "mamba_n_heads"]))?;
        let inner_size = if source.is_gguf() { source.size(("ssm.inner_size", &[]))? } else { folder_inner_size()? };
        let n_groups = source.size(("ssm.group_count", &["mamba_n_groups", "n_groups"]))?;
        let divides_evenly = inner_size.is_multiple_of(num_heads) && num_heads.is_multiple_of(n_groups);
        ensure!(divides_evenly, "an ssm.inner_size of {inner_size} cannot be {num_heads} heads in {n_groups} groups");
        Ok(Self {
            num_heads,
            inner_size,
            n_groups,
            ssm_state_size: source.size(("ssm.state_size", &["ssm_state_size", "mamba_d_state"]))?,
            conv_kernel: source.size(("ssm.conv_kernel", &["mamba_d_conv", "conv_kernel"]))?,
        })
    }
}

fn refuse_time_step_limits(source: &Source<'_>) -> BuildResult<()> {
    // transformers writes an infinite limit as an object, and the list's items then become keys of their own.
    source.require_if_present(("", &["mamba_dt_limit.0", "time_step_limit.0"]), 0f32)?;
    let dt_limit: Key<'_> = ("", &["mamba_dt_limit", "time_step_limit"]);
    let limits: Vec<f64> = source.get(dt_limit)?.unwrap_or_default();
    let is_unlimited = matches!(limits[..], [] | [0.0, 1e30..=f64::MAX]);
    ensure!(is_unlimited, "{} is {limits:?}; a limit is not supported", source.spelling(dt_limit));
    Ok(())
}
