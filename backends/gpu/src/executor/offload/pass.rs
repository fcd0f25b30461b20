//! A forward pass as an offloaded step sees it.

use tensorweld_codegen::Step;
use tensorweld_codegen::offload::OffloadedStep;
use tensorweld_driver::{Binding, Dispatch, Driver, KernelId, Result};
use tensorweld_graph::{NodeId, Rows};

use crate::compiled::{BucketPlan, Compiled, offloaded_steps};
use crate::executor::buffers::Buffers;
use crate::lowering::Launch;

/// The device and the batch. A `step` is an index among the offloaded steps.
pub(crate) struct Pass<'a> {
    pub driver: &'a mut dyn Driver,
    pub compiled: &'a Compiled,
    pub buffers: &'a Buffers,
    pub kernels: &'a [KernelId],
    pub bucket: &'a BucketPlan,
    /// The batch's tokens and its outputs.
    pub rows: [u32; 2],
}

/// Some experts of one stack on the device.
pub(super) struct PlacedExperts {
    /// The index of the stack in its step.
    pub stack: usize,
    /// Each expert's slot in `weights`, as a word.
    pub slots: Binding,
    pub weights: Binding,
}

impl<'a> Pass<'a> {
    pub(super) fn offloaded(&self, step: usize) -> &'a OffloadedStep {
        &offloaded_steps(&self.compiled.offload)[step]
    }

    pub(super) fn fused(&self, step: usize) -> &'a Step {
        &self.compiled.fused.steps[self.offloaded(step).index]
    }

    /// The rows that a step has in this batch.
    pub(super) fn rows(&self, step: usize) -> usize {
        self.rows[usize::from(self.fused(step).rows == Rows::Outputs)] as usize
    }

    /// The bytes that a value of a step fills.
    pub(super) fn value(&self, step: usize, id: NodeId) -> Binding {
        let mut binding = self.buffers.value(self.compiled, &self.bucket.plan, id);
        binding.bytes.end = binding.bytes.start + 4 * self.rows(step) * self.compiled.fused.graph[id].ty.width();
        binding
    }

    /// The router's choice for a step.
    pub(super) fn chosen(&self, step: usize) -> NodeId {
        self.fused(step).chosen_experts().expect("offloaded experts are routed")
    }

    /// The bytes that each of a step's packed inputs fills.
    pub(super) fn packed_inputs(&self, step: usize) -> Vec<Binding> {
        let inputs = self.offloaded(step).inputs.iter().zip(&self.bucket.launches.offloaded[step].packed_at);
        let scratch = self.buffers.scratch();
        inputs
            .map(|(input, &start)| Binding { bytes: start..start + 4 * self.rows(step) * input.row_words(), ..scratch })
            .collect()
    }

    fn dispatch(&self, step: usize, launch: &Launch) -> Dispatch {
        let OffloadedStep { index, stacks, .. } = self.offloaded(step);
        Dispatch {
            kernel: self.kernels[launch.kernel],
            bindings: self.buffers.bind(self.compiled, &self.bucket.plan, &launch.operands),
            grid: launch.grid,
            work: self.compiled.row_work(*index, stacks.len()),
        }
    }

    /// Queues the launches that prepare a step's rows, which in a forward pass its recording does.
    pub(super) fn prepare(&mut self, step: usize) -> Result<()> {
        let launches = &self.bucket.launches.steps[self.offloaded(step).index];
        let dispatches = launches.iter().map(|launch| self.dispatch(step, launch)).collect();
        launch_once(self.driver, dispatches, self.rows)
    }

    /// Queues a step's matmuls with these experts.
    pub(super) fn multiply(&mut self, step: usize, placed: impl IntoIterator<Item = PlacedExperts>) -> Result<()> {
        let dispatch = |PlacedExperts { stack, slots, weights }| {
            let mut dispatch = self.dispatch(step, &self.bucket.launches.offloaded[step].matmuls[stack]);
            dispatch.bindings.extend([slots, weights]);
            dispatch
        };
        let dispatches = placed.into_iter().map(dispatch).collect();
        launch_once(self.driver, dispatches, self.rows)
    }
}

/// Queues launches that will not be repeated.
pub(crate) fn launch_once(driver: &mut dyn Driver, dispatches: Vec<Dispatch>, rows: [u32; 2]) -> Result<()> {
    let recording = driver.record(dispatches, None)?;
    let ran = driver.run(recording, rows);
    driver.forget(recording);
    ran
}
