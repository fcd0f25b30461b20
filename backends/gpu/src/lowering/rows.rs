//! The launch of a row program, with whatever has been merged into it.

use tensorweld_codegen::{Bucket, Program, Step};
use tensorweld_graph::{NodeId, Result, Rows, Type};

use super::context::{Lowering, OfferedEpilogue};
use super::launch::{Launch, Operand};
use crate::kernels::conv::WriteConvHistory;
use crate::kernels::rows::{ProgramIo, RowEpilogue, RowProgram, Sink, Source};

/// In a large batch, a convolution's history is written by one cube on the x axis for each this many rows. Those cubes
/// share out the segments.
const HISTORY_ROWS_PER_CUBE: u32 = 8;

/// A row program, with the graph's node behind each of its inputs and results.
#[derive(Clone)]
pub(super) struct MergedRowProgram {
    pub program: Program,
    pub axis: Rows,
    pub io: ProgramIo,
    /// The node that each input reads.
    pub reads: Vec<NodeId>,
    /// The append node of each KV cache that it writes.
    pub appends: Vec<NodeId>,
    /// For each result, the node that its sink writes.
    pub writes: Vec<NodeId>,
}

impl MergedRowProgram {
    /// A program that does nothing yet.
    pub fn empty(axis: Rows) -> Self {
        let program = Program { inputs: Vec::new(), instructions: Vec::new(), results: Vec::new() };
        Self { program, axis, io: ProgramIo::default(), reads: Vec::new(), appends: Vec::new(), writes: Vec::new() }
    }

    /// The program of a step, with no result yet.
    pub fn of(step: &Step, program: &Program) -> Self {
        Self {
            program: Program { results: Vec::new(), ..program.clone() },
            io: ProgramIo { sources: vec![Source::Memory; step.reads.len()], ..ProgramIo::default() },
            reads: step.reads.clone(),
            ..Self::empty(step.rows)
        }
    }

    /// The number of the program's value for a node that it stores or reads. Any other node becomes a new input.
    pub fn value_of(&mut self, id: NodeId, ty: Type) -> usize {
        let stored = self.writes.iter().zip(&self.io.sinks).position(|found| found == (&id, &Sink::Memory));
        let read = self.reads.iter().position(|&read| read == id);
        stored.map(|result| self.program.results[result]).or(read).unwrap_or_else(|| {
            let Program { inputs, instructions, results } = &mut self.program;
            // Values are numbered with the inputs first, so all others move up by one.
            let numbers = instructions.iter_mut().flat_map(|instruction| &mut instruction.arguments).chain(results);
            for number in numbers.filter(|number| **number >= inputs.len()) {
                *number += 1;
            }
            inputs.push(ty);
            self.io.sources.push(Source::Memory);
            self.reads.push(id);
            inputs.len() - 1
        })
    }

    /// Makes `value` a result of the program, which `sink` stores as the node `written`.
    pub fn add_result(&mut self, value: usize, sink: Sink, written: NodeId) {
        self.program.results.push(value);
        self.io.sinks.push(sink);
        self.writes.push(written);
    }
}

impl Lowering<'_> {
    /// Plans the kernel of a row program. Layers repeat, so each distinct program is planned once.
    pub(super) fn row_kernel(&mut self, merged: &MergedRowProgram) -> Result<RowProgram> {
        let is_large_batch = self.max_rows(merged.axis) > Bucket::SMALL_BATCH;
        let key = (merged.program.clone(), format!("{:?} {:?} {is_large_batch}", merged.axis, merged.io));
        if let Some(kernel) = self.registry.row_programs.get(&key) {
            return Ok(kernel.clone());
        }
        let kernel =
            RowProgram::new(&merged.program, merged.io.clone(), merged.axis, is_large_batch, self.settings.target)?;
        Ok(self.registry.row_programs.entry(key).or_insert(kernel).clone())
    }

    /// Whether the device can bind all of a row program's operands, with the batch table and scratch.
    pub(super) fn can_bind(&self, merged: &MergedRowProgram) -> bool {
        let buffers =
            |operand: &Operand| if let Operand::State(id) = operand { self.state.states[id].banking.banks } else { 1 };
        self.row_operands(merged, None).iter().map(buffers).sum::<usize>() + 2 <= self.settings.target.bindings
    }

    /// The operands of a row program's sources, caches and sinks, without any `omitted_input`.
    fn row_operands(&self, merged: &MergedRowProgram, omitted_input: Option<usize>) -> Vec<Operand> {
        let mut operands = Vec::new();
        for (input, (&id, source)) in merged.reads.iter().zip(&merged.io.sources).enumerate() {
            match source {
                _ if Some(input) == omitted_input => {}
                Source::Memory => operands.push(Operand::Value(id)),
                Source::Conv(_) => operands.extend(self.anchor_operands(id)),
                Source::Combine(_) => operands.push(Operand::Scratch),
            }
        }
        operands.extend(merged.appends.iter().map(|&id| self.operand(id)));
        let stored =
            merged.writes.iter().zip(&merged.io.sinks).filter(|(_, sink)| !matches!(sink, Sink::Append { .. }));
        operands.extend(stored.map(|(&id, _)| Operand::Value(id)));
        operands
    }

    fn anchor_operands(&self, id: NodeId) -> Vec<Operand> {
        self.graph.inputs(id).into_iter().map(|input| self.operand(input)).collect()
    }

    /// The launch of a row program and, in a large batch, one for the history of each convolution in it.
    pub(super) fn row_program(&mut self, step: &Step, merged: &MergedRowProgram) -> Result<Vec<Launch>> {
        let kernel = self.row_kernel(merged)?;
        let max_rows = self.max_rows(merged.axis);
        let mut operands = self.row_operands(merged, None);
        if kernel.scratch_bytes() > 0 {
            operands.push(Operand::Scratch);
            self.scratch.bytes = self.scratch.bytes.max(max_rows * kernel.scratch_bytes());
        }
        let cubes = kernel.cubes();
        let mut launches = vec![self.launch(kernel, step, operands, cubes)];
        for (&id, source) in merged.reads.iter().zip(&merged.io.sources).filter(|_| max_rows > Bucket::SMALL_BATCH) {
            if let Source::Conv(conv) = *source {
                let mut launch = self.launch(WriteConvHistory(conv), step, self.anchor_operands(id), conv.cubes());
                launch.grid.rows_per_cube = HISTORY_ROWS_PER_CUBE;
                launches.push(launch);
            }
        }
        Ok(launches)
    }

    /// The program as the row epilogue of the launch that writes `produced`, if it can be one.
    pub(super) fn as_epilogue(
        &mut self,
        merged: &MergedRowProgram,
        produced: NodeId,
    ) -> Result<Option<OfferedEpilogue>> {
        let Some(input) = merged.reads.iter().position(|&read| read == produced) else { return Ok(None) };
        let mut operands = self.row_operands(merged, Some(input));
        operands.push(Operand::Counters);
        Ok(RowEpilogue::new(self.row_kernel(merged)?, input)
            .map(|row_epilogue| OfferedEpilogue { row_epilogue, operands }))
    }
}
