//! Turns fused steps into kernel launches, for one batch-size bucket.
//!
//! Steps are first [merged](merges) so that they need fewer launches. Each is then lowered by its kind: [`matmuls`],
//! [row programs](rows), [`attention`], [`lora`] and the other [`anchors`].

mod anchors;
mod attention;
mod context;
mod launch;
mod lora;
mod matmuls;
mod merges;
pub(crate) mod operands;
mod registry;
mod rows;
pub(crate) mod state;

pub(crate) use anchors::AnchorKernel;
pub(crate) use attention::flash_shapes;
pub(crate) use context::Lowering;
pub(crate) use launch::{Launch, Operand, Scratch};
pub(crate) use matmuls::OffloadedLaunches;
use merges::LaunchKind;
pub(crate) use merges::Merges;
pub(crate) use registry::KernelRegistry;
use tensorweld_codegen::offload::OffloadedStep;
use tensorweld_codegen::{ComputeType, Fused, Step, Work};
use tensorweld_graph::{Graph, Result, ensure};

use crate::definition::MAX_CUBES;
use crate::kernels::matmul::tensor_core::Arithmetic;
use crate::settings::Settings;

/// What one bucket launches.
pub(crate) struct Launches {
    /// The launches of each fused step. A step that was merged into another has none.
    pub steps: Vec<Vec<Launch>>,
    /// What follows those launches in each offloaded step.
    pub offloaded: Vec<OffloadedLaunches>,
    pub scratch: Scratch,
    pub merges: Merges,
}

impl Lowering<'_> {
    /// Chooses the launches of every step.
    pub fn lower(mut self, fused: &Fused, offloaded_steps: &[OffloadedStep]) -> Result<Launches> {
        let mut merges = self.merge(fused)?;
        let mut steps = Vec::new();
        let mut offloaded = Vec::new();
        for (index, step) in fused.steps.iter().enumerate() {
            let (merged, row_epilogue) = self.epilogue_after(&merges, index)?.unzip();
            self.offered_epilogue = row_epilogue;
            steps.push(match (&merges.kinds[index], &step.work) {
                (LaunchKind::Rows(rows), _) => self.row_program(step, rows)?,
                (LaunchKind::Own, _) if step.is_offloaded() => {
                    let (preparation, rest) = self.offloaded_matmuls(step, &offloaded_steps[offloaded.len()]);
                    offloaded.push(rest);
                    preparation
                }
                (LaunchKind::Own, Work::Matmuls(groups)) => self.matmuls(step, groups)?,
                (LaunchKind::Own, Work::LoraUpdates) => self.lora_updates(step),
                (LaunchKind::Own, &Work::Anchor(id)) => self.anchor(step, id)?,
                (LaunchKind::AttentionWithoutCombine, &Work::Anchor(id)) => {
                    vec![self.attend_without_combine(step, id)?]
                }
                _ => Vec::new(),
            });
            if let Some(merged) = merged.filter(|_| self.offered_epilogue.is_none()) {
                merges.absorb(merged, index);
            }
        }
        for (step, launches) in fused.steps.iter().zip(&steps) {
            let fits = launches
                .iter()
                .flat_map(|launch| [launch.grid.y, launch.grid.z])
                .all(|cubes| cubes as usize <= MAX_CUBES);
            ensure!(fits, "{} is too wide for a GPU's grid; use --device cpu", step.name);
        }
        Ok(Launches { steps, offloaded, scratch: self.scratch, merges })
    }
}

/// The slowest type that a step multiplies in, if it runs on tensor cores.
pub(crate) fn compute_type(graph: &Graph, step: &Step, settings: Settings) -> Option<ComputeType> {
    let Work::Matmuls(groups) = &step.work else {
        return attention::flash_shape(graph, step, settings).map(|_| ComputeType::Half);
    };
    let matmuls = groups.iter().flat_map(|group| &group.matmuls);
    let all: Vec<_> =
        matmuls.map(|matmul| operands::arithmetic(graph, step, matmul, settings)).collect::<Option<_>>()?;
    Some(if all.contains(&Arithmetic::Halves) { ComputeType::Half } else { ComputeType::Byte })
}
