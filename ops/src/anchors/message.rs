//! The anchors by which the ranks of a sharded model pass rows to each other.
//!
//! Only the compiler adds them. An executor runs them itself, since it alone has the link to the other ranks.

use serde::{Deserialize, Serialize};
use tensorweld_graph::{Anchor, Call, DType, Result, Rows, Shape, Type, arity, ensure};

/// Sends the rows of its operand to other ranks, without waiting for them. Its result has no meaning.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SendToRanks {
    /// The ranks that get the rows.
    pub ranks: Vec<usize>,
    /// Tells this message from the others that the sender has in one forward pass.
    pub tag: usize,
}

impl SendToRanks {
    /// The op's name in dumps and registries.
    pub const NAME: &str = "send_to_ranks";
}

impl Anchor for SendToRanks {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn attributes(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let [rows] = arity(inputs)?;
        check_can_travel(rows)?;
        Ok(Type::f32(rows.rows, Shape::SCALAR))
    }

    fn reference(&self, call: Call<'_, '_>) {
        call.output.fill(0.0);
    }
}

/// Waits for the rows that another rank sends. Its operand is not read: it gives the entry point, and stays
/// in memory until the rows have arrived.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReceiveFromRank {
    /// The sender.
    pub rank: usize,
    /// The [tag](SendToRanks::tag) that the sender gives the message.
    pub tag: usize,
    /// The type of the rows.
    pub ty: Type,
}

impl ReceiveFromRank {
    /// The op's name in dumps and registries.
    pub const NAME: &str = "receive_from_rank";
}

impl Anchor for ReceiveFromRank {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn attributes(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type> {
        let [_] = arity(inputs)?;
        check_can_travel(self.ty).map(|()| self.ty)
    }

    /// The reference has no other rank to hear from.
    fn reference(&self, call: Call<'_, '_>) {
        call.output.fill(f32::NAN);
    }
}

/// Int8 values have each backend's own layout, and state stays where it is.
fn check_can_travel(ty: Type) -> Result<()> {
    let is_plain = matches!(ty.dtype, DType::F32 | DType::U32) && ty.rows != Rows::Shared;
    ensure!(is_plain, "only rows of floats or indices pass between ranks, not {ty}");
    Ok(())
}
