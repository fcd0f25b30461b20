//! Lowers a row program to loops over strided views. Slices, reshapes and transposes then cost nothing.

use tensorweld_codegen::{FirstFit, Instruction, Program};
use tensorweld_graph::{Binary, Primitive, Reduction, Shape, Type, Unary};

/// The minimum width of a strip. It is short enough that all of a program's values stay in L1.
const MIN_STRIP: usize = 1024;

/// The memory that a view refers to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Input(usize),
    /// A buffer's number while compiling, and its offset in scratch memory afterwards.
    Scratch(usize),
    Output(usize),
}

/// Element `[i, j, k]` lies at `offset + i · strides[0] + j · strides[1] + k · strides[2]` in its place.
#[derive(Debug, Clone, Copy)]
pub(super) struct View {
    pub place: Place,
    pub offset: usize,
    pub strides: [usize; 3],
}

impl View {
    fn contiguous(place: Place, shape: Shape) -> Self {
        let [_, middle, inner] = shape.padded();
        Self { place, offset: 0, strides: [middle * inner, inner, 1] }
    }

    fn is_contiguous(&self, shape: Shape) -> bool {
        let wanted = Self::contiguous(self.place, shape).strides;
        (0..3).all(|axis| shape.padded()[axis] == 1 || self.strides[axis] == wanted[axis])
    }

    fn skip(self, shape: Shape, axis: usize, count: usize) -> Self {
        Self { offset: self.offset + count * self.strides[axis + 3 - shape.rank()], ..self }
    }
}

/// What the innermost loop of a [`LoopNest`] does. Those from `Reduce` on take one contiguous run.
#[derive(Debug, Clone, Copy)]
pub(super) enum Action {
    /// Copies, with any strides.
    Copy,
    /// Applies a function. The innermost strides are 1.
    Unary(Unary),
    /// Combines two operands. The innermost strides are 1, or 0 for a broadcast operand.
    Binary(Binary),
    /// Reduces an axis, given its length and the number of elements after it.
    Reduce(Reduction, [usize; 2]),
    PairSwap,
    Hadamard(usize),
    Quantise(usize),
    Sinkhorn(usize),
    /// Picks elements by index from a run of this length.
    Gather(usize),
}

/// An action in a nest of loops, of which the action itself runs the innermost.
#[derive(Debug)]
pub(super) struct LoopNest {
    pub action: Action,
    pub loops: [usize; 3],
    pub target: View,
    pub sources: Vec<View>,
}

/// A program compiled for one strip of a row.
#[derive(Debug)]
pub(super) struct Compiled {
    pub loop_nests: Vec<LoopNest>,
    /// How many strips a row has. If more than one, each value wider than a scalar is cut into as many equal parts.
    pub strips: usize,
    pub scratch_words: usize,
}

pub(super) fn compile(program: &Program) -> Compiled {
    let strips = strips(program);
    let shape = |ty: Type| match ty.width() / strips {
        width if strips > 1 && width > 0 => Shape::new(&[width]).expect("a strip is not empty"),
        _ => ty.shape,
    };
    let mut lowering = Lowering::default();
    let mut values: Vec<(View, Shape)> = program
        .inputs
        .iter()
        .enumerate()
        .map(|(at, &ty)| (View::contiguous(Place::Input(at), shape(ty)), shape(ty)))
        .collect();
    for Instruction { primitive, arguments, ty } in &program.instructions {
        let arguments: Vec<(View, Shape)> = arguments.iter().map(|&argument| values[argument]).collect();
        let output = program.results.iter().position(|&result| result == values.len());
        values.push((lowering.instruction(*primitive, &arguments, shape(*ty), output), shape(*ty)));
    }
    lowering.finish(strips)
}

/// The number of strips in a row. A program can run strip by strip if nothing in it reaches further than a Hadamard
/// block or a quantisation group.
fn strips(program: &Program) -> usize {
    let width = program.instructions.first().map_or(1, |first| first.ty.width());
    let reach = |instruction: &Instruction| match instruction.primitive {
        _ if instruction.ty.width() != width => None,
        Primitive::Unary(_) | Primitive::Binary(_) | Primitive::Reshape(_) => Some(1),
        Primitive::Hadamard { block: run } | Primitive::Quantise { group: run } => {
            Some(run).filter(|run| run.is_power_of_two())
        }
        _ => None,
    };
    let strip =
        program.instructions.iter().try_fold(MIN_STRIP, |strip, instruction| Some(strip.max(reach(instruction)?)));
    let flat_inputs = program.inputs.iter().all(|input| input.width() == width || input.width() == 1);
    strip.filter(|&strip| flat_inputs && width.is_multiple_of(strip)).map_or(1, |strip| width / strip)
}

#[derive(Default)]
struct Lowering {
    loop_nests: Vec<LoopNest>,
    /// The width of each scratch buffer.
    buffers: Vec<usize>,
}

impl Lowering {
    /// Emits one instruction, and the copy to the program's output if it is one. Returns a view of its result.
    fn instruction(
        &mut self,
        primitive: Primitive,
        arguments: &[(View, Shape)],
        shape: Shape,
        output: Option<usize>,
    ) -> View {
        let (x, x_shape) = arguments[0];
        let result = match primitive {
            Primitive::Unary(function) => self.elementwise(Action::Unary(function), arguments, shape),
            Primitive::Binary(function) => self.elementwise(Action::Binary(function), arguments, shape),
            Primitive::Reduce { reduction, axis } => {
                let [_, along, after] = x_shape.around(axis);
                self.over_whole_value(Action::Reduce(reduction, [along, after]), arguments[0], shape)
            }
            Primitive::PairSwap => self.over_whole_value(Action::PairSwap, arguments[0], shape),
            Primitive::Gather => self.with_second(Action::Gather(x_shape.width()), arguments, shape),
            Primitive::Sinkhorn { rounds } => self.with_second(Action::Sinkhorn(rounds), arguments, shape),
            Primitive::Hadamard { block } => self.over_whole_value(Action::Hadamard(block), arguments[0], shape),
            Primitive::Quantise { group } => {
                // Only matmuls read int8, so this is always an output.
                let target = View::contiguous(Place::Output(output.expect("int8 leaves the program")), shape);
                let sources = vec![self.contiguous(x, x_shape)];
                self.loop_nests.push(LoopNest {
                    action: Action::Quantise(group),
                    loops: [1, 1, shape.width()],
                    target,
                    sources,
                });
                return target;
            }
            Primitive::Reshape(_) => {
                let flat = self.contiguous(x, x_shape);
                View { strides: View::contiguous(flat.place, shape).strides, ..flat }
            }
            Primitive::Slice { axis, start, .. } => x.skip(x_shape, axis, start),
            Primitive::Transpose => {
                let mut strides = x.strides;
                strides.swap(3 - shape.rank(), 4 - shape.rank());
                View { strides, ..x }
            }
            Primitive::Concat { axis } => {
                let joined = self.buffer(shape);
                let mut target = joined;
                for &(part, part_shape) in arguments {
                    self.copy(target, part, part_shape);
                    target = target.skip(shape, axis, part_shape.axes()[axis]);
                }
                joined
            }
        };
        if let Some(output) = output {
            self.copy(View::contiguous(Place::Output(output), shape), result, shape);
        }
        result
    }

    fn buffer(&mut self, shape: Shape) -> View {
        self.buffers.push(shape.width());
        View::contiguous(Place::Scratch(self.buffers.len() - 1), shape)
    }

    fn copy(&mut self, target: View, source: View, shape: Shape) {
        self.loop_nests.push(nest(Action::Copy, shape, target, vec![source]));
    }

    fn contiguous(&mut self, view: View, shape: Shape) -> View {
        if view.is_contiguous(shape) {
            return view;
        }
        let copy = self.buffer(shape);
        self.copy(copy, view, shape);
        copy
    }

    fn elementwise(&mut self, action: Action, arguments: &[(View, Shape)], shape: Shape) -> View {
        let innermost = shape.padded().iter().rposition(|&length| length > 1).unwrap_or(2);
        let mut source = |&(view, own_shape): &(View, Shape)| {
            let view = if view.strides[innermost] > 1 { self.contiguous(view, own_shape) } else { view };
            View {
                strides: std::array::from_fn(|axis| if own_shape.padded()[axis] == 1 { 0 } else { view.strides[axis] }),
                ..view
            }
        };
        let sources = arguments.iter().map(&mut source).collect();
        let target = self.buffer(shape);
        self.loop_nests.push(nest(action, shape, target, sources));
        target
    }

    /// Emits an action that reads one whole value as a contiguous run.
    fn over_whole_value(&mut self, action: Action, (x, x_shape): (View, Shape), shape: Shape) -> View {
        let sources = vec![self.contiguous(x, x_shape)];
        let target = self.buffer(shape);
        self.loop_nests.push(LoopNest { action, loops: [1, 1, x_shape.width()], target, sources });
        target
    }

    /// Emits an action that reads one whole value, and a second operand that is contiguous already.
    fn with_second(&mut self, action: Action, arguments: &[(View, Shape)], shape: Shape) -> View {
        let sources = vec![self.contiguous(arguments[0].0, arguments[0].1), arguments[1].0];
        let target = self.buffer(shape);
        self.loop_nests.push(LoopNest { action, loops: [1, 1, shape.width()], target, sources });
        target
    }

    /// Gives each buffer an offset, reusing those that are no longer read.
    fn finish(mut self, strips: usize) -> Compiled {
        let mut last_use = vec![0; self.buffers.len()];
        for (at, loop_nest) in self.loop_nests.iter().enumerate() {
            for view in loop_nest.sources.iter().chain([&loop_nest.target]) {
                if let Place::Scratch(buffer) = view.place {
                    last_use[buffer] = at;
                }
            }
        }
        let mut scratch = FirstFit::new(tensorweld_codegen::ArenaLayout::HOST);
        let mut offsets = vec![None; self.buffers.len()];
        for (at, loop_nest) in self.loop_nests.iter_mut().enumerate() {
            for view in loop_nest.sources.iter_mut().chain([&mut loop_nest.target]) {
                if let Place::Scratch(buffer) = view.place {
                    let offset = offsets[buffer]
                        .get_or_insert_with(|| scratch.place(self.buffers[buffer], at, last_use[buffer]));
                    view.place = Place::Scratch(*offset);
                }
            }
        }
        Compiled { loop_nests: self.loop_nests, strips, scratch_words: scratch.size }
    }
}

/// Makes the innermost loop as long as it can be: axes of length one go, and an axis merges into the next wherever
/// every view runs straight on from one to the other.
fn nest(action: Action, shape: Shape, target: View, sources: Vec<View>) -> LoopNest {
    let original: Vec<View> = [target].into_iter().chain(sources).collect();
    let mut views = original.clone();
    let mut loops = [1; 3];
    let mut next = 3;
    for view in views.iter_mut() {
        view.strides = [0, 0, 1];
    }
    for (axis, length) in shape.padded().into_iter().enumerate().rev().filter(|(_, length)| *length > 1) {
        if next < 3
            && views
                .iter()
                .zip(&original)
                .all(|(view, original_view)| original_view.strides[axis] == view.strides[next] * loops[next])
        {
            loops[next] *= length;
        } else {
            next -= 1;
            loops[next] = length;
            for (view, original_view) in views.iter_mut().zip(&original) {
                view.strides[next] = original_view.strides[axis];
            }
        }
    }
    LoopNest { action, loops, target: views.remove(0), sources: views }
}
