//! Merges a device's steps into fewer launches, for one bound on their rows.
//!
//! Steps keep their number and their order. One whose work has moved, a *guest*, has no launch, and its *host* reads and
//! writes its values for it, which is all that the memory plan needs to know. No merge changes a bit of any result, so
//! each rung may merge differently.

use std::collections::{BTreeMap, BTreeSet};

use tensorweld_codegen::{Fused, Step, Work};
use tensorweld_graph::{NodeId, Primitive, Result};
use tensorweld_ops as ops;

use super::Lowering;
use super::rows::{OfferedTail, RowStep};
use crate::kernels::conv::Conv;
use crate::kernels::rows::{Appended, STRIP, Sink, Source};

/// A program may compute a convolution this many times over, and still be quicker than two launches.
const MAX_CONV_PASSES: usize = 3;

/// What is launched for a step.
#[derive(Clone)]
pub(super) enum Fate {
    /// Its own work: products, an anchor or a transfer.
    Plain,
    Rows(Box<RowStep>),
    /// Attention, whose combine is left to its reader.
    Uncombined,
    Nothing,
}

/// The steps of a device as one rung runs them.
pub(crate) struct Merges {
    /// Each step with the values that its launches read and write.
    pub fused: Fused,
    /// Each reshape that takes no memory, with the value whose memory it is.
    pub aliases: BTreeMap<NodeId, NodeId>,
    /// For each step, what became of it, for dumps.
    pub notes: Vec<Vec<String>>,
    pub(super) fates: Vec<Fate>,
}

impl Merges {
    /// Makes aliases of the reshapes that row programs would copy.
    fn new(fused: &Fused) -> Self {
        let graph = &fused.graph;
        let written = BTreeSet::from_iter(fused.steps.iter().flat_map(|step| &step.writes).copied());
        let mut merges = Self { fused: fused.clone(), aliases: BTreeMap::new(), notes: Vec::new(), fates: Vec::new() };
        for step in &fused.steps {
            let mut notes = Vec::new();
            let mut fate = Fate::Plain;
            if let Work::Rows(program) = &step.work {
                let mut rows = RowStep::of(step, program);
                for (&id, &value) in step.writes.iter().zip(&program.results) {
                    let is_own_reshape = |id: &NodeId| {
                        step.nodes.contains(id) && matches!(graph[*id].op.primitive(), Some(Primitive::Reshape(_)))
                    };
                    let behind = |id: &NodeId| is_own_reshape(id).then(|| graph.inputs(*id)[0]);
                    match std::iter::successors(behind(&id), behind).find(|source| written.contains(source)) {
                        Some(source) => {
                            merges.aliases.insert(id, *merges.aliases.get(&source).unwrap_or(&source));
                            notes.push(format!("{} is an alias of {}", graph[id].name, graph[source].name));
                        }
                        None => rows.add_result(value, Sink::Memory, id),
                    }
                }
                if step.writes.is_empty() {
                    notes.push("its readers round their own inputs".to_owned());
                }
                fate = if rows.writes.is_empty() { Fate::Nothing } else { Fate::Rows(Box::new(rows)) };
            }
            merges.notes.push(notes);
            merges.fates.push(fate);
        }
        merges
    }

    fn rows(&self, at: usize) -> Option<&RowStep> {
        if let Fate::Rows(rows) = &self.fates[at] { Some(rows) } else { None }
    }

    /// The value whose memory a node has.
    fn owner(&self, id: NodeId) -> NodeId {
        *self.aliases.get(&id).unwrap_or(&id)
    }

    /// The steps after this one in its stage, or before it from the nearest.
    fn later(&self, at: usize) -> std::ops::Range<usize> {
        at + 1..self.fused.stages.iter().find(|stage| stage.contains(&at)).map_or(0, |stage| stage.end)
    }

    fn earlier(&self, at: usize) -> impl Iterator<Item = usize> + use<> {
        (self.fused.stages.iter().find(|stage| stage.contains(&at)).map_or(at, |stage| stage.start)..at).rev()
    }

    /// The next step of the stage that launches anything or transfers.
    fn next_active(&self, at: usize) -> Option<usize> {
        self.later(at).find(|&later| !matches!(self.fates[later], Fate::Nothing))
    }

    /// How a program that computes `id` as it reads it must store it.
    fn sink_of_source(&self, id: NodeId, host: usize) -> Sink {
        let mut others = self.fused.steps.iter().enumerate().filter(|&(at, _)| at != host);
        let is_wanted = self.fused.graph.is_output(id)
            || self.aliases.values().any(|&owner| owner == id)
            || others.any(|(_, step)| step.reads.contains(&id));
        if is_wanted { Sink::Memory } else { Sink::Watched }
    }

    /// Gives `host` the results of `guest`.
    fn move_writes(&mut self, guest: usize, host: usize, what: &str) {
        let steps = &mut self.fused.steps;
        let writes = std::mem::take(&mut steps[guest].writes);
        steps[host].writes.extend(writes);
        self.notes[guest].push(format!("{what} runs in the launch of {}", steps[host].name));
        self.notes[host].push(format!("but on this GPU, its launch also does the work of {}", steps[guest].name));
    }

    /// Gives `host` all the work of `guest`.
    pub(super) fn absorb(&mut self, guest: usize, host: usize) {
        self.move_writes(guest, host, "it");
        let reads = std::mem::take(&mut self.fused.steps[guest].reads);
        self.fused.steps[host].reads.extend(reads);
        self.fates[guest] = Fate::Nothing;
    }
}

impl Lowering<'_> {
    /// Everything but tails, which depend on the kernel that their producer gets.
    pub(super) fn merge(&mut self, fused: &Fused) -> Result<Merges> {
        let mut merges = Merges::new(fused);
        let anchor = |(at, step): (usize, &Step)| if let Work::Anchor(id) = step.work { Some((at, id)) } else { None };
        let anchors = Vec::from_iter(fused.steps.iter().enumerate().filter_map(anchor));
        for &(at, id) in &anchors {
            if self.graph[id].op.anchor::<ops::Append>().is_some() {
                self.merge_append(&mut merges, at, id);
            } else if let Some(&ops::TopK { k }) = self.graph[id].op.anchor() {
                self.merge_top_k(&mut merges, at, id, k);
            }
        }
        // These ask how often a program reads an input, so its results must be settled.
        for &(at, id) in &anchors {
            if let Some(&ops::CausalConv { spacing }) = self.graph[id].op.anchor() {
                self.merge_conv(&mut merges, at, id, spacing)?;
            } else if self.graph[id].op.anchor::<ops::Attend>().is_some() {
                self.merge_combine(&mut merges, at, id)?;
            }
        }
        Ok(merges)
    }

    /// The row program that the step at `at` can end: the last to write any of its `operands`, if it can be moved there.
    fn program_before(&self, merges: &Merges, at: usize, operands: &[NodeId]) -> Option<(usize, RowStep)> {
        let steps = &merges.fused.steps;
        let state = steps[at].reads.iter().find_map(|&id| self.graph.state_of(id));
        let uses_state = |step: &Step| state.is_some() && step.reads.iter().any(|&id| self.graph.state_of(id) == state);
        let writes_operand = |step: &Step| operands.iter().any(|&id| step.writes.contains(&id));
        let host =
            merges.earlier(at).find(|&earlier| writes_operand(&steps[earlier]) || uses_state(&steps[earlier]))?;
        let rows = merges.rows(host).filter(|_| !uses_state(&steps[host]))?;
        // An alias is read from memory, which this launch must not be the one to write.
        let is_at_hand = |&id: &NodeId| merges.owner(id) == id || !steps[host].writes.contains(&merges.owner(id));
        operands.iter().all(is_at_hand).then(|| (host, rows.clone()))
    }

    fn merge_append(&self, merges: &mut Merges, at: usize, id: NodeId) {
        let (shape, pages) = self.pages(id);
        let operands = &self.graph.inputs(id)[1..];
        let has_quads = operands.iter().all(|&operand| self.graph[operand].ty.shape.last().is_multiple_of(4));
        let host = self.program_before(merges, at, operands).filter(|_| has_quads && !shape.element.is_quantised());
        let Some((host, mut rows)) = host else { return };
        for (nth, &operand) in operands.iter().enumerate() {
            let value = rows.value_of(operand, self.graph[operand].ty);
            rows.add_result(
                value,
                Sink::Append { cache: rows.appends.len(), is_key: nth == 0 && shape.key_width > 0 },
                id,
            );
        }
        rows.ends.caches.push(Appended { shape, pages });
        rows.appends.push(id);
        if self.can_bind(&rows) {
            merges.fates[host] = Fate::Rows(Box::new(rows));
            merges.absorb(at, host);
        }
    }

    /// With no program to end, it is one of its own. More scores than a strip keep their own kernel.
    fn merge_top_k(&self, merges: &mut Merges, at: usize, id: NodeId, k: usize) {
        let scores = self.graph.inputs(id)[0];
        let ty = self.graph[scores].ty;
        if ty.width() > STRIP {
            return;
        }
        let ranking = |mut rows: RowStep| {
            let value = rows.value_of(scores, ty);
            rows.add_result(value, Sink::TopK { k }, id);
            Box::new(rows)
        };
        match self.program_before(merges, at, &[scores]).map(|(host, rows)| (host, ranking(rows))) {
            Some((host, rows)) if self.can_bind(&rows) => {
                merges.fates[host] = Fate::Rows(rows);
                merges.absorb(at, host);
            }
            _ => merges.fates[at] = Fate::Rows(ranking(RowStep::empty(ty.rows))),
        }
    }

    /// Has the program at `host` compute `id` as it reads it, if it reads it at most `max_passes` times over.
    fn begin_with(
        &mut self,
        merges: &mut Merges,
        host: usize,
        id: NodeId,
        source: Source,
        max_passes: usize,
    ) -> Result<bool> {
        let Some(mut rows) = merges.rows(host).cloned() else { return Ok(false) };
        let Some(input) = rows.reads.iter().position(|&read| read == id) else { return Ok(false) };
        rows.ends.sources[input] = source;
        rows.add_result(input, merges.sink_of_source(id, host), id);
        // One scratch holds one attention's partial results, and nothing else.
        let combines = rows.ends.sources.iter().filter(|source| matches!(source, Source::Combine(_))).count();
        let reads_alias = rows.reads.iter().any(|&read| read != id && merges.owner(read) == id);
        let kernel = self.row_kernel(&rows)?;
        let is_good = kernel.passes_over(input).is_some_and(|passes| passes <= max_passes)
            && combines <= 1
            && !reads_alias
            && self.can_bind(&rows);
        if is_good {
            merges.fates[host] = Fate::Rows(Box::new(rows));
        }
        Ok(is_good)
    }

    /// With no program to begin, it is one of its own.
    fn merge_conv(&mut self, merges: &mut Merges, at: usize, id: NodeId, spacing: usize) -> Result<()> {
        let [_, taps, channels] = self.graph.input_types(id)[1].shape.padded();
        let source = Source::Conv(Conv { channels, taps, spacing, history: self.banking(id) });
        let reader = merges.later(at).find(|&later| merges.fused.steps[later].reads.contains(&id));
        match reader {
            Some(host) if self.begin_with(merges, host, id, source, MAX_CONV_PASSES)? => merges.absorb(at, host),
            _ => {
                let mut rows = RowStep::empty(self.graph[id].ty.rows);
                let input = rows.value_of(id, self.graph[id].ty);
                rows.ends.sources[input] = source;
                rows.add_result(input, Sink::Memory, id);
                merges.fates[at] = Fate::Rows(Box::new(rows));
            }
        }
        Ok(())
    }

    /// A combine reads more the longer the context is, so each element is combined only once.
    fn merge_combine(&mut self, merges: &mut Merges, at: usize, id: NodeId) -> Result<()> {
        let split = self.split_kv(id)?.filter(|_| self.graph[id].ty.shape.last().is_multiple_of(4));
        let reader = merges.later(at).find(|&later| merges.fused.steps[later].reads.contains(&id));
        if let Some((split, host)) = split.zip(reader.filter(|_| reader == merges.next_active(at)))
            && self.begin_with(merges, host, id, Source::Combine(split), 1)?
        {
            merges.fates[at] = Fate::Uncombined;
            merges.move_writes(at, host, "but on this GPU, its combine");
        }
        Ok(())
    }

    /// The next step, if it is a row program that could be the tail of the step at `at`.
    pub(super) fn tail_after(&mut self, merges: &Merges, at: usize) -> Result<Option<(usize, OfferedTail)>> {
        let step = &merges.fused.steps[at];
        let can_have_tail = self.settings.target.card.is_some()
            && self.bound(step.rows) == 1
            && matches!(merges.fates[at], Fate::Plain);
        let (true, &[produced], Some(next)) = (can_have_tail, &step.writes[..], merges.next_active(at)) else {
            return Ok(None);
        };
        let Some(rows) = merges.rows(next).filter(|rows| rows.axis == step.rows) else { return Ok(None) };
        if rows.reads.iter().any(|&read| read != produced && merges.owner(read) == produced) {
            return Ok(None);
        }
        Ok(self.as_tail(rows, produced)?.map(|tail| (next, tail)))
    }
}
