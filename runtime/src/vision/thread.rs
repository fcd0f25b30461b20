//! The thread that encodes images, one at a time and in the order in which they were asked for.
//!
//! A large image takes seconds to decode and can take minutes in the tower, and the model's forward passes go on
//! meanwhile.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};

use parking_lot::{Condvar, Mutex};
use tensorweld_images::Image;

use super::chunks::Pacer;
use crate::{Error, Result};

/// An image's embeddings, once they are ready.
type Outcome = Mutex<Option<Result<Vec<f32>>>>;
type Job = (Image, Weak<Outcome>);

/// An image that has been asked for. If this is dropped, the image is skipped, or left after the present chunk.
#[derive(Clone, Default)]
pub(crate) struct PendingEmbeddings(Arc<Outcome>);

impl PendingEmbeddings {
    /// Takes the image's embeddings, if they are ready.
    pub fn take(&self) -> Option<Result<Vec<f32>>> {
        self.0.lock().take()
    }
}

/// What the encoder's thread shares with the model's.
#[derive(Default)]
struct Shared {
    /// The number of images that are queued or under way.
    backlog: Mutex<usize>,
    backlog_shrunk: Condvar,
    /// See [`Pacer::decode_share`].
    decode_share: Mutex<f64>,
}

/// The pacer of the image that is under way.
struct JobPacer<'a> {
    outcome: &'a Weak<Outcome>,
    shared: &'a Shared,
}

impl Pacer for JobPacer<'_> {
    fn is_wanted(&self) -> bool {
        self.outcome.strong_count() > 0
    }

    fn decode_share(&self) -> f64 {
        *self.shared.decode_share.lock()
    }
}

/// The handle on the encoder's thread and its queue.
pub(super) struct EncoderThread {
    shared: Arc<Shared>,
    /// `None` only while it is dropped.
    thread: Option<(mpsc::Sender<Job>, JoinHandle<()>)>,
}

impl EncoderThread {
    pub fn start(mut encode: impl FnMut(&Image, &dyn Pacer) -> Result<Vec<f32>> + Send + 'static) -> Result<Self> {
        let (sender, jobs) = mpsc::channel::<Job>();
        let shared = Arc::new(Shared::default());
        let own = shared.clone();
        let work = move || {
            for (image, outcome) in jobs {
                let pacer = JobPacer { outcome: &outcome, shared: &own };
                let embeddings = pacer.is_wanted().then(|| {
                    catch_unwind(AssertUnwindSafe(|| encode(&image, &pacer)))
                        .unwrap_or_else(|_| Err(Error::thread_failed()))
                });
                // Whoever has seen the outcome finds the image gone from the backlog.
                let mut count = own.backlog.lock();
                if let Some(outcome) = outcome.upgrade() {
                    *outcome.lock() = embeddings;
                }
                *count -= 1;
                own.backlog_shrunk.notify_all();
            }
        };
        let thread = thread::Builder::new().name("tensorweld-images".into()).stack_size(16 << 20).spawn(work);
        let thread =
            thread.map_err(|why| Error::Resources(format!("cannot start the vision tower's thread: {why}")))?;
        Ok(Self { shared, thread: Some((sender, thread)) })
    }

    pub fn submit(&self, image: Image) -> PendingEmbeddings {
        let pending = PendingEmbeddings::default();
        let (sender, _) = self.thread.as_ref().expect("it is not being dropped");
        *self.shared.backlog.lock() += 1;
        sender.send((image, Arc::downgrade(&pending.0))).expect("the thread outlasts its sender");
        pending
    }

    pub fn set_decode_share(&self, share: f64) {
        *self.shared.decode_share.lock() = share;
    }

    /// Blocks until every image that was submitted has its outcome.
    pub fn wait(&self) {
        self.shared.backlog_shrunk.wait_while(&mut self.shared.backlog.lock(), |count| *count > 0);
    }
}

impl Drop for EncoderThread {
    /// A chunk cannot be interrupted, so a thread that is busy is left to end by itself.
    fn drop(&mut self) {
        let is_idle = *self.shared.backlog.lock() == 0;
        if let Some((sender, thread)) = self.thread.take().filter(|_| is_idle) {
            drop(sender);
            // It catches its panics.
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runner::tests::path;

    #[test]
    fn an_image_that_nobody_waits_for_is_skipped_and_a_busy_thread_holds_up_no_drop() {
        let image = Image::open(path("../images/files/grey.png")).unwrap();
        let (began, beginnings) = mpsc::channel();
        let (release, released) = mpsc::channel::<()>();
        let encode = move |_: &Image, _: &dyn Pacer| {
            began.send(()).unwrap();
            released.recv().unwrap();
            Ok(vec![1.0])
        };
        let thread = EncoderThread::start(encode).unwrap();
        let first = thread.submit(image.clone());
        beginnings.recv().unwrap();
        drop(thread.submit(image));
        assert!(first.take().is_none());

        drop(thread);
        release.send(()).unwrap();
        assert_eq!(beginnings.iter().count(), 0);
        assert_eq!(first.take().unwrap().unwrap(), [1.0]);
    }
}
