//! Log-probabilities of tokens.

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
    /// Scores `token` by the log-softmax of a row of logits, with this many of the likeliest tokens.
    pub(crate) fn new(logits: &[f32], token: u32, alternatives: usize) -> Self {
        let row_max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let row_sum: f64 = logits.iter().map(|logit| f64::from((logit - row_max).exp())).sum();
        let score = |logit: f32| logit - row_max - row_sum.ln() as f32;

        let mut best: Vec<(u32, f32)> = Vec::new();
        for (id, &logit) in (0..).zip(logits).filter(|_| alternatives > 0) {
            if best.get(alternatives - 1).is_none_or(|&(_, worst)| logit > worst) {
                best.insert(best.partition_point(|&(_, other)| other >= logit), (id, logit));
                best.truncate(alternatives);
            }
        }
        let likeliest = best.into_iter().map(|(id, logit)| (id, score(logit))).collect();
        Self { token, log_probability: score(logits[token as usize]), likeliest }
    }
}
