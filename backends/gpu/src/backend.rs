//! A GPU as a [`Backend`].

use crate::lowering::AnchorKernel;
use crate::{Compiled, Precision, Settings};
use tensorweld_codegen::dump::Steps;
use tensorweld_codegen::offload::Offload;
use tensorweld_codegen::{
    Backend, Bucket, CompileOptions, CompiledModel, Error, Executor, Fused, KernelSource, LoadSettings, Memory, Result,
    Step, Work,
};
use tensorweld_driver::{Adapter, Source, Target};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Graph, NodeId};

/// The GPU backend, with the settings that only it has.
#[derive(Clone)]
pub struct GpuBackend {
    /// What the kernels may assume of the device.
    pub target: Target,
    /// The device. Without one, a model can be compiled and inspected, but not loaded.
    pub adapter: Option<Adapter>,
    /// What the operands of matmuls and attention may be rounded to.
    pub precision: Precision,
    /// The experts of the steps that are offloaded, if any are.
    pub offload: Option<Offload>,
}

impl Backend for GpuBackend {
    /// A GPU runs every step but the lookup of n-grams, and ops from outside that bring no GPU kernel.
    fn supports(&self, graph: &Graph, step: &Step) -> bool {
        match step.work {
            Work::Anchor(id) => AnchorKernel::choose(graph, id).is_some(),
            Work::Rows(_) | Work::Matmuls(_) | Work::LoraUpdates | Work::Send | Work::Receive => true,
        }
    }

    fn compile(&self, fused: Fused, _: &Checkpoint, options: CompileOptions) -> Result<Box<dyn CompiledModel>> {
        let CompileOptions { batch, context, sequences, kv_cache } = options;
        let settings =
            Settings { target: self.target, batch, context, sequences, cache: kv_cache, precision: self.precision };
        let compiled = Compiled::with_offload(fused.clone(), settings, self.offload.clone())?;
        Ok(Box::new(GpuModel { compiled, backend: self.clone(), fused, options }))
    }
}

/// A compiled model, with all that is needed to compile it again for fewer of the device's features.
struct GpuModel {
    compiled: Compiled,
    backend: GpuBackend,
    /// The steps as they were given, before this backend chose the operands of their matmuls.
    fused: Fused,
    options: CompileOptions,
}

impl GpuModel {
    fn adapter(&self) -> Result<&Adapter> {
        self.backend.adapter.as_ref().ok_or_else(|| Error::Device("the model was compiled without a GPU".into()))
    }
}

impl CompiledModel for GpuModel {
    fn fused(&self) -> &Fused {
        self.compiled.fused()
    }

    fn memory(&self) -> Memory {
        self.compiled.memory()
    }

    fn dump_plan(&self, bucket: Bucket, device: &str) -> Result<Steps> {
        let compiled = &self.compiled;
        let mut steps =
            Steps::launched(compiled.fused(), compiled.plan(bucket), device.to_owned(), compiled.launches(bucket));
        steps.add_merges(compiled.merges(bucket));
        Ok(steps)
    }

    fn kernel_sources(&self, bucket: Option<Bucket>) -> Result<Vec<KernelSource>> {
        let convert = |source: Source| KernelSource {
            name: source.name,
            extension: source.language.extension(),
            text: source.text,
            block_threads: source.units as usize,
            shared_bytes: source.shared_bytes,
        };
        Ok(self.compiled.sources(bucket)?.into_iter().map(convert).collect())
    }

    fn arithmetic(&self) -> Option<String> {
        Some(self.compiled.arithmetic())
    }

    fn uses_fp8(&self) -> bool {
        self.compiled.uses_fp8()
    }

    fn unquantised(&self) -> Vec<NodeId> {
        self.compiled.unquantised()
    }

    fn self_check(&self, checkpoint: &Checkpoint) -> Result<Option<Box<dyn CompiledModel>>> {
        let target = self.compiled.checked_target(self.adapter()?, checkpoint)?;
        if target == self.compiled.target() {
            return Ok(None);
        }
        GpuBackend { target, ..self.backend.clone() }.compile(self.fused.clone(), checkpoint, self.options).map(Some)
    }

    fn load(self: Box<Self>, checkpoint: &Checkpoint, settings: LoadSettings<'_>) -> Result<Box<dyn Executor>> {
        let driver = self.adapter()?.open().map_err(|cause| Error::Device(Box::new(cause)))?;
        Ok(Box::new(self.compiled.load(driver, checkpoint, settings)?))
    }
}
