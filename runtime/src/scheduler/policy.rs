//! The settings by which requests share the model.

use crate::{Error, LoadOptions, Result};

/// The default on any device, unless memory allows even fewer.
pub(crate) const MIN_DEFAULT_PARALLEL: usize = 8;
/// With fewer decoding requests, the host's work between two forward passes is too short to be worth hiding.
const MIN_TO_RUN_AHEAD: usize = 8;
const MAX_PARALLEL: usize = 16_384;
const DEFAULT_DECODE_SHARE: f64 = 0.25;

/// How requests share the model.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Policy {
    /// The most requests that run at once.
    pub parallel: usize,
    /// The share of the time that decoding gets to itself while a prompt is being prefilled.
    pub decode_share: f64,
    /// Whether long chunks of prefill are much quicker than short ones, as in a mixture of experts.
    pub prefers_whole_batches: bool,
    /// The fewest decoding requests with which a forward pass is submitted before the last is committed.
    pub min_to_run_ahead: usize,
    /// Whether the number of microbatches follows measured speeds. If not, it is all that the pipeline can take.
    pub tunes_microbatches: bool,
}

impl Policy {
    /// The policy that the options ask for, or an error that names the one that is out of range.
    pub fn new(options: &LoadOptions) -> Result<Self> {
        let parallel = options.parallel.unwrap_or(MIN_DEFAULT_PARALLEL);
        if !(1..=MAX_PARALLEL).contains(&parallel) {
            let message = format!("parallel sequences must number from 1 to {MAX_PARALLEL}, not {parallel}");
            return Err(Error::InvalidOption(message));
        }
        let decode_share = options.decode_share.unwrap_or(DEFAULT_DECODE_SHARE);
        if !(0.0..1.0).contains(&decode_share) {
            let message = format!("the decode share must be at least 0 and below 1, not {decode_share}");
            return Err(Error::InvalidOption(message));
        }
        Ok(Self {
            parallel,
            decode_share,
            prefers_whole_batches: false,
            min_to_run_ahead: MIN_TO_RUN_AHEAD,
            tunes_microbatches: true,
        })
    }
}
