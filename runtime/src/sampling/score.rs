//! How likely the model found a token.

/// A token's natural log-probability, before any penalty, temperature, filter or grammar.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Score {
    /// The token.
    pub token: u32,
    /// Its log-probability.
    pub log_probability: f32,
    /// The likeliest tokens at its position with theirs, best first.
    pub likeliest: Vec<(u32, f32)>,
}

impl Score {
    pub(crate) fn new(logits: &[f32], token: u32, alternatives: usize) -> Self {
        let highest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let mass: f64 = logits.iter().map(|logit| f64::from((logit - highest).exp())).sum();
        let score = |logit: f32| logit - highest - mass.ln() as f32;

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
