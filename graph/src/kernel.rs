//! The kernels that an op from another crate can supply. The built-in ops have theirs in each backend.

use std::any::Any;

use crate::Call;

/// A faster implementation of an anchor for the CPU backend.
///
/// It must agree with the anchor's reference, and the bits of a row must depend neither on the other rows in the batch
/// nor on the number of threads.
pub trait CpuKernel: Send + Sync {
    /// Computes one segment.
    fn run(&self, call: Call<'_, '_>, threads: &mut dyn Threads);
}

/// The thread pool on which the model's CPU kernels run.
pub trait Threads {
    /// Calls `work(index, chunk)` in parallel for each chunk of `size` values. The last chunk may be shorter.
    fn for_chunks(&mut self, values: &mut [f32], size: usize, work: &(dyn Fn(usize, &mut [f32]) + Sync));
}

/// An anchor's kernel for the GPU backend. Making one takes the `unstable-kernels` feature.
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
