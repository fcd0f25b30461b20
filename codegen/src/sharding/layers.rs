//! Pipeline parallelism over ranks: each computes consecutive layers.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use tensorweld_graph::{Graph, NodeId, Result};

use super::rank_graph::RankGraph;
use crate::{Fused, Work, is_computed, place};

/// The rank that has the `stage`-th range of layers. Rank 0 has the last, which ends with the head.
pub fn rank_of_stage(stage: usize, ranks: usize) -> usize {
    (stage + 1) % ranks
}

/// The graph of one rank. `stages` has consecutive ranges of layers, where the head counts as one more layer.
pub fn shard_layers(fused: &Fused, stages: &[Range<usize>], rank: usize) -> Result<Graph> {
    let whole = &*fused.graph;
    let rank_of_layer = |layer| rank_of_stage(stages.partition_point(|stage| stage.end <= layer), stages.len());
    let parts = place(fused, stages.len(), |_, role| rank_of_layer(role.layer))?.parts;
    let mut senders = HashMap::new();
    let mut receivers = HashMap::<NodeId, Vec<usize>>::new();
    for (index, step) in parts.iter().enumerate().flat_map(|(index, part)| part.steps.iter().map(move |s| (index, s))) {
        match step.work {
            Work::Send => senders.extend(step.reads.iter().map(|&id| (id, index))),
            Work::Receive => step.writes.iter().for_each(|&id| receivers.entry(id).or_default().push(index)),
            _ => {}
        }
    }

    let computed = BTreeSet::from_iter(parts[rank].steps.iter().flat_map(|step| &step.nodes).copied());
    let mut needed = computed.clone();
    for id in whole.ids().rev() {
        if computed.contains(&id) || (needed.contains(&id) && !is_computed(whole, id)) {
            needed.extend(whole.inputs(id));
        }
    }

    let mut graph = RankGraph::new(whole);
    let mut nodes = HashMap::new();
    for &id in &needed {
        let receivers = receivers.remove(&id).unwrap_or_default();
        let node = if receivers.contains(&rank) {
            graph.receive(id, senders[&id], whole[id].ty, None)?
        } else {
            let inputs = Vec::from_iter(whole.inputs(id).iter().map(|input| nodes[input]));
            graph.add(id, whole[id].op.clone(), &inputs)?
        };
        if senders.get(&id) == Some(&rank) {
            graph.send(id, node, receivers)?;
        }
        nodes.insert(id, node);
    }
    Ok(graph.finish(|output| (rank == 0).then(|| nodes[&output])))
}
