//! The built-in anchors. Each file holds one's builder function, type rule, cost and reference.

mod append;
mod attention;
mod choose_keys;
mod conv;
mod linear;
mod ngrams;
mod pool;
mod rows;
mod scan;
mod top_k;

pub use append::{Append, append, append_keys, append_latents, append_over, append_within};
pub use attention::{Attend, Sight, attend};
pub use choose_keys::{ChooseKeys, choose_keys};
pub use conv::{CausalConv, causal_conv, delayed, previous, spaced_conv};
pub use linear::{Linear, expert_linear, linear};
pub use ngrams::NGrams;
pub use pool::{Pool, mean_pool, pool};
pub use rows::{Earlier, Embed, JoinRows, LookUp, SelectRows, earlier_in_step, embed, join_rows, look_up, select_rows};
pub use scan::{HeadOrder, Scan, ScanShape, scan};
use tensorweld_graph::{AnchorDecoders, DType, Result, Rows, Type, ensure};
pub use top_k::{TopK, score_order, top_k};

/// Deserialisers for the built-in anchors.
pub fn anchor_decoders() -> AnchorDecoders {
    let mut decoders = AnchorDecoders::default();
    decoders.register::<Append>(Append::NAME);
    decoders.register::<Attend>(Attend::NAME);
    decoders.register::<CausalConv>(CausalConv::NAME);
    decoders.register::<ChooseKeys>(ChooseKeys::NAME);
    decoders.register::<Earlier>(Earlier::NAME);
    decoders.register::<Embed>(Embed::NAME);
    decoders.register::<JoinRows>(JoinRows::NAME);
    decoders.register::<Linear>(Linear::NAME);
    decoders.register::<LookUp>(LookUp::NAME);
    decoders.register::<NGrams>(NGrams::NAME);
    decoders.register::<Pool>(Pool::NAME);
    decoders.register::<Scan>(Scan::NAME);
    decoders.register::<SelectRows>(SelectRows::NAME);
    decoders.register::<TopK>(TopK::NAME);
    decoders
}

/// The axes of an operand that must have a row of floats for every token.
fn token_axes<const N: usize>(ty: Type, what: &str) -> Result<[usize; N]> {
    ensure!(ty.rows == Rows::Tokens, "{what} must have a row per token, not {ty}");
    ty.float_axes(what)
}

fn is_default<T: Default + PartialEq>(setting: &T) -> bool {
    *setting == T::default()
}

fn expect_state(ty: Type, axes: &[usize]) -> Result<()> {
    ensure!(ty.dtype == DType::State && ty.shape.axes() == axes, "expected state of shape {axes:?}, found {ty}");
    Ok(())
}
