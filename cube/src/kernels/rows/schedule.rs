//! Decides which values of a row program are staged, and where each element's operands lie.

use tensorweld_codegen::Program;
use tensorweld_graph::{DType, Primitive, Reduction, Result, Shape, Type, Unary, ensure};

use crate::definition::UNITS;
use crate::weights::layout::{QUARTER, SPAN};

/// A value is staged when more loads and operations than this lie behind each of its elements.
const MOST_INLINED: usize = 48;
/// A reduction over no more runs of whole quads than this is a loop in each unit.
const MOST_LOOPED: usize = 16;
/// A unit keeps its share of a Hadamard block in registers.
const LARGEST_BLOCK: usize = 1 << 15;

#[derive(Debug)]
pub(super) struct Schedule {
    pub program: Program,
    pub types: Vec<Type>,
    /// For each value that is staged, the index of its first float.
    offsets: Vec<Option<usize>>,
    pub staged_floats: usize,
}

impl Schedule {
    pub fn new(program: &Program) -> Result<Self> {
        let types: Vec<Type> = program.types().collect();
        let mut schedule = Self { program: program.clone(), offsets: vec![None; types.len()], types, staged_floats: 0 };
        let mut costs = vec![1; program.inputs.len()];
        for instruction in &program.instructions {
            let (value, cost) = (costs.len(), 1 + instruction.arguments.iter().map(|&it| costs[it]).sum::<usize>());
            let mut users = program.instructions.iter().filter(|user| user.arguments.contains(&value));
            let staged = match instruction.primitive {
                Primitive::Reduce { .. } if schedule.short_reduction(value).is_none() => true,
                Primitive::Sinkhorn { .. } => true,
                Primitive::Unary(Unary::Sin | Unary::Cos) => users.next().is_some(),
                Primitive::Hadamard { block } => {
                    ensure!(block <= LARGEST_BLOCK, "no GPU kernel rotates blocks of {block}; use --device cpu");
                    users.any(|user| user.ty.dtype == DType::F32)
                }
                Primitive::Quantise { group } => {
                    let fits = group >= QUARTER && SPAN.is_multiple_of(group);
                    ensure!(fits, "no GPU kernel quantises groups of {group}; use --device cpu");
                    false
                }
                _ => cost > MOST_INLINED && users.next().is_some(),
            };
            if staged {
                schedule.offsets[value] = Some(schedule.staged_floats);
                schedule.staged_floats += instruction.ty.width();
            }
            costs.push(if staged { 1 } else { cost * schedule.short_reduction(value).map_or(1, |_| 2) });
        }
        Ok(schedule)
    }

    /// The staged values in order, with their offsets.
    pub fn staged(&self) -> impl Iterator<Item = (usize, usize)> {
        self.offsets.iter().enumerate().filter_map(|(value, offset)| Some((value, (*offset)?)))
    }

    pub fn offset(&self, value: usize) -> Option<usize> {
        self.offsets[value]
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

    /// A reduction whose results are each summed in order, where they are wanted.
    pub fn short_reduction(&self, value: usize) -> Option<ShortReduction> {
        let Some(Primitive::Reduce { reduction, axis }) = self.primitive(value) else { return None };
        let [_, along, after] = self.types[self.arguments(value)[0]].shape.around(axis);
        (along <= MOST_LOOPED && after.is_multiple_of(4)).then_some(ShortReduction { reduction, along, after })
    }

    /// How strips of a value are made. Unless it `is_ready`, they are what stages it.
    pub fn strips(&self, value: usize, is_ready: bool) -> Strips {
        let (width, run) = (self.width(value), self.width(value).next_multiple_of(4));
        let plain = Strips { source: value, is_ready, block: 1, width, run, padded_run: run };
        match self.primitive(value) {
            Some(Primitive::Quantise { .. }) => {
                let run = self.types[value].shape.last();
                Strips { run, padded_run: run.next_multiple_of(SPAN), ..self.strips(self.arguments(value)[0], true) }
            }
            Some(Primitive::Hadamard { block }) if !is_ready || self.offset(value).is_none() => {
                Strips { source: self.arguments(value)[0], is_ready: true, block, ..plain }
            }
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

    /// The elements of a concatenation after which its parts come round again.
    pub fn period(&self, value: usize) -> Option<usize> {
        let Some(Primitive::Concat { axis }) = self.primitive(value) else { return None };
        Some(self.width(value) / self.types[value].shape.around(axis)[0])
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

#[derive(Debug, Clone, Copy)]
pub(super) struct ShortReduction {
    pub reduction: Reduction,
    pub along: usize,
    pub after: usize,
}

/// A value's strips: the elements of `source`, rotated in blocks.
#[derive(Debug, Clone, Copy)]
pub(super) struct Strips {
    pub source: usize,
    /// False if `source` is computed in order to stage it.
    pub is_ready: bool,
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
