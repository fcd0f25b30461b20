//! A row program as one kernel.
//!
//! Most values are never stored: an element is computed where it is wanted, from the elements behind it. The few that
//! are *staged* come first, each followed by a barrier. Then the results are made in *strips*, which a row's cubes share
//! out. A unit has four neighbouring elements of a strip, and rotates and quantises them in registers.

mod elements;
mod reduce;
mod schedule;
mod strips;

use std::sync::Arc;

use cubecl::prelude::*;
use elements::ValuesExpand;
use schedule::{Schedule, Strips};
use tensorweld_codegen::Program;
use tensorweld_devices::{Access, Target};
use tensorweld_graph::{DType, Primitive, Result, Rows};

use super::product::pipeline::packed::Packed;
use super::table::Table;
use super::team::{Teams, device_barrier};
use crate::definition::{Definition, Kernel, Start};
use crate::intrinsics::await_inputs;

/// Its buffers are the table, the inputs, the results and, if it needs any, scratch.
#[derive(Debug)]
pub(crate) struct RowProgram {
    schedule: Arc<Schedule>,
    axis: Rows,
    /// Whether the staged values are too large for shared memory.
    spills: bool,
}

impl RowProgram {
    pub fn new(program: &Program, axis: Rows, target: Target) -> Result<Self> {
        let schedule = Schedule::new(program)?;
        let spills = 4 * schedule.staged_floats + Teams::SHARED_BYTES > target.shared_bytes;
        Ok(Self { schedule: Arc::new(schedule), axis, spills })
    }

    /// The scratch that each row needs.
    pub fn scratch_bytes(&self) -> usize {
        if self.spills { 4 * self.schedule.staged_floats } else { 0 }
    }

    /// The most cubes that can share a row. Each of them stages everything.
    pub fn most_cubes(&self) -> usize {
        if self.spills { 1 } else { self.results().map(Strips::count).sum() }
    }

    fn results(&self) -> impl Iterator<Item = Strips> {
        self.schedule.program.results.iter().map(|&value| self.schedule.strips(value, true))
    }
}

impl Kernel for RowProgram {
    fn name(&self) -> &'static str {
        "rows"
    }

    fn describe(&self) -> String {
        let (staged, place) = (self.schedule.staged().count(), if self.spills { "device" } else { "shared" });
        let strips: usize = self.results().map(Strips::count).sum();
        format!("strips per row {strips}, values staged in {place} memory {staged}")
    }

    fn start(&self) -> Start {
        Start::Busy
    }

    fn define(&self, definition: &mut Definition) {
        let (schedule, target) = (&self.schedule, definition.target);
        let table = Table::declare(definition);
        let inputs = definition.sequence(&schedule.program.inputs, |definition, &ty| definition.value(ty));
        // Results come in three types, so each is declared now and kept until its turn.
        type Writer = Box<dyn FnOnce(&mut Scope, ValuesExpand, usize)>;
        let writers = schedule.program.results.iter().zip(self.results()).map(|(&value, strips)| -> Writer {
            let ty = schedule.types[value];
            if let DType::Int8 { group } = ty.dtype {
                let to = definition.buffer(Access::Write);
                let packed = Packed::of(ty).filter(|_| target.gemm.is_some());
                let rows = table.clone().__expand_rows_method(definition.scope(), self.axis);
                Box::new(move |scope, values, first| {
                    strips::write_int8::expand(scope, values, to, rows, strips, first, group, packed);
                })
            } else if ty.width().is_multiple_of(4) {
                let to = definition.buffer(Access::Write);
                Box::new(move |scope, values, first| strips::write_quads::expand(scope, values, to, strips, first))
            } else {
                let to = definition.buffer(Access::Write);
                Box::new(move |scope, values, first| strips::write_floats::expand(scope, values, to, strips, first))
            }
        });
        let writers: Vec<Writer> = writers.collect();

        let floats = schedule.staged_floats.max(1);
        let staged = if self.spills {
            let scratch = definition.buffer(Access::Write);
            own_scratch::expand(definition.scope(), scratch, floats)
        } else {
            shared::expand(definition.scope(), floats)
        };
        let scope = definition.scope();
        let row = table.__expand_own_row_method(scope, self.axis);
        await_inputs::expand(scope);
        let teams = Teams::__expand_new(scope, target.plane);
        let values = ValuesExpand { inputs, staged, row, teams, schedule: schedule.clone() };

        for (value, offset) in schedule.staged() {
            match schedule.primitive(value) {
                Some(Primitive::Reduce { reduction, axis }) if schedule.short_reduction(value).is_none() => {
                    let operand = schedule.arguments(value)[0];
                    let lengths = schedule.types[operand].shape.around(axis);
                    reduce::reduce::expand(scope, values.clone(), operand, lengths, reduction, offset);
                }
                Some(Primitive::Sinkhorn { rounds }) => {
                    let (matrix, margin) = (schedule.arguments(value)[0], schedule.arguments(value)[1]);
                    reduce::sinkhorn::expand(scope, values.clone(), matrix, margin, rounds, offset);
                }
                _ => strips::stage::expand(scope, values.clone(), schedule.strips(value, false), offset),
            }
            barrier::expand(scope, self.spills);
        }
        let mut first = 0;
        for (write, strips) in writers.into_iter().zip(self.results()) {
            write(scope, values.clone(), first);
            first += strips.count();
        }
    }
}

#[cube]
fn shared(#[comptime] floats: usize) -> SliceMut<f32> {
    let mut memory = SharedMemory::<f32>::new(floats);
    memory.to_slice_mut()
}

#[cube]
fn own_scratch(scratch: &mut Array<f32>, #[comptime] floats: usize) -> SliceMut<f32> {
    scratch.slice_mut(CUBE_POS_X as usize * floats, (CUBE_POS_X as usize + 1) * floats)
}

#[cube]
fn barrier(#[comptime] for_device_memory: bool) {
    if for_device_memory {
        device_barrier();
    } else {
        sync_cube();
    }
}
