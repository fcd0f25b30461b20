//! Projections of one input that a file may store fused or apart.

use tensorweld_extend::{Layers, Scope, Value, stacked_linears};

/// Applies several linear layers to `x`. `parts` gives the name and the number of outputs of each. If the file has the
/// matrix `fused`, that stacks them in this order.
pub(crate) fn project_all<'g, const N: usize>(
    s: Scope<'g>,
    fused: &str,
    parts: [(&str, usize); N],
    x: Value<'g>,
) -> [Value<'g>; N] {
    if s.has(&format!("{fused}.weight")) {
        stacked_linears(s, fused, parts, x)
    } else {
        parts.map(|(name, outputs)| s.linear(name, x, outputs))
    }
}
