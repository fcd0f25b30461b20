//! The one buffer that holds every repacked matrix.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use tensorweld_formats::{Blocks, Checkpoint};
use tensorweld_graph::Weight;

use crate::pool::Pool;
use tensorweld_codegen::Buffer;
use tensorweld_codegen::{Error, ProgressFn, Result};
use tensorweld_reference::host::TILE;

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

    fn tiles(self) -> usize {
        self.matrices * self.outputs.div_ceil(TILE)
    }

    /// Where the file has the rows of these tiles.
    pub fn file_bytes(self, tiles: Range<usize>) -> Range<usize> {
        let each = self.outputs.div_ceil(TILE);
        let start = |tile: usize| (tile / each * self.outputs + tile % each * TILE) * self.row_bytes;
        start(tiles.start)..start(tiles.end)
    }
}

/// Where a weight's tiles lie in the buffer.
#[derive(Debug, Clone, Copy)]
pub(super) struct Tiles {
    start: usize,
    tile_bytes: usize,
}

impl Tiles {
    pub fn get<'a>(&self, buffer: &'a [u8], tile: usize) -> &'a [u8] {
        &buffer[self.start + tile * self.tile_bytes..][..self.tile_bytes]
    }
}

/// The matrices that a plan will need. Nothing is read until [`WeightStore::fill`].
pub(crate) struct WeightStore {
    placed: HashMap<Weight, Tiles>,
    pending: Vec<(Stack, Blocks, Repack)>,
    bytes: usize,
    maps_experts: bool,
}

impl WeightStore {
    pub fn new(maps_experts: bool) -> Self {
        Self { placed: HashMap::new(), pending: Vec::new(), bytes: 0, maps_experts }
    }

    /// Whether routed experts are to stay in the file, and out of the store.
    pub(super) fn maps_experts(&self) -> bool {
        self.maps_experts
    }

    /// The size of the buffer: that of the matrices in the file, with their rows rounded up to whole tiles.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn place(&mut self, weight: &Weight, checkpoint: &Checkpoint, repack: Repack) -> Result<Tiles> {
        if let Some(tiles) = self.placed.get(weight) {
            return Ok(*tiles);
        }
        let stack = Stack::of(weight);
        let tiles = Tiles { start: self.bytes, tile_bytes: stack.tile_bytes() };
        self.bytes += stack.tiles() * stack.tile_bytes();
        self.placed.insert(weight.clone(), tiles);
        self.pending.push((stack, weight.blocks(checkpoint)?, repack));
        Ok(tiles)
    }

    /// Reads and repacks every matrix, releasing the file's pages as it goes so that no weight is resident twice.
    pub fn fill(self, pool: &mut Pool, progress: ProgressFn<'_>) -> Result<Buffer> {
        let (mut buffer, done) = (Buffer::new(self.bytes, "the weights")?, AtomicU64::new(0));
        let (mut rest, mut tasks) = (buffer.view_mut::<u8>(), Vec::new());
        for (stack, file, repack) in &self.pending {
            let run = TASK_BYTES.div_ceil(stack.tile_bytes());
            for tiles in (0..stack.tiles()).step_by(run).map(|first| first..stack.tiles().min(first + run)) {
                let packed =
                    rest.split_off_mut(..tiles.len() * stack.tile_bytes()).expect("the buffer holds every tile");
                tasks.push((stack, file, repack, tiles, packed));
            }
        }
        let is_cancelled = AtomicBool::new(false);
        pool.for_chunks(&mut tasks, 1, |_, task, _| {
            if is_cancelled.load(Relaxed) {
                return;
            }
            let (stack, file, repack, tiles, packed) = &mut task[0];
            let rows = file.slice(stack.file_bytes(tiles.clone()));
            rows.populate();
            for (tile, packed) in tiles.clone().zip(packed.chunks_mut(stack.tile_bytes())) {
                repack(&file.read(stack.file_bytes(tile..tile + 1)), packed);
            }
            rows.release();
            let done = done.fetch_add(packed.len() as u64, Relaxed) + packed.len() as u64;
            is_cancelled.fetch_or(progress(done, self.bytes as u64).is_break(), Relaxed);
        });
        // Faults map whole runs of pages, which reach into what a neighbouring task had already released.
        self.pending.iter().for_each(|(_, file, _)| file.release());
        if is_cancelled.into_inner() { Err(Error::Cancelled) } else { Ok(buffer) }
    }
}
