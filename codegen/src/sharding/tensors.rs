//! Tensor parallelism: every rank computes a part of every layer.

use std::collections::HashMap;
use std::ops::Range;

use tensorweld_graph::{Graph, NodeId, Op, Primitive, Result, Type};

use super::cuts::find_gathers;
use super::demands::{RankWork, find_work, is_made_for_each_reader};
use super::part::Part;
use super::rank_graph::RankGraph;

/// The graph of one rank, from a [lowered](crate::lower) one. `shares` has each rank's share of the work, above zero.
///
/// Matrices are cut by their outputs alone, so a dense layer has four all-gathers: before and after the last matmul of
/// attention, and of the MLP. Every rank has a part of each expert.
pub fn shard_tensors(graph: &Graph, shares: &[f64], rank: usize) -> Result<Graph> {
    let gathers = find_gathers(graph, shares);
    let work = find_work(graph, &gathers, shares.len());
    let mut writer = Writer { whole: graph, graph: RankGraph::new(graph), parts: HashMap::new() };
    for id in graph.ids() {
        let demands = &work[rank].demands[id.index()];
        if is_made_for_each_reader(graph, id) {
            demands.iter().try_for_each(|part| writer.make_for_reader(id, part))?;
            continue;
        }
        let Some(own) = writer.compute(id, &work[rank])? else { continue };
        let mut pieces = vec![own];
        if let Some(parts) = gathers.get(&id) {
            pieces = writer.gather(id, &pieces, parts, &work, rank)?;
        }
        // Slices are made at once, so that a later matmul's epilogue can read them.
        for part in demands {
            let node = writer.assemble(id, &pieces, part)?;
            writer.parts.insert((id, part.clone()), node);
        }
    }
    let Writer { graph, parts, .. } = writer;
    Ok(graph.finish(|output| (rank == 0).then(|| parts[&(output, Part::Whole)])))
}

/// A node of the rank's graph, with the part that it holds of a node of the whole one.
struct Piece {
    node: NodeId,
    part: Part,
}

struct Writer<'g> {
    whole: &'g Graph,
    graph: RankGraph<'g>,
    /// The node for each part that is read of each node of the whole graph.
    parts: HashMap<(NodeId, Part), NodeId>,
}

impl Writer<'_> {
    /// Adds a part of a matrix, or quantises a part of the floats behind an int8 value.
    fn make_for_reader(&mut self, id: NodeId, part: &Part) -> Result<()> {
        let op = match (&self.whole[id].op, part) {
            (Op::Weight(weight), Part::Runs { axis, runs }) => Op::Weight(weight.sharded(*axis, runs)?),
            (op, _) => op.clone(),
        };
        let inputs = Vec::from_iter(self.whole.inputs(id).into_iter().map(|input| self.parts[&(input, part.clone())]));
        let node = self.graph.add(id, op, &inputs)?;
        self.parts.insert((id, part.clone()), node);
        Ok(())
    }

    /// Adds the rank's part of a node, if it has one.
    fn compute(&mut self, id: NodeId, work: &RankWork) -> Result<Option<Piece>> {
        let Some(recipe) = &work.recipes[id.index()] else { return Ok(None) };
        let inputs = Vec::from_iter(recipe.operands.iter().map(|operand| self.parts[operand]));
        let node = match recipe.op(self.whole, id)? {
            Some(op) => self.graph.add(id, op, &inputs)?,
            None => inputs[0],
        };
        Ok(Some(Piece { node, part: recipe.result.clone() }))
    }

    /// Sends the rank's share of a value to the ranks that read the value, and receives theirs if it reads it too.
    fn gather(
        &mut self,
        id: NodeId,
        computed: &[Piece],
        shares: &[Part],
        work: &[RankWork],
        rank: usize,
    ) -> Result<Vec<Piece>> {
        let reads = |rank: usize| !work[rank].demands[id.index()].is_empty();
        let peers = (0..work.len()).filter(|&peer| peer != rank);
        let own = self.assemble(id, computed, &shares[rank])?;
        self.graph.send(id, own, peers.clone().filter(|&peer| reads(peer)).collect())?;
        let mut pieces = vec![Piece { node: own, part: shares[rank].clone() }];
        for peer in peers.filter(|_| reads(rank)) {
            let whole = self.whole[id].ty;
            let part = shares[peer].clone();
            let node = self.graph.receive(id, peer, Type { shape: part.shape(whole.shape)?, ..whole }, Some(own))?;
            pieces.push(Piece { node, part });
        }
        Ok(pieces)
    }

    /// Cuts a part of a value out of pieces that together cover it. They all cut one axis, and do not overlap.
    fn assemble(&mut self, id: NodeId, pieces: &[Piece], wanted: &Part) -> Result<NodeId> {
        if let Some(piece) = pieces.iter().find(|piece| piece.part == *wanted) {
            return Ok(piece.node);
        }
        let shape = self.whole[id].ty.shape;
        let axis = pieces[0].part.axis().or(wanted.axis()).expect("they differ, so one of them cuts an axis");
        if wanted.axis().is_some_and(|own| own != axis) {
            let node = self.assemble(id, pieces, &Part::Whole)?;
            return self.assemble(id, &[Piece { node, part: Part::Whole }], wanted);
        }

        // Each slice, by its place in the whole value.
        let mut slices = Vec::new();
        for piece in pieces {
            let runs = piece.part.runs(shape, axis);
            let piece_length: usize = runs.iter().map(Range::len).sum();
            let mut offset = 0;
            for run in runs {
                for wanted_run in wanted.runs(shape, axis) {
                    let shared = run.start.max(wanted_run.start)..run.end.min(wanted_run.end);
                    if shared.len() == piece_length {
                        slices.push((shared.start, piece.node));
                    } else if !shared.is_empty() {
                        let slice =
                            Primitive::Slice { axis, start: offset + shared.start - run.start, length: shared.len() };
                        slices.push((shared.start, self.graph.add_helper(id, Op::Row(slice), &[piece.node])?));
                    }
                }
                offset += run.len();
            }
        }
        slices.sort();
        match Vec::from_iter(slices.into_iter().map(|(_, node)| node))[..] {
            [only] => Ok(only),
            ref nodes => self.graph.add_helper(id, Op::Row(Primitive::Concat { axis }), nodes),
        }
    }
}
