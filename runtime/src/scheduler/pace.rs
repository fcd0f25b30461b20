//! Shares time between prompts and replies, and keeps steps short enough to cancel.

use super::Policy;

/// With fewer rows than this, reading the weights costs about as much as multiplying them.
const MIN_CHUNK: usize = 48;
/// The same while replies wait, when a little speed is worth giving up.
const MIN_SHARED_CHUNK: usize = 16;
/// The time that a chunk should take. A large model on a CPU can spend a minute on a whole batch.
const CHUNK_SECONDS: f64 = 2.0;
const SHARED_CHUNK_SECONDS: f64 = 0.25;

pub(super) struct Pace {
    policy: Policy,
    /// In the last sizeable chunk.
    tokens_per_second: f64,
    /// The time that replies are to have before the next chunk.
    owed_seconds: f64,
}

impl Pace {
    pub fn new(policy: Policy) -> Self {
        Self { policy, tokens_per_second: 0.0, owed_seconds: 0.0 }
    }

    /// The most prompt tokens for the next step.
    pub fn chunk(&self, has_replies: bool) -> usize {
        match has_replies {
            true if self.owed_seconds > 0.0 => 0,
            true => self.shared_chunk(),
            false if self.policy.prefers_whole_batches => usize::MAX,
            false => MIN_CHUNK.max((self.tokens_per_second * CHUNK_SECONDS) as usize),
        }
    }

    /// The most for a step that somebody else is waiting for.
    pub fn shared_chunk(&self) -> usize {
        MIN_SHARED_CHUNK.max((self.tokens_per_second * SHARED_CHUNK_SECONDS) as usize)
    }

    /// Takes in a step that read this many prompt tokens.
    pub fn record(&mut self, read: usize, has_replies: bool, seconds: f64) {
        let share = self.policy.decode_share;
        if read >= MIN_SHARED_CHUNK {
            self.tokens_per_second = read as f64 / seconds;
        }
        self.owed_seconds = match (read, has_replies) {
            (_, false) => 0.0,
            // A step that overpaid counts towards the next chunk, but no time is saved up beyond that.
            (0, true) => (self.owed_seconds - seconds).max(-seconds),
            (_, true) => self.owed_seconds + seconds * share / (1.0 - share),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of the time in steps of replies alone, if one takes 20 ms and a prompt token 2 ms more.
    fn share_of_replies(decode_share: f64) -> f64 {
        let mut pace = Pace::new(Policy { parallel: 2, decode_share, prefers_whole_batches: true });
        let (mut alone, mut total) = (0.0, 0.0);
        for _ in 0..5000 {
            let read = pace.chunk(true);
            let seconds = 0.02 + 0.002 * read as f64;
            assert!(seconds < 0.3, "replies stall for {seconds} s");
            pace.record(read, true, seconds);
            (alone, total) = (alone + if read == 0 { seconds } else { 0.0 }, total + seconds);
        }
        alone / total
    }

    #[test]
    fn replies_get_their_share_of_the_time_beside_a_prompt() {
        for share in [0.0, 0.25, 0.5, 0.9] {
            assert!((share_of_replies(share) - share).abs() < 0.01, "{} for {share}", share_of_replies(share));
        }
    }
}
