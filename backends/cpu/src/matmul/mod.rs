//! The kernel for a step of matrix products. A task computes whole tiles of outputs, epilogue included.
//!
//! Rows are grouped by the matrix that they meet, so each expert's weights are read once for all its tokens.

mod affine;
mod base_three;
mod codecs;
mod epilogue;
mod fp8;
mod integer;
mod jobs;
mod matrix;
mod operand;
mod store;
mod trellis;

use std::sync::{Mutex, PoisonError};

use epilogue::Epilogue;
use jobs::{Jobs, MAX_ROWS, Share};
use matrix::{Operand, Routines};
use operand::Input;
use smallvec::SmallVec;
pub(crate) use store::WeightStore;
use store::{Stack, Tiles};
use tensorweld_formats::{Blocks, Checkpoint, Format};
use tensorweld_graph::{Error, Graph};

use crate::kernel::{Kernel, Launch};
use crate::shared::{Grid, carve};
use crate::simd::Simd;
use crate::tile::{TileRow, ZERO_ROW};
use tensorweld_codegen::{MatmulGroup, Matrices, Result, Step};
use tensorweld_reference::host::TILE;

pub(crate) struct Matmuls<S> {
    s: S,
    matrices: Matrices,
    /// The results in a row.
    slots: usize,
    inputs: Vec<Input>,
    units: Vec<CompiledUnit<S>>,
    /// Memory for the jobs of the step that is running, with an entry for each matrix of the stack.
    shares: Mutex<Vec<Share>>,
}

struct CompiledUnit<S> {
    matmuls: Vec<CompiledProduct<S>>,
    epilogue: Epilogue,
    outputs: usize,
}

struct CompiledProduct<S> {
    /// An index into the kernel's inputs.
    input: usize,
    stack: Stack,
    source: Source,
    routines: Routines<S>,
    format: Format,
}

/// Where a product finds its tiles.
enum Source {
    Packed(Tiles),
    /// In the file, from which each is repacked whenever it is used.
    Mapped(Blocks),
}

impl<S: Simd> Matmuls<S> {
    pub fn new(
        s: S,
        graph: &Graph,
        step: &Step,
        units: &[MatmulGroup],
        checkpoint: &Checkpoint,
        store: &mut WeightStore,
    ) -> Result<Self> {
        let (matrices, mut inputs, mut compiled) = (units[0].matrices, Vec::new(), Vec::new());
        for unit in units {
            let mut matmuls = Vec::new();
            for product in &unit.matmuls {
                let weight = graph[product.weight].op.weight().expect("validation found a weight");
                let input = Input::new(product.input, graph[step.reads[product.input]].ty);
                let (format, dtype) = (weight.format, input.dtype);
                let unsuited = || Error(format!("{}: {format} weights cannot take {dtype} inputs", step.name));
                let stack = Stack::of(weight);
                let routines = Routines::of(format, stack.outputs, dtype).ok_or_else(unsuited)?;
                let source = if store.maps_experts() && matches!(matrices, Matrices::Routed { .. }) {
                    Source::Mapped(weight.blocks(checkpoint)?)
                } else {
                    let repack = Box::new(move |file: &[u8], tile: &mut [u8]| (routines.repack)(s, file, tile));
                    Source::Packed(store.place(weight, checkpoint, repack)?)
                };
                let input = inputs.iter().position(|known| *known == input).unwrap_or_else(|| {
                    inputs.push(input);
                    inputs.len() - 1
                });
                matmuls.push(CompiledProduct { input, stack, source, routines, format });
            }
            let outputs = unit.epilogue.inputs[0].shape.last();
            compiled.push(CompiledUnit { matmuls, epilogue: Epilogue::new(unit), outputs });
        }
        let slots = units[0].epilogue.inputs[0].width() / compiled[0].outputs;
        let shares = Mutex::new(vec![Share::default(); compiled[0].matmuls[0].stack.matrices]);
        Ok(Self { s, matrices, slots, inputs, units: compiled, shares })
    }

    fn is_routed(&self) -> bool {
        matches!(self.matrices, Matrices::Routed { .. })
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

    fn scratch_words(&self) -> usize {
        let mapped = self.matmuls.iter().filter(|product| matches!(product.source, Source::Mapped(_)));
        let tile = mapped.map(|product| product.stack.tile_bytes() / 4).max().unwrap_or(0);
        self.matmuls.len() * MAX_ROWS * TILE + tile + self.epilogue.scratch_words()
    }
}

impl<S: Simd> CompiledProduct<S> {
    /// Adds the product of one tile of the stack with the first rows of `x` to `sums`.
    fn multiply(
        &self,
        s: S,
        (weights, tile): (&[u8], usize),
        x: &Operand<'_>,
        sums: &mut [TileRow],
        mut scratch: &mut [f32],
    ) {
        let packed = match &self.source {
            Source::Packed(tiles) => tiles.get(weights, tile),
            Source::Mapped(file) => {
                let (rows, packed) =
                    (file.read(self.stack.file_bytes(tile..tile + 1)), carve(&mut scratch, self.stack.tile_bytes()));
                if rows.len() < packed.len() {
                    packed.fill(0);
                }
                (self.routines.repack)(s, &rows, packed);
                packed
            }
        };
        (self.routines.multiply)(s, packed, x, sums, scratch);
    }
}

impl<S: Simd> Kernel for Matmuls<S> {
    fn describe(&self) -> String {
        let matmuls = || self.units.iter().flat_map(|unit| &unit.matmuls);
        let kinds: Vec<String> = matmuls().map(|p| format!("{} × {}", p.format, self.inputs[p.input].dtype)).collect();
        let stack = match self.matrices {
            Matrices::One => "",
            Matrices::PerHead => " for each head",
            _ if matmuls().any(|product| matches!(product.source, Source::Mapped(_))) => " by mapped expert",
            Matrices::Routed { .. } => " by expert",
        };
        format!("tiled products{stack}: {}", kinds.join(", "))
    }

    fn scratch_words(&self) -> usize {
        let gathered = if self.is_routed() { self.inputs.iter().map(Input::scratch_words).sum() } else { 0 };
        let own = self.units.iter().map(CompiledUnit::scratch_words).max().unwrap_or(0);
        gathered
            + own
            + integer::SCRATCH_WORDS.max(affine::SCRATCH_WORDS).max(fp8::SCRATCH_WORDS).max(trellis::SCRATCH_WORDS)
    }

    #[allow(unsafe_code)]
    fn run(&self, launch: Launch<'_, '_>) {
        let Launch { pool, rows, inputs: reads, outputs, weights, .. } = launch;
        let outputs: SmallVec<[Grid; 8]> =
            outputs.iter_mut().zip(&self.units).map(|(y, unit)| Grid::new(y, unit.outputs)).collect();
        let (tiles, step) = (self.units.iter().map(CompiledUnit::tiles).sum(), [rows, self.slots]);
        let mut shares = self.shares.lock().unwrap_or_else(PoisonError::into_inner);
        let jobs = Jobs::new((self.matrices, &mut shares), reads, [rows, tiles, pool.threads()]);

        pool.for_ranges(jobs.count() * tiles, 1, |range, scratch| {
            for (job, tiles) in jobs::by_job(range, tiles) {
                let (mut memory, mut scratch) = ([0; MAX_ROWS], &mut *scratch);
                let (matrix, members) = jobs.members(job, &mut memory);
                let operand = |input: &Input| match members {
                    [_, _, ..] if self.is_routed() => input.gathered(reads[input.read], step, members, &mut scratch),
                    _ => input.in_place(reads[input.read], step, members[0]),
                };
                let operands: SmallVec<[Operand; 8]> = self.inputs.iter().map(operand).collect();

                for (at, tile) in tiles.map(|tile| self.locate(tile)) {
                    let (unit, mut scratch) = (&self.units[at], &mut *scratch);
                    let sums: &mut [TileRow] = carve(&mut scratch, unit.matmuls.len() * members.len());
                    sums.fill(ZERO_ROW);
                    for (product, sums) in unit.matmuls.iter().zip(sums.chunks_mut(members.len())) {
                        let tile = (weights, matrix * unit.tiles() + tile);
                        product.multiply(self.s, tile, &operands[product.input], sums, scratch);
                    }

                    let columns = tile * TILE..unit.outputs.min((tile + 1) * TILE);
                    for (first, some) in (0..).step_by(epilogue::ROWS).zip(members.chunks(epilogue::ROWS)) {
                        let product = |index: usize| &sums[index * members.len() + first..][..some.len()];
                        let results = unit.epilogue.run(self.s, product, reads, (some, columns.clone()), scratch);
                        for (&member, result) in some.iter().zip(results.chunks(TILE)) {
                            // SAFETY: a member belongs to one job, and each tile of each job comes up once.
                            let cells = unsafe { outputs[at].cells(member as usize, columns.clone()) };
                            cells.copy_from_slice(&result[..columns.len()]);
                        }
                    }
                }
            }
        });
    }
}
