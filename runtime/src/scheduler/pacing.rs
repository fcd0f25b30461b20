//! Sizes the chunks of prefill: shares time between prefill and decode, and keeps forward passes short enough to
//! cancel.

use super::Policy;

/// The smallest chunk. With fewer tokens, reading the weights costs about as much as multiplying them.
const MIN_CHUNK: usize = 48;
/// The smallest chunk while other requests wait for the forward pass, when a little speed is worth giving up.
const MIN_SHARED_CHUNK: usize = 16;
/// The time that a chunk should take. A large model on a CPU can spend a minute on a whole batch.
const CHUNK_SECONDS: f64 = 2.0;
/// The time that a chunk should take while other requests wait for it.
const SHARED_CHUNK_SECONDS: f64 = 0.25;

/// The measured speed of prefill, and the time that decoding is owed.
pub(super) struct Pacing {
    policy: Policy,
    /// The speed of the last forward pass with a sizeable chunk of prefill, over all of its tokens.
    tokens_per_second: f64,
    /// The time that decoding is to have to itself before the next chunk.
    owed_seconds: f64,
}

impl Pacing {
    pub fn new(policy: Policy) -> Self {
        Self { policy, tokens_per_second: 0.0, owed_seconds: 0.0 }
    }

    /// The most tokens of prefill in the next forward pass, given whether any request decodes in it.
    pub fn prefill_budget(&self, has_decode: bool) -> usize {
        match has_decode {
            true if self.owed_seconds > 0.0 => 0,
            true => self.shared_prefill_budget(),
            false if self.policy.prefers_whole_batches => usize::MAX,
            false => MIN_CHUNK.max((self.tokens_per_second * CHUNK_SECONDS) as usize),
        }
    }

    /// The most tokens of prefill in a forward pass that another request is waiting for.
    pub fn shared_prefill_budget(&self) -> usize {
        MIN_SHARED_CHUNK.max((self.tokens_per_second * SHARED_CHUNK_SECONDS) as usize)
    }

    /// What one more token adds to a forward pass with a prefill, or zero if that has not been measured.
    pub fn seconds_per_token(&self) -> f64 {
        if self.tokens_per_second > 0.0 { self.tokens_per_second.recip() } else { 0.0 }
    }

    /// Takes in the time of a forward pass. `decode_tokens` counts drafts too.
    pub fn record(&mut self, prefill_tokens: usize, decode_tokens: usize, seconds: f64) {
        if prefill_tokens >= MIN_SHARED_CHUNK {
            self.tokens_per_second = (prefill_tokens + decode_tokens) as f64 / seconds;
        }
        let share = self.policy.decode_share;
        self.owed_seconds = match (prefill_tokens, decode_tokens) {
            (_, 0) => 0.0,
            // A pass that overpaid counts towards the next chunk, but no time is saved up beyond that.
            (0, _) => (self.owed_seconds - seconds).max(-seconds),
            _ => self.owed_seconds + seconds * share / (1.0 - share),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scheduler::tests::POLICY;

    /// The share of the time in passes that only decode, if one takes 20 ms and a token of prefill 2 ms more.
    fn measured_decode_share(decode_share: f64) -> f64 {
        let mut pacing = Pacing::new(Policy { decode_share, prefers_whole_batches: true, ..POLICY });
        let mut decode_only = 0.0;
        let mut total = 0.0;
        for _ in 0..5000 {
            let prefill_tokens = pacing.prefill_budget(true);
            let seconds = 0.02 + 0.002 * prefill_tokens as f64;
            assert!(seconds < 0.3, "decoding stalls for {seconds} s");
            pacing.record(prefill_tokens, 1, seconds);
            total += seconds;
            if prefill_tokens == 0 {
                decode_only += seconds;
            }
        }
        decode_only / total
    }

    #[test]
    fn decoding_gets_its_share_of_the_time_beside_a_prefill() {
        for share in [0.0, 0.25, 0.5, 0.9] {
            let measured = measured_decode_share(share);
            assert!((measured - share).abs() < 0.01, "{measured} for {share}");
        }
    }
}
