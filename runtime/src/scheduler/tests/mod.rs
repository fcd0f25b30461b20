mod caching;
mod exactness;
mod microbatches;
mod queueing;
mod sharing;

use std::collections::BTreeMap;

pub(crate) use self::queueing::{Switches, with_queue};
use super::*;
use crate::kv_cache::{CacheScope, PrefixCache, Sequence};
use crate::request::RequestId;
use crate::runner::ModelRunner;
pub(crate) use crate::runner::tests::{
    DENSE, OTHERS, PUBLISHED, RECURRENT, SPARSE, load, load_with, on_cpu, path, random_tokens, with_dflash,
};
use crate::sampling::SamplerState;
use crate::speculative::Speculator;
use crate::vision::PromptImages;
use crate::{Finish, Group, Result, Sampling};

pub(crate) const POLICY: Policy = Policy {
    parallel: 4,
    decode_share: 0.25,
    prefers_whole_batches: false,
    min_to_run_ahead: 1,
    tunes_microbatches: false,
};

/// All that became of one request.
#[derive(Debug, Default)]
pub(crate) struct Outcome {
    pub cached: usize,
    pub tokens: Vec<u32>,
    /// The reply's log-probabilities, after the prompt's if that is scored.
    pub log_probabilities: Vec<f32>,
    /// The number of forward passes that prefilled some of its prompt, but not the end.
    pub chunks: usize,
    pub drafted: usize,
    pub accepted: usize,
    pub finish: Option<Finish>,
}

pub(crate) type Outcomes = BTreeMap<RequestId, Outcome>;

pub(crate) fn request(seed: u64, prompt: &[u32], sampling: Sampling, max_tokens: usize) -> Request {
    Request {
        sampler: SamplerState::new(sampling, seed, prompt.to_vec()).unwrap(),
        images: PromptImages::default(),
        parser: None,
        boundaries: [0, prompt.len().saturating_sub(5)],
        group: Group::default(),
        scope: CacheScope::Unsalted,
        adapter: 0,
        max_tokens,
        end_tokens: Vec::new(),
        wants_drafts: true,
        top_logprobs: Some(0),
        scores_prompt: false,
    }
}

impl Scheduler {
    fn plain(runner: ModelRunner, policy: Policy) -> Self {
        Self::new(runner, Speculator::default(), PrefixCache::default(), policy)
    }

    fn iterate_into(&mut self, outcomes: &mut Outcomes) {
        self.runner.wait_for_images();
        self.run_iteration();
        for (id, update) in self.updates.drain(..) {
            let outcome = outcomes.entry(id).or_default();
            assert!(outcome.finish.is_none(), "{id:?} has news after its end");
            match update {
                Update::Started { cached, .. } => outcome.cached = cached,
                Update::Prefilled { .. } => outcome.chunks += 1,
                Update::Drafted { drafted, accepted } => {
                    outcome.drafted += drafted;
                    outcome.accepted += accepted;
                }
                Update::PromptScore(score) => outcome.log_probabilities.push(score.log_probability),
                Update::Token { token, score, .. } => {
                    outcome.tokens.push(token);
                    outcome.log_probabilities.extend(score.map(|score| score.log_probability));
                }
                Update::Finished(finish, _) => outcome.finish = Some(finish),
                Update::Pooled(_) => unreachable!("a reply pools nothing"),
                Update::Failed(error) => panic!("{id:?} failed: {error}"),
            }
        }
    }

    fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty() && self.updates.is_empty()
    }

    /// Runs one request to its end.
    pub(crate) fn complete(&mut self, request: Request) -> Outcome {
        let id = RequestId(fastrand::u64(..));
        let mut outcomes = Outcomes::new();
        self.submit(id, request);
        while !self.is_idle() {
            self.iterate_into(&mut outcomes);
        }
        outcomes.remove(&id).unwrap()
    }
}

#[test]
fn a_waiting_request_can_be_cancelled() {
    let mut scheduler = Scheduler::plain(load(DENSE), Policy { parallel: 1, ..POLICY });
    let mut outcomes = Outcomes::new();
    let short = |id| request(id, &[1, 2], Sampling::default(), 3);
    for id in 0..3 {
        scheduler.submit(RequestId(id), short(id));
    }
    scheduler.cancel(RequestId(1));
    while !scheduler.is_idle() {
        scheduler.iterate_into(&mut outcomes);
    }
    let ends: Vec<_> = outcomes.values().map(|outcome| (outcome.tokens.len(), outcome.finish.unwrap())).collect();
    assert_eq!(ends, [(3, Finish::Length), (0, Finish::Cancelled), (3, Finish::Length)]);
}

#[test]
fn a_long_prompt_holds_up_neither_a_reply_nor_a_short_prompt() {
    let mut runner = load(DENSE);
    let mut outcomes = Outcomes::new();
    runner.limit_batch(32);
    let mut scheduler = Scheduler::plain(runner, POLICY);
    for (id, length) in [(0, 1), (1, 2000), (2, 20)] {
        scheduler.submit(RequestId(id), request(id, &random_tokens(id, length), Sampling::default(), 40));
    }
    while outcomes.get(&RequestId(1)).is_none_or(|long| long.tokens.is_empty()) {
        scheduler.iterate_into(&mut outcomes);
    }
    assert!([0, 2].iter().all(|&id| outcomes[&RequestId(id)].finish == Some(Finish::Length)));
}

#[test]
fn a_failure_while_running_ahead_ends_the_running_requests_and_leaves_nothing_behind() {
    let (runner, switches) = with_queue(load(RECURRENT));
    let mut scheduler = Scheduler::plain(runner, POLICY);
    let ask = |id| request(id, &random_tokens(id, 40), Sampling::default(), 10);
    let mut outcomes = Outcomes::new();
    for id in 0..3 {
        scheduler.submit(RequestId(id), ask(id));
    }
    while scheduler.in_flight.is_none() {
        scheduler.iterate_into(&mut outcomes);
    }
    switches.fails_once.store(true, std::sync::atomic::Ordering::Relaxed);
    scheduler.run_iteration();
    let failures = scheduler.updates.drain(..).filter(|(_, update)| matches!(update, Update::Failed(_))).count();
    assert_eq!((failures, scheduler.runner.in_use().pages), (3, 0));

    let want = Scheduler::plain(load(RECURRENT), POLICY).complete(ask(0));
    assert_eq!(scheduler.complete(ask(0)).log_probabilities, want.log_probabilities);
}
