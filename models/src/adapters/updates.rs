//! Packs what all adapters add to one site into the operands of a [`Lora`] anchor.

use std::sync::Arc;

use tensorweld_formats::{LowRank, TensorInfo, Term};
use tensorweld_graph::{Graph, NodeId, Op, Result, Shape, Weight};
use tensorweld_ops::{Embed, Lora};

use super::sites::{Site, SiteKind};

/// The updates of one site, for every choice of adapter.
pub(super) struct Updates {
    /// The site's name, and `.lora`.
    name: String,
    op: Lora,
    /// `A`, `B` and the scales.
    operands: [TensorInfo; 3],
    /// For an embedding, `[vocabulary, terms]`: each token's value in the `A` of every choice. The anchor's `A` then only
    /// picks a choice's own from a token's row.
    table: Option<TensorInfo>,
}

impl Updates {
    /// `choices` has the update for a sequence with no adapter, and then that for each adapter.
    pub fn pack(site: &Site, mut choices: Vec<LowRank>) -> Self {
        let name = format!("{}.lora", site.name);
        let table = (site.kind == SiteKind::Embedding).then(|| take_table(&name, &mut choices));
        let op = Lora {
            groups: choices.iter().map(|choice| choice.rank().div_ceil(Lora::GROUP)).collect(),
            stack: (site.kind == SiteKind::Stack).then_some(site.shape[0]),
        };
        let mut groups: Vec<&[Term]> = Vec::new();
        for (choice, &count) in choices.iter().zip(&op.groups) {
            for terms in &choice.matrices {
                groups.extend(terms.chunks(Lora::GROUP).chain(std::iter::repeat(&[][..])).take(count));
            }
        }
        let interleaved = |width: usize, values_of: fn(&Term) -> &[f32]| {
            let mut values = vec![0.0; groups.len() * width * Lora::GROUP];
            for (terms, values) in groups.iter().zip(values.chunks_mut(width * Lora::GROUP)) {
                for (nth, term) in terms.iter().enumerate() {
                    values[nth..]
                        .iter_mut()
                        .step_by(Lora::GROUP)
                        .zip(values_of(term))
                        .for_each(|(to, from)| *to = *from);
                }
            }
            values
        };
        let tensor = |part: &str, axes: &[usize], values: Vec<f32>| {
            TensorInfo::of_floats(format!("{name}.{part}"), [&[groups.len()], axes].concat(), &values)
        };
        let LowRank { inputs, outputs, .. } = choices[0];
        let operands = [
            tensor("a", &[inputs, Lora::GROUP], interleaved(inputs, |term| &term.a)),
            tensor("b", &[outputs, Lora::GROUP], interleaved(outputs, |term| &term.b)),
            tensor("scales", &[Lora::GROUP], interleaved(1, |term| std::slice::from_ref(&term.scale))),
        ];
        Self { name, op, operands, table }
    }

    /// Adds the nodes that compute the update from the site's input, and returns the last.
    pub fn add_nodes(&self, graph: &mut Graph, input: NodeId, chosen: Option<NodeId>) -> Result<NodeId> {
        let mut operands = vec![input];
        if let Some(table) = &self.table {
            let table = add_weight(graph, table)?;
            operands[0] = graph.add(&format!("{}.embed", self.name), Op::Anchor(Arc::new(Embed)), &[input, table])?;
        }
        for tensor in &self.operands {
            operands.push(add_weight(graph, tensor)?);
        }
        operands.extend(chosen);
        graph.add(&self.name, Op::Anchor(Arc::new(self.op.clone())), &operands)
    }

    pub fn into_tensors(self) -> impl Iterator<Item = TensorInfo> {
        self.operands.into_iter().chain(self.table)
    }
}

/// Makes the [table](Updates::table) of an embedding's updates, and leaves them with one-hot rows of `A`.
fn take_table(name: &str, choices: &mut [LowRank]) -> TensorInfo {
    let vocabulary = choices[0].inputs;
    let width = choices.iter().map(LowRank::rank).sum();
    let mut table = vec![0.0; vocabulary * width];
    for (column, term) in choices.iter_mut().flat_map(|choice| &mut choice.matrices[0]).enumerate() {
        table[column..].iter_mut().step_by(width).zip(&term.a).for_each(|(to, from)| *to = *from);
        term.a = (0..width).map(|input| f32::from(input == column)).collect();
    }
    choices.iter_mut().for_each(|choice| choice.inputs = width);
    TensorInfo::of_floats(format!("{name}.table"), vec![vocabulary, width], &table)
}

fn add_weight(graph: &mut Graph, TensorInfo { name, shape, format, .. }: &TensorInfo) -> Result<NodeId> {
    let shape = Shape::new(shape)?;
    let weight = Weight { tensor: name.clone(), first_row: 0, shape, format: *format, rotation: None, shard: None };
    graph.add(name, Op::Weight(weight), &[])
}
