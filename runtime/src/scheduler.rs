//! Decides what each step holds: which requests run, how much of a prompt is read, and how far replies are drafted.
//!
//! None of that changes a token. A row's logits depend only on its own text, and its draw on the seed and that text.

mod admission;
mod pace;
mod round;
mod verdict;

use std::collections::VecDeque;

use pace::Pace;
use tensorweld_text::{Part, ReplyParser};

use crate::drafting::Drafting;
use crate::engine::{Engine, Sequence};
use crate::pictures::Pictures;
use crate::prefix::{Lineage, PrefixCache, Scope};
use crate::sampling::Drawer;
use crate::{Error, Finish, Group, Result, Score};

/// No two requests to one scheduler share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RequestId(pub u64);

/// A text to continue.
pub(crate) struct Request {
    /// It holds the prompt, which leaves room in the context, and then the reply.
    pub drawer: Drawer,
    /// Those of the prompt.
    pub pictures: Pictures,
    /// Without one, tokens mean nothing and none ends the reply.
    pub reader: Option<Box<ReplyParser>>,
    /// Where later prompts may part from this one: after its instructions, and after its last message.
    pub boundaries: [usize; 2],
    pub group: Group,
    pub scope: Scope,
    pub max_tokens: usize,
    pub ignore_eos: bool,
    pub wants_drafts: bool,
    /// With this many alternatives.
    pub scores: Option<usize>,
    pub scores_prompt: bool,
}

impl Request {
    /// Why the reply ends with this token, if it does.
    fn finish(&self, token: u32, context: usize) -> Option<Finish> {
        let is_over = |reader: &ReplyParser| reader.ending().is_some() || (!self.ignore_eos && reader.is_end(token));
        if self.reader.as_deref().is_some_and(is_over) {
            Some(Finish::Stop)
        } else if self.drawer.reply_length() == self.max_tokens {
            Some(Finish::Length)
        } else {
            (self.drawer.text().len() == context).then_some(Finish::Context)
        }
    }
}

/// News of a request. The last is `Finished` or `Failed`.
pub(crate) enum Update {
    /// It has left the queue, and this much of its prompt was cached.
    Started {
        cached: usize,
        length: usize,
    },
    /// This much of its prompt has been read, and there is more.
    Read {
        done: usize,
    },
    PromptScore(Score),
    Drafted {
        drafted: usize,
        accepted: usize,
    },
    Token {
        token: u32,
        score: Option<Score>,
        /// The text that it completes.
        parts: Vec<Part>,
    },
    Finished(Finish, Option<Box<ReplyParser>>),
    Failed(Error),
}

impl Update {
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Finished(..) | Self::Failed(_))
    }
}

/// How requests share the model.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Policy {
    /// The most that run at once.
    pub parallel: usize,
    /// The share of the time that replies get to themselves while a prompt is read.
    pub decode_share: f64,
    /// Whether long chunks are much quicker than short ones, as when experts share out their rows.
    pub prefers_whole_batches: bool,
}

/// A request that waits or runs.
struct Task {
    request: Request,
    /// Empty while it waits.
    sequence: Sequence,
    lineage: Lineage,
    /// The lengths at which its state is still to be cached, last first. Each says whether it ends instructions.
    snapshots: Vec<(usize, bool)>,
    has_started: bool,
    /// The tokens of its prompt that have their scores.
    scored: usize,
}

impl Task {
    fn text(&self) -> &[u32] {
        self.request.drawer.text()
    }

    /// The tokens of its prompt that still need scores.
    fn unscored(&self) -> usize {
        let prompt = self.text().len() - self.request.drawer.reply_length();
        if self.request.scores_prompt { prompt - 1 - self.scored } else { 0 }
    }

    fn unread(&self) -> usize {
        self.text().len() - self.sequence.tokens().len()
    }

    /// Those of its unread tokens that need not wait for an image.
    fn readable(&self) -> usize {
        self.unread().min(self.sequence.readable())
    }

    /// Whether the next step reads just its last token.
    fn is_decoding(&self) -> bool {
        self.unread() == 1 && self.readable() == 1
    }

    /// Whether it has not yet read all its images. One that waits has read none.
    fn has_images_ahead(&self) -> bool {
        self.request.pictures.all.last().is_some_and(|last| last.places.end > self.sequence.tokens().len())
    }
}

pub(crate) struct Scheduler {
    pub engine: Engine,
    pub cache: PrefixCache,
    drafting: Drafting,
    policy: Policy,
    pace: Pace,
    waiting: VecDeque<Task>,
    /// Oldest first.
    running: Vec<Task>,
    /// For the caller to take.
    pub updates: Vec<(RequestId, Update)>,
}

impl Scheduler {
    pub fn new(engine: Engine, drafting: Drafting, cache: PrefixCache, policy: Policy) -> Self {
        // Every running request must find a row and an output in each step.
        let policy = Policy { parallel: policy.parallel.min(engine.outputs()).min(engine.capacity.slots), ..policy };
        let (waiting, running, updates) = Default::default();
        Self { engine, cache, drafting, policy, pace: Pace::new(policy), waiting, running, updates }
    }

    pub fn parallel(&self) -> usize {
        self.policy.parallel
    }

    /// Tells the user why it runs fewer requests at once than were `wanted`.
    pub fn why_fewer_than(&self, wanted: usize) -> String {
        let parallel = self.parallel();
        let cause = if parallel == self.engine.capacity.slots {
            "the memory budget has room for no more sequences; lower --context or raise --memory-limit"
        } else {
            "a step has no more rows of logits, which --batch and the device limit"
        };
        format!("--parallel is lowered from {wanted} to {parallel}, as {cause}")
    }

    /// Whether every running request waits for an image, so that a step would do nothing.
    pub fn waits_for_images(&self) -> bool {
        !self.running.is_empty() && self.running.iter().all(|task| task.readable() == 0)
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn submit(&mut self, id: RequestId, request: Request) {
        let (lineage, sequence) = (Lineage { request: id, parent: None }, Sequence::default());
        let task = Task { request, sequence, lineage, snapshots: Vec::new(), has_started: false, scored: 0 };
        if task.request.max_tokens == 0 && task.unscored() == 0 && task.request.scope == Scope::Uncached {
            self.end(task, Ok(Finish::Length));
        } else {
            self.waiting.push_back(task);
        }
    }

    /// Ends a request, if it has not ended. What was read of it stays in the cache.
    pub fn cancel(&mut self, id: RequestId) {
        let is_it = |task: &Task| task.lineage.request == id;
        let running = self.running.iter().position(is_it).map(|at| self.running.remove(at));
        if let Some(task) = running.or_else(|| self.waiting.remove(self.waiting.iter().position(is_it)?)) {
            self.end(task, Ok(Finish::Cancelled));
        }
    }

    /// Admits requests, or else runs one step of the model.
    pub fn step(&mut self) {
        self.find_room();
        if self.admit() || self.look_ahead() || self.running.is_empty() || self.waits_for_images() {
            return;
        }
        if let Err(error) = self.round() {
            std::mem::take(&mut self.running).into_iter().for_each(|task| self.end(task, Err(error.repeated())));
        }
    }

    /// Has the images encoded that the next steps will read. True if one has failed, which ends only its own request.
    fn look_ahead(&mut self) -> bool {
        let batch = self.engine.batch();
        let mut tasks = self.running.iter_mut().enumerate();
        let failure = tasks.find_map(|(at, task)| Some((at, self.engine.look_ahead(&mut task.sequence, batch).err()?)));
        let Some((at, error)) = failure else { return false };
        let task = self.running.remove(at);
        self.end(task, Err(error));
        true
    }

    /// Moves what is cached to the disk, with the state of running requests, if there is a folder for that.
    pub fn save_cache(&mut self) {
        if self.cache.spill.is_some() {
            (0..self.running.len()).rev().for_each(|at| self.preempt(at));
            self.cache.clear(&mut self.engine);
        }
    }

    fn end(&mut self, task: Task, outcome: Result<Finish>) {
        self.drafting.forget(task.lineage.request);
        match outcome {
            Ok(_) => self.cache.insert(&mut self.engine, task.sequence, Some(task.lineage)),
            Err(_) => self.engine.close(task.sequence),
        }
        let last = outcome.map_or_else(Update::Failed, |finish| Update::Finished(finish, task.request.reader));
        self.updates.push((task.lineage.request, last));
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.save_cache();
        }
    }
}

#[cfg(test)]
pub(crate) mod tests;
