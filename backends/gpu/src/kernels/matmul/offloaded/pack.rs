//! Packs the activations of offloaded matmuls, for the GPU's kernels and the CPU's alike.

use cubecl::prelude::*;
use tensorweld_codegen::offload::InputLayout;
use tensorweld_driver::Access;
use tensorweld_graph::Rows;

use super::floats::StrictFloats;
use crate::definition::{Definition, Kernel, Quad, UNITS};
use crate::intrinsics::dot_bytes;
use crate::kernels::batch_table::BatchTable;
use crate::kernels::matmul::activations::{low_bytes, max_magnitude};
use crate::kernels::quads::{quad, quad_of_run, view};

/// Writes the [entry](InputLayout) of each group of a row. A unit takes one group. Its buffers are the batch table, the
/// floats and the entries.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PackExpertInput {
    pub layout: InputLayout,
    /// The groups in a row.
    pub groups: usize,
    pub axis: Rows,
}

impl PackExpertInput {
    /// The cubes for each row.
    pub fn cubes(self) -> usize {
        self.groups.div_ceil(UNITS)
    }
}

impl Kernel for PackExpertInput {
    fn name(&self) -> &'static str {
        "offloaded_pack"
    }

    fn describe(&self) -> String {
        let kind = if matches!(self.layout, InputLayout::Int8(_)) { "int8" } else { "floats" };
        format!("{kind} in groups of {}, which the CPU reads too if an expert is not on the GPU", self.layout.group())
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
        let floats = definition.buffer(Access::Read);
        let entries = definition.buffer(Access::Write);
        pack::expand(definition.scope(), table, floats, entries, *self);
    }
}

#[cube]
fn pack(
    table: &BatchTable,
    floats: &Array<Quad<f32>>,
    entries: &mut Array<Quad<u32>>,
    #[comptime] kernel: PackExpertInput,
) {
    let row = table.cube_row(kernel.axis);
    let nth = CUBE_POS_Y as usize * UNITS + UNIT_POS_X as usize;
    let width = comptime![kernel.layout.group()];
    let entry_quads = comptime![kernel.layout.entry_words() / 4];
    let group = row * kernel.groups + nth;
    if nth < kernel.groups {
        if comptime![matches!(kernel.layout, InputLayout::Int8(_))] {
            quantise_group(floats, entries, group, &StrictFloats::new(table, true), width);
        } else {
            for index in 0..entry_quads {
                let values = quad_of_run::<f32>(&view::<f32>(floats), group, index, width, entry_quads);
                entries[group * entry_quads + index] = Quad::<u32>::reinterpret(values);
            }
        }
    }
}

/// Rounds the `group`th run of `width` floats to int8, with one absmax scale.
#[cube]
fn quantise_group(
    floats: &Array<Quad<f32>>,
    entries: &mut Array<Quad<u32>>,
    group: usize,
    strict: &StrictFloats,
    #[comptime] width: usize,
) {
    let first = group * comptime![width / 4];
    let mut abs_max = 0.0f32.runtime();
    for index in 0..comptime![width / 4] {
        abs_max = abs_max.max(max_magnitude(floats[first + index]));
    }
    let inverse = Quad::new(127.0 / abs_max);
    let code_quads = comptime![width / 16];
    let entry = group * (code_quads + 1);
    let mut sum = 0u32.runtime();
    let mut first_half = 0u32.runtime();
    for index in 0..code_quads {
        let mut codes = Quad::<u32>::empty();
        #[unroll]
        for word in 0..4usize {
            let bytes = low_bytes((floats[first + 4 * index + word] * inverse).round());
            codes[word] = bytes;
            sum = dot_bytes(0x0101_0101u32, bytes, sum);
        }
        entries[entry + index] = codes;
        first_half = select(index == 0, sum, first_half);
    }
    // The CPU derives the first half's term from the scale, so fast math must not regroup this product.
    let scale = strict.times(abs_max, comptime![1.0f32 / 127.0]);
    entries[entry + code_quads] = quad::<u32>(u32::reinterpret(scale), negated(sum, scale), first_half, sum);
}

/// The bits of `−sum · scale`, for a sum in two's complement.
#[cube]
fn negated(sum: u32, scale: f32) -> u32 {
    u32::reinterpret(scale * (-i32::reinterpret(sum)) as f32)
}
