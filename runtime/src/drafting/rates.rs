//! Running estimates of what drafts cost and how often they are right.
//!
//! An estimate that stops all drafting would never be corrected, so each drifts back to where it began.

/// What a drafted row is expected to add to a step, as a share of a plain one.
const USUAL_ROW_COST: f64 = 0.2;
/// A plain step grows with the context, so it is timed afresh after this many steps with drafts.
const MAX_UNTIMED_STEPS: usize = 64;
/// The weight of a new timing.
const GAIN: f64 = 0.25;
/// The share of its excess that a cost loses in each step.
const RELAXATION: f64 = 0.005;
/// What is left of earlier outcomes after each new one.
const MEMORY: f64 = 0.98;

/// A time, as a share of a plain step.
pub(super) struct Cost {
    expected: f64,
    value: f64,
}

impl Cost {
    pub fn new(expected: f64) -> Self {
        Self { expected, value: expected }
    }

    pub fn value(&self) -> f64 {
        self.value
    }

    /// At a whole step for each token, no draft can gain, so a hiccup counts for no more than that.
    pub fn measure(&mut self, sample: f64) {
        self.value += GAIN * (sample.clamp(0.0, 0.95) - self.value);
    }

    pub fn relax(&mut self) {
        self.value -= RELAXATION * (self.value - self.expected).max(0.0);
    }
}

/// The time of steps that decode some number of sequences.
pub(crate) struct StepCosts {
    plain_seconds: Option<f64>,
    /// Of one more row for every sequence.
    row: Cost,
    untimed_steps: usize,
}

impl Default for StepCosts {
    fn default() -> Self {
        Self { plain_seconds: None, row: Cost::new(USUAL_ROW_COST), untimed_steps: 0 }
    }
}

impl StepCosts {
    pub(super) fn plain_seconds(&self) -> Option<f64> {
        self.plain_seconds
    }

    /// `None` if the next step must be a plain one, to be timed.
    pub(super) fn row_cost(&self) -> Option<f64> {
        (self.plain_seconds.is_some() && self.untimed_steps < MAX_UNTIMED_STEPS).then(|| self.row.value())
    }

    /// Takes in a step that had this many drafts for each sequence, on average.
    pub fn measure(&mut self, drafts: f64, seconds: f64) {
        match self.plain_seconds {
            Some(plain) if drafts > 0.0 => {
                self.row.measure((seconds / plain - 1.0) / drafts);
                self.untimed_steps += 1;
            }
            // Noise only ever adds time, so a quicker step is believed sooner.
            plain => {
                let blend = |plain: f64| plain + if seconds < plain { 3.0 * GAIN } else { GAIN } * (seconds - plain);
                (self.plain_seconds, self.untimed_steps) = (Some(plain.map_or(seconds, blend)), 0);
                self.row.relax();
            }
        }
    }
}

/// How often a guess is right when the one before it was.
#[derive(Clone, Copy)]
pub(super) struct Acceptance {
    expected: f64,
    hits: f64,
    tries: f64,
}

impl Acceptance {
    /// The expectation counts as a few outcomes.
    pub fn new(expected: f64) -> Self {
        Self { expected, hits: 3.0 * expected, tries: 3.0 }
    }

    pub fn chance(self) -> f64 {
        self.hits / self.tries
    }

    pub fn record(&mut self, is_hit: bool) {
        self.add(f64::from(u8::from(is_hit)), 1.0);
    }

    /// Guesses after the first wrong one say nothing.
    pub fn record_draft(&mut self, drafted: usize, accepted: usize) {
        (0..drafted.min(accepted + 1)).for_each(|nth| self.record(nth < accepted));
    }

    /// The chance for the next step, after which it has drifted a little.
    pub fn next(&mut self) -> f64 {
        self.add(self.expected, 0.03);
        self.chance()
    }

    fn add(&mut self, outcome: f64, weight: f64) {
        let kept = MEMORY.powf(weight);
        (self.hits, self.tries) = (self.hits * kept + outcome * weight, self.tries * kept + weight);
    }
}
