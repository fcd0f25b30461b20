//! Helpers that the anchors' type rules and serialised forms share.

use tensorweld_graph::{DType, Result, Rows, Type, ensure};

/// The axes of an operand that must have a row of floats for every token. `what` names the operand in the error.
pub(super) fn token_axes<const N: usize>(ty: Type, what: &str) -> Result<[usize; N]> {
    ensure!(ty.rows == Rows::Tokens, "{what} must have a row per token, not {ty}");
    ty.float_axes(what)
}

/// Checks that an operand is state with these axes.
pub(super) fn expect_state(ty: Type, axes: &[usize]) -> Result<()> {
    ensure!(ty.dtype == DType::State && ty.shape.axes() == axes, "expected state of shape {axes:?}, found {ty}");
    Ok(())
}

/// Whether an attribute has its default value, so that a dump can leave it out.
pub(super) fn is_default<T: Default + PartialEq>(attribute: &T) -> bool {
    *attribute == T::default()
}
