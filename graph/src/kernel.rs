//! The kernels that an op from outside can bring. Built-in ops have theirs in each backend.

use std::any::Any;

use crate::Call;

/// A quicker twin of an op's reference.
///
/// It must agree with the reference, and a row's bits must depend neither on the other rows nor on the threads.
pub trait CpuKernel: Send + Sync {
    /// Computes one segment.
    fn run(&self, call: Call<'_, '_>, threads: &mut dyn Threads);
}

/// The model's CPU threads.
pub trait Threads {
    /// Calls `work(index, chunk)` for each chunk of `size` values, side by side. The last may be shorter.
    fn for_chunks(&mut self, values: &mut [f32], size: usize, work: &(dyn Fn(usize, &mut [f32]) + Sync));
}

/// A kernel for GPUs. Making one takes the `unstable-kernels` feature.
pub struct GpuKernel(Box<dyn Any>);

#[doc(hidden)]
impl GpuKernel {
    pub fn wrap(kernel: impl Any) -> Self {
        Self(Box::new(kernel))
    }

    pub fn into_inner<K: Any>(self) -> Option<Box<K>> {
        self.0.downcast().ok()
    }
}
