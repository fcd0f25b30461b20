//! Writes the code for any element of a row program's value, or any aligned four, from the inputs and the staged values.
//!
//! The code has no branch, so all units of a cube can meet anywhere in it. That lets a reduction or a Hadamard transform be
//! computed where it is wanted, by the team of units that wants it.

use std::collections::{BTreeSet, HashMap};

use tensorweld_graph::{Primitive, Reduction, Rows};

use super::code::{Code, Id, IndexOp, Node};
use super::schedule::{Operand, ReductionOrder, Schedule, Strips};
use crate::definition::UNITS;
use crate::kernels::team::identity;

/// Past this many nodes, a costly value is staged and not computed again for each use.
const MAX_NODES: usize = 6000;
/// A reduction of more turns than this is staged, by a loop.
pub(super) const MAX_UNROLLED_TURNS: usize = 16;

/// A value that cannot be computed where it is wanted.
#[derive(Debug)]
pub(super) struct MustStage(pub usize);

/// Writes [`Code`].
pub(super) struct Elements<'a> {
    pub code: Code,
    /// Whether every cube that runs the code reads more than a strip of elements for one reduction.
    pub reduces_whole_rows: bool,
    schedule: &'a Schedule,
    staged: &'a BTreeSet<usize>,
    /// By value, index and number of lanes.
    written: HashMap<(usize, Id, usize), Vec<Id>>,
}

impl<'a> Elements<'a> {
    /// The `staged` values are read, and not computed.
    pub fn new(schedule: &'a Schedule, staged: &'a BTreeSet<usize>) -> Self {
        Self { code: Code::default(), reduces_whole_rows: false, schedule, staged, written: HashMap::new() }
    }

    /// This unit's quad in each layer of a strip, before any rotation. Units past the row's end repeat its start.
    pub fn of_strip(&mut self, strips: Strips, strip: Id) -> Result<Vec<[Id; 4]>, MustStage> {
        let mut quads = Vec::new();
        for layer in 0..strips.layers() {
            let code = &mut self.code;
            let unit = code.unit();
            let first = code.index_by(IndexOp::Add, unit, layer * UNITS);
            let quad = code.offset(strip, strips.layers() * UNITS, first);
            let quad = code.index_by(IndexOp::Rem, quad, strips.padded_width() / 4);
            let mut at = code.index_by(IndexOp::Mul, quad, 4);
            if strips.run != strips.padded_run {
                let run = code.index_by(IndexOp::Div, at, strips.padded_run);
                let within = code.index_by(IndexOp::Rem, at, strips.padded_run);
                let within = code.index_by(IndexOp::Rem, within, strips.run);
                at = code.offset(run, strips.run, within);
            }
            let lanes = self.of(strips.source, at, 4)?;
            quads.push([lanes[0], lanes[1], lanes[2], lanes[3]]);
        }
        Ok(quads)
    }

    /// `lanes` elements from `at`, which is a multiple of that: one, or four. Past the value's end, its last repeats.
    pub fn of(&mut self, value: usize, at: Id, lanes: usize) -> Result<Vec<Id>, MustStage> {
        if let Some(written) = self.written.get(&(value, at, lanes)) {
            return Ok(written.clone());
        }
        let run = self.compute(value, at, lanes)?;
        if self.code.nodes.len() > MAX_NODES && self.schedule.is_costly(value) && !self.staged.contains(&value) {
            return Err(MustStage(value));
        }
        self.written.insert((value, at, lanes), run.clone());
        Ok(run)
    }

    fn compute(&mut self, value: usize, at: Id, lanes: usize) -> Result<Vec<Id>, MustStage> {
        let schedule = self.schedule;
        if lanes > 1 && !schedule.has_quads(value) {
            return self.lane_by_lane(at, lanes, |this, at| {
                let at = this.code.index_by(IndexOp::Min, at, schedule.width(value) - 1);
                Ok(this.of(value, at, 1)?[0])
            });
        }
        if self.staged.contains(&value) {
            let first = self.code.index_by(IndexOp::Add, at, schedule.offset(value, self.staged));
            return self.lane_by_lane(first, lanes, |this, at| Ok(this.code.push(Node::Staged(at))));
        }
        let Some(primitive) = schedule.primitive(value) else {
            let (quad, first) = self.load(value, at);
            let first = if lanes == 1 { first } else { self.code.constant(0) };
            return self.lane_by_lane(first, lanes, |this, lane| Ok(this.code.push(Node::Lane { quad, lane })));
        };
        let first_argument = schedule.arguments(value)[0];
        match primitive {
            Primitive::Concat { .. } => self.concatenation(value, at, lanes),
            Primitive::Gather => self.lane_by_lane(at, lanes, |this, at| {
                let (quad, lane) = this.load(schedule.arguments(value)[1], at);
                let index = this.code.push(Node::Word { quad, lane });
                let index = this.code.index_by(IndexOp::Min, index, schedule.width(first_argument) - 1);
                Ok(this.of(first_argument, index, 1)?[0])
            }),
            Primitive::Reduce { .. } if schedule.order(value).team == 1 => self.reduce_alone(value, at, lanes),
            Primitive::Reduce { .. } => self.lane_by_lane(at, lanes, |this, at| this.reduce_in_team(value, at)),
            Primitive::Hadamard { block } if lanes == 4 => self.rotation(value, at, block),
            Primitive::Hadamard { .. } | Primitive::Sinkhorn { .. } => Err(MustStage(value)),
            Primitive::PairSwap if lanes == 1 => {
                let other = self.code.index_by(IndexOp::Xor, at, 1);
                self.of(first_argument, other, 1)
            }
            Primitive::PairSwap => self.of(first_argument, at, lanes).map(|run| vec![run[1], run[0], run[3], run[2]]),
            _ => {
                let operands = schedule.operands(value);
                let first = self.operand(&operands[0], at, lanes)?;
                if !primitive.is_elementwise() {
                    return Ok(first);
                }
                let last = self.operand(&operands[operands.len() - 1], at, lanes)?;
                Ok(first.into_iter().zip(last).map(|(a, b)| self.code.push(Node::Math(primitive, a, b))).collect())
            }
        }
    }

    fn lane_by_lane(
        &mut self,
        at: Id,
        lanes: usize,
        mut element: impl FnMut(&mut Self, Id) -> Result<Id, MustStage>,
    ) -> Result<Vec<Id>, MustStage> {
        let lane = |lane: usize| {
            let own = self.code.index_by(IndexOp::Add, at, lane);
            element(self, own)
        };
        (0..lanes).map(lane).collect()
    }

    /// The quad that holds an element of an input, and the element's place in it.
    fn load(&mut self, input: usize, mut at: Id) -> (Id, Id) {
        let code = &mut self.code;
        let ty = self.schedule.types[input];
        let is_convolved = self.schedule.convolved.contains(&input);
        if ty.rows != Rows::Shared && !ty.width().is_multiple_of(4) && !is_convolved {
            let row = code.push(Node::Row);
            at = code.offset(row, ty.width(), at);
        }
        let quad = code.index_by(IndexOp::Div, at, 4);
        let prefetched = is_convolved.then(|| code.push(Node::Prefetch { input, quad }));
        (code.push(Node::Load { input, quad, prefetched }), code.index_by(IndexOp::Rem, at, 4))
    }

    /// What `lanes` elements of a result read of one operand.
    fn operand(&mut self, operand: &Operand, at: Id, lanes: usize) -> Result<Vec<Id>, MustStage> {
        if lanes == 1 || operand.keeps_quads() {
            let index = self.locate(operand, at);
            return self.of(operand.source, index, lanes);
        }
        self.lane_by_lane(at, lanes, |this, own| {
            let index = this.locate(operand, if operand.is_constant_in_quads() { at } else { own });
            Ok(this.of(operand.source, index, 1)?[0])
        })
    }

    fn locate(&mut self, operand: &Operand, at: Id) -> Id {
        let code = &mut self.code;
        let mut index = code.constant(operand.offset.max(0) as usize);
        for term in &operand.terms {
            let steps = code.index_by(IndexOp::Div, at, term.divisor);
            let steps = term.length.map_or(steps, |length| code.index_by(IndexOp::Rem, steps, length));
            index = code.offset(steps, term.stride, index);
        }
        code.index_by(IndexOp::Sub, index, operand.offset.min(0).unsigned_abs())
    }

    /// Every part is computed, at the element nearest to `at`, and one is selected. But if all parts are views of one
    /// value, as in RoPE, an index is selected instead.
    fn concatenation(&mut self, value: usize, at: Id, lanes: usize) -> Result<Vec<Id>, MustStage> {
        let operands = self.schedule.operands(value);
        let period = operands[operands.len() - 1].end;
        let round = self.code.index_by(IndexOp::Div, at, period);
        let within = self.code.index_by(IndexOp::Rem, at, period);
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
            return self.of(source, index, lanes);
        }
        let runs = parts.into_iter().map(|(source, index)| self.of(source, index, lanes));
        let runs: Vec<Vec<Id>> = runs.collect::<Result<_, _>>()?;
        Ok((0..lanes).map(|lane| select(&mut self.code, runs.iter().map(|run| run[lane]).collect())).collect())
    }

    /// The same elements in the value behind any reshapes, slices and transposes.
    fn through_views(&mut self, value: usize, at: Id, lanes: usize) -> (usize, Id) {
        let primitive = self.schedule.primitive(value).filter(|_| !self.staged.contains(&value));
        if let Some(Primitive::Reshape(_) | Primitive::Slice { .. } | Primitive::Transpose) = primitive {
            let operand = &self.schedule.operands(value)[0];
            if lanes == 1 || operand.keeps_quads() {
                let index = self.locate(operand, at);
                return self.through_views(operand.source, index, lanes);
            }
        }
        (value, at)
    }

    /// Where the terms of a reduction's element start in its operand.
    fn first_term(&mut self, order: ReductionOrder, at: Id) -> Id {
        let outer = self.code.index_by(IndexOp::Div, at, order.after);
        let inner = self.code.index_by(IndexOp::Rem, at, order.after);
        self.code.offset(outer, order.along * order.after, inner)
    }

    fn identity(&mut self, reduction: Reduction) -> Id {
        self.code.push(Node::Number(identity(reduction).to_bits()))
    }

    fn reduce_alone(&mut self, value: usize, at: Id, lanes: usize) -> Result<Vec<Id>, MustStage> {
        let order = self.schedule.order(value);
        if !order.after.is_multiple_of(lanes) {
            return self.lane_by_lane(at, lanes, |this, at| Ok(this.of(value, at, 1)?[0]));
        }
        let first = self.first_term(order, at);
        let mut folded = vec![self.identity(order.reduction); lanes];
        for nth in 0..order.along {
            let index = self.code.index_by(IndexOp::Add, first, nth * order.after);
            for (sum, term) in folded.iter_mut().zip(self.of(order.operand, index, lanes)?) {
                *sum = self.code.push(Node::Combine(order.reduction, *sum, term));
            }
        }
        Ok(folded)
    }

    /// In the [order](ReductionOrder) of a staged reduction, so that the two have the same bits.
    fn reduce_in_team(&mut self, value: usize, at: Id) -> Result<Id, MustStage> {
        let order = self.schedule.order(value);
        let ReductionOrder { reduction, team, lanes, .. } = order;
        if order.turns() > MAX_UNROLLED_TURNS || !self.code.is_uniform(at, team) {
            return Err(MustStage(value));
        }
        self.reduces_whole_rows |= team == UNITS && order.turns() > 1;
        let first = self.first_term(order, at);
        let unit = self.code.unit();
        let member = self.code.index_by(IndexOp::Rem, unit, team);
        let identity = self.identity(reduction);
        let mut folded = vec![identity; lanes];
        for turn in 0..order.turns() {
            let run = self.code.index_by(IndexOp::Add, member, turn * team);
            let wrapped = self.code.index_by(IndexOp::Rem, run, order.runs());
            let index = self.code.offset(wrapped, lanes * order.after, first);
            for (sum, term) in folded.iter_mut().zip(self.of(order.operand, index, lanes)?) {
                let term = self.code.select(run, order.runs(), term, identity);
                *sum = self.code.push(Node::Combine(reduction, *sum, term));
            }
        }
        while folded.len() > 1 {
            folded = folded.chunks(2).map(|pair| self.code.push(Node::Combine(reduction, pair[0], pair[1]))).collect();
        }
        Ok(self.code.push(Node::Fold { value: folded[0], team, reduction }))
    }

    /// It needs each block to be wanted whole and in order, by a team.
    fn rotation(&mut self, value: usize, at: Id, block: usize) -> Result<Vec<Id>, MustStage> {
        let team = (block / 4).max(1);
        let code = &mut self.code;
        let unit = code.unit();
        let member = code.index_by(IndexOp::Rem, unit, team);
        let quad = code.index_by(IndexOp::Div, at, 4);
        let place = code.index_by(IndexOp::Rem, quad, team);
        let nth = code.index_by(IndexOp::Div, quad, team);
        if team > UNITS || place != member || !code.is_uniform(nth, team) {
            return Err(MustStage(value));
        }
        let run = self.of(self.schedule.arguments(value)[0], at, 4)?;
        if block == 1 {
            return Ok(run);
        }
        let quad = self.code.push(Node::Rotate { lanes: [run[0], run[1], run[2], run[3]], block });
        let first = self.code.constant(0);
        self.lane_by_lane(first, 4, |this, lane| Ok(this.code.push(Node::Lane { quad, lane })))
    }
}
