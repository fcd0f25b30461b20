//! The settings that a model's options resolve to, and the backend that they give for each device.

use std::sync::Arc;

use tensorweld_codegen::offload::Offload;
use tensorweld_codegen::{Backend, CompileOptions, CompiledModel, Fused, KvCacheType, Step};
use tensorweld_cpu::{CpuBackend, Isa};
use tensorweld_driver::{Adapter, Target};
use tensorweld_formats::Checkpoint;
use tensorweld_reference::ReferenceBackend;

use crate::device::{ResolvedDevice, default_threads};
use crate::distributed::DeviceAssignment;
use crate::scheduler::Policy;
use crate::{Activations, Error, ExpertStreaming, InstructionSet, KvDtype, LoadOptions, Result};

const MAX_THREADS: usize = 1024;
pub(super) const MAX_BATCH: usize = 16_384;
const DEFAULT_BATCH: usize = 512;
/// The default batch on one GPU that has room for it.
pub(crate) const GPU_BATCH: usize = 2048;

/// The options that decide how a model is compiled, with every default filled in.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Settings {
    /// The most tokens in a forward pass.
    pub batch: usize,
    /// The most tokens in a sequence.
    pub context: usize,
    /// The most sequences that decode together.
    pub sequences: usize,
    pub kv_cache: KvCacheType,
    pub activations: Activations,
    pub cpu: CpuBackend,
}

impl Settings {
    /// The settings for a model whose own limit is `context_length` tokens, before memory has a say.
    pub fn new(options: &LoadOptions, context_length: usize) -> Result<Self> {
        let context =
            check_count("the context", options.context, usize::MAX)?.unwrap_or(usize::MAX).min(context_length);
        let cpu = CpuBackend {
            isa: Isa::best(options.instruction_set.map(isa)),
            threads: check_count("threads", options.threads, MAX_THREADS)?.unwrap_or_else(default_threads),
            rounds_to_bf16: options.activations != Activations::F32,
            resident_expert_bytes: usize::MAX,
        };
        let batch = check_count("the batch", options.batch, MAX_BATCH)?.unwrap_or(DEFAULT_BATCH).min(context);
        let sequences = Policy::new(options)?.parallel;
        Ok(Self {
            batch,
            context,
            sequences,
            kv_cache: kv_cache_type(options.kv_dtype),
            activations: options.activations,
            cpu,
        })
    }

    /// The part of the settings that every backend takes.
    pub fn compile_options(self) -> CompileOptions {
        CompileOptions { batch: self.batch, context: self.context, sequences: self.sequences, kv_cache: self.kv_cache }
    }

    /// The backend for a device that offloads no experts.
    pub fn backend(self, device: &ResolvedDevice) -> Result<Box<dyn Backend>> {
        self.backend_with(device, None)
    }

    /// The backend for a device. No other code chooses among the backends.
    pub fn backend_with(self, device: &ResolvedDevice, offload: Option<Offload>) -> Result<Box<dyn Backend>> {
        match device {
            ResolvedDevice::Reference => Ok(Box::new(ReferenceBackend)),
            ResolvedDevice::Cpu => Ok(Box::new(self.cpu)),
            ResolvedDevice::Gpu(adapter) => gpu_backend(adapter.target, Some(adapter), self.activations, offload),
            ResolvedDevice::TypicalGpu { target, .. } => gpu_backend(**target, None, self.activations, offload),
        }
    }

    /// The offloaded experts of a device's steps, if it has any, as yet without GPU memory.
    pub fn offload(self, fused: &Fused, checkpoint: &Checkpoint, options: &LoadOptions) -> Result<Option<Offload>> {
        if !fused.steps.iter().any(Step::is_offloaded) {
            return Ok(None);
        }
        Ok(Some(Offload {
            host: self.cpu.host_experts(fused, checkpoint).map_err(Error::from_backend)?,
            cache_bytes: 0,
            stream_bytes: 0,
            always_streams: options.stream_experts == ExpertStreaming::Always,
            counters: Arc::default(),
        }))
    }

    /// Compiles steps for a device, from the checkpoint's headers alone.
    pub fn compile(
        self,
        device: &ResolvedDevice,
        fused: Fused,
        checkpoint: &Checkpoint,
    ) -> Result<Box<dyn CompiledModel>> {
        self.backend(device)?.compile(fused, checkpoint, self.compile_options()).map_err(Error::from_backend)
    }

    /// Compiles a device's part of a placement.
    pub fn compile_part(self, part: &DeviceAssignment, checkpoint: &Checkpoint) -> Result<Box<dyn CompiledModel>> {
        let backend = self.backend_with(&part.resolved, part.offload.clone())?;
        backend.compile(part.fused.clone(), checkpoint, self.compile_options()).map_err(Error::from_backend)
    }
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
fn gpu_backend(
    target: Target,
    adapter: Option<&Adapter>,
    activations: Activations,
    offload: Option<Offload>,
) -> Result<Box<dyn Backend>> {
    use tensorweld_gpu::{GpuBackend, Precision};

    let precision = match activations {
        Activations::Auto => Precision::Half,
        Activations::F32 => Precision::Single,
        Activations::Fp8 => Precision::Fp8,
    };
    Ok(Box::new(GpuBackend { target, adapter: adapter.cloned(), precision, offload }))
}

#[cfg(not(any(feature = "cuda", feature = "wgpu")))]
fn gpu_backend(_: Target, _: Option<&Adapter>, _: Activations, _: Option<Offload>) -> Result<Box<dyn Backend>> {
    Err(Error::Device("this build leaves out the `cuda` and `wgpu` features; use the CPU".into()))
}

/// Passes on an option that counts something, after checking that it is from 1 to `max`.
pub(super) fn check_count(what: &str, given: Option<usize>, max: usize) -> Result<Option<usize>> {
    match given {
        Some(0) => Err(Error::InvalidOption(format!("{what} must be at least 1"))),
        Some(count) if count > max => Err(Error::InvalidOption(format!("{what} must be at most {max}, not {count}"))),
        _ => Ok(given),
    }
}

pub(super) fn kv_cache_type(dtype: KvDtype) -> KvCacheType {
    match dtype {
        KvDtype::F16 => KvCacheType::F16,
        KvDtype::F32 => KvCacheType::F32,
        KvDtype::Int8 => KvCacheType::Int8,
        KvDtype::Int4 => KvCacheType::Int4,
    }
}

fn isa(set: InstructionSet) -> Isa {
    match set {
        InstructionSet::Portable => Isa::Portable,
        InstructionSet::Neon => Isa::Neon,
        InstructionSet::Avx2 => Isa::Avx2,
        InstructionSet::AvxVnni => Isa::AvxVnni,
        InstructionSet::Avx512 => Isa::Avx512,
        InstructionSet::Avx512Vnni => Isa::Avx512Vnni,
    }
}
