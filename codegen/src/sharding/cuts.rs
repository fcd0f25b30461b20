//! Finds the values that the ranks compute in parts and then gather.
//!
//! Every matmul is cut by its outputs. The cut carries on through each op that can work on a part, such as SwiGLU or
//! attention by heads, until one needs the whole row. The choices here decide only how evenly the work is shared and
//! how much is sent: any choice gives the same bits.

use std::collections::{BTreeSet, HashMap};

use num_integer::lcm;
use tensorweld_graph::{DType, Graph, NodeId, Primitive, Workload};
use tensorweld_ops::{BuiltinAnchor, HeadOrder};

use super::part::{Part, matching_axis};

/// A value is computed by every rank, to save its gather, if the largest matmul of its layer is more than this many
/// times the work. Routers and MLA's latents are.
const SMALL_WORK_RATIO: u64 = 16;
/// A cut does not carry on through a larger Hadamard block, which would leave the ranks with unequal shares.
const MAX_HADAMARD_BLOCK: usize = 128;
/// The outputs in a tile of the CPU's matmuls, and of a GPU's. A part that ends inside a tile wastes the rest.
const TILE_OUTPUTS: [usize; 2] = [64, 16];
/// Parts are rounded to tiles only if each rank gets this many.
const MIN_TILES_PER_RANK: usize = 4;

/// How a value could be dealt out to the ranks.
#[derive(Debug, Clone, Copy)]
struct Cut {
    axis: usize,
    /// The axis is this many equal stretches, and a rank gets the same share of each.
    repeats: usize,
    /// The entries that should stay together, such as those of a head.
    granule: usize,
    /// The multiply-accumulates for each token of the largest matmul behind the value.
    macs: u64,
}

/// What an op does with operands that are cut.
enum Outcome {
    /// Its result is cut too.
    Cut(Cut),
    /// Every rank computes what it needs of the result.
    Uncut,
    /// It needs all of these operands.
    Gather(Vec<NodeId>),
}

/// Each value that is gathered, with the part that each rank computes. `shares` has each rank's share of the work.
pub(super) fn find_gathers(graph: &Graph, shares: &[f64]) -> HashMap<NodeId, Vec<Part>> {
    let mut largest_matmuls = HashMap::new();
    for id in graph.ids() {
        let largest = largest_matmuls.entry(graph[id].layer).or_insert(0);
        *largest = matmul_macs(graph, id).max(*largest);
    }
    let mut search = Search { graph, ranks: shares.len(), cuts: Vec::new(), ends: BTreeSet::new() };
    while search.cuts.len() < graph.ids().len() {
        search.visit(NodeId::new(search.cuts.len()));
    }
    let parts = |&id: &NodeId| {
        let cut = search.cuts[id.index()]?;
        let is_small = cut.macs * SMALL_WORK_RATIO < largest_matmuls[&graph[id].layer];
        Some((id, deal(graph, id, cut, shares).filter(|_| !is_small)?))
    };
    search.ends.iter().filter_map(parts).collect()
}

fn matmul_macs(graph: &Graph, id: NodeId) -> u64 {
    let Some(BuiltinAnchor::Linear(linear)) = BuiltinAnchor::of(&graph[id].op) else { return 0 };
    let operands = Vec::from_iter(graph.inputs(id).into_iter().map(|input| &graph[input]));
    tensorweld_graph::Anchor::cost(linear, &operands, Workload::new(1, 0, 0)).macs
}

/// Each rank's part of a value, or `None` if it is too small for each to have one.
fn deal(graph: &Graph, id: NodeId, cut: Cut, shares: &[f64]) -> Option<Vec<Part>> {
    let shape = graph[id].ty.shape;
    let [_, length, after] = shape.around(cut.axis);
    let stretch = length / cut.repeats;
    let ranks = shares.len();
    let tiled = TILE_OUTPUTS.map(|outputs| lcm(cut.granule * after, outputs) / after);
    let granule = tiled.into_iter().find(|granule| stretch / granule >= MIN_TILES_PER_RANK * ranks);
    let granule = granule.unwrap_or(cut.granule);
    let granules = stretch.div_ceil(granule);
    if granules < ranks {
        return None;
    }
    let total: f64 = shares.iter().sum();
    let mut parts = Vec::new();
    let mut start = 0;
    for rank in 0..ranks {
        let fair_end = (shares[..=rank].iter().sum::<f64>() / total * granules as f64).round() as usize;
        let end = fair_end.clamp(start + 1, granules - (ranks - 1 - rank));
        let run = |repeat: usize| repeat * stretch + start * granule..repeat * stretch + stretch.min(end * granule);
        parts.push(Part::new(shape, cut.axis, (0..cut.repeats).map(run)));
        start = end;
    }
    Some(parts)
}

/// A walk through the graph, which steps back whenever it ends a cut behind itself.
struct Search<'g> {
    graph: &'g Graph,
    ranks: usize,
    /// The cut of each node that has been visited.
    cuts: Vec<Option<Cut>>,
    /// The values at which a cut ends, so that their users see them whole.
    ends: BTreeSet<NodeId>,
}

impl Search<'_> {
    /// A value's cut, as its users see it.
    fn cut_of(&self, id: NodeId) -> Option<Cut> {
        self.cuts[id.index()].filter(|_| !self.ends.contains(&id))
    }

    fn visit(&mut self, id: NodeId) {
        let mut needed_whole = Vec::new();
        match self.outcome(id) {
            Outcome::Cut(cut) => self.cuts.push(Some(cut)),
            Outcome::Uncut => self.cuts.push(None),
            Outcome::Gather(operands) => {
                self.cuts.push(None);
                needed_whole = operands;
            }
        }
        needed_whole.extend(self.graph.is_output(id).then_some(id));
        let can_end = |&value: &NodeId| self.cut_of(value).is_some() && !self.graph[value].ty.is_state();
        if let Some(value) = needed_whole.into_iter().find(can_end) {
            let end = self.best_end(value);
            self.ends.insert(end);
            self.cuts.truncate(end.index() + 1);
        }
    }

    /// Where to gather so that `value` is whole. That is further back if an earlier value has other users too, as the
    /// residual has beside its norm, or if `value` only rearranges or rounds an earlier one.
    fn best_end(&self, mut value: NodeId) -> NodeId {
        let graph = self.graph;
        // All that `value` depends on, and the part of that which its cut has come through.
        let mut behind = BTreeSet::from([value]);
        let mut cut_path = BTreeSet::from([value]);
        let mut frontier = BTreeSet::from([value]);
        while let Some(id) = frontier.pop_last().filter(|_| !cut_path.is_empty()) {
            let inputs = graph.inputs(id);
            if cut_path.remove(&id) {
                if id != value && graph.users(id).any(|user| !behind.contains(&user)) {
                    value = id;
                    break;
                }
                cut_path.extend(inputs.iter().filter(|&&input| self.cut_of(input).is_some()));
            }
            frontier.extend(inputs.into_iter().filter(|&input| behind.insert(input)));
        }
        let is_view = |id: NodeId| {
            matches!(graph[id].op.primitive(), Some(Primitive::Reshape(_) | Primitive::Transpose))
                || matches!(graph[id].ty.dtype, DType::Int8 { .. })
        };
        while is_view(value) {
            value = graph.inputs(value)[0];
        }
        value
    }

    fn outcome(&self, id: NodeId) -> Outcome {
        let graph = self.graph;
        let inputs = graph.inputs(id);
        let cut = match (graph[id].op.primitive(), BuiltinAnchor::of(&graph[id].op)) {
            (_, Some(BuiltinAnchor::Linear(_))) => return self.through_matmul(id, &inputs),
            _ if inputs.iter().all(|&input| self.cut_of(input).is_none()) => return Outcome::Uncut,
            (Some(primitive), _) => self.through_primitive(id, primitive, &inputs),
            (_, Some(BuiltinAnchor::CausalConv(_) | BuiltinAnchor::SelectRows(_))) => self.cut_of(inputs[0]),
            // Ranks that share a key head each compute it, so these never end a cut on their keys.
            (_, Some(BuiltinAnchor::Append(_))) => return Outcome::Uncut,
            (_, Some(BuiltinAnchor::Attend(_))) => return self.by_heads(inputs[0], inputs[1], HeadOrder::Grouped),
            (_, Some(BuiltinAnchor::Scan(scan))) => return self.by_heads(inputs[2], inputs[1], scan.order),
            _ => None,
        };
        cut.map_or(Outcome::Gather(inputs), Outcome::Cut)
    }

    fn through_matmul(&self, id: NodeId, inputs: &[NodeId]) -> Outcome {
        let rank = self.graph[id].ty.shape.rank();
        let is_per_head = rank > 1 && inputs.len() == 2;
        let macs = matmul_macs(self.graph, id);
        let band_rows = self.graph[inputs[1]].op.weight().map_or(1, |weight| weight.format.band_rows());
        match self.cut_of(inputs[0]) {
            Some(cut) if is_per_head && cut.axis == 0 => Outcome::Cut(Cut { macs: macs.max(cut.macs), ..cut }),
            Some(_) => Outcome::Gather(vec![inputs[0]]),
            None if is_per_head => Outcome::Cut(Cut { axis: 0, repeats: 1, granule: 1, macs }),
            None => Outcome::Cut(Cut { axis: rank - 1, repeats: 1, granule: band_rows, macs }),
        }
    }

    /// Cuts attention or a scan so that a key head's rank also has the heads that it serves, if there are enough.
    fn by_heads(&self, heads: NodeId, keys: NodeId, order: HeadOrder) -> Outcome {
        let [head_count, key_heads] = [heads, keys].map(|id| self.graph[id].ty.shape.padded()[1]);
        let group = if key_heads >= self.ranks { head_count / key_heads } else { 1 };
        match self.cut_of(heads) {
            Some(Cut { axis: 0, macs, .. }) if head_count > 1 => Outcome::Cut(match order {
                HeadOrder::Grouped => Cut { axis: 0, repeats: 1, granule: group, macs },
                HeadOrder::Tiled => Cut { axis: 0, repeats: group, granule: 1, macs },
            }),
            _ => Outcome::Gather(vec![heads]),
        }
    }

    /// The cut of a primitive's result, or `None` if it needs its operands whole.
    fn through_primitive(&self, id: NodeId, primitive: Primitive, inputs: &[NodeId]) -> Option<Cut> {
        let shape = self.graph[id].ty.shape;
        let source = self.graph[inputs[0]].ty.shape;
        let first = self.cut_of(inputs[0]);
        let is_last = |cut: &Cut| cut.axis + 1 == source.rank();
        let in_blocks = |cut: Cut, block| Cut { granule: lcm(cut.granule, block), ..cut };
        let cut = match primitive {
            Primitive::Unary(_) => first?,
            Primitive::Binary(_) => self.joined(id, inputs)?,
            Primitive::Concat { axis } => {
                let cut = self.joined(id, inputs)?;
                if cut.axis == axis { Cut { repeats: 1, granule: 1, ..cut } } else { cut }
            }
            Primitive::Reduce { axis, .. } => first.filter(|cut| cut.axis != axis)?,
            Primitive::Reshape(_) => {
                let cut = first?;
                let axis = matching_axis(source, cut.axis, shape)?;
                let [.., after] = shape.around(axis);
                Cut { axis, granule: lcm(cut.granule * source.around(cut.axis)[2], after) / after, ..cut }
            }
            Primitive::Slice { axis, length, .. } => {
                let cut = first?;
                let macs = cut.macs / source.axes()[axis] as u64 * length as u64;
                if cut.axis == axis { Cut { axis, repeats: 1, granule: 1, macs } } else { cut }
            }
            Primitive::Transpose => first.map(|cut| Cut { axis: [1, 0, 2][cut.axis], ..cut })?,
            Primitive::PairSwap if is_last(&first?) => in_blocks(first?, 2),
            Primitive::Hadamard { block } if is_last(&first?) => {
                in_blocks(first.filter(|_| block <= MAX_HADAMARD_BLOCK)?, block)
            }
            Primitive::PairSwap | Primitive::Hadamard { .. } | Primitive::Quantise { .. } => {
                first.filter(|cut| !is_last(cut))?
            }
            Primitive::Gather | Primitive::Sinkhorn { .. } => return None,
        };
        let length = shape.axes()[cut.axis];
        (length > 1 && length.is_multiple_of(cut.repeats)).then_some(cut)
    }

    /// The one cut of operands whose axes align on the right, or `None` if they are cut along different axes.
    fn joined(&self, id: NodeId, inputs: &[NodeId]) -> Option<Cut> {
        let rank = |id: NodeId| self.graph[id].ty.shape.rank();
        let aligned =
            |&input: &NodeId| self.cut_of(input).map(|cut| Cut { axis: cut.axis + rank(id) - rank(input), ..cut });
        let mut cuts = inputs.iter().filter_map(aligned);
        let first = cuts.next()?;
        cuts.try_fold(first, |a, b| {
            let repeats = a.repeats.max(b.repeats);
            let cut = Cut { axis: a.axis, repeats, granule: lcm(a.granule, b.granule), macs: a.macs.max(b.macs) };
            (a.axis == b.axis).then_some(cut)
        })
    }
}
