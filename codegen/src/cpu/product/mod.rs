//! The kernel for a step of matrix products. A task computes whole tiles of outputs, epilogue included.

mod base_three;
mod codecs;
mod epilogue;
mod integer;
mod matrix;
mod store;

use epilogue::Epilogue;
use matrix::{Operand, Routines};
use smallvec::SmallVec;
use store::Tiles;
pub(crate) use store::WeightStore;
use tensorweld_formats::{Checkpoint, Format};
use tensorweld_graph::{DType, Error, Graph};

use super::kernel::{Kernel, Launch};
use super::shared::{Grid, carve};
use super::simd::Simd;
use super::tile::{TileRow, ZERO_ROW};
use crate::host::TILE;
use crate::{Result, Step, Unit};

/// The most rows in a task. Their running sums stay in L2, and unpacking is about a hundredth of the work.
const MOST_ROWS: usize = 264;
/// Rows are shared out in multiples of this, which fills the registers on every instruction set.
const ROW_MULTIPLE: usize = 12;
/// With fewer tiles than this for each thread, rows are shared out too.
const TILES_PER_THREAD: usize = 8;

pub(super) struct Products<S> {
    s: S,
    units: Vec<CompiledUnit<S>>,
}

struct CompiledUnit<S> {
    matrices: Vec<Matrix<S>>,
    epilogue: Epilogue,
    outputs: usize,
}

struct Matrix<S> {
    /// An index into the step's reads.
    input: usize,
    tiles: Tiles,
    routines: Routines<S>,
    format: Format,
    activations: DType,
}

impl<S: Simd> Products<S> {
    pub fn new(
        s: S,
        graph: &Graph,
        step: &Step,
        units: &[Unit],
        checkpoint: &Checkpoint,
        store: &mut WeightStore,
    ) -> Result<Self> {
        let mut compiled = Vec::new();
        for unit in units {
            let mut matrices = Vec::new();
            for product in &unit.products {
                let weight = graph[product.weight].op.weight().expect("validation found a weight");
                let (format, dtype) = (weight.format, graph[step.reads[product.input]].ty.dtype);
                let unsuited = || Error(format!("{}: {format} weights cannot take {dtype} inputs", step.name));
                let routines = Routines::of(format, dtype).ok_or_else(unsuited)?;
                let tiles =
                    store.place(weight, checkpoint, Box::new(move |file, tile| (routines.repack)(s, file, tile)))?;
                matrices.push(Matrix { input: product.input, tiles, routines, format, activations: dtype });
            }
            compiled.push(CompiledUnit {
                matrices,
                epilogue: Epilogue::new(unit),
                outputs: unit.epilogue.inputs[0].width(),
            });
        }
        Ok(Self { s, units: compiled })
    }

    /// The unit, and the tile in it, of a tile counted through all units.
    fn locate(&self, mut tile: usize) -> (usize, usize) {
        let mut unit = 0;
        while let Some(later) = tile.checked_sub(self.units[unit].tiles()) {
            (unit, tile) = (unit + 1, later);
        }
        (unit, tile)
    }
}

impl<S> CompiledUnit<S> {
    fn tiles(&self) -> usize {
        self.outputs.div_ceil(TILE)
    }
}

impl<S: Simd> Kernel for Products<S> {
    fn describe(&self) -> String {
        let matrices = self.units.iter().flat_map(|unit| &unit.matrices);
        let kinds: Vec<String> = matrices.map(|m| format!("{} × {}", m.format, m.activations)).collect();
        format!("tiled products: {}", kinds.join(", "))
    }

    fn scratch_words(&self) -> usize {
        let own = |unit: &CompiledUnit<S>| unit.matrices.len() * MOST_ROWS * TILE + unit.epilogue.scratch_words();
        integer::SCRATCH_WORDS + self.units.iter().map(own).max().unwrap_or(0)
    }

    #[allow(unsafe_code)]
    fn run(&self, launch: Launch<'_, '_>) {
        let Launch { pool, rows: step_rows, inputs, outputs, weights, .. } = launch;
        let outputs: SmallVec<[Grid; 8]> =
            outputs.iter_mut().zip(&self.units).map(|(y, unit)| Grid::new(y, unit.outputs)).collect();
        let tiles: usize = self.units.iter().map(CompiledUnit::tiles).sum();
        let for_threads = (pool.threads() * TILES_PER_THREAD).div_ceil(tiles).min(step_rows / (4 * ROW_MULTIPLE));
        let block = step_rows.div_ceil(step_rows.div_ceil(MOST_ROWS).max(for_threads)).next_multiple_of(ROW_MULTIPLE);

        pool.for_ranges(step_rows.div_ceil(block) * tiles, 1, |range, scratch| {
            for item in range {
                let ((at, tile), first_row) = (self.locate(item % tiles), item / tiles * block);
                let (unit, rows, mut scratch) =
                    (&self.units[at], first_row..step_rows.min(first_row + block), &mut *scratch);
                let sums: &mut [TileRow] = carve(&mut scratch, unit.matrices.len() * rows.len());
                sums.fill(ZERO_ROW);
                for (matrix, sums) in unit.matrices.iter().zip(sums.chunks_mut(rows.len())) {
                    let x = Operand { words: inputs[matrix.input], step_rows, rows: rows.clone() };
                    (matrix.routines.multiply)(self.s, matrix.tiles.get(weights, tile), &x, sums, scratch);
                }

                let columns = tile * TILE..unit.outputs.min((tile + 1) * TILE);
                for first in rows.clone().step_by(epilogue::ROWS) {
                    let some = first..rows.end.min(first + epilogue::ROWS);
                    let product = |index: usize| &sums[index * rows.len() + first - rows.start..][..some.len()];
                    let results = unit.epilogue.run(self.s, product, inputs, (some.clone(), columns.clone()), scratch);
                    for (row, result) in some.clone().zip(results.chunks(TILE)) {
                        // SAFETY: each item is one tile of one block of rows, and comes up once.
                        unsafe { outputs[at].cells(row, columns.clone()) }.copy_from_slice(&result[..columns.len()]);
                    }
                }
            }
        });
    }
}
