//! The kernel for a row program, which is a fused chain of elementwise ops, reductions and reshapes, such as RMSNorm or
//! RoPE.
//!
//! [`compile`] turns the program into loop nests over strided views, so slices and reshapes cost nothing. The loop
//! nests run over one *strip* of one row at a time, in a thread's scratch memory. A strip is the whole row, unless the
//! program reaches no further than a Hadamard block. Then strips stay in L1, and threads can share even a single
//! token's row.

#![allow(unsafe_code)]

mod compile;
pub(crate) mod elementwise;
mod mixing;

use compile::{Action, Compiled, LoopNest, Place, View};
use elementwise::Run;
use smallvec::SmallVec;
use tensorweld_codegen::{Program, group_words};
use tensorweld_graph::{DType, Rows, Type};

use crate::kernel::{Kernel, Launch};
use crate::shared::Grid;
use crate::simd::Simd;

/// About how many elements a task passes over. Less is not worth handing to another thread.
const TASK_ELEMENTS: usize = 16 << 10;

pub(crate) struct RowProgram<S> {
    s: S,
    compiled: Compiled,
    inputs: Vec<Type>,
    outputs: Vec<Type>,
    strips_per_task: usize,
}

/// One strip of one row, in a batch of `rows` rows.
struct Strip<'a> {
    inputs: &'a [&'a [f32]],
    outputs: &'a [Grid<'a>],
    rows: usize,
    row: usize,
    index: usize,
}

impl<S: Simd> RowProgram<S> {
    pub fn new(s: S, program: &Program) -> Self {
        let compiled = compile::compile(program);
        let types = program.types().collect::<Vec<_>>();
        let elements: usize =
            compiled.loop_nests.iter().map(|loop_nest| loop_nest.loops.iter().product::<usize>()).sum();
        let outputs = program.results.iter().map(|&result| types[result]).collect();
        Self { s, compiled, inputs: program.inputs.clone(), outputs, strips_per_task: TASK_ELEMENTS.div_ceil(elements) }
    }

    fn run_loop_nest(&self, loop_nest: &LoopNest, strip: &Strip<'_>, scratch: &mut [f32]) {
        let LoopNest { action, loops: [outer, middle, length], target, sources } = loop_nest;
        let s = self.s;
        let length = *length;
        let strips = self.compiled.strips;
        let written = if let Action::Reduce(_, [along, _]) = action { length / along } else { length };

        // A scratch target is a buffer of its own, so its sources lie wholly before or after it.
        let extent =
            1 + (outer - 1) * target.strides[0] + (middle - 1) * target.strides[1] + (written - 1) * target.strides[2];
        let (start, extent) = if let Place::Scratch(at) = target.place { (at + target.offset, extent) } else { (0, 0) };
        let (before, rest) = scratch.split_at_mut(start);
        let (own, after) = rest.split_at_mut(extent);
        let source = |view: &View| match view.place {
            Place::Input(at) => {
                let ty = self.inputs[at];
                let row = if ty.rows == Rows::Shared { 0 } else { strip.row };
                &strip.inputs[at][row * ty.width() + strip.index * (ty.width() / strips) + view.offset..]
            }
            Place::Scratch(at) if at < start => &before[at + view.offset..],
            Place::Scratch(at) => &after[at + view.offset - start - extent..],
            Place::Output(_) => unreachable!("outputs are only written"),
        };
        let a = &sources[0];
        let b = &sources[sources.len() - 1];
        let x = source(a);
        let other = source(b);

        let y = match (target.place, *action) {
            (Place::Output(at), Action::Quantise(group)) => {
                let first = strip.index * length / group;
                // SAFETY: these groups of this row belong to this strip, which one task runs. Each is asked for once.
                let entry = |index| unsafe {
                    strip.outputs[at].cells((first + index) * strip.rows + strip.row, 0..group_words(group))
                };
                return mixing::quantise(s, group, &x[..length], entry);
            }
            (Place::Output(at), _) => {
                let width = self.outputs[at].width() / strips;
                // SAFETY: one task runs this strip of this row, and the slice does not outlive the loop nest.
                unsafe { strip.outputs[at].cells(strip.row, strip.index * width..(strip.index + 1) * width) }
            }
            _ => own,
        };
        for (i, j) in (0..*outer).flat_map(|i| (0..*middle).map(move |j| (i, j))) {
            let at = |view: &View| i * view.strides[0] + j * view.strides[1];
            let x = &x[at(a)..];
            let other = &other[at(b)..];
            let y = &mut y[at(target)..];
            match *action {
                Action::Copy if [a.strides[2], target.strides[2]] == [1, 1] => {
                    y[..length].copy_from_slice(&x[..length])
                }
                Action::Copy => {
                    for k in 0..length {
                        y[k * target.strides[2]] = x[k * a.strides[2]];
                    }
                }
                Action::Unary(function) => elementwise::unary(s, function, x, &mut y[..length]),
                Action::Binary(function) => {
                    elementwise::binary(s, function, run(x, a), run(other, b), &mut y[..length])
                }
                Action::Reduce(reduction, axes) => mixing::reduce(s, reduction, axes, &x[..length], &mut y[..written]),
                Action::PairSwap => mixing::pair_swap(s, &x[..length], &mut y[..length]),
                Action::Hadamard(block) => mixing::hadamard(s, block, &x[..length], &mut y[..length]),
                Action::Sinkhorn(rounds) => mixing::sinkhorn(s, rounds, other[0], x, &mut y[..length]),
                Action::Gather(width) => {
                    (0..length).for_each(|k| y[k] = x[(other[k].to_bits() as usize).min(width - 1)])
                }
                Action::Quantise(_) => unreachable!("int8 is always an output"),
            }
        }
    }
}

/// A view's innermost run, as an operand of an elementwise function.
fn run<'a>(floats: &'a [f32], view: &View) -> Run<'a> {
    if view.strides[2] == 0 { Run::Broadcast(floats[0]) } else { Run::Each(floats) }
}

impl<S: Simd> Kernel for RowProgram<S> {
    fn describe(&self) -> String {
        let Compiled { loop_nests, strips, scratch_words } = &self.compiled;
        format!("row program: loops {}, strips per row {strips}, scratch bytes {}", loop_nests.len(), 4 * scratch_words)
    }

    fn scratch_words(&self) -> usize {
        self.compiled.scratch_words
    }

    fn run(&self, launch: Launch<'_, '_>) {
        let Launch { pool, rows, inputs, outputs, .. } = launch;
        // Int8 is stored group after group, so that a matmul reads the same group of consecutive rows in one stream.
        let width = |ty: &Type| if let DType::Int8 { group } = ty.dtype { group_words(group) } else { ty.width() };
        let outputs: SmallVec<[Grid; 8]> =
            outputs.iter_mut().zip(&self.outputs).map(|(y, ty)| Grid::new(y, width(ty))).collect();
        let strips = self.compiled.strips;
        pool.for_ranges(rows * strips, self.strips_per_task, |range, scratch| {
            for at in range {
                let strip = Strip { inputs, outputs: &outputs, rows, row: at / strips, index: at % strips };
                for loop_nest in &self.compiled.loop_nests {
                    self.run_loop_nest(loop_nest, &strip, scratch);
                }
            }
        });
    }
}
