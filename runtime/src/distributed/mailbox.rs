//! The messages that have reached a rank, and whether its job has ended.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tensorweld_codegen::{Error, Result};

/// What a message is for. Messages with the same sender and channel arrive in their order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Channel {
    /// The sender is alive.
    Heartbeat,
    /// The job has failed, for the reason that the message gives.
    Abort,
    /// Rank 0 has no more work for the others.
    Goodbye,
    /// Orders, commands and their replies.
    Control,
    /// The rows of a graph's message with this tag.
    Rows(usize),
}

impl Channel {
    const FIXED: [Self; 4] = [Self::Heartbeat, Self::Abort, Self::Goodbye, Self::Control];

    pub fn number(self) -> u64 {
        match self {
            Self::Rows(tag) => (tag as u64).saturating_add(Self::FIXED.len() as u64),
            _ => Self::FIXED.iter().take_while(|&&other| other != self).count() as u64,
        }
    }

    pub fn from_number(number: u64) -> Self {
        let index = number as usize;
        Self::FIXED.get(index).copied().unwrap_or_else(|| Self::Rows(index - Self::FIXED.len()))
    }
}

/// Why no more messages will come.
#[derive(Debug, Clone)]
pub(super) enum Ending {
    /// Rank 0 has said goodbye.
    Finished,
    /// The reason names the rank at fault.
    Failed(String),
}

/// Messages are delivered by any thread, and taken by those that wait for them.
#[derive(Default)]
pub(super) struct Mailbox {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    queues: HashMap<(usize, Channel), VecDeque<Vec<u8>>>,
    ending: Option<Ending>,
    /// What is to be called if the job fails.
    on_failure: Vec<Box<dyn FnOnce() + Send>>,
}

impl State {
    fn check_open(&self) -> Result<()> {
        match &self.ending {
            None => Ok(()),
            Some(Ending::Finished) => Err(Error::Lost("rank 0 has ended the job".to_owned())),
            Some(Ending::Failed(reason)) => Err(Error::Lost(reason.clone())),
        }
    }
}

impl Mailbox {
    pub fn deliver(&self, sender: usize, channel: Channel, bytes: Vec<u8>) {
        match channel {
            Channel::Heartbeat => {}
            Channel::Abort => self.end(Ending::Failed(String::from_utf8_lossy(&bytes).into_owned())),
            Channel::Goodbye => self.end(Ending::Finished),
            Channel::Control | Channel::Rows(_) => {
                self.state.lock().queues.entry((sender, channel)).or_default().push_back(bytes);
                self.changed.notify_all();
            }
        }
    }

    /// Takes the oldest message of a sender on a channel. If there is none, it waits for news, but no longer than
    /// `patience`, and looks once more.
    pub fn take(&self, sender: usize, channel: Channel, patience: Duration) -> Result<Option<Vec<u8>>> {
        let pop = |state: &mut State| {
            state.check_open().map(|()| state.queues.get_mut(&(sender, channel)).and_then(VecDeque::pop_front))
        };
        let mut state = self.state.lock();
        let message = pop(&mut state)?;
        if message.is_some() || patience.is_zero() {
            return Ok(message);
        }
        self.changed.wait_for(&mut state, patience);
        pop(&mut state)
    }

    /// Ends the job, unless it has already ended.
    pub fn end(&self, ending: Ending) {
        let mut state = self.state.lock();
        let has_failed = matches!(state.ending.get_or_insert(ending), Ending::Failed(_));
        let listeners = std::mem::take(&mut state.on_failure);
        drop(state);
        self.changed.notify_all();
        listeners.into_iter().filter(|_| has_failed).for_each(|listener| listener());
    }

    pub fn check_open(&self) -> Result<()> {
        self.state.lock().check_open()
    }

    pub fn ending(&self) -> Option<Ending> {
        self.state.lock().ending.clone()
    }

    pub fn wait_for_ending(&self) -> Ending {
        let mut state = self.state.lock();
        loop {
            match &state.ending {
                Some(ending) => return ending.clone(),
                None => self.changed.wait(&mut state),
            }
        }
    }

    /// Calls `listener` when the job fails, or at once if it has.
    pub fn on_failure(&self, listener: Box<dyn FnOnce() + Send>) {
        let mut state = self.state.lock();
        state.on_failure.push(listener);
        if let Some(ending) = state.ending.clone() {
            drop(state);
            self.end(ending);
        }
    }
}
