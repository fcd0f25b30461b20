//! The parameters with which an [`Executor`](crate::Executor) samples a token from a row of logits.

mod noise;
mod scores;

use std::cmp::Reverse;

pub use noise::Noise;
pub use scores::{LogSoftmax, MAX_ALTERNATIVES, Scores, Scoring};

/// All that decides one token, apart from its logits. The fields apply in their order here.
#[derive(Clone, Copy, Debug)]
pub struct SamplingParams<'a> {
    /// The penalties and biases, in ascending order of id, with no id twice or outside the vocabulary.
    pub penalties: &'a [Penalty],
    /// The temperature, which divides the logits; 0 takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens; 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest likeliest tokens that hold this share of what top-k left; 1 keeps all.
    pub top_p: f32,
    /// Keeps tokens with at least this share of the likeliest one's probability; 0 keeps all.
    pub min_p: f32,
    /// The Gumbel noise that is added to the score of each token that is left. The highest sum wins.
    pub noise: Noise,
    /// The log-probabilities to give beside the token, if any.
    pub scoring: Option<Scoring>,
}

/// What one row of logits gave.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample {
    /// The sampled token, or `None` if the row holds NaN, or no finite highest logit.
    pub token: Option<u32>,
    /// The log-probabilities, if they were asked for and the row has a token.
    pub scores: Option<Scores>,
}

impl SamplingParams<'_> {
    /// Greedy decoding, which takes the likeliest token.
    pub const GREEDY: Self = Self {
        penalties: &[],
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        noise: Noise::new(0, 0),
        scoring: None,
    };

    /// The token that would be sampled if these candidates, each an id with its logit, were the only ones, and no
    /// filter dropped any.
    pub fn among(&self, candidates: impl IntoIterator<Item = (u32, f32)>) -> Option<u32> {
        let score = |(id, logit): (u32, f32)| {
            let penalty = self.penalties.binary_search_by_key(&id, |penalty| penalty.id);
            let logit = penalty.map_or(logit, |index| self.penalties[index].apply(logit));
            (if self.temperature == 0.0 { logit } else { logit / self.temperature + self.noise.of(id) }, Reverse(id))
        };
        let scores = candidates.into_iter().map(score).filter(|(score, _)| score.is_finite());
        scores.reduce(|best, other| if other > best { other } else { best }).map(|(_, Reverse(id))| id)
    }
}

/// Sampling parameters that outlast changes to the state that they came from.
pub struct OwnedSamplingParams {
    penalties: Vec<Penalty>,
    rest: SamplingParams<'static>,
}

impl From<SamplingParams<'_>> for OwnedSamplingParams {
    fn from(params: SamplingParams<'_>) -> Self {
        let SamplingParams { penalties, temperature, top_k, top_p, min_p, noise, scoring } = params;
        Self {
            penalties: penalties.to_vec(),
            rest: SamplingParams { penalties: &[], temperature, top_k, top_p, min_p, noise, scoring },
        }
    }
}

impl OwnedSamplingParams {
    /// The parameters, as an executor takes them.
    pub fn params(&self) -> SamplingParams<'_> {
        SamplingParams { penalties: &self.penalties, ..self.rest }
    }
}

/// A change to one token's logit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Penalty {
    /// The token's id.
    pub id: u32,
    /// The repetition penalty, which divides a positive logit, and multiplies a negative one.
    pub factor: f32,
    /// What is then subtracted: the presence and frequency penalties, less any logit bias.
    pub offset: f32,
}

impl Penalty {
    /// The penalised logit.
    pub fn apply(&self, logit: f32) -> f32 {
        (if logit > 0.0 { logit / self.factor } else { logit * self.factor }) - self.offset
    }
}
