//! Writes the [`Code`] for any element of a row program's value, or for any aligned four, from the inputs and the
//! staged values.
//!
//! The code has no branch, so all units of a cube can synchronise anywhere in it. That lets a reduction or a Hadamard
//! transform be computed where it is wanted, by the sub-warp that wants it.

use std::collections::{BTreeSet, HashMap};

use tensorweld_graph::{Primitive, Reduction, Rows};

use super::code::{Code, Id, IndexOp, Node};
use super::schedule::{Operand, ReductionOrder, RowTiling, Schedule};
use crate::definition::UNITS;
use crate::kernels::subwarp::identity;

/// Past this many nodes, a costly value is staged and not computed again for each use.
const MAX_NODES: usize = 6000;
/// A reduction of more iterations than this is staged, by a loop.
pub(super) const MAX_UNROLLED_TURNS: usize = 16;

/// The error for a value that cannot be computed where it is wanted, and must be staged in shared memory first.
#[derive(Debug)]
pub(super) struct MustStage(pub usize);

/// A writer of [`Code`] for the elements of values.
pub(super) struct Elements<'a> {
    pub code: Code,
    /// Whether every cube that runs the code reads more than a row tile of elements for one reduction.
    pub reduces_whole_rows: bool,
    schedule: &'a Schedule,
    staged: &'a BTreeSet<usize>,
    /// The nodes that have been written, by value, position and number of lanes.
    memo: HashMap<(usize, Id, usize), Vec<Id>>,
}

impl<'a> Elements<'a> {
    /// A writer for which the `staged` values are read, and not computed.
    pub fn new(schedule: &'a Schedule, staged: &'a BTreeSet<usize>) -> Self {
        Self { code: Code::default(), reduces_whole_rows: false, schedule, staged, memo: HashMap::new() }
    }

    /// This unit's quads of a row tile, before any Hadamard transform. Units past the row's end repeat its start.
    pub fn of_row_tile(&mut self, tiling: RowTiling, row_tile: Id) -> Result<Vec<[Id; 4]>, MustStage> {
        let mut quads = Vec::new();
        for nth_quad in 0..tiling.quads_per_unit() {
            let code = &mut self.code;
            let unit = code.unit();
            let first = code.index_by(IndexOp::Add, unit, nth_quad * UNITS);
            let quad = code.offset(row_tile, tiling.quads_per_unit() * UNITS, first);
            let quad = code.index_by(IndexOp::Rem, quad, tiling.padded_width() / 4);
            let mut position = code.index_by(IndexOp::Mul, quad, 4);
            if tiling.run != tiling.padded_run {
                let run = code.index_by(IndexOp::Div, position, tiling.padded_run);
                let within = code.index_by(IndexOp::Rem, position, tiling.padded_run);
                let within = code.index_by(IndexOp::Rem, within, tiling.run);
                position = code.offset(run, tiling.run, within);
            }
            let lanes = self.element(tiling.source, position, 4)?;
            quads.push([lanes[0], lanes[1], lanes[2], lanes[3]]);
        }
        Ok(quads)
    }

    /// The nodes for `lanes` elements of a value, one or four, from `position`, which is a multiple of `lanes`. Past
    /// the value's end, its last element repeats.
    pub fn element(&mut self, value: usize, position: Id, lanes: usize) -> Result<Vec<Id>, MustStage> {
        if let Some(memo) = self.memo.get(&(value, position, lanes)) {
            return Ok(memo.clone());
        }
        let lanes_of_value = self.compute(value, position, lanes)?;
        if self.code.nodes.len() > MAX_NODES && self.schedule.is_costly(value) && !self.staged.contains(&value) {
            return Err(MustStage(value));
        }
        self.memo.insert((value, position, lanes), lanes_of_value.clone());
        Ok(lanes_of_value)
    }

    /// Writes the nodes that [`element`](Self::element) returns.
    fn compute(&mut self, value: usize, position: Id, lanes: usize) -> Result<Vec<Id>, MustStage> {
        let schedule = self.schedule;
        if lanes > 1 && !schedule.has_quads(value) {
            return self.lane_by_lane(position, lanes, |writer, position| {
                let position = writer.code.index_by(IndexOp::Min, position, schedule.width(value) - 1);
                Ok(writer.element(value, position, 1)?[0])
            });
        }
        if self.staged.contains(&value) {
            let first = self.code.index_by(IndexOp::Add, position, schedule.offset(value, self.staged));
            return self.lane_by_lane(first, lanes, |writer, position| Ok(writer.code.push(Node::Staged(position))));
        }
        let Some(primitive) = schedule.primitive(value) else {
            let (quad, first) = self.load(value, position);
            let first = if lanes == 1 { first } else { self.code.constant(0) };
            return self.lane_by_lane(first, lanes, |writer, lane| Ok(writer.code.push(Node::Lane { quad, lane })));
        };
        let first_argument = schedule.arguments(value)[0];
        match primitive {
            Primitive::Concat { .. } => self.concatenation(value, position, lanes),
            Primitive::Gather => self.lane_by_lane(position, lanes, |writer, position| {
                let (quad, lane) = writer.load(schedule.arguments(value)[1], position);
                let index = writer.code.push(Node::Word { quad, lane });
                let index = writer.code.index_by(IndexOp::Min, index, schedule.width(first_argument) - 1);
                Ok(writer.element(first_argument, index, 1)?[0])
            }),
            Primitive::Reduce { .. } if schedule.order(value).subwarp == 1 => {
                self.reduce_in_unit(value, position, lanes)
            }
            Primitive::Reduce { .. } => {
                self.lane_by_lane(position, lanes, |writer, position| writer.reduce_in_subwarp(value, position))
            }
            Primitive::Hadamard { block } if lanes == 4 => self.rotation(value, position, block),
            Primitive::Hadamard { .. } | Primitive::Sinkhorn { .. } => Err(MustStage(value)),
            Primitive::PairSwap if lanes == 1 => {
                let other = self.code.index_by(IndexOp::Xor, position, 1);
                self.element(first_argument, other, 1)
            }
            Primitive::PairSwap => self
                .element(first_argument, position, lanes)
                .map(|lanes_of_value| vec![lanes_of_value[1], lanes_of_value[0], lanes_of_value[3], lanes_of_value[2]]),
            _ => {
                let operands = schedule.operands(value);
                let first = self.operand(&operands[0], position, lanes)?;
                if !primitive.is_elementwise() {
                    return Ok(first);
                }
                let last = self.operand(&operands[operands.len() - 1], position, lanes)?;
                Ok(first.into_iter().zip(last).map(|(a, b)| self.code.push(Node::Math(primitive, a, b))).collect())
            }
        }
    }

    /// Calls `element` for each of `lanes` positions, where they cannot be computed together.
    fn lane_by_lane(
        &mut self,
        position: Id,
        lanes: usize,
        mut element: impl FnMut(&mut Self, Id) -> Result<Id, MustStage>,
    ) -> Result<Vec<Id>, MustStage> {
        let lane = |lane: usize| {
            let own = self.code.index_by(IndexOp::Add, position, lane);
            element(self, own)
        };
        (0..lanes).map(lane).collect()
    }

    /// The quad that holds an element of an input, and the element's lane in it.
    fn load(&mut self, input: usize, mut position: Id) -> (Id, Id) {
        let code = &mut self.code;
        let ty = self.schedule.types[input];
        let is_convolved = self.schedule.convolved.contains(&input);
        if ty.rows != Rows::Shared && !ty.width().is_multiple_of(4) && !is_convolved {
            let row = code.push(Node::Row);
            position = code.offset(row, ty.width(), position);
        }
        let quad = code.index_by(IndexOp::Div, position, 4);
        let prefetched = is_convolved.then(|| code.push(Node::Prefetch { input, quad }));
        (code.push(Node::Load { input, quad, prefetched }), code.index_by(IndexOp::Rem, position, 4))
    }

    /// The elements of one operand that `lanes` elements of a result read.
    fn operand(&mut self, operand: &Operand, position: Id, lanes: usize) -> Result<Vec<Id>, MustStage> {
        if lanes == 1 || operand.keeps_quads() {
            let index = self.locate(operand, position);
            return self.element(operand.source, index, lanes);
        }
        self.lane_by_lane(position, lanes, |writer, own| {
            let index = writer.locate(operand, if operand.is_constant_in_quads() { position } else { own });
            Ok(writer.element(operand.source, index, 1)?[0])
        })
    }

    /// The position in an operand that a position in the result reads.
    fn locate(&mut self, operand: &Operand, position: Id) -> Id {
        let code = &mut self.code;
        let mut index = code.constant(operand.offset.max(0) as usize);
        for term in &operand.terms {
            let steps = code.index_by(IndexOp::Div, position, term.divisor);
            let steps = term.length.map_or(steps, |length| code.index_by(IndexOp::Rem, steps, length));
            index = code.offset(steps, term.stride, index);
        }
        code.index_by(IndexOp::Sub, index, operand.offset.min(0).unsigned_abs())
    }

    /// The elements of a concatenation. Every part is computed, at its element nearest to `position`, and one is
    /// selected. But if all parts are views of one value, as in RoPE, an index is selected instead.
    fn concatenation(&mut self, value: usize, position: Id, lanes: usize) -> Result<Vec<Id>, MustStage> {
        let operands = self.schedule.operands(value);
        let period = operands[operands.len() - 1].end;
        let round = self.code.index_by(IndexOp::Div, position, period);
        let within = self.code.index_by(IndexOp::Rem, position, period);
        let mut parts = Vec::new();
        for operand in &operands {
            let nearest = self.code.index_by(IndexOp::Max, within, operand.offset.unsigned_abs());
            let nearest = self.code.index_by(IndexOp::Min, nearest, operand.end - lanes);
            let nearest = self.code.offset(round, period, nearest);
            let index = self.locate(operand, nearest);
            parts.push(self.through_views(operand.source, index, lanes));
        }
        let select = |code: &mut Code, choices: Vec<Id>| {
            let mut choices = choices.into_iter().zip(&operands).rev();
            let (last, _) = choices.next().expect("a concatenation has a part");
            choices.fold(last, |later, (own, operand)| code.select(within, operand.end, own, later))
        };
        let (source, _) = parts[0];
        if parts.iter().all(|&(own, _)| own == source) {
            let index = select(&mut self.code, parts.iter().map(|&(_, index)| index).collect());
            return self.element(source, index, lanes);
        }
        let runs = parts.into_iter().map(|(source, index)| self.element(source, index, lanes));
        let runs: Vec<Vec<Id>> = runs.collect::<Result<_, _>>()?;
        Ok((0..lanes).map(|lane| select(&mut self.code, runs.iter().map(|run| run[lane]).collect())).collect())
    }

    /// The value behind any reshapes, slices and transposes, and the position of the same elements in it.
    fn through_views(&mut self, value: usize, position: Id, lanes: usize) -> (usize, Id) {
        let primitive = self.schedule.primitive(value).filter(|_| !self.staged.contains(&value));
        if let Some(Primitive::Reshape(_) | Primitive::Slice { .. } | Primitive::Transpose) = primitive {
            let operand = &self.schedule.operands(value)[0];
            if lanes == 1 || operand.keeps_quads() {
                let index = self.locate(operand, position);
                return self.through_views(operand.source, index, lanes);
            }
        }
        (value, position)
    }

    /// Where the terms of a reduction's element start in its operand.
    fn first_term(&mut self, order: ReductionOrder, position: Id) -> Id {
        let outer = self.code.index_by(IndexOp::Div, position, order.axis_stride);
        let inner = self.code.index_by(IndexOp::Rem, position, order.axis_stride);
        self.code.offset(outer, order.axis_length * order.axis_stride, inner)
    }

    fn identity(&mut self, reduction: Reduction) -> Id {
        self.code.push(Node::Number(identity(reduction).to_bits()))
    }

    /// A short reduction, which each unit does for itself.
    fn reduce_in_unit(&mut self, value: usize, position: Id, lanes: usize) -> Result<Vec<Id>, MustStage> {
        let order = self.schedule.order(value);
        if !order.axis_stride.is_multiple_of(lanes) {
            return self.lane_by_lane(position, lanes, |writer, position| Ok(writer.element(value, position, 1)?[0]));
        }
        let first = self.first_term(order, position);
        let mut reduced = vec![self.identity(order.reduction); lanes];
        for nth in 0..order.axis_length {
            let index = self.code.index_by(IndexOp::Add, first, nth * order.axis_stride);
            for (sum, term) in reduced.iter_mut().zip(self.element(order.operand, index, lanes)?) {
                *sum = self.code.push(Node::Combine(order.reduction, *sum, term));
            }
        }
        Ok(reduced)
    }

    /// A reduction by the sub-warp that wants it. It sums in the [order](ReductionOrder) of a staged reduction, so that
    /// the two have the same bits.
    fn reduce_in_subwarp(&mut self, value: usize, position: Id) -> Result<Id, MustStage> {
        let order = self.schedule.order(value);
        let ReductionOrder { reduction, subwarp, lanes, .. } = order;
        if order.turns() > MAX_UNROLLED_TURNS || !self.code.is_uniform(position, subwarp) {
            return Err(MustStage(value));
        }
        self.reduces_whole_rows |= subwarp == UNITS && order.turns() > 1;
        let first = self.first_term(order, position);
        let unit = self.code.unit();
        let member = self.code.index_by(IndexOp::Rem, unit, subwarp);
        let identity = self.identity(reduction);
        let mut reduced = vec![identity; lanes];
        for turn in 0..order.turns() {
            let run = self.code.index_by(IndexOp::Add, member, turn * subwarp);
            let wrapped = self.code.index_by(IndexOp::Rem, run, order.runs());
            let index = self.code.offset(wrapped, lanes * order.axis_stride, first);
            for (sum, term) in reduced.iter_mut().zip(self.element(order.operand, index, lanes)?) {
                let term = self.code.select(run, order.runs(), term, identity);
                *sum = self.code.push(Node::Combine(reduction, *sum, term));
            }
        }
        while reduced.len() > 1 {
            reduced =
                reduced.chunks(2).map(|pair| self.code.push(Node::Combine(reduction, pair[0], pair[1]))).collect();
        }
        Ok(self.code.push(Node::ReduceSubWarp { value: reduced[0], subwarp, reduction }))
    }

    /// A Hadamard transform in registers. Each block must be wanted whole and in order, by one sub-warp.
    fn rotation(&mut self, value: usize, position: Id, block: usize) -> Result<Vec<Id>, MustStage> {
        let subwarp = (block / 4).max(1);
        let code = &mut self.code;
        let unit = code.unit();
        let member = code.index_by(IndexOp::Rem, unit, subwarp);
        let quad = code.index_by(IndexOp::Div, position, 4);
        let place = code.index_by(IndexOp::Rem, quad, subwarp);
        let nth = code.index_by(IndexOp::Div, quad, subwarp);
        if subwarp > UNITS || place != member || !code.is_uniform(nth, subwarp) {
            return Err(MustStage(value));
        }
        let source = self.element(self.schedule.arguments(value)[0], position, 4)?;
        if block == 1 {
            return Ok(source);
        }
        let quad = self.code.push(Node::Rotate { lanes: [source[0], source[1], source[2], source[3]], block });
        let first = self.code.constant(0);
        self.lane_by_lane(first, 4, |writer, lane| Ok(writer.code.push(Node::Lane { quad, lane })))
    }
}
