//! The one buffer that holds every repacked matrix.
//!
//! It is backed by huge pages, and the file's pages are released as they are read. The embedding table and mapped
//! experts are not in it: they stay in the file.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use tensorweld_codegen::{Buffer, Error, ProgressFn, Result};
use tensorweld_formats::Blocks;
use tensorweld_graph::Weight;
use tensorweld_reference::host::TILE;

use crate::pool::Pool;

/// About how much of the file a task repacks before it lets those pages go.
const TASK_BYTES: usize = 4 << 20;

/// Fills one zeroed tile from its rows in the file.
type Repack = Box<dyn Fn(&[u8], &mut [u8]) + Send + Sync>;

/// The sizes of a weight, which is one or more matrices. Tiles are counted through them all, and none spans two.
#[derive(Debug, Clone, Copy)]
pub(super) struct Stack {
    pub matrices: usize,
    pub outputs: usize,
    row_bytes: usize,
}

impl Stack {
    pub fn of(weight: &Weight) -> Self {
        let [matrices, outputs, inputs] = weight.shape.padded();
        Self { matrices, outputs, row_bytes: weight.format.row_bytes(inputs) }
    }

    pub fn tile_bytes(self) -> usize {
        TILE * self.row_bytes
    }

    pub fn tiles_per_matrix(self) -> usize {
        self.outputs.div_ceil(TILE)
    }

    pub fn matrix_bytes(self) -> usize {
        self.tiles_per_matrix() * self.tile_bytes()
    }

    fn tiles(self) -> usize {
        self.matrices * self.tiles_per_matrix()
    }

    /// Where the file has the rows of these tiles.
    pub fn file_bytes(self, tiles: Range<usize>) -> Range<usize> {
        let tiles_per_matrix = self.tiles_per_matrix();
        let start =
            |tile: usize| (tile / tiles_per_matrix * self.outputs + tile % tiles_per_matrix * TILE) * self.row_bytes;
        start(tiles.start)..start(tiles.end)
    }
}

/// The part of a weight that lies in the buffer.
#[derive(Debug, Clone, Copy)]
pub(super) struct Resident {
    pub start: usize,
    /// The number of its matrices that lie there, from the first on.
    pub matrices: usize,
}

impl Resident {
    /// One tile of the stack, unless that stays in the file.
    pub fn tile(self, stack: Stack, buffer: &[u8], tile: usize) -> Option<&[u8]> {
        let is_resident = tile < self.matrices * stack.tiles_per_matrix();
        is_resident.then(|| &buffer[self.start + tile * stack.tile_bytes()..][..stack.tile_bytes()])
    }
}

/// A weight that has its place in the buffer, but has not been read.
struct PendingWeight {
    /// The matrices that are to be read.
    stack: Stack,
    file: Blocks,
    repack: Repack,
}

/// The matrices that a plan will need. Nothing is read until [`WeightStore::fill`].
pub(crate) struct WeightStore {
    placed: HashMap<Weight, Resident>,
    pending: Vec<PendingWeight>,
    bytes: usize,
    /// The bytes of routed experts that it may still take.
    spare_expert_bytes: usize,
}

impl WeightStore {
    /// A store that takes routed experts, in the order in which they are placed, up to this many bytes.
    pub fn new(resident_expert_bytes: usize) -> Self {
        Self { placed: HashMap::new(), pending: Vec::new(), bytes: 0, spare_expert_bytes: resident_expert_bytes }
    }

    /// The size of the buffer: that of the matrices in the file, with their rows rounded up to whole tiles.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Reserves room for a weight's tiles, unless it has some already. Of routed experts, it takes as many as fit.
    pub(super) fn place(&mut self, weight: &Weight, file: &Blocks, is_routed: bool, repack: Repack) -> Resident {
        if let Some(&resident) = self.placed.get(weight) {
            return resident;
        }
        let mut stack = Stack::of(weight);
        if is_routed {
            stack.matrices = stack.matrices.min(self.spare_expert_bytes / stack.matrix_bytes());
            self.spare_expert_bytes -= stack.matrices * stack.matrix_bytes();
        }
        self.add(weight, stack, file, repack)
    }

    /// Reserves `bytes` for a weight that one call of `repack` takes as a whole, and returns where they start.
    pub fn place_whole(&mut self, weight: &Weight, file: &Blocks, bytes: usize, repack: Repack) -> usize {
        let one_tile = Stack { matrices: 1, outputs: TILE, row_bytes: bytes.div_ceil(TILE) };
        self.placed.get(weight).copied().unwrap_or_else(|| self.add(weight, one_tile, file, repack)).start
    }

    fn add(&mut self, weight: &Weight, stack: Stack, file: &Blocks, repack: Repack) -> Resident {
        let resident = Resident { start: self.bytes, matrices: stack.matrices };
        self.bytes += stack.matrices * stack.matrix_bytes();
        self.placed.insert(weight.clone(), resident);
        self.pending.push(PendingWeight { stack, file: file.clone(), repack });
        resident
    }

    /// Reads and repacks every matrix, releasing the file's pages as it goes so that no weight is resident twice.
    pub fn fill(self, pool: &mut Pool, progress: ProgressFn<'_>) -> Result<Buffer> {
        let mut buffer = Buffer::new(self.bytes, "the weights")?;
        let done = AtomicU64::new(0);
        let mut rest = buffer.view_mut::<u8>();
        let mut tasks = Vec::new();
        for weight @ PendingWeight { stack, .. } in &self.pending {
            let tiles_per_task = TASK_BYTES.div_ceil(stack.tile_bytes());
            for tiles in
                (0..stack.tiles()).step_by(tiles_per_task).map(|first| first..stack.tiles().min(first + tiles_per_task))
            {
                let packed =
                    rest.split_off_mut(..tiles.len() * stack.tile_bytes()).expect("the buffer holds every tile");
                tasks.push((weight, tiles, packed));
            }
        }
        let is_cancelled = AtomicBool::new(false);
        pool.for_chunks(&mut tasks, 1, |_, task, _| {
            if is_cancelled.load(Relaxed) {
                return;
            }
            let (PendingWeight { stack, file, repack }, tiles, packed) = &mut task[0];
            // A weight that is repacked as a whole may be shorter in the file.
            let in_file = |tiles| {
                let Range { start, end } = stack.file_bytes(tiles);
                start..end.min(file.byte_len())
            };
            let rows = file.slice(in_file(tiles.clone()));
            rows.populate();
            for (tile, packed) in tiles.clone().zip(packed.chunks_mut(stack.tile_bytes())) {
                repack(&file.read(in_file(tile..tile + 1)), packed);
            }
            rows.release();
            let done = done.fetch_add(packed.len() as u64, Relaxed) + packed.len() as u64;
            is_cancelled.fetch_or(progress(done, self.bytes as u64).is_break(), Relaxed);
        });
        // Faults map whole runs of pages, which reach into what a neighbouring task had already released.
        self.pending.iter().for_each(|weight| weight.file.release());
        if is_cancelled.into_inner() { Err(Error::Cancelled) } else { Ok(buffer) }
    }
}
