//! The one buffer that holds every repacked matrix.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tensorweld_formats::{Bytes, Checkpoint};
use tensorweld_graph::Weight;

use crate::Result;
use crate::cpu::pool::Pool;
use crate::host::{Buffer, TILE};

/// About how much of the file a task repacks before it lets those pages go.
const TASK_BYTES: usize = 4 << 20;

/// Fills one zeroed tile from its rows in the file.
type Repack = Box<dyn Fn(&[u8], &mut [u8]) + Send + Sync>;

/// Where a matrix's tiles lie in the buffer.
#[derive(Debug, Clone, Copy)]
pub(super) struct Tiles {
    start: usize,
    tile_bytes: usize,
    count: usize,
}

impl Tiles {
    pub fn get<'a>(&self, buffer: &'a [u8], tile: usize) -> &'a [u8] {
        &buffer[self.start + tile * self.tile_bytes..][..self.tile_bytes]
    }
}

/// The matrices that a plan will need. Nothing is read until [`WeightStore::fill`].
#[derive(Default)]
pub(crate) struct WeightStore {
    placed: HashMap<Weight, Tiles>,
    pending: Vec<(Tiles, Bytes, Repack)>,
    bytes: usize,
}

impl WeightStore {
    /// The size of the buffer: that of the matrices in the file, with their rows rounded up to whole tiles.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn place(&mut self, weight: &Weight, checkpoint: &Checkpoint, repack: Repack) -> Result<Tiles> {
        if let Some(tiles) = self.placed.get(weight) {
            return Ok(*tiles);
        }
        let [_, outputs, inputs] = weight.shape.padded();
        let tiles = Tiles {
            start: self.bytes,
            tile_bytes: TILE * weight.format.row_bytes(inputs),
            count: outputs.div_ceil(TILE),
        };
        self.bytes += tiles.count * tiles.tile_bytes;
        self.placed.insert(weight.clone(), tiles);
        self.pending.push((tiles, weight.bytes(checkpoint)?, repack));
        Ok(tiles)
    }

    /// Reads and repacks every matrix, releasing the file's pages as it goes so that no weight is resident twice.
    pub fn fill(self, pool: &mut Pool, progress: &(dyn Fn(u64, u64) + Sync)) -> Result<Buffer> {
        let (mut buffer, done) = (Buffer::new(self.bytes, "the weights")?, AtomicU64::new(0));
        let (mut rest, mut tasks) = (buffer.view_mut::<u8>(), Vec::new());
        for (tiles, file, repack) in &self.pending {
            let (matrix, run) =
                (rest.split_off_mut(..tiles.count * tiles.tile_bytes), TASK_BYTES.next_multiple_of(tiles.tile_bytes));
            for (at, packed) in matrix.expect("the buffer holds every matrix").chunks_mut(run).enumerate() {
                tasks.push((file.slice(at * run..file.len().min((at + 1) * run)), packed, tiles.tile_bytes, repack));
            }
        }
        pool.for_chunks(&mut tasks, 1, |_, task, _| {
            let (file, packed, tile_bytes, repack) = &mut task[0];
            file.chunks(*tile_bytes).zip(packed.chunks_mut(*tile_bytes)).for_each(|(rows, tile)| repack(rows, tile));
            file.release();
            progress(done.fetch_add(packed.len() as u64, Relaxed) + packed.len() as u64, self.bytes as u64);
        });
        // Faults map whole runs of pages, which reach into what a neighbouring task had already released.
        self.pending.iter().for_each(|(_, file, _)| file.release());
        Ok(buffer)
    }
}
