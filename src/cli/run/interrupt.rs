//! Ctrl-C stops the reply that is being generated. At any other time, or a second time, it ends the program.

use std::sync::Arc;
use std::{fmt, process};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tensorweld::Canceller;

use crate::cli::exit::INTERRUPTED;

/// The user stopped the only reply.
#[derive(Debug)]
pub struct Interrupted;

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}

pub struct Interrupt {
    /// The canceller of the reply that is under way, unless somebody has already asked to stop it.
    running: Arc<Mutex<Option<Canceller>>>,
}

impl Interrupt {
    pub fn install() -> Result<Self> {
        let running = Arc::new(Mutex::new(None::<Canceller>));
        let shared = running.clone();
        let handler = move || match shared.lock().take() {
            Some(canceller) => canceller.cancel(),
            None => process::exit(INTERRUPTED.into()),
        };
        ctrlc::set_handler(handler).context("cannot handle Ctrl-C")?;
        Ok(Self { running })
    }

    /// Runs `work`, during which Ctrl-C only cancels.
    pub fn during<T>(&self, canceller: Canceller, work: impl FnOnce() -> T) -> T {
        *self.running.lock() = Some(canceller);
        let result = work();
        *self.running.lock() = None;
        result
    }
}
