//! Compiles a step of matmuls, and shares its tiles out among the threads.

use std::sync::{Mutex, PoisonError};

use smallvec::SmallVec;
use tensorweld_codegen::{MatmulGroup, Matrices, Result, Step};
use tensorweld_formats::{Blocks, Checkpoint, Format};
use tensorweld_graph::{DType, Error, Graph};
use tensorweld_reference::host::TILE;

use super::epilogue::{self, Epilogue};
use super::formats;
use super::input::{Input, PAIRED_MULTIPLE, ResultShape};
use super::jobs::{self, Jobs, MAX_ROWS, MatrixJobs};
use super::routines::{Operand, Routines};
use super::store::{Resident, Stack, WeightStore};
use crate::kernel::{Kernel, Launch};
use crate::pool::Pool;
use crate::shared::{Grid, carve};
use crate::simd::{Bf16Dot, Simd};
use crate::tile::{TileRow, ZERO_ROW};

/// A fused step of matmuls that share their rows, such as the Q, K and V projections.
pub(crate) struct Matmuls<S> {
    pub(super) s: S,
    matrices: Matrices,
    /// The number of matrices that each row is multiplied by: the experts that a token chooses, the heads, or 1.
    pub(super) matrices_per_row: usize,
    /// The distinct activations that the matmuls read.
    pub(super) inputs: Vec<Input>,
    groups: Vec<CompiledGroup<S>>,
    /// Memory for the jobs of the current launch, with an entry for each matrix of the stack.
    matrix_jobs: Mutex<Vec<MatrixJobs>>,
}

/// What one run of a step reads.
pub(super) struct Reads<'a> {
    /// The step's reads.
    pub values: &'a [&'a [f32]],
    /// The words of each of the kernel's inputs.
    pub activations: &'a [&'a [f32]],
}

/// Matmuls with equally many outputs, which one epilogue combines into one result, such as the gate and up projections.
struct CompiledGroup<S> {
    matmuls: Vec<CompiledMatmul<S>>,
    epilogue: Epilogue,
    outputs: usize,
}

pub(super) struct CompiledMatmul<S> {
    /// An index into the kernel's inputs.
    pub input: usize,
    pub stack: Stack,
    /// The matrices that were repacked at load. The tiles of the others are repacked from the file whenever they are
    /// used.
    pub resident: Resident,
    file: Blocks,
    pub routines: Routines<S>,
    pub format: Format,
}

impl<S: Simd> Matmuls<S> {
    /// With `bf16_dot`, the activations of weights that BF16 holds exactly are rounded to that.
    pub fn new(
        s: S,
        graph: &Graph,
        step: &Step,
        groups: &[MatmulGroup],
        checkpoint: &Checkpoint,
        store: &mut WeightStore,
        bf16_dot: Option<Bf16Dot>,
    ) -> Result<Self> {
        let matrices = groups[0].matrices;
        let mut inputs = Vec::new();
        let mut compiled = Vec::new();
        for group in groups {
            let mut matmuls = Vec::new();
            for matmul in &group.matmuls {
                let weight = graph[matmul.weight].op.weight().expect("validation found a weight");
                let ty = graph[step.reads[matmul.input]].ty;
                let format = weight.format;
                let dtype = ty.dtype;
                let unsuited = || Error(format!("{}: {format} weights cannot take {dtype} inputs", step.name));
                let stack = Stack::of(weight);
                let may_pair = dtype == DType::F32 && ty.shape.last().is_multiple_of(PAIRED_MULTIPLE);
                let paired =
                    bf16_dot.filter(|_| may_pair).and_then(|_| formats::paired_routines(format, stack.outputs));
                let input = Input::new(matmul.input, ty, bf16_dot.filter(|_| paired.is_some()));
                let routines =
                    paired.or_else(|| formats::routines(format, stack.outputs, dtype)).ok_or_else(unsuited)?;
                let file = weight.blocks(checkpoint)?;
                let repack = routines.repack.clone();
                let repack = Box::new(move |file: &[u8], tile: &mut [u8]| repack(s, file, tile));
                let resident = store.place(weight, &file, matches!(matrices, Matrices::Routed { .. }), repack);
                let input = inputs.iter().position(|known| *known == input).unwrap_or_else(|| {
                    inputs.push(input);
                    inputs.len() - 1
                });
                matmuls.push(CompiledMatmul { input, stack, resident, file, routines, format });
            }
            let outputs = group.epilogue.inputs[0].shape.last();
            compiled.push(CompiledGroup { matmuls, epilogue: Epilogue::new(group), outputs });
        }
        let matrices_per_row = groups[0].epilogue.inputs[0].width() / compiled[0].outputs;
        let matrix_jobs = Mutex::new(vec![MatrixJobs::default(); compiled[0].matmuls[0].stack.matrices]);
        Ok(Self { s, matrices, matrices_per_row, inputs, groups: compiled, matrix_jobs })
    }

    pub(super) fn matmuls(&self) -> impl Iterator<Item = &CompiledMatmul<S>> {
        self.groups.iter().flat_map(|group| &group.matmuls)
    }

    fn is_routed(&self) -> bool {
        matches!(self.matrices, Matrices::Routed { .. })
    }

    /// Splits the index of a tile among all groups into the index of its group and its index there.
    fn locate(&self, mut tile: usize) -> (usize, usize) {
        let mut group = 0;
        while let Some(later) = tile.checked_sub(self.groups[group].tiles()) {
            group += 1;
            tile = later;
        }
        (group, tile)
    }
}

impl<S> CompiledGroup<S> {
    fn tiles(&self) -> usize {
        self.outputs.div_ceil(TILE)
    }

    fn scratch_words(&self) -> usize {
        let mapped = self.matmuls.iter().filter(|matmul| matmul.is_mapped());
        let tile = mapped.map(|matmul| matmul.stack.tile_bytes() / 4).max().unwrap_or(0);
        self.matmuls.len() * MAX_ROWS * TILE + tile + self.epilogue.scratch_words()
    }
}

impl<S> CompiledMatmul<S> {
    /// Whether some of its matrices stay in the file.
    fn is_mapped(&self) -> bool {
        self.resident.matrices < self.stack.matrices
    }
}

impl<S: Simd> CompiledMatmul<S> {
    /// Fills `packed` with one tile of the stack.
    pub fn repack_from_file(&self, s: S, tile: usize, packed: &mut [u8]) {
        let rows = self.file.read(self.stack.file_bytes(tile..tile + 1));
        if rows.len() < packed.len() {
            packed.fill(0);
        }
        (self.routines.repack)(s, &rows, packed);
    }

    /// Adds the product of one tile of the stack with the first rows of `x` to `sums`.
    fn multiply(
        &self,
        s: S,
        weights: &[u8],
        tile: usize,
        x: &Operand<'_>,
        sums: &mut [TileRow],
        mut scratch: &mut [f32],
    ) {
        let packed = self.resident.tile(self.stack, weights, tile).unwrap_or_else(|| {
            let packed = carve(&mut scratch, self.stack.tile_bytes());
            self.repack_from_file(s, tile, packed);
            packed
        });
        (self.routines.multiply)(s, packed, x, sums, scratch);
    }
}

impl<S: Simd> Kernel for Matmuls<S> {
    fn describe(&self) -> String {
        let activations = |input: &Input| if input.pairs.is_some() { "bf16".into() } else { input.dtype.to_string() };
        let kind =
            |matmul: &CompiledMatmul<S>| format!("{} × {}", matmul.format, activations(&self.inputs[matmul.input]));
        let kinds = Vec::from_iter(self.matmuls().map(kind));
        let stack = match self.matrices {
            Matrices::One => "",
            Matrices::PerHead => " for each head",
            _ if self.matmuls().any(CompiledMatmul::is_mapped) => " by mapped expert",
            Matrices::Routed { .. } => " by expert",
        };
        format!("tiled matmul{stack}: {}", kinds.join(", "))
    }

    fn scratch_words(&self) -> usize {
        let gathered = if self.is_routed() { self.inputs.iter().map(Input::scratch_words).sum() } else { 0 };
        let per_group = self.groups.iter().map(CompiledGroup::scratch_words).max().unwrap_or(0);
        gathered + per_group + formats::scratch_words()
    }

    fn staging_words(&self) -> usize {
        self.inputs.iter().map(Input::staged_words).sum()
    }

    fn run(&self, launch: Launch<'_, '_>) {
        let Launch { pool, rows, inputs: values, outputs, weights, mut staging, .. } = launch;
        let staged = |input: &Input| input.staged(self.s, pool, values[input.read], &mut staging);
        let activations = SmallVec::<[&[f32]; 8]>::from_iter(self.inputs.iter().map(staged));
        self.run_skipping(pool, rows, Reads { values, activations: &activations }, outputs, weights, &[]);
    }
}

impl<S: Simd> Matmuls<S> {
    /// Computes the step's results, but for those of the matrices whose entry in `skipped` is set.
    #[allow(unsafe_code)]
    pub(super) fn run_skipping<'a>(
        &self,
        pool: &mut Pool,
        rows: usize,
        Reads { values: reads, activations }: Reads<'a>,
        outputs: &mut [&mut [f32]],
        weights: &[u8],
        skipped: &[bool],
    ) {
        let outputs: SmallVec<[Grid; 8]> =
            outputs.iter_mut().zip(&self.groups).map(|(y, group)| Grid::new(y, group.outputs)).collect();
        let tiles = self.groups.iter().map(CompiledGroup::tiles).sum();
        let shape = ResultShape { rows, matrices_per_row: self.matrices_per_row };
        let mut matrix_jobs = self.matrix_jobs.lock().unwrap_or_else(PoisonError::into_inner);
        let jobs = Jobs::new(self.matrices, &mut matrix_jobs, reads, skipped, rows, tiles, pool.threads());

        pool.for_ranges(jobs.count() * tiles, 1, |range, scratch| {
            for (job, tiles) in jobs::by_job(range, tiles) {
                let mut row_buffer = [0; MAX_ROWS];
                let mut scratch = &mut *scratch;
                let (matrix, result_rows) = jobs.result_rows(job, &mut row_buffer);
                let operand = |(input, words): (&Input, &&'a [f32])| match result_rows {
                    [_, _, ..] if self.is_routed() => input.gathered(words, shape, result_rows, &mut scratch),
                    _ => input.in_place(words, shape, result_rows[0]),
                };
                let operands: SmallVec<[Operand; 8]> = self.inputs.iter().zip(activations).map(operand).collect();

                for (group_index, tile) in tiles.map(|tile| self.locate(tile)) {
                    let group = &self.groups[group_index];
                    let mut scratch = &mut *scratch;
                    let sums: &mut [TileRow] = carve(&mut scratch, group.matmuls.len() * result_rows.len());
                    sums.fill(ZERO_ROW);
                    for (matmul, sums) in group.matmuls.iter().zip(sums.chunks_mut(result_rows.len())) {
                        matmul.multiply(
                            self.s,
                            weights,
                            matrix * group.tiles() + tile,
                            &operands[matmul.input],
                            sums,
                            scratch,
                        );
                    }

                    let columns = tile * TILE..group.outputs.min((tile + 1) * TILE);
                    for (first, chunk) in (0..).step_by(epilogue::ROWS).zip(result_rows.chunks(epilogue::ROWS)) {
                        let matmul = |index: usize| &sums[index * result_rows.len() + first..][..chunk.len()];
                        let results = group.epilogue.run(self.s, matmul, reads, chunk, columns.clone(), scratch);
                        for (&result_row, result) in chunk.iter().zip(results.chunks(TILE)) {
                            // SAFETY: a result row belongs to one job, and each tile of each job comes up once.
                            let cells = unsafe { outputs[group_index].cells(result_row as usize, columns.clone()) };
                            cells.copy_from_slice(&result[..columns.len()]);
                        }
                    }
                }
            }
        });
    }
}
