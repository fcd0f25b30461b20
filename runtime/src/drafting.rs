//! Guesses the next tokens of replies, for the model to check in one step. A wrong guess costs time, and nothing else.

mod block;
mod copies;
mod dflash;
mod model;
mod rates;

use std::time::Instant;

use block::DraftBlock;
use copies::Copies;
pub(crate) use dflash::Dflash;
use model::DraftModel;
use rates::{Cost, StepCosts};
use tensorweld_graph::MAX_DRAFT_TOKENS;

use crate::Result;
use crate::engine::{Engine, Sequence};
use crate::sampling::Drawer;
use crate::scheduler::RequestId;

/// For each further token, the chance that it is right if those before it are.
pub(crate) type Forecast = [f64; MAX_DRAFT_TOKENS];

/// A reply to draft for. Its sequence holds all of its text but the last token.
pub(crate) struct Job<'a> {
    pub id: RequestId,
    pub sequence: &'a Sequence,
    /// A drafter pushes its guesses here, and may sample with its draws.
    pub drawer: &'a mut Drawer,
    /// The length that the text may reach. The sequence has room for it.
    pub end: usize,
}

/// A source of guesses.
pub(crate) trait Drafter: Send {
    /// What it expects of a draft for this text. It is asked before every step, so it must be cheap.
    fn forecast(&mut self, id: RequestId, text: &[u32]) -> Forecast;

    /// Adds to each job's text as many guesses as it has, up to the job's end. `engine` is the model's own.
    fn draft(&mut self, engine: &mut Engine, jobs: &mut [Job<'_>]) -> Result<()>;

    /// If it always guesses this many tokens at once, however few are wanted.
    fn block(&self) -> Option<usize> {
        None
    }

    /// Hears how much of one of its drafts was right.
    fn observe(&mut self, _drafted: usize, _accepted: usize) {}

    /// Drops what it holds for a request.
    fn forget(&mut self, _id: RequestId) {}
}

/// How many times a draft of this length takes a drafter's cost.
fn passes(drafter: &dyn Drafter, length: usize) -> f64 {
    drafter.block().map_or(length as f64, |_| 1.0)
}

/// Chooses a drafter and a length for each reply, from what has been measured.
#[derive(Default)]
pub(crate) struct Drafting {
    /// Each with the time that it takes for a token, or for its block, as a share of a plain step.
    drafters: Vec<(Box<dyn Drafter>, Cost)>,
    /// For each number of sequences in a step.
    costs: Vec<StepCosts>,
}

impl Drafting {
    /// Copies, and the draft model, DFlash or the model's own block.
    pub fn new(engine: &Engine, draft_model: Option<Engine>) -> Self {
        let mut drafting = Self::default();
        drafting.add(Copies::default(), 0.0);
        if let Some(model) = draft_model {
            drafting.add(DraftModel::new(model), 0.15);
        } else if let Some(drafter) = &engine.dflash {
            drafting.add(Dflash::new(drafter.clone()), 0.3);
        } else if engine.has_draft_block {
            drafting.add(DraftBlock::default(), 0.05);
        }
        drafting
    }

    pub fn add(&mut self, drafter: impl Drafter + 'static, expected_cost: f64) {
        self.drafters.push((Box::new(drafter), Cost::new(expected_cost)));
    }

    /// The drafter and the length, up to `most`, that promise the most tokens a second, if any beat a plain step. It
    /// takes the step's other sequences to be like this one.
    pub fn choose(&mut self, id: RequestId, text: &[u32], sequences: usize, most: usize) -> Option<(usize, usize)> {
        let (row_cost, mut best) = (self.costs(sequences).row_cost(), (1.0, None));
        for (index, (drafter, cost)) in self.drafters.iter_mut().enumerate() {
            let forecast = drafter.forecast(id, text);
            cost.relax();
            let Some(row_cost) = row_cost else { continue };
            let (mut chance, mut tokens) = (1.0, 1.0);
            for (length, next) in (1..=most).zip(forecast) {
                chance *= next;
                tokens += chance;
                let speed = tokens / (1.0 + length as f64 * row_cost + passes(&**drafter, length) * cost.value());
                if speed > best.0 {
                    best = (speed, Some((index, length)));
                }
            }
        }
        best.1
    }

    /// Has each job drafted by the drafter that was chosen for it.
    pub fn draft(&mut self, engine: &mut Engine, mut jobs: Vec<(usize, Job<'_>)>, sequences: usize) -> Result<()> {
        let plain_seconds = self.costs(sequences).plain_seconds();
        for (index, (drafter, cost)) in self.drafters.iter_mut().enumerate() {
            let mut own: Vec<Job> = jobs.extract_if(.., |(chosen, _)| *chosen == index).map(|(_, job)| job).collect();
            let started = Instant::now();
            drafter.draft(engine, &mut own)?;
            let longest = own.iter().map(|job| job.drawer.text().len() - job.sequence.tokens().len() - 1).max();
            if let Some((length, plain)) = longest.filter(|&length| length > 0).zip(plain_seconds) {
                cost.measure(started.elapsed().as_secs_f64() / plain / passes(&**drafter, length));
            }
        }
        Ok(())
    }

    /// See [`Drafter::block`].
    pub fn block(&self, drafter: usize) -> Option<usize> {
        self.drafters[drafter].0.block()
    }

    pub fn observe(&mut self, drafter: usize, drafted: usize, accepted: usize) {
        self.drafters[drafter].0.observe(drafted, accepted);
    }

    pub fn forget(&mut self, id: RequestId) {
        self.drafters.iter_mut().for_each(|(drafter, _)| drafter.forget(id));
    }

    /// The costs of steps that decode this many sequences.
    pub fn costs(&mut self, sequences: usize) -> &mut StepCosts {
        self.costs.resize_with(self.costs.len().max(sequences + 1), StepCosts::default);
        &mut self.costs[sequences]
    }
}

#[cfg(test)]
mod tests;
