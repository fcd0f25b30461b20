//! The built-in anchors. Each file holds one's builder function, type rule, cost and reference.

mod append;
mod attention;
mod choose_keys;
mod conv;
mod delta;
mod latent;
mod linear;
mod rows;
mod top_k;

pub use append::{Append, append, append_keys, append_latents};
pub use attention::{Attend, attend, attend_from};
pub use choose_keys::{ChooseKeys, choose_keys};
pub use conv::{CausalConv, causal_conv, previous};
pub use delta::{DeltaRule, HeadOrder, delta_rule};
pub use latent::{AttendLatents, attend_latents};
pub use linear::{Linear, expert_linear, linear};
pub use rows::{Embed, SelectRows, embed, select_rows};
use tensorweld_graph::{AnchorDecoders, DType, Result, Rows, Type, ensure};
pub use top_k::{TopK, score_order, top_k};

/// Deserialisers for the built-in anchors.
pub fn anchor_decoders() -> AnchorDecoders {
    let mut decoders = AnchorDecoders::default();
    decoders.register::<Append>(Append::NAME);
    decoders.register::<Attend>(Attend::NAME);
    decoders.register::<AttendLatents>(AttendLatents::NAME);
    decoders.register::<CausalConv>(CausalConv::NAME);
    decoders.register::<ChooseKeys>(ChooseKeys::NAME);
    decoders.register::<DeltaRule>(DeltaRule::NAME);
    decoders.register::<Embed>(Embed::NAME);
    decoders.register::<Linear>(Linear::NAME);
    decoders.register::<SelectRows>(SelectRows::NAME);
    decoders.register::<TopK>(TopK::NAME);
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
