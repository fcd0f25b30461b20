//! Turns a row program's code into cubecl's IR, in an order that hides the latency of device memory.
//!
//! With one row, a kernel's time is its chain of dependent loads. So constants and state are requested before the wait for
//! earlier launches, and the other inputs all together after it, ahead of any barrier.

use cubecl::prelude::*;
use tensorweld_graph::{Primitive, Rows};

use super::code::{Code, Id, IndexOp, Node};
use super::elements::Elements;
use super::ends::{Reader, read_combined, read_memory};
use super::jobs::{Job, Strip};
use super::schedule::Schedule;
use super::strips::{self, MadeExpand};
use super::{Values, ValuesExpand, reduce};
use crate::definition::Quad;
use crate::intrinsics::pin;
use crate::kernels::conv::{Prefetched, PrefetchedExpand};
use crate::kernels::math::elementwise;
use crate::kernels::quads::{pick, quad};
use crate::kernels::team::{combine, device_barrier};

/// The most quads that a unit requests ahead of need, before the wait and again after it. More would take so many
/// registers that the kernel could not share a multiprocessor with its neighbours.
const MAX_QUADS_AHEAD: usize = 12;

pub(super) type Index = NativeExpand<usize>;

/// What a node has become.
#[derive(Clone)]
enum Expanded {
    Index(Index),
    Float(NativeExpand<f32>),
    Quad(NativeExpand<Quad<u32>>),
    Prefetched(PrefetchedExpand),
}

/// Expands the nodes of some code, each once, when it is first asked for.
#[derive(Clone)]
pub(super) struct Expander<'a> {
    code: &'a Code,
    values: &'a ValuesExpand,
    pub argument: Option<Index>,
    expanded: Vec<Option<Expanded>>,
}

impl<'a> Expander<'a> {
    pub fn new(code: &'a Code, values: &'a ValuesExpand, argument: Option<Index>) -> Self {
        Self { code, values, argument, expanded: vec![None; code.nodes.len()] }
    }

    /// Issues the loads that need nothing from earlier launches or, once `has_waited`, nothing that units exchange.
    pub fn request(&mut self, scope: &mut Scope, has_waited: bool) {
        let program = &self.values.program;
        let has_argument = self.argument.is_some();
        let is_late = self.code.downstream(|node| match node {
            Node::Argument => !has_argument,
            Node::Load { input, .. } => !has_waited && program.schedule.types[input].rows != Rows::Shared,
            Node::Staged(_) | Node::Fold { .. } | Node::Rotate { .. } => true,
            _ => false,
        });
        // A gather's load waits for its index, and would hold up the loads behind it.
        let is_gathered = self.code.downstream(|node| matches!(node, Node::Word { .. }));
        let mut loads = Vec::from_iter((0..is_late.len()).filter(|&id| !is_late[id] && self.expanded[id].is_none()));
        loads.sort_by_key(|&id| is_gathered[id]);
        let mut requested = Vec::new();
        let mut room = MAX_QUADS_AHEAD;
        for id in loads {
            let quads = match self.code.nodes[id] {
                Node::Load { quad, .. } if self.code.is_constant(quad) || is_gathered[id] => 0,
                Node::Load { input, .. } if matches!(program.readers[input], Reader::Memory { .. }) => 1,
                Node::Prefetch { .. } => MAX_QUADS_AHEAD / 2,
                _ => continue,
            };
            if quads <= room {
                room -= quads;
                requested.push(self.node(scope, id));
            }
        }
        for expanded in requested.into_iter().filter(|_| program.pins_loads) {
            match expanded {
                Expanded::Quad(words) => pin_quad::expand(scope, words),
                Expanded::Prefetched(fetched) => pin_prefetched::expand(scope, fetched),
                Expanded::Index(_) | Expanded::Float(_) => unreachable!("loads give quads"),
            }
        }
    }

    /// Expands all that does not depend on the argument.
    pub fn invariants(&mut self, scope: &mut Scope) {
        let varies = self.code.downstream(|node| node == Node::Argument);
        for id in (0..varies.len()).filter(|&id| !varies[id]) {
            self.node(scope, id);
        }
    }

    pub fn index(&mut self, scope: &mut Scope, id: Id) -> Index {
        let Expanded::Index(index) = self.node(scope, id) else { unreachable!("the node is an index") };
        index
    }

    fn float(&mut self, scope: &mut Scope, id: Id) -> NativeExpand<f32> {
        let Expanded::Float(float) = self.node(scope, id) else { unreachable!("the node is a float") };
        float
    }

    fn words(&mut self, scope: &mut Scope, id: Id) -> NativeExpand<Quad<u32>> {
        let Expanded::Quad(quad) = self.node(scope, id) else { unreachable!("the node is a quad") };
        quad
    }

    fn quad(&mut self, scope: &mut Scope, lanes: [Id; 4]) -> NativeExpand<Quad<f32>> {
        let [a, b, c, d] = lanes.map(|lane| self.float(scope, lane));
        quad::expand::<f32>(scope, a, b, c, d)
    }

    /// A unit's quads of a strip, rotated.
    pub fn strip(&mut self, scope: &mut Scope, strip: &Strip) -> MadeExpand {
        let mut layers = Sequence::__expand_new(scope);
        for &lanes in &strip.layers {
            let quad = self.quad(scope, lanes);
            layers.__expand_push_method(scope, quad);
        }
        let index = self.index(scope, strip.index);
        strips::make::expand(scope, self.values.clone(), layers, index, strip.strips)
    }

    fn node(&mut self, scope: &mut Scope, id: Id) -> Expanded {
        if let Some(expanded) = &self.expanded[id] {
            return expanded.clone();
        }
        let expanded = self.expand(scope, self.code.nodes[id]);
        self.expanded[id].insert(expanded).clone()
    }

    fn expand(&mut self, scope: &mut Scope, node: Node) -> Expanded {
        let values = self.values;
        match node {
            Node::Constant(value) => Expanded::Index(value.into()),
            Node::MatmulGroup => Expanded::Index(unit::expand(scope)),
            Node::Row => Expanded::Index(values.row.clone()),
            Node::Argument => Expanded::Index(self.argument.clone().expect("it is known by now")),
            Node::Index(op, a, b) => {
                let [a, b] = [a, b].map(|id| self.index(scope, id));
                Expanded::Index(arithmetic::expand(scope, a, b, op))
            }
            Node::Number(bits) => Expanded::Float(f32::from_bits(bits).into()),
            Node::Select { of, bound, below, otherwise } => {
                let of = self.index(scope, of);
                match [below, otherwise].map(|id| self.node(scope, id)) {
                    [Expanded::Index(a), Expanded::Index(b)] => {
                        Expanded::Index(select_below::expand::<usize>(scope, of, a, b, bound))
                    }
                    [Expanded::Float(a), Expanded::Float(b)] => {
                        Expanded::Float(select_below::expand::<f32>(scope, of, a, b, bound))
                    }
                    _ => unreachable!("both are indices, or both floats"),
                }
            }
            Node::Prefetch { input, quad } => {
                let Reader::Conv(conv) = &values.program.readers[input] else { unreachable!("it is a convolution") };
                let quad = self.index(scope, quad);
                let table = values.table.clone();
                let row = values.row.clone();
                Expanded::Prefetched(conv.clone().__expand_prefetch_method(scope, table, row, quad))
            }
            Node::Load { input, quad, prefetched } => Expanded::Quad(self.load(scope, input, quad, prefetched)),
            Node::Lane { quad, lane } => {
                let word = self.word(scope, quad, lane);
                Expanded::Float(as_float::expand(scope, word))
            }
            Node::Word { quad, lane } => {
                let word = self.word(scope, quad, lane);
                Expanded::Index(usize::__expand_cast_from(scope, word))
            }
            Node::Staged(at) => {
                let at = self.index(scope, at);
                Expanded::Float(read_staged::expand(scope, values.clone(), at))
            }
            Node::Math(primitive, a, b) => {
                let [a, b] = [a, b].map(|id| self.float(scope, id));
                Expanded::Float(elementwise::expand(scope, primitive, a, b))
            }
            Node::Combine(reduction, a, b) => {
                let [a, b] = [a, b].map(|id| self.float(scope, id));
                Expanded::Float(combine::expand(scope, a, b, reduction))
            }
            Node::Fold { value, team, reduction } => {
                let value = self.float(scope, value);
                Expanded::Float(values.teams.clone().__expand_fold_method(scope, value, team, reduction))
            }
            Node::Rotate { lanes, block } => {
                let quad = self.quad(scope, lanes);
                let rotated = strips::rotate_in_team::expand(scope, values.teams.clone(), quad, block);
                Expanded::Quad(as_words::expand(scope, rotated))
            }
        }
    }

    fn load(&mut self, scope: &mut Scope, input: usize, quad: Id, prefetched: Option<Id>) -> NativeExpand<Quad<u32>> {
        let values = self.values;
        let quad = self.index(scope, quad);
        let table = values.table.clone();
        let row = values.row.clone();
        match (&values.program.readers[input], prefetched.map(|id| self.node(scope, id))) {
            (Reader::Memory { buffer, row_quads }, _) => {
                read_memory::expand(scope, buffer.clone(), row, quad, *row_quads)
            }
            (Reader::Combine { partials, head_quads }, _) => {
                read_combined::expand(scope, partials.clone(), table, row, quad, *head_quads)
            }
            (Reader::Conv(conv), Some(Expanded::Prefetched(prefetched))) => {
                let sums = conv.clone().__expand_convolve_method(scope, row, quad, prefetched);
                as_words::expand(scope, sums)
            }
            (Reader::Conv(_), _) => unreachable!("a convolution is prefetched"),
        }
    }

    fn word(&mut self, scope: &mut Scope, quad: Id, lane: Id) -> NativeExpand<u32> {
        let words = self.words(scope, quad);
        if let Node::Constant(lane) = self.code.nodes[lane] {
            return fixed_lane::expand(scope, words, lane);
        }
        let lane = self.index(scope, lane);
        pick::expand::<u32>(scope, words, lane)
    }
}

impl Job {
    /// Expands the passes that stage its values, each followed by a barrier.
    pub fn expand_stages(&self, scope: &mut Scope, values: &ValuesExpand, spills: bool) {
        let schedule: &Schedule = &values.program.schedule;
        for &value in &self.staged {
            let offset = schedule.offset(value, &self.staged);
            let ready = self.staged.range(..value).copied().collect();
            let values = ValuesExpand { ready, ..values.clone() };
            match schedule.primitive(value) {
                Some(Primitive::Reduce { .. }) if schedule.order(value).team > 1 => {
                    reduce::reduce::expand(scope, values, schedule.order(value), offset);
                }
                Some(Primitive::Sinkhorn { rounds }) => {
                    let arguments = schedule.arguments(value);
                    reduce::sinkhorn::expand(scope, values, arguments[0], arguments[1], rounds, offset);
                }
                _ => strips::stage::expand(scope, values, schedule.strips(value), offset),
            }
            barrier::expand(scope, spills);
        }
    }
}

/// `lanes` elements of a value from any index, in a pass that stages. All costly values behind it must be ready.
#[cube]
#[allow(unused_variables, reason = "only the expansion reads them")]
pub(super) fn elements(
    values: &Values,
    at: usize,
    #[comptime] value: usize,
    #[comptime] lanes: usize,
) -> Sequence<f32> {
    intrinsic!(|scope| {
        let mut elements = Elements::new(&values.program.schedule, &values.ready);
        let argument = elements.code.push(Node::Argument);
        let ids = elements.of(value, argument, lanes).expect("what is costly has been staged");
        let mut expander = Expander::new(&elements.code, &values, Some(at));
        let mut run = Sequence::__expand_new(scope);
        for id in ids {
            let element = expander.float(scope, id);
            run.__expand_push_method(scope, element);
        }
        run
    })
}

#[cube]
fn pin_quad(words: Quad<u32>) {
    #[unroll]
    for lane in 0..4usize {
        pin(words[lane]);
    }
}

#[cube]
fn pin_prefetched(fetched: &Prefetched) {
    #[unroll]
    for nth in 0..comptime![fetched.quads.len()] {
        pin_quad(as_words(fetched.quads[nth]));
    }
}

#[cube]
fn unit() -> usize {
    UNIT_POS_X as usize
}

#[cube]
fn arithmetic(a: usize, b: usize, #[comptime] op: IndexOp) -> usize {
    match op {
        IndexOp::Add => a + b,
        IndexOp::Sub => a - b,
        IndexOp::Mul => a * b,
        IndexOp::Div => a / b,
        IndexOp::Rem => a % b,
        IndexOp::Min => a.min(b),
        IndexOp::Max => a.max(b),
        IndexOp::Xor => a ^ b,
    }
}

#[cube]
fn select_below<T: CubePrimitive>(of: usize, below: T, otherwise: T, #[comptime] bound: usize) -> T {
    select(of < bound, below, otherwise)
}

#[cube]
fn fixed_lane(words: Quad<u32>, #[comptime] lane: usize) -> u32 {
    words[lane]
}

#[cube]
fn as_float(word: u32) -> f32 {
    f32::reinterpret(word)
}

#[cube]
fn as_words(floats: Quad<f32>) -> Quad<u32> {
    Quad::<u32>::reinterpret(floats)
}

#[cube]
fn read_staged(values: &Values, at: usize) -> f32 {
    values.staged[at]
}

#[cube]
fn barrier(#[comptime] for_device_memory: bool) {
    if for_device_memory {
        device_barrier();
    } else {
        sync_cube();
    }
}
