//! Cuts a vision tower's forward pass into chunks, between which decoding has its share of the time.
//!
//! Every patch of an image sees every other, so a chunk is a run of fused steps over all of them, and not a run of
//! tokens.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// The time that a chunk should take. One step may take longer.
const CHUNK_TIME: Duration = Duration::from_millis(100);
/// How often a pause is checked for whether it is still needed.
const PAUSE_POLL: Duration = Duration::from_millis(5);

/// What the encoder is told between two chunks.
pub(super) trait Pacer {
    /// Whether any request still waits for the image.
    fn is_wanted(&self) -> bool;

    /// The share of the time that is to be left to decoding, which is 0 while no request decodes.
    fn decode_share(&self) -> f64;
}

/// Has `run` take all of `steps` in order. It stops with [`Error::Cancelled`] once the image is no longer wanted.
pub(super) fn run_in_chunks(
    steps: usize,
    pacer: &dyn Pacer,
    mut run: impl FnMut(Range<usize>) -> Result<()>,
) -> Result<()> {
    let mut chunk = 0..0;
    let mut last_time = Duration::ZERO;
    while chunk.end < steps {
        pause_after(last_time, pacer);
        if !pacer.is_wanted() {
            return Err(Error::Cancelled);
        }
        chunk = chunk.end..steps.min(chunk.end + next_length(chunk.len(), last_time));
        let started = Instant::now();
        run(chunk.clone())?;
        last_time = started.elapsed();
    }
    Ok(())
}

/// The steps of the chunk that follows one of `length` steps. Steps differ widely in cost, so it at most doubles.
fn next_length(length: usize, time: Duration) -> usize {
    let fitting = (length as f64 * CHUNK_TIME.div_duration_f64(time)) as usize;
    fitting.min(2 * length).max(1)
}

/// Leaves the device to decoding, until that has had its share beside a chunk that took `time`.
fn pause_after(time: Duration, pacer: &dyn Pacer) {
    let started = Instant::now();
    while pacer.is_wanted() {
        let share = pacer.decode_share();
        let owed_seconds = time.as_secs_f64() * share / (1.0 - share) - started.elapsed().as_secs_f64();
        if owed_seconds <= 0.0 {
            break;
        }
        std::thread::sleep(Duration::from_secs_f64(owed_seconds.min(PAUSE_POLL.as_secs_f64())));
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Wants the image until this many steps have run.
    struct Until {
        limit: usize,
        done: Cell<usize>,
    }

    impl Pacer for Until {
        fn is_wanted(&self) -> bool {
            self.done.get() < self.limit
        }

        fn decode_share(&self) -> f64 {
            0.25
        }
    }

    fn run_until(limit: usize) -> (Result<()>, usize) {
        let pacer = Until { limit, done: Cell::new(0) };
        let outcome = run_in_chunks(300, &pacer, |steps| {
            assert_eq!(pacer.done.replace(steps.end), steps.start);
            Ok(())
        });
        (outcome, pacer.done.get())
    }

    #[test]
    fn every_step_runs_once_unless_the_image_is_abandoned() {
        assert!(matches!(run_until(usize::MAX), (Ok(()), 300)));
        assert!(matches!(run_until(20), (Err(Error::Cancelled), 20..40)));
    }

    #[test]
    fn a_chunk_follows_the_speed_of_the_last_and_at_most_doubles() {
        let after = |length, milliseconds| next_length(length, Duration::from_millis(milliseconds));
        assert_eq!([after(0, 0), after(8, 0), after(8, 80), after(8, 400), after(1, 9000)], [1, 16, 10, 2, 1]);
    }
}
