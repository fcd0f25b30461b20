//! Bounds the memory that requests take in the server: their bodies, what is parsed from them, and their replies until
//! the client has read them. The model has a budget of its own.
//!
//! Large requests may take only a part of it, so small ones find room whatever else arrives.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use axum::http::StatusCode;

use crate::api_error::{ApiError, Result};

/// The most memory of a light request, such as a question without tools or images.
const MAX_LIGHT_BYTES: usize = 128 << 10;
/// The most memory of an ordinary request. An agent's turn with 250,000 tokens of history takes about 6 MiB.
const MAX_ORDINARY_BYTES: usize = 8 << 20;

/// How much a request asks of the server. Requests compete only with those of their own size class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SizeClass {
    Light,
    Ordinary,
    Heavy,
}

impl SizeClass {
    pub fn of_bytes(bytes: usize) -> Self {
        match bytes {
            0..=MAX_LIGHT_BYTES => Self::Light,
            _ if bytes <= MAX_ORDINARY_BYTES => Self::Ordinary,
            _ => Self::Heavy,
        }
    }
}

/// The memory that all requests together may take, in bytes.
pub struct Budget {
    total: usize,
    used: AtomicUsize,
}

impl Budget {
    pub fn new(total: usize) -> Arc<Self> {
        Arc::new(Self { total, used: AtomicUsize::new(0) })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// The most bytes that one request can have.
    pub fn largest(&self) -> usize {
        self.ceiling(SizeClass::Heavy)
    }

    /// How full a request of this size class may make the budget.
    fn ceiling(&self, size_class: SizeClass) -> usize {
        match size_class {
            SizeClass::Light => self.total,
            SizeClass::Ordinary => self.total / 8 * 7,
            SizeClass::Heavy => self.total / 4 * 3,
        }
    }
}

/// One request's share of the budget, which goes back when this is dropped.
pub struct Account {
    budget: Arc<Budget>,
    bytes: AtomicUsize,
}

impl Account {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self { budget: budget.clone(), bytes: AtomicUsize::new(0) }
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub fn size_class(&self) -> SizeClass {
        SizeClass::of_bytes(self.bytes())
    }

    /// Takes more memory for `purpose`. It fails with 413 if the request could never have it, and with 429 if others
    /// are in its way.
    pub fn take(&self, bytes: usize, purpose: &str) -> Result<()> {
        self.take_within(self.budget.ceiling(SizeClass::of_bytes(self.bytes().saturating_add(bytes))), bytes, purpose)
    }

    /// Takes more memory for a reply that is under way. It may fill more of the budget than [`Account::take`], so that
    /// new requests do not end it.
    pub fn grow(&self, bytes: usize, purpose: &str) -> Result<()> {
        self.take_within(self.budget.total / 16 * 15, bytes, purpose)
    }

    fn take_within(&self, ceiling: usize, bytes: usize, purpose: &str) -> Result<()> {
        let largest = self.budget.largest();
        if self.bytes().saturating_add(bytes) > largest {
            let message = format!(
                "with {purpose}, the request needs more than the {largest} bytes of memory that --request-memory \
                 leaves for one"
            );
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        let within = |used: usize| used.checked_add(bytes).filter(|&used| used <= ceiling);
        if self.budget.used.fetch_update(Relaxed, Relaxed, within).is_err() {
            return Err(ApiError::busy(format!("other requests leave no memory for {purpose}; try again shortly")));
        }
        self.bytes.fetch_add(bytes, Relaxed);
        Ok(())
    }

    /// Records memory that is already in use, whether or not the budget has room for it.
    pub fn overdraw(&self, bytes: usize) {
        self.bytes.fetch_add(bytes, Relaxed);
        self.budget.used.fetch_add(bytes, Relaxed);
    }

    pub fn give_back(&self, bytes: usize) {
        self.bytes.fetch_sub(bytes, Relaxed);
        self.budget.used.fetch_sub(bytes, Relaxed);
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.give_back(self.bytes());
    }
}
