//! Chooses a drafter and a draft length for each reply.

use std::time::Instant;

use super::draft_model::DraftModel;
use super::estimates::{DecodeCosts, RelativeCost};
use super::prompt_lookup::PromptLookup;
use super::{DFlashDrafter, DraftJob, Drafter, MtpDrafter};
use crate::Result;
use crate::request::RequestId;
use crate::runner::ModelRunner;

/// A model's drafters, with what has been measured of them. The default has none, and so never drafts.
#[derive(Default)]
pub(crate) struct Speculator {
    drafters: Vec<TimedDrafter>,
    /// The costs of decoding, for each [class](size_class) of batch.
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
    /// The tokens a second that it promises, as a multiple of plain decoding's.
    pub speedup: f64,
}

/// The forward pass that drafts would join.
#[derive(Clone, Copy)]
pub(crate) struct Load {
    /// The number of sequences that decode in it.
    pub sequences: usize,
    /// The least that one more token adds to it. Beside a prefill, a draft token costs as much as a prompt's.
    pub min_row_seconds: f64,
}

/// Batches of one class share their timings. Each size up to 16 is a class, and then each doubling has eight.
pub(crate) fn size_class(sequences: usize) -> usize {
    let shift = (sequences.max(8) / 8).ilog2() as usize;
    8 * shift + (sequences >> shift)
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

    /// The drafter and the length, up to `max_length`, that promise the most tokens a second, if any beat plain
    /// decoding. It takes the batch's other sequences to be like this one.
    pub fn choose(&mut self, id: RequestId, tokens: &[u32], load: Load, max_length: usize) -> Option<DraftChoice> {
        let verification_cost = self.decode_costs(load.sequences).cost_per_draft_token(load.min_row_seconds);
        let mut best = None::<DraftChoice>;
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
                let speedup = expected_tokens / time;
                if speedup > best.map_or(1.0, |best| best.speedup) {
                    best = Some(DraftChoice { drafter: index, length, speedup });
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
        let plain_seconds = self.decode_costs(sequences).plain_seconds().map(|seconds| seconds * sequences as f64);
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

    /// Takes in the time of a forward pass that only decoded, with this many draft tokens in all.
    pub fn measure_decode(&mut self, sequences: usize, draft_tokens: usize, seconds: f64) {
        self.decode_costs(sequences).measure(draft_tokens as f64 / sequences as f64, seconds / sequences as f64);
    }

    /// The costs of forward passes that decode about this many sequences.
    fn decode_costs(&mut self, sequences: usize) -> &mut DecodeCosts {
        let class = size_class(sequences);
        if self.decode_costs.len() <= class {
            self.decode_costs.resize_with(class + 1, DecodeCosts::default);
        }
        &mut self.decode_costs[class]
    }
}
