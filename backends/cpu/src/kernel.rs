//! The trait that every CPU kernel implements, and what a kernel is given when it runs.

use tensorweld_graph::Batch;
use tensorweld_reference::host::StateView;

use crate::pool::Pool;

/// The most segments whose slots a kernel works on between two barriers of the thread pool.
pub(crate) const SEGMENTS_PER_JOB: usize = 32;

/// The compiled form of one fused step.
pub(crate) trait Kernel: Send + Sync {
    /// Says which kernel this is, for dumps.
    fn describe(&self) -> String;

    /// The scratch memory that each thread needs, in 32-bit words.
    fn scratch_words(&self) -> usize {
        0
    }

    /// The 32-bit words that its activations take for each row, once it has rounded them to BF16.
    fn staging_words(&self) -> usize {
        0
    }

    /// Computes the step's results for one batch.
    fn run(&self, launch: Launch<'_, '_>);
}

/// The arguments of one run of a kernel.
pub(crate) struct Launch<'a, 'o> {
    pub pool: &'a mut Pool,
    pub batch: &'a Batch,
    /// The number of rows in the results, which is never zero.
    pub rows: usize,
    /// The step's reads, cut to this batch's rows. Those of state and of packed weights are empty.
    pub inputs: &'a [&'a [f32]],
    /// The step's writes, cut to this batch's rows.
    pub outputs: &'a mut [&'o mut [f32]],
    /// The buffer with every repacked matrix.
    pub weights: &'a [u8],
    /// Working memory that all threads share.
    pub staging: &'a mut [f32],
    /// The KV cache or recurrent state that the step uses, if any.
    pub state: Option<StateView<'a>>,
}
