//! The one place that knows whether this build has a GPU backend.

#[cfg(not(any(feature = "cuda", feature = "wgpu")))]
pub(crate) use absent::{Compiled, compile, load};
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) use present::{Compiled, compile, load};

#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod present {
    use tensorweld_codegen::{Executor, Fused, ProgressFn, Result};
    use tensorweld_cpu as cpu;
    use tensorweld_driver::{Driver, Target};
    use tensorweld_formats::Checkpoint;
    pub(crate) use tensorweld_gpu::Compiled;
    use tensorweld_gpu::Precision;

    use crate::Activations;
    use crate::engine::Settings;

    pub fn compile(fused: Fused, target: Target, settings: Settings) -> Result<Compiled> {
        let Settings { cpu: cpu::Settings { batch, cache, .. }, context, activations } = settings;
        let precision = match activations {
            Activations::Auto => Precision::Half,
            Activations::F32 => Precision::Single,
            Activations::Fp8 => Precision::Fp8,
        };
        Compiled::new(fused, tensorweld_gpu::Settings { target, batch, context, cache, precision })
    }

    pub fn load(
        compiled: Compiled,
        driver: Box<dyn Driver>,
        checkpoint: &Checkpoint,
        reports: [ProgressFn; 2],
        pages: usize,
    ) -> Result<Box<dyn Executor>> {
        Ok(Box::new(compiled.load(driver, checkpoint, reports)?.within(pages)))
    }
}

#[cfg(not(any(feature = "cuda", feature = "wgpu")))]
mod absent {
    use tensorweld_codegen::{Bucket, Error, Executor, Fused, Memory, Plan, ProgressFn, Result};
    use tensorweld_driver::{Adapter, Driver, Source, Target};
    use tensorweld_formats::Checkpoint;
    use tensorweld_graph::NodeId;

    use crate::engine::Settings;

    /// There is never one.
    pub enum Compiled {}

    pub fn compile(_: Fused, _: Target, _: Settings) -> Result<Compiled> {
        Err(Error::Device("this build leaves out the `cuda` and `wgpu` features; use the CPU".into()))
    }

    pub fn load(
        compiled: Compiled,
        _: Box<dyn Driver>,
        _: &Checkpoint,
        _: [ProgressFn; 2],
        _: usize,
    ) -> Result<Box<dyn Executor>> {
        match compiled {}
    }

    impl Compiled {
        pub fn fused(&self) -> &Fused {
            match *self {}
        }

        pub fn target(&self) -> Target {
            match *self {}
        }

        pub fn checked_target(&self, _: &Adapter, _: &Checkpoint) -> Result<Target> {
            match *self {}
        }

        pub fn arithmetic(&self) -> String {
            match *self {}
        }

        pub fn uses_fp8(&self) -> bool {
            match *self {}
        }

        pub fn unquantised(&self) -> Vec<NodeId> {
            match *self {}
        }

        pub fn memory(&self) -> Memory {
            match *self {}
        }

        pub fn plan(&self, _: Bucket) -> &Plan {
            match *self {}
        }

        pub fn launches(&self, _: Bucket) -> Vec<Vec<String>> {
            match *self {}
        }

        pub fn merges(&self, _: Bucket) -> Vec<Vec<String>> {
            match *self {}
        }

        pub fn sources(&self, _: Option<Bucket>) -> Result<Vec<Source>> {
            match *self {}
        }
    }
}
