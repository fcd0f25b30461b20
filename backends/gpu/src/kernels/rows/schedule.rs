//! The shapes of a row program's values: where each element's operands lie, and in which order reductions sum.

use std::collections::BTreeSet;

use tensorweld_codegen::Program;
use tensorweld_graph::{Primitive, Reduction, Result, Shape, Type, Unary, ensure};

use crate::definition::UNITS;
use crate::weights::layout::{K_BLOCK, QUARTER};

/// A value is *costly* when more loads and operations than this lie behind each of its elements.
const MAX_CHEAP_COST: usize = 48;
/// A reduction along no more elements than this is summed by each unit that wants it.
const MAX_SUMMED_IN_UNIT: usize = 16;
/// The narrowest sub-warp of a reduction, which reads a whole cache line at once.
const MIN_SUBWARP: usize = 8;
/// The sub-warp that reduces a head whose size suits no other.
const HEAD_SUBWARP: usize = 32;
/// The largest Hadamard block, since a unit keeps its share of a block in registers.
const MAX_HADAMARD_BLOCK: usize = 1 << 15;

/// A row program, with what the kernel's planning needs to know of its values. Values are numbered with the inputs
/// first, and then the instructions.
#[derive(Debug)]
pub(super) struct Schedule {
    pub program: Program,
    /// The type of each value.
    pub types: Vec<Type>,
    /// The inputs that are convolutions, computed as they are read.
    pub convolved: BTreeSet<usize>,
    /// For each value, whether it is worth staging.
    costly: Vec<bool>,
}

impl Schedule {
    pub fn new(program: &Program, convolved: BTreeSet<usize>) -> Result<Self> {
        let types: Vec<Type> = program.types().collect();
        let mut schedule = Self { program: program.clone(), convolved, costly: vec![false; types.len()], types };
        let mut costs = vec![1; program.inputs.len()];
        for instruction in &program.instructions {
            let value = costs.len();
            let mut cost = 1 + instruction.arguments.iter().map(|&argument| costs[argument]).sum::<usize>();
            schedule.costly[value] = match instruction.primitive {
                Primitive::Reduce { .. } => {
                    let order = schedule.order(value);
                    cost *= order.axis_length;
                    order.subwarp > 1 || cost > MAX_CHEAP_COST
                }
                Primitive::Sinkhorn { .. } | Primitive::Unary(Unary::Sin | Unary::Cos) => true,
                Primitive::Hadamard { block } => {
                    ensure!(block <= MAX_HADAMARD_BLOCK, "no GPU kernel rotates blocks of {block}; use --device cpu");
                    true
                }
                Primitive::Quantise { group } => {
                    let fits = group >= QUARTER && K_BLOCK.is_multiple_of(group);
                    ensure!(fits, "no GPU kernel quantises groups of {group}; use --device cpu");
                    false
                }
                _ => cost > MAX_CHEAP_COST,
            };
            costs.push(if schedule.costly[value] { 1 } else { cost });
        }
        Ok(schedule)
    }

    /// Whether a value is worth staging, where it would otherwise be computed many times over.
    pub fn is_costly(&self, value: usize) -> bool {
        self.costly[value]
    }

    /// Adds `value` to the staged ones, with every costly value that it needs.
    pub fn stage(&self, value: usize, staged: &mut BTreeSet<usize>) {
        let mut needed = BTreeSet::from([value]);
        while let Some(next) = needed.pop_last().filter(|&next| self.primitive(next).is_some()) {
            needed.extend(self.arguments(next));
            staged.extend(self.is_costly(next).then_some(next));
        }
    }

    /// The index of a staged value's first float. For a number past all values, that is the size of them all.
    pub fn offset(&self, value: usize, staged: &BTreeSet<usize>) -> usize {
        staged.range(..value).map(|&earlier| self.width(earlier)).sum()
    }

    pub fn width(&self, value: usize) -> usize {
        self.types[value].width()
    }

    /// The primitive that computes a value, or `None` for an input.
    pub fn primitive(&self, value: usize) -> Option<Primitive> {
        Some(self.program.instructions[value.checked_sub(self.program.inputs.len())?].primitive)
    }

    pub fn arguments(&self, value: usize) -> &[usize] {
        &self.program.instructions[value - self.program.inputs.len()].arguments
    }

    /// Whether the four elements of each of a value's quads can be computed together.
    pub fn has_quads(&self, value: usize) -> bool {
        let is_joined = matches!(self.primitive(value), Some(Primitive::Concat { .. }));
        self.width(value).is_multiple_of(4) && (!is_joined || self.operands(value).iter().all(Operand::keeps_quads))
    }

    /// The order in which the reduction `value` sums. It does not depend on the number of heads, of which a rank may
    /// have only some.
    pub fn order(&self, value: usize) -> ReductionOrder {
        let Some(Primitive::Reduce { reduction, axis }) = self.primitive(value) else { unreachable!("it reduces") };
        let operand = self.arguments(value)[0];
        let [before, axis_length, axis_stride] = self.types[operand].shape.around(axis);
        let results = before * axis_stride;
        let lanes =
            if axis_stride == 1 && axis_length.is_multiple_of(4) && axis_length > MAX_SUMMED_IN_UNIT { 4 } else { 1 };
        let runs = axis_length / lanes;
        // The units that hold a head's elements in a row tile are as many as this, and aligned.
        let holding_units = (1 << runs.trailing_zeros()).min(UNITS);
        let has_heads = self.types[operand].shape.rank() > 1;
        let subwarp = if axis_length <= MAX_SUMMED_IN_UNIT {
            1
        } else if !has_heads {
            UNITS.min(runs.next_power_of_two())
        } else if lanes == 4 && holding_units >= MIN_SUBWARP {
            holding_units
        } else {
            HEAD_SUBWARP.min(runs.next_power_of_two())
        };
        ReductionOrder { reduction, operand, results, axis_length, axis_stride, lanes, subwarp }
    }

    /// How a value is cut into row tiles.
    pub fn tiling(&self, value: usize) -> RowTiling {
        let width = self.width(value);
        let run = width.next_multiple_of(4);
        let plain = RowTiling { source: value, block: 1, width, run, padded_run: run };
        match self.primitive(value) {
            Some(Primitive::Quantise { .. }) => {
                let run = self.types[value].shape.last();
                RowTiling { run, padded_run: run.next_multiple_of(K_BLOCK), ..self.tiling(self.arguments(value)[0]) }
            }
            Some(Primitive::Hadamard { block }) => RowTiling { source: self.arguments(value)[0], block, ..plain },
            _ => plain,
        }
    }

    /// Where an element of `value` finds each of its operands. Of a concatenation's operands, only one holds the
    /// element.
    pub fn operands(&self, value: usize) -> Vec<Operand> {
        let shape = self.types[value].shape;
        let arguments = self.arguments(value);
        let mut joined = 0;
        let operand = |&source: &usize| {
            let source_shape = self.types[source].shape;
            let (axes, offset) = match self.primitive(value) {
                Some(Primitive::Slice { axis, start, length }) => {
                    let [before, along, after] = source_shape.around(axis);
                    (vec![(before, along * after), (length * after, 1)], (start * after) as isize)
                }
                Some(Primitive::Concat { axis }) => {
                    let [before, along, after] = source_shape.around(axis);
                    let first = joined;
                    joined += along * after;
                    (vec![(before, along * after), (shape.width() / before, 1)], -(first as isize))
                }
                Some(Primitive::Transpose) => {
                    let [first, second, after] = source_shape.around(1);
                    (vec![(second, after), (first, second * after), (after, 1)], 0)
                }
                _ => (broadcast(source_shape, shape), 0),
            };
            Operand::new(source, &axes, offset, joined)
        };
        arguments.iter().map(operand).collect()
    }
}

/// The length of each axis of `shape`, with its stride in an operand that is broadcast to it.
fn broadcast(source_shape: Shape, shape: Shape) -> Vec<(usize, usize)> {
    if source_shape.width() == shape.width() {
        return vec![(shape.width(), 1)];
    }
    let [_, middle, inner] = source_shape.padded();
    let strides = source_shape.padded().into_iter().zip([middle * inner, inner, 1]);
    shape.padded().into_iter().zip(strides.map(|(length, stride)| if length == 1 { 0 } else { stride })).collect()
}

/// The order of a reduction's sums, which depends on its shape alone.
///
/// A sub-warp takes each result. Its units take turns along the axis, a *run* of `lanes` neighbouring elements at a
/// time, and each keeps a running result for each lane. Those are reduced as a tree, and then so is the sub-warp.
#[derive(Debug, Clone, Copy)]
pub(super) struct ReductionOrder {
    pub reduction: Reduction,
    /// The value that is reduced.
    pub operand: usize,
    /// The number of results in a row.
    pub results: usize,
    pub axis_length: usize,
    pub axis_stride: usize,
    /// The neighbouring elements that a unit takes at a time: 1 or 4.
    pub lanes: usize,
    /// The units that share one result.
    pub subwarp: usize,
}

impl ReductionOrder {
    /// The runs along the axis.
    pub fn runs(self) -> usize {
        self.axis_length / self.lanes
    }

    /// The runs that each unit takes.
    pub fn turns(self) -> usize {
        self.runs().div_ceil(self.subwarp)
    }
}

/// How a value is computed in row tiles: as the elements of `source`, after a Hadamard transform in blocks of `block`.
#[derive(Debug, Clone, Copy)]
pub(super) struct RowTiling {
    pub source: usize,
    /// The Hadamard block, or 1 if there is no transform.
    pub block: usize,
    pub width: usize,
    /// In the tiles, each `run` elements are padded to `padded_run`.
    pub run: usize,
    pub padded_run: usize,
}

impl RowTiling {
    /// The quads of a row tile that each unit has, which is 1 unless a Hadamard block is longer than a tile.
    pub fn quads_per_unit(self) -> usize {
        self.block.div_ceil(4 * UNITS)
    }

    /// The row tiles of a row.
    pub fn count(self) -> usize {
        self.padded_width().div_ceil(4 * UNITS * self.quads_per_unit())
    }

    /// The elements of a row, with the padding of each run.
    pub fn padded_width(self) -> usize {
        self.width.div_ceil(self.run) * self.padded_run
    }
}

/// One term of an operand's position: `position / divisor % length * stride`.
#[derive(Debug, Clone, Copy)]
pub(super) struct Term {
    pub divisor: usize,
    /// `None` where the remainder would change nothing.
    pub length: Option<usize>,
    pub stride: usize,
}

/// The map from the position of a result's element to that of an operand's: the sum of `terms`, plus `offset`.
#[derive(Debug, Clone)]
pub(super) struct Operand {
    pub source: usize,
    pub terms: Vec<Term>,
    pub offset: isize,
    /// In a concatenation, where in each period this part ends.
    pub end: usize,
}

impl Operand {
    /// `axes` are the result's lengths, outermost first, each with its stride in the operand.
    fn new(source: usize, axes: &[(usize, usize)], offset: isize, end: usize) -> Self {
        let width: usize = axes.iter().map(|(length, _)| length).product();
        let mut terms = Vec::new();
        let mut divisor = width;
        for &(length, stride) in axes {
            divisor /= length;
            if length > 1 && stride > 0 {
                terms.push(Term { divisor, length: (divisor * length < width).then_some(length), stride });
            }
        }
        Self { source, terms, offset, end }
    }

    /// Whether the four elements of a quad all read the same element of the operand.
    pub fn is_constant_in_quads(&self) -> bool {
        self.terms.iter().all(|term| term.divisor.is_multiple_of(4))
    }

    /// Whether each quad maps onto a quad.
    pub fn keeps_quads(&self) -> bool {
        let Some((Term { divisor: 1, length, stride: 1 }, outer)) = self.terms.split_last() else { return false };
        let mut steps = outer.iter().flat_map(|term| [term.divisor, term.stride]).chain(*length);
        steps.all(|step| step.is_multiple_of(4)) && self.offset % 4 == 0 && self.end.is_multiple_of(4)
    }
}
