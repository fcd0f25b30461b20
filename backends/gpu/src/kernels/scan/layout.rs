//! How a GPU stores the recurrent state of a scan.

use tensorweld_graph::MAX_DRAFT_TOKENS;
use tensorweld_ops::ScanShape;

/// The units that hold one column of the state.
pub(super) const SUBWARP: usize = 8;
const _: () = assert!(MAX_DRAFT_TOKENS <= 2 * SUBWARP);

/// The positions in the ring of logged keys. Cubes read the last forward pass's keys while others write this one's, so
/// it holds both.
pub(super) const KEY_RING: usize = 2 * (MAX_DRAFT_TOKENS + 1);

/// The sizes of a scan's state on a GPU.
pub(crate) trait ScanLayout {
    /// The size of a slot, which is `[head, column, state and log]` and then `[position, key head, logged quads]`. Keys
    /// are padded to give every unit of a sub-warp as many quads.
    fn slot_bytes(self) -> usize;
    /// The columns of all heads, which is the width of a row of values.
    fn columns(self) -> usize;
    /// The columns that share a key head.
    fn columns_per_key_head(self) -> usize;
    /// The quads of a column, or of a key, that one unit holds.
    fn unit_quads(self) -> usize;
    /// A unit's quads of a logged key, and then of its decays if each row of the state has its own.
    fn logged_quads(self) -> usize;
}

impl ScanLayout for ScanShape {
    fn slot_bytes(self) -> usize {
        16 * SUBWARP * (self.columns() * (self.unit_quads() + 1) + KEY_RING * self.key_heads * self.logged_quads())
    }

    fn columns(self) -> usize {
        self.heads * self.value_width
    }

    fn columns_per_key_head(self) -> usize {
        self.columns() / self.key_heads
    }

    fn unit_quads(self) -> usize {
        self.key_width.div_ceil(4 * SUBWARP)
    }

    fn logged_quads(self) -> usize {
        self.unit_quads() * (1 + usize::from(self.decays_by_row))
    }
}
