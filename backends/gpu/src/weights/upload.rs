//! Fills the store's buffers. While one batch of weights goes to the device, all other cores repack the next.

use rayon::prelude::*;
use tensorweld_codegen::{Constants, Error, ProgressFn, Result};
use tensorweld_driver::{BufferId, Driver};
use tensorweld_formats::{Blocks, Checkpoint};

use super::layout::{Layout, TILE};
use super::repack::repack_tile;
use super::scheme::codebook;
use super::{BufferRange, WeightStore};
use crate::device_error;

/// A batch has about this many of the file's bytes. Two batches are in system memory at once.
const MAX_BATCH_BYTES: usize = 32 << 20;
/// Small models have smaller batches, so that their work overlaps too.
const MIN_BATCHES: usize = 8;

/// Neighbouring tiles of one matrix, as the file has them, and their place on the device.
struct Chunk {
    rows: Blocks,
    layout: Layout,
    place: BufferRange,
}

impl Chunk {
    /// The bytes that one tile's rows take in the file.
    fn file_tile_bytes(layout: Layout) -> usize {
        TILE * layout.format.row_bytes(layout.inputs)
    }

    /// The chunk's size on the device, in words.
    fn words(&self) -> usize {
        self.rows.byte_len().div_ceil(Self::file_tile_bytes(self.layout)) * self.layout.tile_bytes() / 4
    }

    fn repack(&self, tiles: &mut [u32]) {
        let rows = self.rows.to_bytes();
        let work =
            rows.par_chunks(Self::file_tile_bytes(self.layout)).zip(tiles.par_chunks_mut(self.layout.tile_bytes() / 4));
        work.for_each(|(rows, tile)| repack_tile(self.layout, rows, tile));
    }
}

/// Chunks that are repacked together and then uploaded together, with their tiles one after another in `words`.
#[derive(Default)]
struct StagingBatch<'a> {
    chunks: &'a [Chunk],
    words: Vec<u32>,
}

impl<'a> StagingBatch<'a> {
    /// Takes its next chunks from the front of `waiting`, and repacks them.
    fn refill(&mut self, waiting: &mut &'a [Chunk], batch_bytes: usize) {
        let mut bytes = 0;
        let has_room = |chunk: &&Chunk| {
            let has_room = bytes < batch_bytes;
            bytes += chunk.rows.byte_len();
            has_room
        };
        let count = waiting.iter().take_while(has_room).count();
        self.chunks = waiting.split_off(..count).expect("no more are counted than wait");
        let words = self.chunks.iter().map(Chunk::words).sum();
        if self.words.len() < words {
            self.words = vec![0; words];
        }
        let mut rest = &mut self.words[..];
        let shares =
            self.chunks.iter().map(|chunk| rest.split_off_mut(..chunk.words()).expect("there is room for all"));
        Vec::from_iter(shares).into_par_iter().zip(self.chunks).for_each(|(tiles, chunk)| chunk.repack(tiles));
    }

    fn write(&self, driver: &mut dyn Driver, banks: &[BufferId]) -> Result<()> {
        let mut rest = &self.words[..];
        for chunk in self.chunks {
            let tiles = rest.split_off(..chunk.words()).expect("it has the tiles of all its chunks");
            write(driver, banks, &chunk.place, bytemuck::cast_slice(tiles))?;
        }
        Ok(())
    }
}

fn write(driver: &mut dyn Driver, banks: &[BufferId], place: &BufferRange, bytes: &[u8]) -> Result<()> {
    driver.write(banks[place.bank], place.bytes.start, bytes).map_err(device_error)
}

fn file_bytes(chunks: &[Chunk]) -> u64 {
    chunks.iter().map(|chunk| chunk.rows.byte_len() as u64).sum()
}

impl WeightStore {
    /// Allocates the buffers and fills them. `progress` is told the file's bytes that are done, and their total.
    pub fn upload(
        &self,
        driver: &mut dyn Driver,
        checkpoint: &Checkpoint,
        constants: &Constants,
        progress: ProgressFn<'_>,
    ) -> Result<Vec<BufferId>> {
        let allocated = self.banks.iter().map(|&bytes| driver.allocate(bytes, "the weights").map_err(device_error));
        let banks = allocated.collect::<Result<Vec<_>>>()?;
        for (&id, place) in &self.constants {
            write(driver, &banks, place, bytemuck::cast_slice(constants.get(id)))?;
        }
        for (weight, place) in &self.factors {
            write(driver, &banks, place, &weight.bytes(checkpoint)?)?;
        }
        for (&format, place) in &self.codebooks {
            write(driver, &banks, place, bytemuck::cast_slice(&codebook(format)))?;
        }
        for (program, place) in self.program_tables.values() {
            write(driver, &banks, place, bytemuck::cast_slice(&program.tables))?;
        }

        let batch_bytes = self.bytes().div_ceil(MIN_BATCHES).min(MAX_BATCH_BYTES);
        let chunks = self.chunks(checkpoint, batch_bytes / 2)?;
        let total = file_bytes(&chunks);
        let mut done = 0;
        let mut waiting = &chunks[..];
        let mut ready = StagingBatch::default();
        let mut next = StagingBatch::default();
        ready.refill(&mut waiting, batch_bytes);
        while !ready.chunks.is_empty() {
            rayon::in_place_scope(|scope| {
                scope.spawn(|_| next.refill(&mut waiting, batch_bytes));
                scope.spawn(|_| ready.chunks.iter().for_each(|chunk| chunk.rows.release()));
                ready.write(driver, &banks)
            })?;
            done += file_bytes(ready.chunks);
            progress(done, total).continue_value().ok_or(Error::Cancelled)?;
            std::mem::swap(&mut ready, &mut next);
        }
        Ok(banks)
    }

    /// Cuts all matrices into chunks, in the order of their use, which is close to that of the file. A chunk of several
    /// tiles has at most `max_chunk_bytes`.
    fn chunks(&self, checkpoint: &Checkpoint, max_chunk_bytes: usize) -> Result<Vec<Chunk>> {
        let mut matrices = Vec::from_iter(&self.matrices);
        matrices.sort_by_key(|(_, stored)| (stored.parts[0].bank, stored.parts[0].bytes.start));
        let mut chunks = Vec::new();
        for ((weight, _), stored) in matrices {
            let file = weight.blocks(checkpoint)?;
            let matrix_bytes = file.byte_len() / stored.matrices;
            let file_tile_bytes = Chunk::file_tile_bytes(stored.layout);
            // A power of two, so that no chunk crosses from one part into the next.
            let tiles_per_chunk = stored.part_tiles.min(1 << (max_chunk_bytes / file_tile_bytes).max(1).ilog2());
            for matrix in 0..stored.matrices {
                let whole = file.slice(matrix * matrix_bytes..(matrix + 1) * matrix_bytes);
                chunks.extend((0..stored.tiles).step_by(tiles_per_chunk).map(|tile| {
                    Chunk {
                        rows: whole.slice(
                            tile * file_tile_bytes..matrix_bytes.min((tile + tiles_per_chunk) * file_tile_bytes),
                        ),
                        layout: stored.layout,
                        place: stored.tiles_from(matrix * stored.tiles + tile),
                    }
                }));
            }
        }
        Ok(chunks)
    }
}
