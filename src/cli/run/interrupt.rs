//! Ctrl-C stops the reply that is being generated. At any other time, or a second time, it ends the program.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, process};

use anyhow::{Context, Result};

use crate::cli::INTERRUPTED;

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
    /// A reply is under way and nobody has asked to stop it.
    running: Arc<AtomicBool>,
}

impl Interrupt {
    pub fn install() -> Result<Self> {
        let running = Arc::new(AtomicBool::new(false));
        let shared = running.clone();
        let handler = move || {
            if !shared.swap(false, Ordering::Relaxed) {
                process::exit(INTERRUPTED.into());
            }
        };
        ctrlc::set_handler(handler).context("cannot handle Ctrl-C")?;
        Ok(Self { running })
    }

    /// Runs `work`, during which Ctrl-C only sets [`Self::is_requested`].
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        self.running.store(true, Ordering::Relaxed);
        let result = work();
        self.running.store(false, Ordering::Relaxed);
        result
    }

    pub fn is_requested(&self) -> bool {
        !self.running.load(Ordering::Relaxed)
    }
}
