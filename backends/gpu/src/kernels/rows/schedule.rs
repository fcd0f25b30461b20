//! The shapes of a row program's values: where each element's operands lie, and in which order reductions sum.

use std::collections::BTreeSet;

use tensorweld_codegen::Program;
use tensorweld_graph::{Primitive, Reduction, Result, Shape, Type, Unary, ensure};

use crate::definition::UNITS;
use crate::weights::layout::{QUARTER, SPAN};

/// A value is costly when more loads and operations than this lie behind each of its elements.
const MAX_CHEAP_COST: usize = 48;
/// A reduction along no more elements than this is summed by each unit that wants it.
const MAX_SUMMED_ALONE: usize = 16;
/// A team this wide reads a whole line of the cache at once.
const NARROWEST_TEAM: usize = 8;
/// A unit keeps its share of a Hadamard block in registers.
const LARGEST_BLOCK: usize = 1 << 15;

#[derive(Debug)]
pub(super) struct Schedule {
    pub program: Program,
    pub types: Vec<Type>,
    /// The inputs that are convolutions, computed as they are read.
    pub convolved: BTreeSet<usize>,
    costly: Vec<bool>,
}

impl Schedule {
    pub fn new(program: &Program, convolved: BTreeSet<usize>) -> Result<Self> {
        let types: Vec<Type> = program.types().collect();
        let mut schedule = Self { program: program.clone(), convolved, costly: vec![false; types.len()], types };
        let mut costs = vec![1; program.inputs.len()];
        for instruction in &program.instructions {
            let value = costs.len();
            let mut cost = 1 + instruction.arguments.iter().map(|&it| costs[it]).sum::<usize>();
            schedule.costly[value] = match instruction.primitive {
                Primitive::Reduce { .. } => {
                    let order = schedule.order(value);
                    cost *= order.along;
                    order.team > 1 || cost > MAX_CHEAP_COST
                }
                Primitive::Sinkhorn { .. } | Primitive::Unary(Unary::Sin | Unary::Cos) => true,
                Primitive::Hadamard { block } => {
                    ensure!(block <= LARGEST_BLOCK, "no GPU kernel rotates blocks of {block}; use --device cpu");
                    true
                }
                Primitive::Quantise { group } => {
                    let fits = group >= QUARTER && SPAN.is_multiple_of(group);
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

    /// The index of a staged value's first float. For an index past all values, that is the floats of them all.
    pub fn offset(&self, value: usize, staged: &BTreeSet<usize>) -> usize {
        staged.range(..value).map(|&earlier| self.width(earlier)).sum()
    }

    pub fn width(&self, value: usize) -> usize {
        self.types[value].width()
    }

    /// None for an input.
    pub fn primitive(&self, value: usize) -> Option<Primitive> {
        Some(self.program.instructions[value.checked_sub(self.program.inputs.len())?].primitive)
    }

    pub fn arguments(&self, value: usize) -> &[usize] {
        &self.program.instructions[value - self.program.inputs.len()].arguments
    }

    /// Whether a value's quads can be made together.
    pub fn has_quads(&self, value: usize) -> bool {
        let is_joined = matches!(self.primitive(value), Some(Primitive::Concat { .. }));
        self.width(value).is_multiple_of(4) && (!is_joined || self.operands(value).iter().all(Operand::keeps_quads))
    }

    /// How the reduction `value` sums.
    pub fn order(&self, value: usize) -> ReductionOrder {
        let Some(Primitive::Reduce { reduction, axis }) = self.primitive(value) else { unreachable!("it reduces") };
        let operand = self.arguments(value)[0];
        let [before, along, after] = self.types[operand].shape.around(axis);
        let results = before * after;
        let lanes = if after == 1 && along.is_multiple_of(4) && along > MAX_SUMMED_ALONE { 4 } else { 1 };
        let runs = along / lanes;
        // The units that hold a head's elements in a strip are as many as this, and aligned.
        let holders = (1 << runs.trailing_zeros()).min(UNITS);
        let team = if along <= MAX_SUMMED_ALONE {
            1
        } else if results > 1 && lanes == 4 && holders >= NARROWEST_TEAM {
            holders
        } else {
            (UNITS / results.next_power_of_two()).max(NARROWEST_TEAM).min(runs.next_power_of_two())
        };
        ReductionOrder { reduction, operand, results, along, after, lanes, team }
    }

    /// How the strips of a value are made.
    pub fn strips(&self, value: usize) -> Strips {
        let width = self.width(value);
        let run = width.next_multiple_of(4);
        let plain = Strips { source: value, block: 1, width, run, padded_run: run };
        match self.primitive(value) {
            Some(Primitive::Quantise { .. }) => {
                let run = self.types[value].shape.last();
                Strips { run, padded_run: run.next_multiple_of(SPAN), ..self.strips(self.arguments(value)[0]) }
            }
            Some(Primitive::Hadamard { block }) => Strips { source: self.arguments(value)[0], block, ..plain },
            _ => plain,
        }
    }

    /// Where an element of `value` finds each of its operands. Of a concatenation's, only one holds it.
    pub fn operands(&self, value: usize) -> Vec<Operand> {
        let (shape, arguments) = (self.types[value].shape, self.arguments(value));
        let mut joined = 0;
        let operand = |&source: &usize| {
            let own = self.types[source].shape;
            let (axes, offset) = match self.primitive(value) {
                Some(Primitive::Slice { axis, start, length }) => {
                    let [before, along, after] = own.around(axis);
                    (vec![(before, along * after), (length * after, 1)], (start * after) as isize)
                }
                Some(Primitive::Concat { axis }) => {
                    let ([before, along, after], first) = (own.around(axis), joined);
                    joined += along * after;
                    (vec![(before, along * after), (shape.width() / before, 1)], -(first as isize))
                }
                Some(Primitive::Transpose) => {
                    let [first, second, after] = own.around(1);
                    (vec![(second, after), (first, second * after), (after, 1)], 0)
                }
                _ => (broadcast(own, shape), 0),
            };
            Operand::new(source, &axes, offset, joined)
        };
        arguments.iter().map(operand).collect()
    }
}

fn broadcast(own: Shape, shape: Shape) -> Vec<(usize, usize)> {
    if own.width() == shape.width() {
        return vec![(shape.width(), 1)];
    }
    let [_, middle, inner] = own.padded();
    let strides = own.padded().into_iter().zip([middle * inner, inner, 1]);
    shape.padded().into_iter().zip(strides.map(|(length, stride)| if length == 1 { 0 } else { stride })).collect()
}

/// The order of a reduction's sums, which depends on its shape alone.
///
/// A team takes each result. Its units take turns along the axis, a *run* of `lanes` neighbouring elements at a time, and
/// each keeps a running result for each lane. Those fold as a tree, and then the team does.
#[derive(Debug, Clone, Copy)]
pub(super) struct ReductionOrder {
    pub reduction: Reduction,
    /// The value that is reduced.
    pub operand: usize,
    pub results: usize,
    /// The length of the axis.
    pub along: usize,
    /// The stride of the axis.
    pub after: usize,
    pub lanes: usize,
    pub team: usize,
}

impl ReductionOrder {
    pub fn runs(self) -> usize {
        self.along / self.lanes
    }

    pub fn turns(self) -> usize {
        self.runs().div_ceil(self.team)
    }
}

/// A value's strips: the elements of `source`, rotated in blocks.
#[derive(Debug, Clone, Copy)]
pub(super) struct Strips {
    pub source: usize,
    pub block: usize,
    pub width: usize,
    /// In the strips, each `run` elements take the room of `padded_run`.
    pub run: usize,
    pub padded_run: usize,
}

impl Strips {
    /// The quads of a strip that each unit has.
    pub fn layers(self) -> usize {
        self.block.div_ceil(4 * UNITS)
    }

    pub fn count(self) -> usize {
        self.padded_width().div_ceil(4 * UNITS * self.layers())
    }

    pub fn padded_width(self) -> usize {
        self.width.div_ceil(self.run) * self.padded_run
    }
}

/// One term of an operand's index: `at / divisor % length * stride`.
#[derive(Debug, Clone, Copy)]
pub(super) struct Term {
    pub divisor: usize,
    /// None where the remainder changes nothing.
    pub length: Option<usize>,
    pub stride: usize,
}

/// The map from a result's element to an operand's.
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
        let (mut terms, mut divisor) = (Vec::new(), width);
        for &(length, stride) in axes {
            divisor /= length;
            if length > 1 && stride > 0 {
                terms.push(Term { divisor, length: (divisor * length < width).then_some(length), stride });
            }
        }
        Self { source, terms, offset, end }
    }

    /// Whether the four elements of a quad have one operand between them.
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
