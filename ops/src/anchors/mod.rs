//! The built-in anchors. Each file holds one's builder function, type rule, cost and reference.

mod attention;
mod conv;
mod delta;
mod linear;
mod rows;

pub use attention::{Append, Attend, append, attend};
pub use conv::{CausalConv, causal_conv};
pub use delta::{DeltaRule, HeadOrder, delta_rule};
pub use linear::{Linear, linear};
pub use rows::{Embed, SelectRows, embed, select_rows};
use tensorweld_graph::{AnchorDecoders, DType, Result, Rows, Type, ensure};

/// Deserialisers for the built-in anchors.
pub fn anchor_decoders() -> AnchorDecoders {
    let mut decoders = AnchorDecoders::default();
    decoders.register::<Append>(Append::NAME);
    decoders.register::<Attend>(Attend::NAME);
    decoders.register::<CausalConv>(CausalConv::NAME);
    decoders.register::<DeltaRule>(DeltaRule::NAME);
    decoders.register::<Embed>(Embed::NAME);
    decoders.register::<Linear>(Linear::NAME);
    decoders.register::<SelectRows>(SelectRows::NAME);
    decoders
}

/// The axes of an operand that must have a row of floats for every token.
fn token_axes<const N: usize>(ty: Type, what: &str) -> Result<[usize; N]> {
    ensure!(ty.rows == Rows::Tokens, "{what} must have a row per token, not {ty}");
    ty.float_axes(what)
}

fn expect_state(ty: Type, axes: &[usize]) -> Result<()> {
    ensure!(ty.dtype == DType::State && ty.shape.axes() == axes, "expected state of shape {axes:?}, found {ty}");
    Ok(())
}
