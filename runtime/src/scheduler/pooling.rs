//! Requests for embeddings and relevance scores: packs their inputs into forward passes, and pools each input's rows.
//!
//! Requests take turns to add an input to a forward pass, so a large one keeps nobody waiting. An encoder's input lies in
//! one pass. A decoder's is prefilled in chunks, and the inputs of a request compute their common prefix only once.

use std::collections::VecDeque;

use tensorweld_models::Pooling;
use tensorweld_text::Framed;

use super::task::MIN_SNAPSHOT_GAIN;
use super::{PoolingRequest, Readout, Update};
use crate::kv_cache::{CacheScope, PrefixCache, Sequence, common_prefix_len};
use crate::request::RequestId;
use crate::runner::{LogitsFor, ModelRunner, SequenceInput};
use crate::{Error, Finish, Result};

/// The requests that have not ended, and their inputs that have begun.
#[derive(Default)]
pub(super) struct PoolingQueue {
    /// The one whose turn it is comes first.
    jobs: VecDeque<Job>,
    /// What a forward pass had no room to finish. There is at most one between passes.
    running: Vec<Running>,
}

/// A request with its progress.
struct Job {
    id: RequestId,
    request: PoolingRequest,
    prefix: Prefix,
    /// The number of inputs that have begun.
    begun: usize,
    /// The number of inputs that have their result.
    ended: usize,
    /// Each input's result. For a mean, it is the sum so far until the input ends.
    rows: Vec<Vec<f32>>,
}

/// The tokens that all inputs of a request begin with.
enum Prefix {
    None,
    /// It has this many tokens, and has not begun.
    Due(usize),
    Running,
    Computed(Sequence),
}

/// An input or a prefix that has begun.
struct Running {
    job: RequestId,
    /// The input's index, or `None` for the prefix.
    input: Option<usize>,
    tokens: Vec<u32>,
    pooling: Pooling,
    sequence: Sequence,
    /// The number of its tokens in the present forward pass.
    chunk: usize,
}

impl Running {
    fn uncomputed(&self) -> usize {
        self.tokens.len() - self.sequence.tokens().len()
    }

    /// Its part in the present forward pass.
    fn as_input(&mut self) -> SequenceInput<'_> {
        let logits = match (self.input, self.pooling) {
            (Some(_), Pooling::Mean) => LogitsFor::All,
            (Some(_), _) if self.chunk == self.uncomputed() => LogitsFor::Last,
            _ => LogitsFor::None,
        };
        let tokens = &self.tokens[self.sequence.tokens().len()..][..self.chunk];
        SequenceInput { sequence: &mut self.sequence, tokens, logits }
    }
}

/// What is left of a forward pass while it is being filled.
struct Room {
    tokens: usize,
    rows: usize,
}

impl Room {
    /// The most tokens that one more input may have.
    fn for_input(&self, pooling: Pooling) -> usize {
        if pooling == Pooling::Mean || self.rows == 0 { self.tokens.min(self.rows) } else { self.tokens }
    }

    /// Gives a running input as many tokens as there is room for.
    fn grant(&mut self, running: &mut Running) {
        running.chunk = running.uncomputed().min(self.for_input(running.pooling));
        self.tokens -= running.chunk;
        self.rows -= running.as_input().logit_rows();
    }
}

impl PoolingQueue {
    /// The number of requests.
    pub fn len(&self) -> usize {
        self.jobs.len()
    }

    /// Queues a request, and returns its first update.
    pub fn submit(&mut self, id: RequestId, request: PoolingRequest, runner: &ModelRunner) -> Update {
        let inputs = &request.inputs;
        let is_shareable = inputs.len() > 1 && request.pooling == Pooling::Last && !runner.is_bidirectional;
        // The last token of each input is always computed, for its row.
        let common = |input: &Framed| common_prefix_len(&inputs[0].tokens, &input.tokens[..input.tokens.len() - 1]);
        let shared =
            inputs.iter().filter(|_| is_shareable).map(common).min().filter(|&shared| shared >= MIN_SNAPSHOT_GAIN);
        let cached = shared.map_or(0, |shared| shared * (inputs.len() - 1));
        let started = Update::Started { cached, length: request.tokens() };
        let prefix = shared.map_or(Prefix::None, Prefix::Due);
        self.jobs.push_back(Job { id, prefix, begun: 0, ended: 0, rows: vec![Vec::new(); inputs.len()], request });
        started
    }

    /// Ends a request, if it is here, and frees its sequences.
    pub fn end(&mut self, id: RequestId, outcome: Result<Finish>, runner: &mut ModelRunner, updates: &mut Updates) {
        let Some(job) = self.index_of(id).and_then(|index| self.jobs.remove(index)) else { return };
        for running in self.running.extract_if(.., |running| running.job == id) {
            runner.free(running.sequence);
        }
        if let Prefix::Computed(sequence) = job.prefix {
            runner.free(sequence);
        }
        if let Ok(Finish::Stop) = outcome {
            updates.push((id, Update::Pooled(job.rows)));
        }
        updates.push((id, outcome.map_or_else(Update::Failed, |finish| Update::Finished(finish, None))));
    }

    /// Fills a forward pass of at most `budget` tokens, unless one input of an encoder has more, and returns how many it
    /// has. If not even one input has room for its state, it returns why, with the request that has waited longest.
    pub fn schedule(
        &mut self,
        budget: usize,
        runner: &mut ModelRunner,
        prefix_cache: &mut PrefixCache,
    ) -> std::result::Result<usize, (RequestId, Error)> {
        let budget = budget.min(runner.max_batch_tokens());
        let mut room = Room { tokens: budget, rows: runner.max_logit_rows() };
        self.running.iter_mut().for_each(|running| room.grant(running));

        let mut passed_over = 0;
        while passed_over < self.jobs.len() {
            let job = &mut self.jobs[0];
            let Some(length) = job.next_length() else {
                self.jobs.rotate_left(1);
                passed_over += 1;
                continue;
            };
            let needed = if runner.is_bidirectional { length } else { 1 };
            if self.running.is_empty() {
                room.tokens = room.tokens.max(needed);
            }
            // It keeps its turn, so shorter inputs of other requests cannot starve it.
            if room.for_input(job.request.pooling) < needed {
                break;
            }
            match job.begin(length, runner, prefix_cache) {
                Ok(mut running) => {
                    room.grant(&mut running);
                    self.running.push(running);
                }
                Err(error) if self.running.is_empty() && !self.drop_other_prefixes(runner) => {
                    return Err((self.jobs[0].id, error));
                }
                Err(_) if self.running.is_empty() => continue,
                Err(_) => break,
            }
            self.jobs.rotate_left(1);
            passed_over = 0;
        }
        Ok(self.running.iter().map(|running| running.chunk).sum())
    }

    /// Runs the forward pass that was [scheduled](Self::schedule), and ends the requests that it completes or fails.
    pub fn run(&mut self, runner: &mut ModelRunner, updates: &mut Updates) {
        if let Err(error) = self.forward(runner) {
            for id in Vec::from_iter(self.running.iter().map(|running| running.job)) {
                self.end(id, Err(error.duplicate()), runner, updates);
            }
        }
        for Running { job, input, sequence, .. } in self.running.extract_if(.., |running| running.uncomputed() == 0) {
            let job = self.jobs.iter_mut().find(|other| other.id == job).expect("a running input has its request");
            match input {
                Some(_) => {
                    job.ended += 1;
                    runner.free(sequence);
                }
                None => job.prefix = Prefix::Computed(sequence),
            }
        }
        while let Some(job) = self.jobs.iter().find(|job| job.ended == job.rows.len()) {
            let outcome = match job.rows.iter().position(|row| !row.iter().all(|x| x.is_finite())) {
                Some(index) => Err(Error::Input { index, cause: Error::bad_pooled_row().into() }),
                None => Ok(Finish::Stop),
            };
            self.end(job.id, outcome, runner, updates);
        }
    }

    fn forward(&mut self, runner: &mut ModelRunner) -> Result<()> {
        let mut inputs = Vec::from_iter(self.running.iter_mut().map(Running::as_input));
        let row_counts = Vec::from_iter(inputs.iter().map(SequenceInput::logit_rows));
        if inputs.is_empty() {
            return Ok(());
        }
        runner.submit(&mut inputs)?;
        if row_counts.iter().all(|&count| count == 0) {
            return runner.finish();
        }
        let width = runner.output_width;
        let mut rows = runner.logits()?.chunks(width);
        for (running, count) in self.running.iter().zip(row_counts) {
            let index = self.index_of(running.job).expect("a running input has its request");
            let Job { request, rows: results, .. } = &mut self.jobs[index];
            let Some(result) = running.input.map(|input| &mut results[input]) else { continue };
            rows.by_ref().take(count).for_each(|row| request.readout.add(row, result));
            if running.pooling == Pooling::Mean && running.uncomputed() == 0 {
                result.iter_mut().for_each(|sum| *sum /= running.tokens.len() as f32);
            }
        }
        Ok(())
    }

    /// Frees the computed prefixes of all requests but the first, whose further inputs then share nothing. Returns whether
    /// there were any.
    fn drop_other_prefixes(&mut self, runner: &mut ModelRunner) -> bool {
        let mut has_freed = false;
        for job in self.jobs.iter_mut().skip(1) {
            if let Prefix::Computed(sequence) = &mut job.prefix {
                let sequence = std::mem::take(sequence);
                job.prefix = Prefix::None;
                runner.free(sequence);
                has_freed = true;
            }
        }
        has_freed
    }

    fn index_of(&self, id: RequestId) -> Option<usize> {
        self.jobs.iter().position(|job| job.id == id)
    }
}

type Updates = Vec<(RequestId, Update)>;

impl Job {
    /// The number of tokens in the prefix or the input that may begin next, if any may.
    fn next_length(&self) -> Option<usize> {
        match self.prefix {
            Prefix::Due(length) => Some(length),
            Prefix::Running => None,
            Prefix::None | Prefix::Computed(_) => self.request.inputs.get(self.begun).map(|input| input.tokens.len()),
        }
    }

    /// Begins that prefix or input, with room for the state of its `length` tokens.
    fn begin(&mut self, length: usize, runner: &mut ModelRunner, prefix_cache: &mut PrefixCache) -> Result<Running> {
        let mut sequence = match &self.prefix {
            Prefix::Computed(prefix) => prefix_cache.fork(runner, prefix, length)?,
            _ => {
                runner.prepare_or_free(Sequence::default(), |runner, new| prefix_cache.reserve(runner, new, length))?
            }
        };
        let pooling = self.request.pooling;
        let Framed { tokens, second_type_start } = &self.request.inputs[self.begun];
        sequence.scope = CacheScope::Uncached;
        sequence.adapter = self.request.adapter;
        sequence.second_type_start = *second_type_start;
        sequence.outputs_first_token = pooling == Pooling::First;
        let input = if let Prefix::Due(_) = self.prefix {
            self.prefix = Prefix::Running;
            None
        } else {
            self.begun += 1;
            Some(self.begun - 1)
        };
        Ok(Running { job: self.id, input, tokens: tokens[..length].to_vec(), pooling, sequence, chunk: 0 })
    }
}

impl Readout {
    /// Adds what it reads of a row to `sums`, which is empty at first. Rows are added in the order of their tokens.
    fn add(&self, row: &[f32], sums: &mut Vec<f32>) {
        let values = match *self {
            Self::Leading(count) => &row[..count],
            Self::Difference([yes, no]) => &[row[yes as usize] - row[no as usize]],
        };
        sums.resize(values.len(), 0.0);
        sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
    }
}
