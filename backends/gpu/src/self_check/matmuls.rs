//! The probes of the GEMM and the GEMV: one for each weight format and arithmetic of a model, and for its experts.

use std::collections::BTreeMap;

use tensorweld_codegen::{Matrices, Result, Rounding, Work, fuse, lower};
use tensorweld_driver::{Card, Target};
use tensorweld_formats::Rotation;
use tensorweld_graph::{Builder, Input, Shape, Weight, Weights};
use tensorweld_ops::{expert_linear, linear, top_k};

use super::probe::Probe;
use crate::kernels::matmul::tensor_core::Arithmetic;
use crate::lowering::operands::arithmetic;
use crate::weights::layout::{QUARTER, TILE};
use crate::{Compiled, Settings};

/// The tokens of a probe.
const ROWS: usize = 180;
/// A probe takes at most this many outputs from the top of one of the model's own matrices.
const MAX_OUTPUTS: usize = 12 * TILE;
const EXPERTS: usize = 3;
/// Probes are tiled as if the card had this few multiprocessors, so that a small matrix gets the wide output tiles that
/// the model's will have.
const MULTIPROCESSORS: usize = 3;

/// The only weight of a probe, whatever its name.
struct SingleWeight(Weight);

impl Weights for SingleWeight {
    fn find(&self, _: &str) -> tensorweld_graph::Result<Weight> {
        Ok(self.0.clone())
    }
}

/// One way in which a model uses the tensor cores.
struct Variant<'a> {
    /// The largest of the model's weights that is used so.
    weight: &'a Weight,
    arithmetic: Arithmetic,
    is_routed: bool,
}

/// The outputs that a probe takes of a weight.
fn outputs(weight: &Weight) -> usize {
    (weight.shape.width() / weight.shape.last()).min(MAX_OUTPUTS)
}

pub(super) fn probes(model: &Compiled, settings: Settings) -> Result<Vec<Probe>> {
    let graph = &model.fused.graph;
    let mut variants = BTreeMap::<String, Variant<'_>>::new();
    for step in model.fused.steps.iter().filter(|step| !step.is_offloaded()) {
        let Work::Matmuls(groups) = &step.work else { continue };
        for matmul in groups.iter().flat_map(|group| &group.matmuls) {
            let weight = graph[matmul.weight].op.weight().expect("validation found a weight");
            let arithmetic = arithmetic(graph, step, matmul, settings).expect("the device has a pipeline");
            let is_routed = matches!(groups[0].matrices, Matrices::Routed { .. }) && outputs(weight) == MAX_OUTPUTS;
            let name =
                format!("{} {} by {arithmetic}", if is_routed { "experts in" } else { "a matrix in" }, weight.format);
            let known = variants.entry(name).or_insert(Variant { weight, arithmetic, is_routed });
            if outputs(weight) > outputs(known.weight) {
                known.weight = weight;
            }
        }
    }
    let card = settings.target.card.map(|card| Card { multiprocessors: MULTIPROCESSORS, ..card });
    let settings = Settings { target: Target { card, ..settings.target }, batch: ROWS, context: ROWS, ..settings };
    variants.into_iter().map(|(name, variant)| probe(name, variant, settings)).collect()
}

/// A probe that multiplies its input by the first outputs of one of the model's own weights.
fn probe(name: String, Variant { weight, arithmetic, is_routed }: Variant<'_>, settings: Settings) -> Result<Probe> {
    let inputs = weight.shape.last();
    let shape = if is_routed {
        Shape::new(&[EXPERTS, MAX_OUTPUTS / EXPERTS, inputs])
    } else {
        Shape::new(&[outputs(weight), inputs])
    };
    // Lowering gives groups of more than 32 only to a rotated weight, and this rotation changes nothing.
    let is_coarse = matches!(arithmetic, Arithmetic::Int8 { group } if group > QUARTER);
    let rotation = is_coarse.then_some(Rotation { block: 1, signed: false, regroup: None });
    let weights = SingleWeight(Weight { shape: shape?, rotation, ..weight.clone() });

    let builder = Builder::new(&weights);
    let scope = builder.root();
    let [x, scores] = scope.input(Input::Vectors(inputs + EXPERTS)).split([inputs, EXPERTS]);
    let y = if is_routed {
        expert_linear(x, scope.weight("probe"), top_k(scores, 2))
    } else {
        linear(x, scope.weight("probe"))
    };
    let rounding = if matches!(arithmetic, Arithmetic::Int8 { .. }) { Rounding::Int8 } else { Rounding::None };
    let fused = fuse(lower(&builder.finish(&[("result", y)])?, None, rounding)?);
    Ok(Probe { name, fused, settings, depends_on_batching: false })
}
