//! Ends the process, naming the seed, when a case takes too much memory or, in a long run, too much time.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{self, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{process, thread};

/// The most that the heap may hold. No fixture is a hundredth of this.
pub const MAX_BYTES: usize = 1 << 30;
/// The most that a case of a long run may take. A sound one takes a fraction of a second.
const MAX_TIME: Duration = Duration::from_secs(60);

static HELD: AtomicUsize = AtomicUsize::new(0);
static LATEST_SEED: AtomicU64 = AtomicU64::new(0);

struct Capped;

#[global_allocator]
static ALLOCATOR: Capped = Capped;

// SAFETY: every block comes from `System`, and goes back to it with the same layout.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Capped {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if HELD.fetch_add(layout.size(), Relaxed).saturating_add(layout.size()) > MAX_BYTES {
            HELD.fetch_sub(layout.size(), Relaxed);
            // A test's own output is captured in memory, which there may be none of.
            _ = writeln!(io::stderr(), "seed {}: no memory", LATEST_SEED.load(Relaxed));
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Watches one case until it is dropped.
pub struct Watch {
    _is_running: Sender<()>,
}

impl Watch {
    pub fn new(seed: u64, is_timed: bool) -> Self {
        LATEST_SEED.store(seed, Relaxed);
        let (sender, receiver) = mpsc::channel();
        if is_timed {
            thread::spawn(move || {
                if receiver.recv_timeout(MAX_TIME) == Err(RecvTimeoutError::Timeout) {
                    _ = writeln!(io::stderr(), "seed {seed}: no end");
                    process::exit(1);
                }
            });
        }
        Self { _is_running: sender }
    }
}
