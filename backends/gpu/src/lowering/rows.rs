//! The launch of a row program, with whatever has been merged into it.

use tensorweld_codegen::{Bucket, Program, Step};
use tensorweld_graph::{NodeId, Result, Rows, Type};

use super::{Launch, Lowering, Operand};
use crate::kernels::conv::Remember;
use crate::kernels::rows::{Ends, RowProgram, Sink, Source, Tail};

/// A long step has a cube that writes a convolution's history for each this many rows, and its segments share those out.
const HISTORY_ROWS: u32 = 8;

/// A row program, and the node at each of its ends.
#[derive(Clone)]
pub(super) struct RowStep {
    pub program: Program,
    pub axis: Rows,
    pub ends: Ends,
    /// For each input.
    pub reads: Vec<NodeId>,
    /// The append to each cache.
    pub appends: Vec<NodeId>,
    /// For each result, the node that its sink writes.
    pub writes: Vec<NodeId>,
}

impl RowStep {
    /// A program that does nothing yet.
    pub fn empty(axis: Rows) -> Self {
        let program = Program { inputs: Vec::new(), instructions: Vec::new(), results: Vec::new() };
        Self { program, axis, ends: Ends::default(), reads: Vec::new(), appends: Vec::new(), writes: Vec::new() }
    }

    /// The program of a step, with no result yet.
    pub fn of(step: &Step, program: &Program) -> Self {
        Self {
            program: Program { results: Vec::new(), ..program.clone() },
            ends: Ends { sources: vec![Source::Memory; step.reads.len()], ..Ends::default() },
            reads: step.reads.clone(),
            ..Self::empty(step.rows)
        }
    }

    /// The program's value for a node that it stores or reads. Any other node becomes an input.
    pub fn value_of(&mut self, id: NodeId, ty: Type) -> usize {
        let stored = self.writes.iter().zip(&self.ends.sinks).position(|found| found == (&id, &Sink::Memory));
        let read = self.reads.iter().position(|&read| read == id);
        stored.map(|result| self.program.results[result]).or(read).unwrap_or_else(|| {
            let Program { inputs, instructions, results } = &mut self.program;
            let numbers = instructions.iter_mut().flat_map(|it| &mut it.arguments).chain(results);
            numbers.filter(|number| **number >= inputs.len()).for_each(|number| *number += 1);
            inputs.push(ty);
            self.ends.sources.push(Source::Memory);
            self.reads.push(id);
            inputs.len() - 1
        })
    }

    pub fn add_result(&mut self, value: usize, sink: Sink, written: NodeId) {
        self.program.results.push(value);
        self.ends.sinks.push(sink);
        self.writes.push(written);
    }
}

/// A row program that the step before it may take as its tail.
pub(super) struct OfferedTail {
    pub tail: Tail,
    /// They follow the producer's.
    pub operands: Vec<Operand>,
}

impl Lowering<'_> {
    /// Layers repeat, so each distinct program is planned once.
    pub(super) fn row_kernel(&mut self, rows: &RowStep) -> Result<RowProgram> {
        let has_many_rows = self.bound(rows.axis) > Bucket::SMALL_BATCH;
        let key = (rows.program.clone(), format!("{:?} {:?} {has_many_rows}", rows.axis, rows.ends));
        if let Some(kernel) = self.catalogue.row_programs.get(&key) {
            return Ok(kernel.clone());
        }
        let kernel = RowProgram::new(&rows.program, rows.ends.clone(), rows.axis, has_many_rows, self.settings.target)?;
        Ok(self.catalogue.row_programs.entry(key).or_insert(kernel).clone())
    }

    /// Whether the device can bind all its operands, with the table and scratch.
    pub(super) fn can_bind(&self, rows: &RowStep) -> bool {
        let buffers =
            |operand: &Operand| if let Operand::State(id) = operand { self.state.0[id].banking.banks } else { 1 };
        self.row_operands(rows, None).iter().map(buffers).sum::<usize>() + 2 <= self.settings.target.bindings
    }

    fn row_operands(&self, rows: &RowStep, omitted_input: Option<usize>) -> Vec<Operand> {
        let mut operands = Vec::new();
        for (input, (&id, source)) in rows.reads.iter().zip(&rows.ends.sources).enumerate() {
            match source {
                _ if Some(input) == omitted_input => {}
                Source::Memory => operands.push(Operand::Value(id)),
                Source::Conv(_) => operands.extend(self.anchor_operands(id)),
                Source::Combine(_) => operands.push(Operand::Scratch),
            }
        }
        operands.extend(rows.appends.iter().map(|&id| self.operand(id)));
        let stored = rows.writes.iter().zip(&rows.ends.sinks).filter(|(_, sink)| !matches!(sink, Sink::Append { .. }));
        operands.extend(stored.map(|(&id, _)| Operand::Value(id)));
        operands
    }

    fn anchor_operands(&self, id: NodeId) -> Vec<Operand> {
        self.graph.inputs(id).into_iter().map(|input| self.operand(input)).collect()
    }

    pub(super) fn row_program(&mut self, step: &Step, rows: &RowStep) -> Result<Vec<Launch>> {
        let kernel = self.row_kernel(rows)?;
        let bound = self.bound(rows.axis);
        let mut operands = self.row_operands(rows, None);
        if kernel.scratch_bytes() > 0 {
            operands.push(Operand::Scratch);
            self.scratch.bytes = self.scratch.bytes.max(bound * kernel.scratch_bytes());
        }
        let cubes = kernel.cubes();
        let mut launches = vec![self.launch(kernel, step, operands, cubes)];
        for (&id, source) in rows.reads.iter().zip(&rows.ends.sources).filter(|_| bound > Bucket::SMALL_BATCH) {
            if let Source::Conv(conv) = *source {
                let mut launch = self.launch(Remember(conv), step, self.anchor_operands(id), conv.cubes());
                launch.grid.rows_per_cube = HISTORY_ROWS;
                launches.push(launch);
            }
        }
        Ok(launches)
    }

    /// The program as the tail of the launch that writes `produced`, if it can be one.
    pub(super) fn as_tail(&mut self, rows: &RowStep, produced: NodeId) -> Result<Option<OfferedTail>> {
        let Some(input) = rows.reads.iter().position(|&read| read == produced) else { return Ok(None) };
        let mut operands = self.row_operands(rows, Some(input));
        operands.push(Operand::Counters);
        Ok(Tail::new(self.row_kernel(rows)?, input).map(|tail| OfferedTail { tail, operands }))
    }
}
