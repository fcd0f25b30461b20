//! Log-probabilities, which an executor computes beside the token that it samples.

/// The most alternatives that an executor gives for a row.
pub const MAX_ALTERNATIVES: usize = 20;

/// Which log-probabilities a row is to give. They are of the logits as the model gave them, before any penalty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scoring {
    /// The token to score, if that is not the sampled one.
    pub token: Option<u32>,
    /// The number of likeliest tokens to score too, at most [`MAX_ALTERNATIVES`].
    pub alternatives: usize,
}

/// What turns a row's logits into log-probabilities.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LogSoftmax {
    /// The highest logit.
    pub row_max: f32,
    /// The logarithm of the sum of `exp(logit − row_max)`.
    pub log_sum: f32,
}

impl LogSoftmax {
    /// The log-probability of a token with this logit.
    pub fn of(self, logit: f32) -> f32 {
        logit - self.row_max - self.log_sum
    }
}

/// The answer to a [`Scoring`].
#[derive(Clone, Debug, PartialEq)]
pub struct Scores {
    /// What gives any other token's log-probability.
    pub softmax: LogSoftmax,
    /// The scored token's logit.
    pub logit: f32,
    /// The likeliest tokens, each with its logit, best first.
    pub likeliest: Vec<(u32, f32)>,
}
