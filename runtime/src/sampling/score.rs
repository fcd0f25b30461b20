//! Log-probabilities of tokens.

use tensorweld_codegen::sampling::Scores;

/// A token's natural log-probability, before any penalty, temperature, filter or grammar.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Score {
    /// The token's id.
    pub token: u32,
    /// The token's log-probability.
    pub log_probability: f32,
    /// The likeliest tokens at its position, each with its log-probability, best first.
    pub likeliest: Vec<(u32, f32)>,
}

impl Score {
    /// The score of `token`, from what the executor gave for it.
    pub(crate) fn new(token: u32, Scores { softmax, logit, mut likeliest }: Scores) -> Self {
        for (_, logit) in &mut likeliest {
            *logit = softmax.of(*logit);
        }
        Self { token, log_probability: softmax.of(logit), likeliest }
    }
}
