//! Turns a row program's [`Code`] into cubecl's IR, in an order that hides the latency of device memory.
//!
//! With one row, a kernel's time is its chain of dependent loads. So constants and state are loaded before the wait for
//! earlier launches, and the other inputs all together after it, ahead of any barrier.

use cubecl::prelude::*;
use tensorweld_graph::Rows;

use super::code::{Code, Id, IndexOp, Node};
use super::context::{RowContext, RowContextExpand};
use super::elements::Elements;
use super::io::{Reader, read_combined, read_memory};
use super::jobs::JobTile;
use super::tile::{self, TileQuadsExpand};
use crate::definition::{Index, Quad};
use crate::intrinsics::pin;
use crate::kernels::conv::{Prefetched, PrefetchedExpand};
use crate::kernels::math::elementwise;
use crate::kernels::quads::{pick, quad};
use crate::kernels::subwarp::combine;

/// The most quads that a unit prefetches, before the wait and again after it. More would take so many registers that
/// the kernel could not share a multiprocessor with its neighbours.
const MAX_QUADS_AHEAD: usize = 12;

/// A node's value in cubecl's IR.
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
    context: &'a RowContextExpand,
    /// The value of [`Node::Argument`], once it is known.
    pub argument: Option<Index>,
    expanded: Vec<Option<Expanded>>,
}

impl<'a> Expander<'a> {
    pub fn new(code: &'a Code, context: &'a RowContextExpand, argument: Option<Index>) -> Self {
        Self { code, context, argument, expanded: vec![None; code.nodes.len()] }
    }

    /// Issues the loads that need nothing from earlier launches or, once the cube `has_waited` for those, the loads
    /// that need nothing which units exchange.
    pub fn prefetch(&mut self, scope: &mut Scope, has_waited: bool) {
        let program = &self.context.program;
        let has_argument = self.argument.is_some();
        let is_late = self.code.downstream(|node| match node {
            Node::Argument => !has_argument,
            Node::Load { input, .. } => !has_waited && program.schedule.types[input].rows != Rows::Shared,
            Node::Staged(_) | Node::ReduceSubWarp { .. } | Node::Rotate { .. } => true,
            _ => false,
        });
        // A gather's load waits for its index, and would hold up the loads behind it.
        let is_gathered = self.code.downstream(|node| matches!(node, Node::Word { .. }));
        let mut loads = Vec::from_iter((0..is_late.len()).filter(|&id| !is_late[id] && self.expanded[id].is_none()));
        loads.sort_by_key(|&id| is_gathered[id]);
        let mut requested = Vec::new();
        let mut budget = MAX_QUADS_AHEAD;
        for id in loads {
            let quads = match self.code.nodes[id] {
                Node::Load { quad, .. } if self.code.is_constant(quad) || is_gathered[id] => 0,
                Node::Load { input, .. } if matches!(program.readers[input], Reader::Memory { .. }) => 1,
                Node::Prefetch { .. } => MAX_QUADS_AHEAD / 2,
                _ => continue,
            };
            if quads <= budget {
                budget -= quads;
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

    /// Expands every node that does not depend on the argument, which hoists it out of the loop over rounds.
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

    /// A unit's quads of a row tile, after any Hadamard transform.
    pub fn row_tile(&mut self, scope: &mut Scope, row_tile: &JobTile) -> TileQuadsExpand {
        let mut quads = Sequence::__expand_new(scope);
        for &lanes in &row_tile.quads {
            let quad = self.quad(scope, lanes);
            quads.__expand_push_method(scope, quad);
        }
        let index = self.index(scope, row_tile.index);
        tile::finish_tile::expand(
            scope,
            self.context.subwarps.clone(),
            self.context.row.clone(),
            quads,
            index,
            row_tile.tiling,
        )
    }

    /// A node's value, which is expanded here unless it already has been.
    fn node(&mut self, scope: &mut Scope, id: Id) -> Expanded {
        if let Some(expanded) = &self.expanded[id] {
            return expanded.clone();
        }
        let expanded = self.expand(scope, self.code.nodes[id]);
        self.expanded[id].insert(expanded).clone()
    }

    fn expand(&mut self, scope: &mut Scope, node: Node) -> Expanded {
        let context = self.context;
        match node {
            Node::Constant(value) => Expanded::Index(value.into()),
            Node::UnitIndex => Expanded::Index(unit::expand(scope)),
            Node::Row => Expanded::Index(context.row.clone()),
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
                let Reader::Conv(conv) = &context.program.readers[input] else { unreachable!("it is a convolution") };
                let quad = self.index(scope, quad);
                let table = context.table.clone();
                let row = context.row.clone();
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
            Node::Staged(position) => {
                let position = self.index(scope, position);
                Expanded::Float(read_staged::expand(scope, context.clone(), position))
            }
            Node::Math(primitive, a, b) => {
                let [a, b] = [a, b].map(|id| self.float(scope, id));
                Expanded::Float(elementwise::expand(scope, primitive, a, b))
            }
            Node::Combine(reduction, a, b) => {
                let [a, b] = [a, b].map(|id| self.float(scope, id));
                Expanded::Float(combine::expand(scope, a, b, reduction))
            }
            Node::ReduceSubWarp { value, subwarp, reduction } => {
                let value = self.float(scope, value);
                Expanded::Float(context.subwarps.clone().__expand_reduce_method(scope, value, subwarp, reduction))
            }
            Node::Rotate { lanes, block } => {
                let quad = self.quad(scope, lanes);
                let rotated = tile::rotate_in_subwarp::expand(scope, context.subwarps.clone(), quad, block);
                Expanded::Quad(as_words::expand(scope, rotated))
            }
        }
    }

    /// Expands a [`Node::Load`], from whichever source the input has.
    fn load(&mut self, scope: &mut Scope, input: usize, quad: Id, prefetched: Option<Id>) -> NativeExpand<Quad<u32>> {
        let context = self.context;
        let quad = self.index(scope, quad);
        let table = context.table.clone();
        let row = context.row.clone();
        match (&context.program.readers[input], prefetched.map(|id| self.node(scope, id))) {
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

    /// One lane of a loaded quad.
    fn word(&mut self, scope: &mut Scope, quad: Id, lane: Id) -> NativeExpand<u32> {
        let words = self.words(scope, quad);
        if let Node::Constant(lane) = self.code.nodes[lane] {
            return fixed_lane::expand(scope, words, lane);
        }
        let lane = self.index(scope, lane);
        pick::expand::<u32>(scope, words, lane)
    }
}

/// `lanes` elements of a value from any position, for a pass that stages. All costly values behind it must be staged
/// already.
#[cube]
#[allow(unused_variables, reason = "only the expansion reads them")]
pub(super) fn elements(
    context: &RowContext,
    position: usize,
    #[comptime] value: usize,
    #[comptime] lanes: usize,
) -> Sequence<f32> {
    intrinsic!(|scope| {
        let mut elements = Elements::new(&context.program.schedule, &context.ready);
        let argument = elements.code.push(Node::Argument);
        let ids = elements.element(value, argument, lanes).expect("what is costly has been staged");
        let mut expander = Expander::new(&elements.code, &context, Some(position));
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
fn read_staged(context: &RowContext, position: usize) -> f32 {
    context.staged[position]
}
