//! Loads the shared suite's cases on the CPU, for tests and benchmarks. It panics on misuse.

use tensorweld_codegen::{KvCacheType, NO_PROGRESS, Rounding, fuse};
use tensorweld_reference::testing::{BATCH, Case};

use crate::{Compiled, Cpu, Isa, Settings};

/// The instruction sets that this CPU has, slowest first, or only the one that `TENSORWELD_INSTRUCTION_SET` names.
pub fn instruction_sets() -> Vec<Isa> {
    let Ok(name) = std::env::var("TENSORWELD_INSTRUCTION_SET") else { return Isa::available() };
    let named = Isa::available().into_iter().find(|isa| isa.to_string() == name);
    vec![named.unwrap_or_else(|| panic!("this CPU does not have {name}"))]
}

/// Puts a test's case on the CPU backend.
pub trait OnCpu {
    /// Selects the case's kernels.
    fn compiled(&self, rounding: Rounding, cache: KvCacheType, isa: Isa, threads: usize) -> Compiled;

    /// Selects the case's kernels, and loads its weights.
    fn cpu(&self, rounding: Rounding, cache: KvCacheType, isa: Isa, threads: usize) -> Cpu;
}

impl OnCpu for Case {
    fn compiled(&self, rounding: Rounding, cache: KvCacheType, isa: Isa, threads: usize) -> Compiled {
        let settings =
            Settings { isa, threads, batch: BATCH, cache, rounds_to_bf16: false, resident_expert_bytes: usize::MAX };
        Compiled::new(fuse(self.lowered(rounding)), &self.checkpoint, settings).expect("a compilable graph")
    }

    fn cpu(&self, rounding: Rounding, cache: KvCacheType, isa: Isa, threads: usize) -> Cpu {
        self.compiled(rounding, cache, isa, threads).load(&self.checkpoint, NO_PROGRESS).expect("a loadable graph")
    }
}
