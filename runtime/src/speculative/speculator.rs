//! Chooses a drafter and a draft length for each reply.

use std::time::Instant;

use super::draft_model::DraftModel;
use super::estimates::{DecodeCosts, RelativeCost};
use super::mtp::MtpDrafter;
use super::prompt_lookup::PromptLookup;
use super::{DFlashDrafter, DraftJob, Drafter};
use crate::Result;
use crate::request::RequestId;
use crate::runner::ModelRunner;

/// A model's drafters, with what has been measured of them. The default has none, and so never drafts.
#[derive(Default)]
pub(crate) struct Speculator {
    drafters: Vec<TimedDrafter>,
    /// The costs of decoding, for each number of sequences in a batch.
    decode_costs: Vec<DecodeCosts>,
}

struct TimedDrafter {
    drafter: Box<dyn Drafter>,
    /// The time that it takes for a token, or for its block.
    cost: RelativeCost,
}

impl TimedDrafter {
    /// How many times a draft of this length incurs the drafter's cost.
    fn passes(&self, length: usize) -> f64 {
        if self.drafter.block_len().is_some() { 1.0 } else { length as f64 }
    }
}

/// How one reply is to be drafted.
#[derive(Clone, Copy)]
pub(crate) struct DraftChoice {
    /// The index of the drafter.
    pub drafter: usize,
    /// The number of draft tokens.
    pub length: usize,
}

impl Speculator {
    /// Prompt lookup, and the first that there is of a draft model, DFlash and the model's MTP head.
    pub fn new(runner: &ModelRunner, draft_model: Option<ModelRunner>) -> Self {
        let mut speculator = Self::default();
        speculator.add(PromptLookup::default(), 0.0);
        if let Some(model) = draft_model {
            speculator.add(DraftModel::new(model), 0.15);
        } else if let Some(dflash) = &runner.dflash {
            speculator.add(DFlashDrafter::new(dflash.clone()), 0.3);
        } else if runner.has_builtin_drafter() {
            speculator.add(MtpDrafter::default(), 0.05);
        }
        speculator
    }

    /// Adds a drafter. `expected_cost` is its time as a share of a plain decode pass, until that has been measured.
    pub fn add(&mut self, drafter: impl Drafter + 'static, expected_cost: f64) {
        self.drafters.push(TimedDrafter { drafter: Box::new(drafter), cost: RelativeCost::new(expected_cost) });
    }

    /// The drafter and the length, up to `max_length`, that promise the most tokens a second, if any beat plain decoding.
    /// It takes the batch's other `sequences` to be like this one.
    pub fn choose(
        &mut self,
        id: RequestId,
        tokens: &[u32],
        sequences: usize,
        max_length: usize,
    ) -> Option<DraftChoice> {
        let verification_cost = self.decode_costs(sequences).cost_per_draft_token();
        let mut best_speedup = 1.0;
        let mut best = None;
        for (index, timed) in self.drafters.iter_mut().enumerate() {
            let rates = timed.drafter.predict_acceptance(id, tokens);
            timed.cost.relax();
            let Some(verification_cost) = verification_cost else { continue };
            let mut chance_of_all = 1.0;
            let mut expected_tokens = 1.0;
            for (length, rate) in (1..=max_length).zip(rates) {
                chance_of_all *= rate;
                expected_tokens += chance_of_all;
                let time = 1.0 + length as f64 * verification_cost + timed.passes(length) * timed.cost.value();
                if expected_tokens / time > best_speedup {
                    best_speedup = expected_tokens / time;
                    best = Some(DraftChoice { drafter: index, length });
                }
            }
        }
        best
    }

    /// Has each job drafted by the drafter whose index comes with it, and times the drafters.
    pub fn draft(
        &mut self,
        runner: &mut ModelRunner,
        mut jobs: Vec<(usize, DraftJob<'_>)>,
        sequences: usize,
    ) -> Result<()> {
        let plain_seconds = self.decode_costs(sequences).plain_seconds();
        for (index, timed) in self.drafters.iter_mut().enumerate() {
            let mut own_jobs: Vec<DraftJob> =
                jobs.extract_if(.., |(drafter, _)| *drafter == index).map(|(_, job)| job).collect();
            let started = Instant::now();
            timed.drafter.draft(runner, &mut own_jobs)?;
            let longest = own_jobs.iter().map(|job| job.sampler.tokens().len() - job.sequence.tokens().len() - 1).max();
            if let Some((length, plain_seconds)) = longest.filter(|&length| length > 0).zip(plain_seconds) {
                let share = started.elapsed().as_secs_f64() / plain_seconds / timed.passes(length);
                timed.cost.measure(share);
            }
        }
        Ok(())
    }

    /// The [block length](Drafter::block_len) of the drafter of this index.
    pub fn block_len(&self, drafter: usize) -> Option<usize> {
        self.drafters[drafter].drafter.block_len()
    }

    /// Tells the drafter of this index how one of its drafts fared.
    pub fn record_verification(&mut self, drafter: usize, drafted: usize, accepted: usize) {
        self.drafters[drafter].drafter.record_verification(drafted, accepted);
    }

    /// Drops what the drafters hold for a request that has ended.
    pub fn forget(&mut self, id: RequestId) {
        for timed in &mut self.drafters {
            timed.drafter.forget(id);
        }
    }

    /// The costs of forward passes that decode this many sequences.
    pub fn decode_costs(&mut self, sequences: usize) -> &mut DecodeCosts {
        if self.decode_costs.len() <= sequences {
            self.decode_costs.resize_with(sequences + 1, DecodeCosts::default);
        }
        &mut self.decode_costs[sequences]
    }
}
