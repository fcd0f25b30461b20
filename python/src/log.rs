//! Passes the engine's log to Python's `logging`.
//!
//! The engine's threads never take the GIL, which a thread that waits for them may hold. They leave their lines here, and
//! the next call from Python takes them along.

use std::fmt;

use parking_lot::Mutex;
use pyo3::prelude::*;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;

/// Lines beyond this many are dropped while no call is made.
const MAX_WAITING_LINES: usize = 1024;

static WAITING_LINES: Mutex<Vec<(Level, String)>> = Mutex::new(Vec::new());

struct Collector;

impl<S: Subscriber> Layer<S> for Collector {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut fields = Vec::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            fields.push(if field.name() == "message" { format!("{value:?}") } else { format!("{field}={value:?}") });
        });
        let mut lines = WAITING_LINES.lock();
        if lines.len() < MAX_WAITING_LINES {
            lines.push((*event.metadata().level(), fields.join(" ")));
        }
    }
}

/// Starts to collect lines, unless that has begun.
pub fn start() {
    let ours = Targets::new().with_target("tensorweld", Level::INFO);
    let _ = tracing_subscriber::registry().with(Collector).with(ours).try_init();
}

/// Gives the lines that are waiting to the logger `tensorweld`.
pub fn forward(py: Python<'_>) -> PyResult<()> {
    let lines = std::mem::take(&mut *WAITING_LINES.lock());
    for (level, line) in lines {
        let method = match level {
            Level::ERROR => "error",
            Level::WARN => "warning",
            _ => "info",
        };
        py.import("logging")?.call_method1("getLogger", ("tensorweld",))?.call_method1(method, (line,))?;
    }
    Ok(())
}
