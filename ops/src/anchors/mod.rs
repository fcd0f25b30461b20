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
pub use attention::{Attend, AttendedRows, attend};
pub use choose_keys::{ChooseKeys, choose_keys};
pub use conv::{CausalConv, causal_conv, delayed, previous, spaced_conv};
pub use linear::{Linear, expert_linear, linear};
pub use ngrams::NGrams;
pub use pool::{Pool, mean_pool, pool};
pub use rows::{Earlier, Embed, JoinRows, LookUp, SelectRows, earlier_in_step, embed, join_rows, look_up, select_rows};
pub use scan::{HeadOrder, Scan, ScanShape, scan};
use tensorweld_graph::{AnchorDecoders, DType, Op, Result, Rows, Type, ensure};
pub use top_k::{TopK, score_order, top_k};

/// Declares [`BuiltinAnchor`] and [`anchor_decoders`] from one list.
macro_rules! builtin_anchors {
    ($($anchor:ident),* $(,)?) => {
        /// A node's op as one of the built-in anchors. A backend matches on it to choose a kernel, so the compiler finds
        /// every backend that has not been told of a new anchor.
        #[derive(Debug, Clone, Copy)]
        pub enum BuiltinAnchor<'a> {
            $(#[doc = concat!("See [`", stringify!($anchor), "`].")] $anchor(&'a $anchor),)*
        }

        impl<'a> BuiltinAnchor<'a> {
            /// `None` for an anchor from outside, and for any op that is not an anchor.
            pub fn of(op: &'a Op) -> Option<Self> {
                None$(.or_else(|| op.anchor().map(Self::$anchor)))*
            }
        }

        /// Deserialisers for the built-in anchors.
        pub fn anchor_decoders() -> AnchorDecoders {
            let mut decoders = AnchorDecoders::default();
            $(decoders.register::<$anchor>($anchor::NAME);)*
            decoders
        }
    };
}

builtin_anchors![
    Append, Attend, CausalConv, ChooseKeys, Earlier, Embed, JoinRows, Linear, LookUp, NGrams, Pool, Scan, SelectRows,
    TopK
];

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
