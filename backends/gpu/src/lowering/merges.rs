//! Merges a device's fused steps into fewer launches, for one bucket.
//!
//! Steps keep their number and their order. A *merged* step has no launch of its own, and its *carrier* reads and
//! writes its values for it, which is all that the memory plan needs to know. No merge changes a bit of any result, so
//! each bucket may merge differently.

use std::collections::{BTreeMap, BTreeSet};

use super::anchors::AnchorKernel;
use super::context::{Lowering, OfferedEpilogue};
use super::rows::MergedRowProgram;
use crate::kernels::conv::Conv;
use crate::kernels::rows::{AppendedCache, ROW_TILE, Sink, Source};
use tensorweld_codegen::{Fused, Step, Work};
use tensorweld_graph::{NodeId, Primitive, Result};

/// A row program may compute a convolution this many times over, and still be quicker than two launches.
const MAX_CONV_PASSES: usize = 3;

/// What is launched for a step.
#[derive(Clone)]
pub(super) enum LaunchKind {
    /// The step's own work: its matmuls, its anchor or its transfer.
    Own,
    /// A row program, with whatever has been merged into it.
    Rows(Box<MergedRowProgram>),
    /// Split-KV attention whose combine is left to the row program that reads it.
    AttentionWithoutCombine,
    /// Nothing: the step was merged into another, or only reshapes.
    Nothing,
}

/// The steps of a device as one bucket runs them.
pub(crate) struct Merges {
    /// Each step with the values that its launches read and write.
    pub fused: Fused,
    /// Each reshape that takes no memory, with the value whose memory it shares.
    pub aliases: BTreeMap<NodeId, NodeId>,
    /// For each step, what became of it, for dumps.
    pub notes: Vec<Vec<String>>,
    /// For each step, what is launched.
    pub(super) kinds: Vec<LaunchKind>,
}

impl Merges {
    /// The steps before any merge, but for reshapes: those that a row program would copy become aliases.
    fn new(fused: &Fused) -> Self {
        let graph = &fused.graph;
        let written = BTreeSet::from_iter(fused.steps.iter().flat_map(|step| &step.writes).copied());
        let mut merges = Self { fused: fused.clone(), aliases: BTreeMap::new(), notes: Vec::new(), kinds: Vec::new() };
        for step in &fused.steps {
            let mut notes = Vec::new();
            let mut kind = LaunchKind::Own;
            if let Work::Rows(unmerged) = &step.work {
                let mut program = MergedRowProgram::of(step, unmerged);
                for (&id, &value) in step.writes.iter().zip(&unmerged.results) {
                    let is_own_reshape = |id: &NodeId| {
                        step.nodes.contains(id) && matches!(graph[*id].op.primitive(), Some(Primitive::Reshape(_)))
                    };
                    let reshaped = |id: &NodeId| is_own_reshape(id).then(|| graph.inputs(*id)[0]);
                    match std::iter::successors(reshaped(&id), reshaped).find(|source| written.contains(source)) {
                        Some(source) => {
                            merges.aliases.insert(id, *merges.aliases.get(&source).unwrap_or(&source));
                            notes.push(format!("{} is an alias of {}", graph[id].name, graph[source].name));
                        }
                        None => program.add_result(value, Sink::Memory, id),
                    }
                }
                if step.writes.is_empty() {
                    notes.push("its readers round their own inputs".to_owned());
                }
                kind =
                    if program.writes.is_empty() { LaunchKind::Nothing } else { LaunchKind::Rows(Box::new(program)) };
            }
            merges.notes.push(notes);
            merges.kinds.push(kind);
        }
        merges
    }

    fn row_program(&self, index: usize) -> Option<&MergedRowProgram> {
        if let LaunchKind::Rows(program) = &self.kinds[index] { Some(program) } else { None }
    }

    /// The value whose memory a node shares, which is the node itself unless it is an alias.
    fn memory_owner(&self, id: NodeId) -> NodeId {
        *self.aliases.get(&id).unwrap_or(&id)
    }

    /// The steps after this one in its pipeline stage.
    fn steps_after(&self, index: usize) -> std::ops::Range<usize> {
        index + 1..self.fused.stages.iter().find(|stage| stage.contains(&index)).map_or(0, |stage| stage.end)
    }

    /// The steps before this one in its pipeline stage, nearest first.
    fn steps_before(&self, index: usize) -> impl Iterator<Item = usize> + use<> {
        (self.fused.stages.iter().find(|stage| stage.contains(&index)).map_or(index, |stage| stage.start)..index).rev()
    }

    /// The next step of the stage that launches anything or transfers.
    fn next_active(&self, index: usize) -> Option<usize> {
        self.steps_after(index).find(|&later| !matches!(self.kinds[later], LaunchKind::Nothing))
    }

    /// How the row program at `carrier`, which computes `id` as it reads it, must store `id` for other readers.
    fn sink_for_source(&self, id: NodeId, carrier: usize) -> Sink {
        let mut others = self.fused.steps.iter().enumerate().filter(|&(index, _)| index != carrier);
        let is_wanted = self.fused.graph.is_output(id)
            || self.aliases.values().any(|&memory_owner| memory_owner == id)
            || others.any(|(_, step)| step.reads.contains(&id));
        if is_wanted { Sink::Memory } else { Sink::Observed }
    }

    /// Makes `carrier` write the results of `merged`, and notes for dumps that `what` has moved.
    fn move_writes(&mut self, merged: usize, carrier: usize, what: &str) {
        let steps = &mut self.fused.steps;
        let writes = std::mem::take(&mut steps[merged].writes);
        steps[carrier].writes.extend(writes);
        self.notes[merged].push(format!("{what} runs in the launch of {}", steps[carrier].name));
        self.notes[carrier].push(format!("but on this GPU, its launch also does the work of {}", steps[merged].name));
    }

    /// Moves all the work of `merged` into the launch of `carrier`.
    pub(super) fn absorb(&mut self, merged: usize, carrier: usize) {
        self.move_writes(merged, carrier, "it");
        let reads = std::mem::take(&mut self.fused.steps[merged].reads);
        self.fused.steps[carrier].reads.extend(reads);
        self.kinds[merged] = LaunchKind::Nothing;
    }
}

impl Lowering<'_> {
    /// Makes every merge but row epilogues, which depend on the kernel that the step before them gets.
    pub(super) fn merge(&mut self, fused: &Fused) -> Result<Merges> {
        let mut merges = Merges::new(fused);
        let mut anchors = Vec::new();
        for (index, step) in fused.steps.iter().enumerate() {
            if let Work::Anchor(id) = step.work {
                anchors.extend(AnchorKernel::choose(self.graph, id).map(|kernel| (index, id, kernel)));
            }
        }
        for &(index, id, ref kernel) in &anchors {
            match *kernel {
                AnchorKernel::Append => self.merge_append(&mut merges, index, id),
                AnchorKernel::TopK { k } => self.merge_top_k(&mut merges, index, id, k),
                _ => {}
            }
        }
        // These ask how often a program reads an input, so its results must be settled first.
        for &(index, id, ref kernel) in &anchors {
            match *kernel {
                AnchorKernel::CausalConv { spacing } => self.merge_conv(&mut merges, index, id, spacing)?,
                AnchorKernel::Attention => self.merge_combine(&mut merges, index, id)?,
                _ => {}
            }
        }
        Ok(merges)
    }

    /// The row program that the step at `index` can be merged into the end of, with its index: the last step to write
    /// any of `operands`, if nothing in between forbids the move.
    fn preceding_program(
        &self,
        merges: &Merges,
        index: usize,
        operands: &[NodeId],
    ) -> Option<(usize, MergedRowProgram)> {
        let steps = &merges.fused.steps;
        let state = steps[index].reads.iter().find_map(|&id| self.graph.state_of(id));
        let uses_state = |step: &Step| state.is_some() && step.reads.iter().any(|&id| self.graph.state_of(id) == state);
        let writes_operand = |step: &Step| operands.iter().any(|&id| step.writes.contains(&id));
        let carrier = merges
            .steps_before(index)
            .find(|&earlier| writes_operand(&steps[earlier]) || uses_state(&steps[earlier]))?;
        let program = merges.row_program(carrier).filter(|_| !uses_state(&steps[carrier]))?;
        // An alias is read from memory, which this launch must not be the one to write.
        let is_available =
            |&id: &NodeId| merges.memory_owner(id) == id || !steps[carrier].writes.contains(&merges.memory_owner(id));
        operands.iter().all(is_available).then(|| (carrier, program.clone()))
    }

    /// Merges an append to an unquantised KV cache into the row program that computes its keys and values.
    fn merge_append(&self, merges: &mut Merges, index: usize, id: NodeId) {
        let (shape, pages) = self.kv_pages(id);
        let operands = &self.graph.inputs(id)[1..];
        let has_quads = operands.iter().all(|&operand| self.graph[operand].ty.shape.last().is_multiple_of(4));
        let carrier =
            self.preceding_program(merges, index, operands).filter(|_| has_quads && !shape.element.is_quantised());
        let Some((carrier, mut program)) = carrier else { return };
        for (operand_index, &operand) in operands.iter().enumerate() {
            let value = program.value_of(operand, self.graph[operand].ty);
            let is_key = operand_index == 0 && shape.key_width > 0;
            program.add_result(value, Sink::Append { cache: program.appends.len(), is_key }, id);
        }
        program.io.caches.push(AppendedCache { shape, pages });
        program.appends.push(id);
        if self.can_bind(&program) {
            merges.kinds[carrier] = LaunchKind::Rows(Box::new(program));
            merges.absorb(index, carrier);
        }
    }

    /// Merges a top-k into the row program that computes its scores, or else makes it a row program of its own. More
    /// scores than fit a row tile keep their own kernel.
    fn merge_top_k(&self, merges: &mut Merges, index: usize, id: NodeId, k: usize) {
        let scores = self.graph.inputs(id)[0];
        let ty = self.graph[scores].ty;
        if ty.width() > ROW_TILE {
            return;
        }
        let with_top_k = |mut program: MergedRowProgram| {
            let value = program.value_of(scores, ty);
            program.add_result(value, Sink::TopK { k }, id);
            Box::new(program)
        };
        match self.preceding_program(merges, index, &[scores]).map(|(carrier, program)| (carrier, with_top_k(program)))
        {
            Some((carrier, program)) if self.can_bind(&program) => {
                merges.kinds[carrier] = LaunchKind::Rows(program);
                merges.absorb(index, carrier);
            }
            _ => merges.kinds[index] = LaunchKind::Rows(with_top_k(MergedRowProgram::empty(ty.rows))),
        }
    }

    /// Has the row program at `carrier` compute `id` as it reads it, if it reads it at most `max_passes` times over.
    /// Returns whether it does.
    fn merge_as_source(
        &mut self,
        merges: &mut Merges,
        carrier: usize,
        id: NodeId,
        source: Source,
        max_passes: usize,
    ) -> Result<bool> {
        let Some(mut program) = merges.row_program(carrier).cloned() else { return Ok(false) };
        let Some(input) = program.reads.iter().position(|&read| read == id) else { return Ok(false) };
        program.io.sources[input] = source;
        program.add_result(input, merges.sink_for_source(id, carrier), id);
        // One scratch holds one attention's partial results, and nothing else.
        let combines = program.io.sources.iter().filter(|source| matches!(source, Source::Combine(_))).count();
        let reads_alias = program.reads.iter().any(|&read| read != id && merges.memory_owner(read) == id);
        let kernel = self.row_kernel(&program)?;
        let can_merge = kernel.passes_over(input).is_some_and(|passes| passes <= max_passes)
            && combines <= 1
            && !reads_alias
            && self.can_bind(&program);
        if can_merge {
            merges.kinds[carrier] = LaunchKind::Rows(Box::new(program));
        }
        Ok(can_merge)
    }

    /// Merges a convolution into the row program that first reads it, or else makes it a row program of its own.
    fn merge_conv(&mut self, merges: &mut Merges, index: usize, id: NodeId, spacing: usize) -> Result<()> {
        let [_, taps, channels] = self.graph.input_types(id)[1].shape.padded();
        let source = Source::Conv(Conv { channels, taps, spacing, history: self.banking(id) });
        let reader = merges.steps_after(index).find(|&later| merges.fused.steps[later].reads.contains(&id));
        match reader {
            Some(carrier) if self.merge_as_source(merges, carrier, id, source, MAX_CONV_PASSES)? => {
                merges.absorb(index, carrier)
            }
            _ => {
                let mut program = MergedRowProgram::empty(self.graph[id].ty.rows);
                let input = program.value_of(id, self.graph[id].ty);
                program.io.sources[input] = source;
                program.add_result(input, Sink::Memory, id);
                merges.kinds[index] = LaunchKind::Rows(Box::new(program));
            }
        }
        Ok(())
    }

    /// Merges split-KV attention's combine into the next row program. A combine reads more the longer the context is,
    /// so this is done only if each element is combined once.
    fn merge_combine(&mut self, merges: &mut Merges, index: usize, id: NodeId) -> Result<()> {
        let split = self.split_kv(id)?.filter(|_| self.graph[id].ty.shape.last().is_multiple_of(4));
        let reader = merges.steps_after(index).find(|&later| merges.fused.steps[later].reads.contains(&id));
        if let Some((split, carrier)) = split.zip(reader.filter(|_| reader == merges.next_active(index)))
            && self.merge_as_source(merges, carrier, id, Source::Combine(split), 1)?
        {
            merges.kinds[index] = LaunchKind::AttentionWithoutCombine;
            merges.move_writes(index, carrier, "but on this GPU, its combine");
        }
        Ok(())
    }

    /// The next step, with its index, if it is a row program that could be the row epilogue of the step at `index`.
    pub(super) fn epilogue_after(&mut self, merges: &Merges, index: usize) -> Result<Option<(usize, OfferedEpilogue)>> {
        let step = &merges.fused.steps[index];
        let can_have_epilogue = self.settings.target.card.is_some()
            && self.max_rows(step.rows) == 1
            && matches!(merges.kinds[index], LaunchKind::Own);
        let &[produced] = &step.writes[..] else { return Ok(None) };
        let Some(next) = merges.next_active(index).filter(|_| can_have_epilogue) else { return Ok(None) };
        let Some(program) = merges.row_program(next).filter(|program| program.axis == step.rows) else {
            return Ok(None);
        };
        if program.reads.iter().any(|&read| read != produced && merges.memory_owner(read) == produced) {
            return Ok(None);
        }
        Ok(self.as_epilogue(program, produced)?.map(|row_epilogue| (next, row_epilogue)))
    }
}
