//! The probes of the GEMM and the GEMV: one for each weight format and arithmetic of a model, and for its experts.

use std::collections::BTreeMap;

use tensorweld_codegen::{Matrices, Result, Rounding, Work, fuse, lower};
use tensorweld_driver::{Card, Target};
use tensorweld_formats::Rotation;
use tensorweld_graph::{Builder, Input, Shape, Weight, Weights};
use tensorweld_ops::{expert_linear, linear, top_k};

use super::Probe;
use crate::kernels::matmul::pipeline::Arithmetic;
use crate::lowering::operands::arithmetic;
use crate::weights::layout::{QUARTER, TILE};
use crate::{Compiled, Settings};

const ROWS: usize = 180;
/// A probe takes at most this many outputs from the top of one of the model's own matrices.
const MAX_OUTPUTS: usize = 12 * TILE;
const EXPERTS: usize = 3;
/// Taken to have this few, a card gives so small a matrix the wide patches that the model's will have.
const MULTIPROCESSORS: usize = 3;

/// The only weight of a probe, whatever its name.
struct Only(Weight);

impl Weights for Only {
    fn find(&self, _: &str) -> tensorweld_graph::Result<Weight> {
        Ok(self.0.clone())
    }
}

fn outputs(weight: &Weight) -> usize {
    (weight.shape.width() / weight.shape.last()).min(MAX_OUTPUTS)
}

pub(super) fn probes(model: &Compiled, settings: Settings) -> Result<Vec<Probe>> {
    let graph = &model.fused.graph;
    let mut forms = BTreeMap::<String, (&Weight, Arithmetic, bool)>::new();
    for step in &model.fused.steps {
        let Work::Matmuls(units) = &step.work else { continue };
        for product in units.iter().flat_map(|unit| &unit.matmuls) {
            let weight = graph[product.weight].op.weight().expect("validation found a weight");
            let arithmetic = arithmetic(graph, step, product, settings).expect("the device has a pipeline");
            let is_routed = matches!(units[0].matrices, Matrices::Routed { .. }) && outputs(weight) == MAX_OUTPUTS;
            let name =
                format!("{} {} by {arithmetic}", if is_routed { "experts in" } else { "a matrix in" }, weight.format);
            let known = forms.entry(name).or_insert((weight, arithmetic, is_routed));
            if outputs(weight) > outputs(known.0) {
                known.0 = weight;
            }
        }
    }
    let card = settings.target.card.map(|card| Card { multiprocessors: MULTIPROCESSORS, ..card });
    let settings = Settings { target: Target { card, ..settings.target }, batch: ROWS, context: ROWS, ..settings };
    forms
        .into_iter()
        .map(|(name, (weight, arithmetic, is_routed))| probe(name, weight, arithmetic, is_routed, settings))
        .collect()
}

fn probe(name: String, weight: &Weight, arithmetic: Arithmetic, is_routed: bool, settings: Settings) -> Result<Probe> {
    let inputs = weight.shape.last();
    let shape = if is_routed {
        Shape::new(&[EXPERTS, MAX_OUTPUTS / EXPERTS, inputs])
    } else {
        Shape::new(&[outputs(weight), inputs])
    };
    // Lowering gives groups of more than 32 only to a rotated weight, and this rotation changes nothing.
    let is_coarse = matches!(arithmetic, Arithmetic::Int8 { group } if group > QUARTER);
    let rotation = is_coarse.then_some(Rotation { block: 1, signed: false, regroup: None });
    let only = Only(Weight { shape: shape?, rotation, ..weight.clone() });

    let builder = Builder::new(&only);
    let root = builder.root();
    let [x, scores] = root.input(Input::Vectors(inputs + EXPERTS)).split([inputs, EXPERTS]);
    let y = if is_routed {
        expert_linear(x, root.weight("probe"), top_k(scores, 2))
    } else {
        linear(x, root.weight("probe"))
    };
    let rounding = if matches!(arithmetic, Arithmetic::Int8 { .. }) { Rounding::Int8 } else { Rounding::None };
    let fused = fuse(lower(&builder.finish(&[("result", y)])?, None, rounding)?);
    Ok(Probe { name, fused, settings, sees_steps: false })
}
