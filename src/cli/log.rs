//! Writes to stderr. A server must go on when nobody reads that, so there lines pass through a queue that drops what
//! does not fit.

#![cfg_attr(not(feature = "server"), allow(dead_code, reason = "only the server uses the queue"))]

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// Lines are dropped while this much waits to be written.
const MAX_QUEUED_BYTES: usize = 1 << 20;
/// How long the last lines may hold up the exit.
const FLUSH_TIME: Duration = Duration::from_secs(1);

static IS_QUEUED: AtomicBool = AtomicBool::new(false);
static QUEUE: Mutex<Queue> = Mutex::new(Queue { bytes: Vec::new(), dropped: 0, is_writing: false });
static CHANGED: Condvar = Condvar::new();

struct Queue {
    bytes: Vec<u8>,
    /// The lines that came after those bytes, and did not fit.
    dropped: usize,
    is_writing: bool,
}

/// Stderr, or the queue in front of it. Each write must be whole lines.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        if !IS_QUEUED.load(Ordering::Relaxed) {
            return io::stderr().write(lines);
        }
        let mut queue = QUEUE.lock();
        if queue.bytes.len() < MAX_QUEUED_BYTES {
            queue.bytes.extend_from_slice(lines);
        } else {
            queue.dropped += 1;
        }
        CHANGED.notify_all();
        Ok(lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        CHANGED.wait_while_for(&mut QUEUE.lock(), |queue| queue.is_writing || !queue.bytes.is_empty(), FLUSH_TIME);
        Ok(())
    }
}

/// From now on, no thread that logs or panics waits for stderr's reader.
pub fn never_block() -> io::Result<()> {
    std::thread::Builder::new().name("tensorweld-log".into()).spawn(write_queued)?;
    IS_QUEUED.store(true, Ordering::Relaxed);
    std::panic::set_hook(Box::new(|panic| {
        let trace = std::backtrace::Backtrace::capture();
        let _ = Stderr.write_all(format!("{panic}\n{trace}\n").as_bytes()).and_then(|()| Stderr.flush());
    }));
    Ok(())
}

fn write_queued() {
    let mut queue = QUEUE.lock();
    loop {
        CHANGED.wait_while(&mut queue, |queue| queue.bytes.is_empty());
        let mut bytes = std::mem::take(&mut queue.bytes);
        if let dropped @ 1.. = std::mem::take(&mut queue.dropped) {
            bytes.extend(format!("{dropped} lines of the log were dropped, as stderr was not being read\n").bytes());
        }
        queue.is_writing = true;
        // There is nowhere to report a failure to write to stderr.
        let _ = parking_lot::MutexGuard::unlocked(&mut queue, || io::stderr().write_all(&bytes));
        queue.is_writing = false;
        CHANGED.notify_all();
    }
}
