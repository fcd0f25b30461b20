//! An output slice as the CUDA templates take it: the constants and hooks of its matmuls, and of its fused epilogue.

use std::ops::Range;

use cubecl::prelude::*;
use tensorweld_codegen::Program;

use super::plan::MatmulPlan;
use super::weights;
use crate::definition::Definition;
use crate::kernels::matmul::epilogue::Epilogue;
use crate::kernels::matmul::matrix::{Matrix, MatrixExpand};
use crate::weights::layout::LINE_BYTES;

/// A range of the weight tiles of one result, with the matmuls and the fused epilogue that compute it.
#[derive(Debug, Clone)]
pub(crate) struct OutputSlice {
    pub matmuls: Vec<MatmulPlan>,
    pub epilogue: Program,
    pub tiles: Range<usize>,
}

/// The members of a C++ struct of constants, which `matmul.cuh` calls a config.
type Constants = Vec<(&'static str, usize)>;

/// What the GEMM or the GEMV adds to the description of one matmul.
pub(super) struct MatmulOperands {
    pub matrix: MatrixExpand,
    /// A C++ pointer to the packed activations.
    pub x: String,
    /// The K blocks that are copied at once.
    pub run: usize,
    pub constants: Constants,
}

impl OutputSlice {
    /// The number of parts: the splits of all the slice's matmuls.
    pub(super) fn parts(&self) -> usize {
        self.matmuls.iter().map(|matmul| matmul.splits()).sum()
    }

    /// Declares the buffers of each matmul, which are its input and then its matrix's.
    pub(super) fn declare_matmuls(&self, definition: &mut Definition) -> Vec<(NativeExpand<Array<u32>>, MatrixExpand)> {
        let declare = |matmul: &MatmulPlan| {
            let input = definition.buffer(tensorweld_driver::Access::Read);
            (input, Matrix::declare(definition, matmul.layout))
        };
        self.matmuls.iter().map(declare).collect()
    }

    /// Declares the epilogue's buffers, and defines the C++ variable `name` as an `OutputSlice` of `matmul.cuh`.
    pub(super) fn define(
        &self,
        definition: &mut Definition,
        name: &str,
        operands: Vec<MatmulOperands>,
        mut constants: Constants,
    ) {
        let mut first_part = 0;
        let mut arguments = vec![format!("{name}_combine"), format!("{name}_store")];
        for (index, (&matmul, operands)) in self.matmuls.iter().zip(operands).enumerate() {
            let name = format!("{name}_matmul_{index}");
            let weights = Definition::name_of(&operands.matrix.quads);
            let words = weights::define_hooks(definition, &name, matmul, operands.matrix);
            let lines = matmul.layout.lines();
            let mut config = vec![
                ("INDEX", index),
                ("FIRST_PART", first_part),
                ("ARITHMETIC", matmul.arithmetic.template_id()),
                ("GROUP", matmul.arithmetic.group()),
                ("HAS_OFFSET", matmul.layout.scheme().scaling.has_offset.into()),
                ("IS_FLOATS", matmul.layout.format.is_float().into()),
                ("K_BLOCKS", matmul.layout.k_blocks()),
                ("SPLIT_K_BLOCKS", matmul.split_k_blocks),
                ("RECORD_BYTES", LINE_BYTES * lines.record()),
                ("SHARED_SCALE_BYTES", LINE_BYTES * lines.shared),
                ("TILE_BYTES", matmul.layout.tile_bytes()),
                ("RUN", operands.run),
                ("WORDS", words),
            ];
            config.extend(operands.constants);
            definition.constants(&format!("{name}_config"), &config);
            let hooks = format!("{weights}, {}, {name}_load, {name}_unpack", operands.x);
            definition.statement(format!("const auto {name} = make_matmul<{name}_config>({hooks});"));
            arguments.push(name);
            first_part += matmul.splits();
        }
        self.define_epilogue(definition, name);
        constants.extend([("TILES", self.tiles.len()), ("MATMULS", self.matmuls.len()), ("PARTS", self.parts())]);
        definition.constants(&format!("{name}_config"), &constants);
        definition.statement(format!("const auto {name} = make_slice<{name}_config>({});", arguments.join(", ")));
    }

    /// Defines the hooks `{name}_combine` and `{name}_store`.
    fn define_epilogue(&self, definition: &mut Definition, name: &str) {
        let epilogue = Epilogue::declare(definition, &self.epilogue, self.matmuls.len(), &self.tiles);
        let parameters = "int row, int output, const float* totals, float* result";
        definition.hook(format!("{name}_combine"), parameters, |hook| {
            let row = hook.index("row");
            let output = hook.index("output");
            let totals = hook.pointer("totals");
            let result = hook.pointer("result");
            combine::expand(hook.scope(), epilogue.clone(), row, output, totals, result, self.matmuls.len());
        });
        definition.hook(format!("{name}_store"), "int row, int output, const float* result", |hook| {
            let row = hook.index("row");
            let output = hook.index("output");
            let result = hook.pointer("result");
            store::expand(hook.scope(), epilogue, row, output, result);
        });
    }
}

/// Describes the matmuls of some slices, for dumps.
pub(super) fn describe_matmuls(slices: &[OutputSlice]) -> String {
    Vec::from_iter(slices.iter().flat_map(|slice| &slice.matmuls).map(MatmulPlan::to_string)).join(", ")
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
    result[0] = epilogue.combine(values, epilogue.element(row, output, true));
}

#[cube]
fn store(epilogue: &mut Epilogue, row: usize, output: usize, result: &Array<f32>) {
    let element = epilogue.element(row, output, true);
    epilogue.store(element, result[0]);
}
