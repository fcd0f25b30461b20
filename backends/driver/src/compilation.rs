//! Spreads the compilation of kernels over the host's cores.

use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;

use crate::{Error, Result, Source};

/// The stack of a compiler thread. Compilers recurse as deeply as expressions nest.
const STACK_BYTES: usize = 32 << 20;

/// Compiles every source in parallel, and returns the results in order. `progress` is called with the number that are
/// done.
pub(crate) fn compile_all<T: Send>(
    sources: &[&Source],
    progress: &(dyn Fn(usize) + Sync),
    compile: impl Fn(&Source) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(sources.len().clamp(1, cores))
        .stack_size(STACK_BYTES)
        .build()
        .map_err(|cause| Error::Unavailable(format!("cannot start a thread: {cause}; raise the limit on threads")))?;
    let done = Mutex::new(0);
    let compile_and_count = |source: &&Source| {
        let kernel = compile(source)?;
        let mut done = done.lock().unwrap_or_else(PoisonError::into_inner);
        *done += 1;
        progress(*done);
        Ok(kernel)
    };
    pool.install(|| sources.par_iter().with_max_len(1).map(compile_and_count).collect())
}
