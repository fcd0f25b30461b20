//! Fills the store's buffers. While one batch of weights goes to the device, all other cores repack the next.

use rayon::prelude::*;
use tensorweld_codegen::{Constants, Error, ProgressFn, Result};
use tensorweld_driver::{BufferId, Driver};
use tensorweld_formats::{Blocks, Checkpoint};

use super::layout::{Layout, TILE};
use super::repack::repack_tile;
use super::scheme::codebook;
use super::{Place, Store};
use crate::failed;

/// A batch has about this many of the file's bytes. Two batches are in system memory at once.
const MAX_BATCH_BYTES: usize = 32 << 20;
/// Small models have smaller batches, so that their work overlaps too.
const MIN_BATCHES: usize = 8;

/// Neighbouring tiles of one matrix, as the file has them.
struct Piece {
    rows: Blocks,
    layout: Layout,
    place: Place,
}

impl Piece {
    /// The file's bytes for one tile.
    fn file_tile(layout: Layout) -> usize {
        TILE * layout.format.row_bytes(layout.inputs)
    }

    /// Its size on the device.
    fn words(&self) -> usize {
        self.rows.byte_len().div_ceil(Self::file_tile(self.layout)) * self.layout.tile_bytes() / 4
    }

    fn repack(&self, tiles: &mut [u32]) {
        let rows = self.rows.to_bytes();
        let work =
            rows.par_chunks(Self::file_tile(self.layout)).zip(tiles.par_chunks_mut(self.layout.tile_bytes() / 4));
        work.for_each(|(rows, tile)| repack_tile(self.layout, rows, tile));
    }
}

/// Pieces with their tiles, which lie one after another.
#[derive(Default)]
struct Batch<'a> {
    pieces: &'a [Piece],
    words: Vec<u32>,
}

impl<'a> Batch<'a> {
    /// Takes its next pieces from the front of `waiting`, and repacks them.
    fn refill(&mut self, waiting: &mut &'a [Piece], batch_bytes: usize) {
        let mut bytes = 0;
        let has_room = |piece: &&Piece| {
            let has_room = bytes < batch_bytes;
            bytes += piece.rows.byte_len();
            has_room
        };
        (self.pieces, *waiting) = waiting.split_at(waiting.iter().take_while(has_room).count());
        let words = self.pieces.iter().map(Piece::words).sum();
        if self.words.len() < words {
            self.words = vec![0; words];
        }
        let mut rest = &mut self.words[..];
        let shares =
            self.pieces.iter().map(|piece| rest.split_off_mut(..piece.words()).expect("there is room for all"));
        Vec::from_iter(shares).into_par_iter().zip(self.pieces).for_each(|(tiles, piece)| piece.repack(tiles));
    }

    fn write(&self, driver: &mut dyn Driver, banks: &[BufferId]) -> Result<()> {
        let mut rest = &self.words[..];
        self.pieces.iter().try_for_each(|piece| {
            let tiles = rest.split_off(..piece.words()).expect("it has the tiles of all its pieces");
            write(driver, banks, &piece.place, bytemuck::cast_slice(tiles))
        })
    }
}

fn write(driver: &mut dyn Driver, banks: &[BufferId], place: &Place, bytes: &[u8]) -> Result<()> {
    driver.write(banks[place.bank], place.bytes.start, bytes).map_err(failed)
}

fn file_bytes(pieces: &[Piece]) -> u64 {
    pieces.iter().map(|piece| piece.rows.byte_len() as u64).sum()
}

impl Store {
    /// Allocates the buffers and fills them. `progress` hears the file's bytes that are done, and their total.
    pub fn upload(
        &self,
        driver: &mut dyn Driver,
        checkpoint: &Checkpoint,
        constants: &Constants,
        progress: ProgressFn<'_>,
    ) -> Result<Vec<BufferId>> {
        let allocated = self.banks.iter().map(|&bytes| driver.allocate(bytes, "the weights").map_err(failed));
        let banks = allocated.collect::<Result<Vec<_>>>()?;
        for (&id, place) in &self.constants {
            write(driver, &banks, place, bytemuck::cast_slice(constants.get(id)))?;
        }
        for (&format, place) in &self.codebooks {
            write(driver, &banks, place, bytemuck::cast_slice(&codebook(format)))?;
        }

        let batch_bytes = self.bytes().div_ceil(MIN_BATCHES).min(MAX_BATCH_BYTES);
        let pieces = self.pieces(checkpoint, batch_bytes / 2)?;
        let total = file_bytes(&pieces);
        let mut done = 0;
        let mut waiting = &pieces[..];
        let [mut ready, mut next] = <[Batch; 2]>::default();
        ready.refill(&mut waiting, batch_bytes);
        while !ready.pieces.is_empty() {
            rayon::in_place_scope(|scope| {
                scope.spawn(|_| next.refill(&mut waiting, batch_bytes));
                scope.spawn(|_| ready.pieces.iter().for_each(|piece| piece.rows.release()));
                ready.write(driver, &banks)
            })?;
            done += file_bytes(ready.pieces);
            progress(done, total).continue_value().ok_or(Error::Cancelled)?;
            std::mem::swap(&mut ready, &mut next);
        }
        Ok(banks)
    }

    /// All the matrices, in the order of their use, which is close to that of the file. A piece of several tiles has
    /// at most `piece_bytes`.
    fn pieces(&self, checkpoint: &Checkpoint, piece_bytes: usize) -> Result<Vec<Piece>> {
        let mut matrices = Vec::from_iter(&self.matrices);
        matrices.sort_by_key(|(_, stored)| (stored.parts[0].bank, stored.parts[0].bytes.start));
        let mut pieces = Vec::new();
        for ((weight, _), stored) in matrices {
            let file = weight.blocks(checkpoint)?;
            let matrix_bytes = file.byte_len() / stored.matrices;
            let file_tile = Piece::file_tile(stored.layout);
            // A power of two, so that no piece crosses from one part into the next.
            let at_once = stored.part_tiles.min(1 << (piece_bytes / file_tile).max(1).ilog2());
            for matrix in 0..stored.matrices {
                let whole = file.slice(matrix * matrix_bytes..(matrix + 1) * matrix_bytes);
                pieces.extend((0..stored.tiles).step_by(at_once).map(|tile| Piece {
                    rows: whole.slice(tile * file_tile..matrix_bytes.min((tile + at_once) * file_tile)),
                    layout: stored.layout,
                    place: stored.tail(matrix * stored.tiles + tile),
                }));
            }
        }
        Ok(pieces)
    }
}
