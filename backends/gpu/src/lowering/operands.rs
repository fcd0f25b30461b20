//! Decides what each matmul reads, on a device whose matmuls run on tensor cores.
//!
//! Those kernels round their own inputs, to int8 or to halves as the card prefers. So a graph's quantisation stays in
//! its row program only where a single matrix does multiply in int8, and that program has other work anyway. Every
//! other matmul reads the floats, and a row program that is left with no result has no launch. Offloaded matmuls read
//! the floats on any device.

use std::collections::{BTreeSet, HashMap};

use tensorweld_codegen::{Fused, Matmul, Matrices, Step, Work};
use tensorweld_graph::{DType, Graph, NodeId, Primitive};

use crate::kernels::matmul::tensor_core::Arithmetic;
use crate::settings::Settings;
use crate::weights::layout::Order;

/// What a matmul of `step` multiplies in, or `None` if it does not run on tensor cores.
pub(crate) fn arithmetic(graph: &Graph, step: &Step, matmul: &Matmul, settings: Settings) -> Option<Arithmetic> {
    let card = settings.target.card.filter(|_| settings.target.gemm.is_some() && !step.is_offloaded())?;
    let format = graph[matmul.weight].op.weight().expect("validation found a weight").format;
    let input = graph[graph_input(graph, step, matmul)].ty.dtype;
    Some(Arithmetic::choose(format, input, card, settings.precision))
}

/// The input that the graph gives a matmul. The step itself may read the floats behind that input instead.
fn graph_input(graph: &Graph, step: &Step, matmul: &Matmul) -> NodeId {
    let operands = step.nodes.iter().map(|&id| graph.inputs(id)).find(|inputs| inputs.get(1) == Some(&matmul.weight));
    operands.expect("a matmul has its linear")[0]
}

/// For each matmul on tensor cores, the input that the graph gives it and what it multiplies in.
pub(crate) fn matmul_arithmetics(fused: &Fused, settings: Settings) -> impl Iterator<Item = (NodeId, Arithmetic)> {
    fused.steps.iter().flat_map(move |step| {
        let groups = if let Work::Matmuls(groups) = &step.work { &groups[..] } else { &[] };
        groups.iter().flat_map(|group| &group.matmuls).filter_map(move |matmul| {
            Some((graph_input(&fused.graph, step, matmul), arithmetic(&fused.graph, step, matmul, settings)?))
        })
    })
}

/// The order in which a matmul's weight is laid out on the device.
pub(crate) fn weight_order(graph: &Graph, step: &Step, matmul: &Matmul, settings: Settings) -> Order {
    arithmetic(graph, step, matmul, settings).map_or(Order::Portable, Arithmetic::order)
}

/// Makes matmuls read floats in place of the int8 values that they do not need from a row program. Steps keep their
/// indices.
pub(crate) fn choose_operands(fused: &mut Fused, settings: Settings) {
    if settings.target.gemm.is_none() && !fused.steps.iter().any(Step::is_offloaded) {
        return;
    }
    let Fused { graph, steps, .. } = fused;
    let is_int8 = |id: NodeId| matches!(graph[id].ty.dtype, DType::Int8 { .. });
    let does_work =
        |id: &NodeId| !matches!(graph[*id].op.primitive(), Some(Primitive::Quantise { .. } | Primitive::Reshape(_)));
    let mut has_other_work = HashMap::new();
    for step in steps.iter().filter(|step| matches!(step.work, Work::Rows(_))) {
        let int8 = step.writes.iter().filter(|&&id| is_int8(id));
        has_other_work.extend(int8.map(|&id| (id, step.nodes.iter().any(does_work))));
    }

    // The int8 values that some matmul still reads, and those that some matmul no longer does.
    let mut kept = BTreeSet::new();
    let mut replaced = BTreeSet::new();
    for step in steps.iter_mut() {
        let Work::Matmuls(mut groups) = step.work.clone() else { continue };
        let mut reads = Vec::new();
        let mut index_of = |id: NodeId| {
            reads.iter().position(|&known| known == id).unwrap_or_else(|| {
                reads.push(id);
                reads.len() - 1
            })
        };
        for group in &mut groups {
            if let Matrices::Routed { chosen } = &mut group.matrices {
                *chosen = index_of(step.reads[*chosen]);
            }
            for matmul in &mut group.matmuls {
                let mut input = step.reads[matmul.input];
                let in_int8 = matches!(arithmetic(graph, step, matmul, settings), Some(Arithmetic::Int8 { .. }));
                let is_portable = settings.target.gemm.is_none() && !group.is_offloaded;
                if is_portable || in_int8 && group.matrices == Matrices::One && has_other_work[&input] {
                    kept.insert(input);
                } else if is_int8(input) {
                    replaced.insert(input);
                    input = graph.inputs(input)[0];
                }
                matmul.input = index_of(input);
            }
            for operand in &mut group.operands {
                *operand = index_of(step.reads[*operand]);
            }
        }
        step.work = Work::Matmuls(groups);
        step.reads = reads;
    }

    // Row programs write the floats that are now read, and drop the int8 values that are not.
    for step in steps.iter_mut().filter(|step| step.writes.iter().any(|id| replaced.contains(id))) {
        let floats = step.writes.iter().filter(|id| replaced.contains(id)).map(|&id| graph.inputs(id)[0]);
        let staying = step.writes.iter().copied().filter(|id| !replaced.contains(id) || kept.contains(id));
        let writes = BTreeSet::from_iter(floats.filter(|id| step.nodes.contains(id)).chain(staying));
        if writes.is_empty() {
            step.writes.clear();
        } else {
            *step = Step { name: step.name.clone(), ..Step::row_program(graph, &step.nodes, Vec::from_iter(writes)) };
        }
    }
}
