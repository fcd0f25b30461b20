//! Decides what each product reads on a device whose products are pipelines.
//!
//! Those round their own inputs, to int8 or to halves as the card prefers. So a graph's quantisation stays in its row
//! program only where a single matrix does multiply in int8, and that program has other work anyway. Every other product
//! reads the floats, and a program that is left with no result has no launch.

use std::collections::{BTreeSet, HashMap};

use tensorweld_codegen::{ComputeType, Fused, Matmul, Matrices, Step, Work};
use tensorweld_graph::{DType, Graph, NodeId, Primitive};

use super::attention::flash_shape;
use crate::Settings;
use crate::kernels::matmul::pipeline::Arithmetic;
use crate::weights::layout::Order;

/// How a product of `step` multiplies on tensor cores, if the device's products are pipelines.
pub(crate) fn arithmetic(graph: &Graph, step: &Step, product: &Matmul, settings: Settings) -> Option<Arithmetic> {
    let card = settings.target.card.filter(|_| settings.target.gemm.is_some())?;
    let format = graph[product.weight].op.weight().expect("validation found a weight").format;
    Some(Arithmetic::choose(format, graph[graph_input(graph, step, product)].ty.dtype, card, settings.precision))
}

/// What the graph gives a product, where its step may read the floats behind that.
fn graph_input(graph: &Graph, step: &Step, product: &Matmul) -> NodeId {
    let operands = step.nodes.iter().map(|&id| graph.inputs(id)).find(|inputs| inputs.get(1) == Some(&product.weight));
    operands.expect("a product has its linear")[0]
}

/// For each product on tensor cores, what the graph gives it and how it multiplies.
pub(crate) fn each_arithmetic(fused: &Fused, settings: Settings) -> impl Iterator<Item = (NodeId, Arithmetic)> {
    fused.steps.iter().flat_map(move |step| {
        let units = if let Work::Matmuls(units) = &step.work { &units[..] } else { &[] };
        units.iter().flat_map(|unit| &unit.matmuls).filter_map(move |product| {
            Some((graph_input(&fused.graph, step, product), arithmetic(&fused.graph, step, product, settings)?))
        })
    })
}

/// The slowest type that a step multiplies in, if it runs on tensor cores.
pub(crate) fn multiplier(graph: &Graph, step: &Step, settings: Settings) -> Option<ComputeType> {
    let Work::Matmuls(units) = &step.work else {
        return flash_shape(graph, step, settings).map(|_| ComputeType::Half);
    };
    let matmuls = units.iter().flat_map(|unit| &unit.matmuls);
    let all: Vec<_> = matmuls.map(|product| arithmetic(graph, step, product, settings)).collect::<Option<_>>()?;
    Some(if all.contains(&Arithmetic::Halves) { ComputeType::Half } else { ComputeType::Byte })
}

/// How the weight of such a product is arranged.
pub(crate) fn weight_order(graph: &Graph, step: &Step, product: &Matmul, settings: Settings) -> Order {
    arithmetic(graph, step, product, settings).map_or(Order::Portable, Arithmetic::order)
}

/// Gives products the floats in place of int8 that they do not need from a row program. Steps keep their indices.
pub(crate) fn choose_operands(fused: &mut Fused, settings: Settings) {
    if settings.target.gemm.is_none() {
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

    let mut kept = BTreeSet::new();
    let mut replaced = BTreeSet::new();
    for step in steps.iter_mut() {
        let Work::Matmuls(mut units) = step.work.clone() else { continue };
        let mut reads = Vec::new();
        let mut index_of = |id: NodeId| {
            reads.iter().position(|&known| known == id).unwrap_or_else(|| {
                reads.push(id);
                reads.len() - 1
            })
        };
        for unit in &mut units {
            if let Matrices::Routed { chosen } = &mut unit.matrices {
                *chosen = index_of(step.reads[*chosen]);
            }
            for product in &mut unit.matmuls {
                let mut input = step.reads[product.input];
                let in_int8 = matches!(arithmetic(graph, step, product, settings), Some(Arithmetic::Int8 { .. }));
                if in_int8 && unit.matrices == Matrices::One && has_other_work[&input] {
                    kept.insert(input);
                } else if is_int8(input) {
                    replaced.insert(input);
                    input = graph.inputs(input)[0];
                }
                product.input = index_of(input);
            }
            unit.operands.iter_mut().for_each(|operand| *operand = index_of(step.reads[*operand]));
        }
        (step.work, step.reads) = (Work::Matmuls(units), reads);
    }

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
