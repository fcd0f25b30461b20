//! How portable attention divides its queries among cubes and units.

use tensorweld_driver::Target;
use tensorweld_graph::{PAGE_TOKENS, Result, ensure};

use crate::definition::UNITS;
use crate::kernels::attention::AttentionShape;
use crate::kernels::attention::chunks::Chunks;
use crate::kernels::attention::split::SplitKv;

/// The units that compute one query's softmax.
pub(super) const SUBWARP: usize = 8;

/// The distance between two queries' scores in shared memory. The padding avoids bank conflicts among the sub-warps of
/// a plane.
pub(super) const SCORES_STRIDE: usize = PAGE_TOKENS + SUBWARP;

/// The most queries whose sums of values a unit keeps in registers.
const MAX_SUMS: usize = 8;

/// The work of a cube: some query heads that share a KV head, for some consecutive tokens.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PortableTiling {
    pub(super) attention: AttentionShape,
    /// The query heads of a cube.
    pub(super) cube_heads: usize,
    /// The tokens of a cube, a power of two. They never cross a position that is a multiple of it.
    pub(super) cube_tokens: usize,
}

impl PortableTiling {
    /// The largest tile that fits the device, for batches of up to `max_rows` tokens.
    pub fn new(attention: AttentionShape, max_rows: usize, target: Target) -> Result<Self> {
        let AttentionShape { key_width: key, value_width: value, page, .. } = attention;
        let mut tiling = Self { attention, cube_heads: 1, cube_tokens: 1 };
        let fits = |tiling: Self| {
            tiling.queries() <= UNITS / SUBWARP
                && attention.value_quads() <= UNITS
                && tiling.sums_per_unit() <= MAX_SUMS
                && tiling.shared_bytes(target.plane) <= target.shared_bytes
        };
        ensure!(fits(tiling), "keys of {key} and values of {value} are too wide for this GPU; use --device cpu");
        ensure!(attention.key_start().is_multiple_of(4), "no GPU kernel reads a key of {key} from these latents");
        let group = attention.group();
        let divisors = (1..=group).filter(|&cube_heads| group.is_multiple_of(cube_heads));
        tiling = divisors
            .map(|cube_heads| Self { cube_heads, ..tiling })
            .rfind(|&candidate| fits(candidate))
            .unwrap_or(tiling);
        let sharing = if attention.selected.is_some() || page.extent.block() > 1 { 1 } else { max_rows };
        let powers = (0..=sharing.ilog2()).map(|power| Self { cube_tokens: 1 << power, ..tiling });
        Ok(powers.take_while(|&candidate| fits(candidate)).last().unwrap_or(tiling))
    }

    /// Split-KV for every row of a batch of up to `max_rows` tokens, if their partial results fit `scratch_bytes`.
    pub fn split(self, max_rows: usize, scratch_bytes: usize) -> Option<SplitKv> {
        let split = SplitKv::new(self.attention, Chunks::fine(self.attention), max_rows, max_rows, scratch_bytes);
        split.splits_every_row().then_some(split)
    }

    /// The cubes on the y axis, which share out a token's heads.
    pub fn cubes(self) -> usize {
        self.attention.heads / self.cube_heads
    }

    pub(super) fn key_quads(self) -> usize {
        self.attention.key_width.div_ceil(4)
    }

    /// The queries of a cube.
    pub(super) fn queries(self) -> usize {
        self.cube_tokens * self.cube_heads
    }

    /// The groups of units that each cover a whole value, a quad to a unit. The groups take the queries in turn.
    pub(super) fn value_groups(self) -> usize {
        UNITS / self.attention.value_quads().next_power_of_two()
    }

    /// The shared memory of a cube, on a device with planes of this width.
    fn shared_bytes(self, plane: usize) -> usize {
        let for_subwarps = if plane < SUBWARP { 4 * UNITS } else { 0 };
        4 * self.queries() * (4 * self.key_quads() + SCORES_STRIDE + 4) + 4 * PAGE_TOKENS + for_subwarps
    }

    /// The queries whose sums of values a unit keeps in registers.
    pub(super) fn sums_per_unit(self) -> usize {
        self.queries().div_ceil(self.value_groups())
    }
}
