//! For each op, the parts of its operands from which a part of its result is computed.
//!
//! An op that cannot compute the part that is wanted computes a larger one, at worst its whole result. That holds for
//! every anchor that is not named here, so those of other crates need no rule.

use std::ops::Range;

use num_integer::lcm;
use tensorweld_graph::{Graph, NodeId, Op, Primitive, Result, Rows, Shape, State};
use tensorweld_ops::{BuiltinAnchor, HeadOrder, Scan};

use super::part::{Part, matching_axis};

/// How a rank computes a part of a value.
#[derive(Debug, Clone)]
pub(super) struct Recipe {
    /// The part that it computes, which holds the one that was wanted.
    pub result: Part,
    /// The operands that it takes, each with the part of it.
    pub operands: Vec<(NodeId, Part)>,
}

impl Recipe {
    /// The recipe for `wanted` of the node `id`. `state` is the part of its state that the rank keeps, if any, and an
    /// anchor can only work on all of that.
    pub fn new(graph: &Graph, id: NodeId, wanted: &Part, state: Option<&Part>) -> Self {
        let inputs = graph.inputs(id);
        let rule = Rule { graph, shape: graph[id].ty.shape, inputs: &inputs };
        let with_state = || state.map_or(wanted.clone(), |state| wanted.union(state, rule.shape));
        let recipe = match (graph[id].op.primitive(), BuiltinAnchor::of(&graph[id].op)) {
            // Values that all tokens share are computed once, at load.
            (Some(primitive), _) if graph[id].ty.rows == Rows::Shared => rule.primitive(primitive, &Part::Whole),
            (Some(primitive), _) => rule.primitive(primitive, wanted),
            (_, Some(BuiltinAnchor::Linear(_))) => Some(rule.matmul(wanted)),
            (_, Some(BuiltinAnchor::Lora(_))) => rule.lora_update(wanted),
            (_, Some(BuiltinAnchor::SelectRows(_))) => Some(rule.alike(wanted.clone())),
            (_, Some(BuiltinAnchor::Append(_))) => Some(rule.alike(with_state())),
            (_, Some(BuiltinAnchor::CausalConv(_))) => Some(rule.convolution(with_state())),
            (_, Some(BuiltinAnchor::Attend(_))) => rule.attention(wanted, state),
            (_, Some(BuiltinAnchor::Scan(scan))) => rule.scan(scan, &with_state()),
            _ => None,
        };
        recipe.unwrap_or_else(|| rule.alike(Part::Whole))
    }

    /// The op that computes the part, or `None` if the part is its only operand as that stands.
    pub fn op(&self, graph: &Graph, id: NodeId) -> Result<Option<Op>> {
        let shape = self.result.shape(graph[id].ty.shape)?;
        Ok(match &graph[id].op {
            Op::Row(Primitive::Reshape(_)) => Some(Op::Row(Primitive::Reshape(shape))),
            Op::Row(Primitive::Concat { .. }) if self.operands.len() == 1 => None,
            &Op::Row(Primitive::Slice { axis, .. }) if self.result.axis().is_none_or(|own| own == axis) => None,
            &Op::State(state) => Some(Op::State(State { shape, ..state })),
            op => Some(op.clone()),
        })
    }
}

/// One node, with what its rule needs to know.
struct Rule<'a> {
    graph: &'a Graph,
    shape: Shape,
    inputs: &'a [NodeId],
}

impl Rule<'_> {
    fn operand_shape(&self, operand: usize) -> Shape {
        self.graph[self.inputs[operand]].ty.shape
    }

    /// The recipe that takes these parts of the first operands, and all of the others.
    fn recipe(&self, result: Part, parts: impl IntoIterator<Item = Part>) -> Recipe {
        let parts = parts.into_iter().chain(std::iter::repeat(Part::Whole));
        Recipe { result, operands: self.inputs.iter().copied().zip(parts).collect() }
    }

    /// The recipe that takes the same part of every operand as it gives.
    fn alike(&self, part: Part) -> Recipe {
        self.recipe(part.clone(), std::iter::repeat(part))
    }

    fn primitive(&self, primitive: Primitive, wanted: &Part) -> Option<Recipe> {
        let shape = self.shape;
        let source = self.operand_shape(0);
        let cuts_other_than = |axis: usize| wanted.axis().is_some_and(|own| own != axis);
        let in_blocks = |block| self.alike(wanted.in_blocks(shape, shape.rank() - 1, block));
        Some(match primitive {
            Primitive::Unary(_) | Primitive::Reduce { .. } => self.alike(wanted.clone()),
            Primitive::Binary(_) => {
                let axis = wanted.axis()?;
                let broadcast = |operand: usize| {
                    let own = self.operand_shape(operand);
                    let own_axis = (axis + own.rank()).checked_sub(shape.rank());
                    own_axis.filter(|&axis| own.axes()[axis] > 1).map_or(Part::Whole, |axis| wanted.moved_to(axis))
                };
                self.recipe(wanted.clone(), [0, 1].map(broadcast))
            }
            Primitive::Reshape(_) => {
                let axis = wanted.axis()?;
                let source_axis = matching_axis(shape, axis, source)?;
                let [.., stride] = shape.around(axis);
                let [.., source_stride] = source.around(source_axis);
                let result = wanted.in_blocks(shape, axis, lcm(stride, source_stride) / stride);
                let rescale = |run: Range<usize>| run.start * stride / source_stride..run.end * stride / source_stride;
                let operand = Part::new(source, source_axis, result.runs(shape, axis).into_iter().map(rescale));
                self.recipe(result, [operand])
            }
            Primitive::Slice { axis, .. } | Primitive::Concat { axis } if cuts_other_than(axis) => {
                self.alike(wanted.clone())
            }
            Primitive::Slice { axis, start, .. } => {
                let shifted = wanted.runs(shape, axis).into_iter().map(|run| start + run.start..start + run.end);
                self.recipe(wanted.clone(), [Part::new(source, axis, shifted)])
            }
            Primitive::Concat { axis } => {
                let mut operands = Vec::new();
                let mut start = 0;
                for &input in self.inputs {
                    let own = self.graph[input].ty.shape;
                    let end = start + own.axes()[axis];
                    let clip =
                        |run: Range<usize>| run.start.clamp(start, end) - start..run.end.clamp(start, end) - start;
                    let runs = Vec::from_iter(wanted.runs(shape, axis).into_iter().map(clip));
                    if !runs.iter().all(Range::is_empty) {
                        operands.push((input, Part::new(own, axis, runs)));
                    }
                    start = end;
                }
                Recipe { result: wanted.clone(), operands }
            }
            Primitive::Transpose => self.recipe(wanted.clone(), [wanted.moved_to([1, 0, 2][wanted.axis()?])]),
            Primitive::PairSwap => in_blocks(2),
            Primitive::Hadamard { block } | Primitive::Quantise { group: block } => in_blocks(block),
            Primitive::Gather | Primitive::Sinkhorn { .. } => return None,
        })
    }

    /// Some outputs need those rows of the weight, or of every expert's. Some heads need those heads' matrices.
    fn matmul(&self, wanted: &Part) -> Recipe {
        let outputs_axis = self.shape.rank() - 1;
        let is_routed = self.inputs.len() == 3;
        match wanted.axis() {
            Some(axis) if axis == outputs_axis => {
                let weight = self.graph[self.inputs[1]].op.weight();
                let result = wanted.in_blocks(self.shape, axis, weight.map_or(1, |weight| weight.format.band_rows()));
                self.recipe(result.clone(), [Part::Whole, result])
            }
            Some(_) if !is_routed => self.alike(wanted.clone()),
            _ => self.alike(Part::Whole),
        }
    }

    /// Some outputs need those rows of each adapter's `B`, and all of its `A`.
    fn lora_update(&self, wanted: &Part) -> Option<Recipe> {
        let cuts_outputs = wanted.axis()? == self.shape.rank() - 1;
        cuts_outputs.then(|| self.recipe(wanted.clone(), [Part::Whole, Part::Whole, wanted.moved_to(1)]))
    }

    fn convolution(&self, channels: Part) -> Recipe {
        self.recipe(channels.clone(), [channels.clone(), channels.moved_to(1), channels])
    }

    fn attention(&self, wanted: &Part, cache: Option<&Part>) -> Option<Recipe> {
        let keys = self.operand_shape(1);
        let (heads, key_heads) = self.heads_with_keys(wanted, keys, cache, HeadOrder::Grouped)?;
        Some(self.recipe(heads.clone(), [heads, key_heads]))
    }

    fn scan(&self, scan: &Scan, wanted: &Part) -> Option<Recipe> {
        let (heads, keys) = self.heads_with_keys(wanted, self.operand_shape(1), None, scan.order)?;
        let decay = if self.operand_shape(3).rank() == 2 { &keys } else { &heads };
        let parts = [&keys, &keys, &heads, decay, &heads, &heads].map(Part::clone);
        Some(self.recipe(heads, parts))
    }

    /// The fewest heads that include the wanted ones and share their key heads evenly, and those key heads. The key
    /// heads include `kept_keys`.
    fn heads_with_keys(
        &self,
        wanted: &Part,
        keys: Shape,
        kept_keys: Option<&Part>,
        order: HeadOrder,
    ) -> Option<(Part, Part)> {
        if wanted.axis() != Some(0) || keys.rank() != 2 {
            return None;
        }
        let head_count = self.shape.axes()[0];
        let key_count = keys.axes()[0];
        let key_of = |head: usize| order.key_head(head, key_count, head_count);
        let wanted_heads = wanted.runs(self.shape, 0).into_iter().flatten();
        let mut key_heads = Part::new(keys, 0, wanted_heads.map(|head| key_of(head)..key_of(head) + 1));
        if let Some(kept) = kept_keys {
            key_heads = key_heads.union(kept, keys);
        }
        let chosen_keys = Vec::from_iter(key_heads.runs(keys, 0).into_iter().flatten());
        if chosen_keys.len() == 1 {
            return Some((wanted.clone(), key_heads));
        }
        let served = (0..head_count).filter(|&head| chosen_keys.contains(&key_of(head)));
        Some((Part::new(self.shape, 0, served.map(|head| head..head + 1)), key_heads))
    }
}
