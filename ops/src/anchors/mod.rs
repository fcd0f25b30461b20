//! The built-in anchors. Each file has an anchor's builder function, type rule, cost and reference implementation.

mod append;
mod attend;
mod choose_keys;
mod conv;
mod linear;
mod lora;
mod message;
mod ngrams;
mod operands;
mod pool;
mod rows;
mod scan;
mod top_k;

pub use append::{Append, append, append_keys, append_latents, append_over, append_within, kv_cache_of};
pub use attend::{Attend, AttendedRows};
pub use choose_keys::{ChooseKeys, choose_keys};
pub use conv::{CausalConv, causal_conv, delayed, previous, spaced_conv};
pub use linear::{Linear, expert_linear, linear};
pub use lora::Lora;
pub use message::{ReceiveFromRank, SendToRanks};
pub use ngrams::NGrams;
pub use pool::{Pool, mean_pool, pool};
pub use rows::{Earlier, Embed, JoinRows, LookUp, SelectRows, earlier_in_step, embed, join_rows, look_up, select_rows};
pub use scan::{HeadOrder, Scan, ScanShape, scan};
use tensorweld_graph::{AnchorDecoders, Op};
pub use top_k::{TopK, score_order, top_k};

/// Declares [`BuiltinAnchor`] and [`anchor_decoders`] from one list.
macro_rules! builtin_anchors {
    ($($anchor:ident),* $(,)?) => {
        /// A node's op as one of the built-in anchors. A backend matches on it to choose a kernel, so the compiler
        /// finds every backend that has not been told of a new anchor.
        #[derive(Debug, Clone, Copy)]
        pub enum BuiltinAnchor<'a> {
            $(#[doc = concat!("See [`", stringify!($anchor), "`].")] $anchor(&'a $anchor),)*
        }

        impl<'a> BuiltinAnchor<'a> {
            /// The built-in anchor that `op` is. It is `None` for an anchor from another crate, and for any other op.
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
    Append,
    Attend,
    CausalConv,
    ChooseKeys,
    Earlier,
    Embed,
    JoinRows,
    Linear,
    LookUp,
    Lora,
    NGrams,
    Pool,
    ReceiveFromRank,
    Scan,
    SelectRows,
    SendToRanks,
    TopK
];
