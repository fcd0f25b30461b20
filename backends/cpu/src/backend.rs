//! The CPU as a [`Backend`].

use tensorweld_codegen::dump::Steps;
use tensorweld_codegen::{
    Backend, Bucket, Ceilings, CompileOptions, CompiledModel, Executor, Fused, LoadSettings, Memory, Plan, Result, Step,
};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::Graph;

use crate::pool::Pool;
use crate::{Compiled, Isa, Settings, probe};

/// The CPU backend, with the settings that only it has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CpuBackend {
    /// The instruction set, which this CPU must have.
    pub isa: Isa,
    /// The number of threads, the caller's included.
    pub threads: usize,
    /// Whether activations are rounded to BF16 in front of BF16 and FP8 weights, where the CPU is then twice as fast.
    pub rounds_to_bf16: bool,
    /// The most bytes of routed experts that are repacked into memory. The others stay in the file, for the system to
    /// page in and out, and are repacked at each use. That is slower, and gives the same bits.
    pub resident_expert_bytes: usize,
}

impl CpuBackend {
    /// What decides the bits that its kernels compute, in words.
    pub fn arithmetic(&self) -> String {
        let has_pairs = self.rounds_to_bf16 && self.isa.has_bf16_dot();
        format!("{}{}", self.isa, if has_pairs { " with BF16 dot products" } else { "" })
    }

    /// Measures the memory bandwidth and the arithmetic that these threads reach at best.
    pub fn ceilings(&self) -> Result<Ceilings> {
        probe::ceilings(self.isa, &mut Pool::new(self.threads, 0)?)
    }
}

impl Backend for CpuBackend {
    /// An anchor without a CPU kernel runs its reference.
    fn supports(&self, _: &Graph, _: &Step) -> bool {
        true
    }

    fn compile(
        &self,
        fused: Fused,
        checkpoint: &Checkpoint,
        options: CompileOptions,
    ) -> Result<Box<dyn CompiledModel>> {
        let Self { isa, threads, rounds_to_bf16, resident_expert_bytes } = *self;
        let settings = Settings {
            isa,
            threads,
            batch: options.batch,
            cache: options.kv_cache,
            rounds_to_bf16,
            resident_expert_bytes,
        };
        Ok(Box::new(Compiled::new(fused, checkpoint, settings)?))
    }
}

impl CompiledModel for Compiled {
    fn fused(&self) -> &Fused {
        self.fused()
    }

    fn memory(&self) -> Memory {
        self.memory()
    }

    fn dump_plan(&self, bucket: Bucket, _: &str) -> Result<Steps> {
        Ok(Steps::planned(self.fused(), &Plan::new(self.fused(), bucket), self.kernels()))
    }

    fn load(self: Box<Self>, checkpoint: &Checkpoint, settings: LoadSettings<'_>) -> Result<Box<dyn Executor>> {
        let mut cpu = Compiled::load(*self, checkpoint, settings.on_weights)?;
        cpu.link = settings.rank.map(|rank| rank.link.clone());
        Ok(Box::new(cpu))
    }
}
