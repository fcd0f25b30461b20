//! Matrix products on NVIDIA's tensor cores: a [GEMM](gemm) for any number of rows, and a [GEMV](gemv) for one.
//!
//! Both stream a tile's spans through shared memory and unpack them in registers, by the same hooks. The inputs are cut
//! into *splits* at points that depend only on the weight's shape and the card. Each split is summed from zero, an
//! instruction at a time from the first input, and the splits are added in order. So both give the same bits.

mod arithmetic;
pub(crate) mod gemm;
pub(crate) mod gemv;
pub(crate) mod packed;
pub(crate) mod sort;
mod tiling;
mod weights;

use std::fmt;
use std::ops::Range;

pub(crate) use arithmetic::Arithmetic;
use cubecl::prelude::*;
use packed::Packed;
use tensorweld_codegen::Program;
use tensorweld_driver::Card;

use super::epilogue::Epilogue;
use super::matrix::{Matrix, MatrixExpand};
use crate::definition::Definition;
use crate::weights::layout::{LINE_BYTES, Layout};

/// The GEMV has a warp for each split of each tile, and a multiprocessor should have about this many.
const WARPS_PER_MULTIPROCESSOR: usize = 8;
const MAX_SPLITS: usize = 4;
/// The most spans that are copied at once.
const MAX_RUN: usize = 4;

/// One product.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Matmul {
    pub layout: Layout,
    pub arithmetic: Arithmetic,
    /// The spans of every split but the last.
    split_spans: usize,
}

impl Matmul {
    /// `tiles` counts those of all the matrices that one row meets.
    pub fn new(layout: Layout, arithmetic: Arithmetic, tiles: usize, card: Card) -> Self {
        let wanted = (WARPS_PER_MULTIPROCESSOR * card.multiprocessors) as f64 / tiles as f64;
        let splits = (wanted.log2().round().exp2() as usize).clamp(1, MAX_SPLITS);
        let longest_run = MAX_RUN.min(1 << layout.spans().trailing_zeros());
        Self { layout, arithmetic, split_spans: layout.spans().div_ceil(splits).next_multiple_of(longest_run) }
    }

    /// The form in which it takes its activations.
    pub fn packed(self) -> Packed {
        Packed { arithmetic: self.arithmetic, width: self.layout.inputs }
    }

    fn splits(self) -> usize {
        self.layout.spans().div_ceil(self.split_spans)
    }

    /// The numbers of spans that divide every split, longest first. The last is 1.
    fn runs(self) -> impl Iterator<Item = usize> {
        (0..=MAX_RUN.ilog2().min(self.layout.spans().trailing_zeros())).rev().map(|power| 1 << power)
    }

    /// What is copied of a tile for a run of spans.
    fn run_bytes(self, run: usize) -> usize {
        LINE_BYTES * self.layout.lines().run(run)
    }
}

impl fmt::Display for Matmul {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} by {} in {} splits", self.layout.format, self.arithmetic, self.splits())
    }
}

/// A run of tiles of one result.
#[derive(Debug, Clone)]
pub(crate) struct Piece {
    pub matmuls: Vec<Matmul>,
    pub epilogue: Program,
    pub tiles: Range<usize>,
}

/// The members of a form, as `product.cuh` calls its structs of constants.
type Constants = Vec<(&'static str, usize)>;

/// What a kernel adds to the description of one product.
struct Operands {
    matrix: MatrixExpand,
    /// A C++ pointer to the rounded activations.
    x: String,
    /// The spans that it copies at once.
    run: usize,
    constants: Constants,
}

impl Piece {
    /// The splits of all its products.
    fn parts(&self) -> usize {
        self.matmuls.iter().map(|product| product.splits()).sum()
    }

    /// Declares the buffers of each product, which are its input and its matrix's. `input` declares the former.
    fn declare_products<Input>(
        &self,
        definition: &mut Definition,
        mut input: impl FnMut(&mut Definition, usize) -> Input,
    ) -> Vec<(Input, MatrixExpand)> {
        let matmuls = self.matmuls.iter().enumerate();
        matmuls.map(|(index, it)| (input(definition, index), Matrix::declare(definition, it.layout))).collect()
    }

    /// Declares the epilogue's buffers, and defines the C++ variable `name` as the `Piece` of `product.cuh`.
    fn define(&self, definition: &mut Definition, name: &str, operands: Vec<Operands>, mut constants: Constants) {
        let mut first_part = 0;
        let mut arguments = vec![format!("{name}_combine"), format!("{name}_store")];
        for (index, (&product, own)) in self.matmuls.iter().zip(operands).enumerate() {
            let name = format!("{name}_product_{index}");
            let weights = Definition::name_of(&own.matrix.quads);
            let words = weights::define_hooks(definition, &name, product, own.matrix);
            let lines = product.layout.lines();
            let mut form = vec![
                ("INDEX", index),
                ("FIRST_PART", first_part),
                ("ARITHMETIC", product.arithmetic.number()),
                ("GROUP", product.arithmetic.group()),
                ("HAS_OFFSET", product.layout.scheme().scaling.has_offset.into()),
                ("IS_FLOATS", product.layout.format.is_float().into()),
                ("SPANS", product.layout.spans()),
                ("SPLIT_SPANS", product.split_spans),
                ("RECORD", LINE_BYTES * lines.record()),
                ("SHARED", LINE_BYTES * lines.shared),
                ("TILE_BYTES", product.layout.tile_bytes()),
                ("RUN", own.run),
                ("WORDS", words),
            ];
            form.extend(own.constants);
            define_form(definition, &format!("{name}_form"), &form);
            let hooks = format!("{weights}, {}, {name}_load, {name}_unpack", own.x);
            definition.statement(format!("const auto {name} = make_product<{name}_form>({hooks});"));
            arguments.push(name);
            first_part += product.splits();
        }
        self.define_epilogue(definition, name);
        constants.extend([("TILES", self.tiles.len()), ("PRODUCTS", self.matmuls.len()), ("PARTS", self.parts())]);
        define_form(definition, &format!("{name}_form"), &constants);
        definition.statement(format!("const auto {name} = make_piece<{name}_form>({});", arguments.join(", ")));
    }

    fn define_epilogue(&self, definition: &mut Definition, name: &str) {
        let epilogue = Epilogue::declare(definition, &self.epilogue, self.matmuls.len(), &self.tiles);
        let parameters = "int row, int output, const float* totals, float* result";
        definition.hook(format!("{name}_combine"), parameters, |hook| {
            let (row, output) = (hook.index("row"), hook.index("output"));
            let totals = hook.pointer("totals");
            let result = hook.pointer("result");
            combine::expand(hook.scope(), epilogue.clone(), row, output, totals, result, self.matmuls.len());
        });
        definition.hook(format!("{name}_store"), "int row, int output, const float* result", |hook| {
            let (row, output) = (hook.index("row"), hook.index("output"));
            let result = hook.pointer("result");
            store::expand(hook.scope(), epilogue, row, output, result);
        });
    }
}

fn define_form(definition: &mut Definition, name: &str, constants: &[(&str, usize)]) {
    let members = Vec::from_iter(constants.iter().map(|(member, value)| format!("{member} = {value}")));
    definition.statement(format!("struct {name} {{ enum : int {{ {} }}; }};", members.join(", ")));
}

/// The products of some pieces, for dumps.
fn describe(pieces: &[Piece]) -> String {
    Vec::from_iter(pieces.iter().flat_map(|piece| &piece.matmuls).map(Matmul::to_string)).join(", ")
}

#[cube]
fn combine(
    epilogue: &Epilogue,
    row: usize,
    output: usize,
    totals: &Array<f32>,
    result: &mut Array<f32>,
    #[comptime] matmuls: usize,
) {
    let mut values = Sequence::<f32>::new();
    #[unroll]
    for index in 0..matmuls {
        values.push(totals[index]);
    }
    result[0] = epilogue.combine(values, epilogue.cell(row, output, true));
}

#[cube]
fn store(epilogue: &mut Epilogue, row: usize, output: usize, result: &Array<f32>) {
    let cell = epilogue.cell(row, output, true);
    epilogue.store(cell, result[0]);
}
