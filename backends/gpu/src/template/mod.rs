//! Kernels whose software pipeline is a CUDA C++ template, because cubecl cannot name its asynchronous copies, its
//! barriers or `wgmma`.
//!
//! cubecl still prints the kernel: its buffers, and the *hooks*, which are lambdas that hold everything particular to a
//! model or a weight format. The kernel's last statement passes those hooks to the template.

mod hooks;
mod wgmma;

use tensorweld_driver::Pipeline;
pub(crate) use wgmma::Wgmma;

/// The bytes at the start of shared memory that hold the barriers of a ring which a whole cube shares.
pub(crate) const BARRIER_BYTES: usize = 256;

/// What a kernel's template needs besides the text that cubecl prints.
#[derive(Debug, Clone)]
pub(crate) struct Template {
    /// Which instructions `ring.cuh` and `tensor_cores.cuh` use.
    pub pipeline: Pipeline,
    /// The `wgmma` instructions that the template issues.
    pub instructions: Vec<Wgmma>,
    /// The template's own source, which follows those two headers.
    pub headers: Vec<&'static str>,
    /// The units of a cube. The template calls `admit_next_launch` itself.
    pub units: usize,
    /// The size of the template's shared memory. Any arrays that cubecl declares overlay it.
    pub shared_bytes: usize,
}

impl Template {
    /// All of the template's C++. The `wgmma` form falls back to `mma.sync` wherever it is not compiled for `sm_90a`.
    pub fn text(&self) -> String {
        let mut instructions = self.instructions.clone();
        instructions.sort_unstable();
        instructions.dedup();
        let wrappers = String::from_iter(instructions.into_iter().map(Wgmma::wrapper));
        let wgmma_header = match self.pipeline {
            Pipeline::Warpgroup => format!("#ifdef __CUDA_ARCH_FEAT_SM90_ALL\n#define WARPGROUP\n{wrappers}#endif\n"),
            Pipeline::Warp => String::new(),
        };
        let shared = [&wgmma_header, include_str!("ring.cuh"), include_str!("tensor_cores.cuh")];
        [&shared[..], &self.headers].concat().join("\n")
    }
}
