//! Running estimates of what drafts cost and of how often they are accepted.
//!
//! An estimate that stops all drafting would never be corrected, so each drifts back to its prior.

/// What verifying a draft token is expected to add to a decode pass, as a share of a plain one.
const PRIOR_COST_PER_DRAFT_TOKEN: f64 = 0.2;
/// A plain decode pass grows with the context, so it is timed afresh after this many passes with drafts.
const MAX_UNTIMED_PASSES: usize = 64;
/// The weight of a new timing in a moving average.
const GAIN: f64 = 0.25;
/// The share of its excess over its prior that a cost loses in each forward pass.
const RELAXATION: f64 = 0.005;
/// What is left of the weight of earlier outcomes after each new one.
const DECAY: f64 = 0.98;
/// A prior acceptance rate counts as this many outcomes.
const PRIOR_WEIGHT: f64 = 3.0;
/// The weight with which the prior acceptance rate is counted again in each forward pass.
const DRIFT_WEIGHT: f64 = 0.03;

/// A moving average of a time, as a share of a plain decode pass.
pub(super) struct RelativeCost {
    prior: f64,
    value: f64,
}

impl RelativeCost {
    pub fn new(prior: f64) -> Self {
        Self { prior, value: prior }
    }

    pub fn value(&self) -> f64 {
        self.value
    }

    /// Takes in a timing. At a whole pass for each token no draft can gain, so an outlier counts for no more than that.
    pub fn measure(&mut self, share: f64) {
        self.value += GAIN * (share.clamp(0.0, 0.95) - self.value);
    }

    /// Moves a little towards the prior, if it is above that.
    pub fn relax(&mut self) {
        self.value -= RELAXATION * (self.value - self.prior).max(0.0);
    }
}

/// The time of forward passes that decode some number of sequences. All times are for each sequence.
pub(super) struct DecodeCosts {
    /// The time of a pass without drafts, once one has been timed.
    plain_seconds: Option<f64>,
    /// The cost of one more draft token in every sequence.
    per_draft_token: RelativeCost,
    /// The passes since the last plain one.
    untimed_passes: usize,
}

impl Default for DecodeCosts {
    fn default() -> Self {
        Self { plain_seconds: None, per_draft_token: RelativeCost::new(PRIOR_COST_PER_DRAFT_TOKEN), untimed_passes: 0 }
    }
}

impl DecodeCosts {
    pub(super) fn plain_seconds(&self) -> Option<f64> {
        self.plain_seconds
    }

    /// What verifying a draft token adds, as a share of a plain pass, if it takes at least `min_seconds`. `None` if the
    /// next pass must be plain, to be timed.
    pub(super) fn cost_per_draft_token(&self, min_seconds: f64) -> Option<f64> {
        let plain = self.plain_seconds.filter(|_| self.untimed_passes < MAX_UNTIMED_PASSES)?;
        Some(self.per_draft_token.value().max(min_seconds / plain))
    }

    /// Takes in a forward pass that had this many draft tokens for each sequence, on average.
    pub fn measure(&mut self, drafts: f64, seconds: f64) {
        if let Some(plain) = self.plain_seconds.filter(|_| drafts > 0.0) {
            self.per_draft_token.measure((seconds / plain - 1.0) / drafts);
            self.untimed_passes += 1;
            return;
        }
        let plain = self.plain_seconds.unwrap_or(seconds);
        // Noise only ever adds time, so a quicker pass is believed sooner.
        let gain = if seconds < plain { 3.0 * GAIN } else { GAIN };
        self.plain_seconds = Some(plain + gain * (seconds - plain));
        self.untimed_passes = 0;
        self.per_draft_token.relax();
    }
}

/// A moving average of how often a draft token is accepted when the one before it was.
#[derive(Clone, Copy)]
pub(super) struct Acceptance {
    prior: f64,
    accepted: f64,
    tried: f64,
}

impl Acceptance {
    pub fn new(prior: f64) -> Self {
        Self { prior, accepted: PRIOR_WEIGHT * prior, tried: PRIOR_WEIGHT }
    }

    pub fn rate(self) -> f64 {
        self.accepted / self.tried
    }

    /// Takes in the fate of one draft token.
    pub fn record(&mut self, is_accepted: bool) {
        self.add(f64::from(u8::from(is_accepted)), 1.0);
    }

    /// Takes in the fate of a whole draft. Its tokens after the first rejected one say nothing.
    pub fn record_draft(&mut self, drafted: usize, accepted: usize) {
        for index in 0..drafted.min(accepted + 1) {
            self.record(index < accepted);
        }
    }

    /// Drifts a little towards the prior, and returns the rate. It is called once for each forward pass.
    pub fn next_rate(&mut self) -> f64 {
        self.add(self.prior, DRIFT_WEIGHT);
        self.rate()
    }

    fn add(&mut self, outcome: f64, weight: f64) {
        let kept = DECAY.powf(weight);
        self.accepted = self.accepted * kept + outcome * weight;
        self.tried = self.tried * kept + weight;
    }
}
