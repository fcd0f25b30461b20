//! The thread that reads and writes spill files, so that no forward pass waits for the disk.
//!
//! It does its jobs in order, so a read finds every file whose write was queued before it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::SystemTime;

use super::spill_format::Header;

/// The most state that waits to be written, and the most that one load reads ahead.
pub(super) const MAX_QUEUED_BYTES: u64 = 64 << 20;

enum Job {
    Write(Header, Vec<u8>),
    Read(Header, Sender<io::Result<Vec<u8>>>),
    Touch(String, SystemTime),
    Remove(String),
    /// Does nothing, so that the sender's end tells that all earlier jobs are done.
    Barrier(#[expect(dead_code, reason = "it is only dropped")] Sender<()>),
}

/// The outcome of a write.
struct Written {
    block: Header,
    bytes: u64,
    outcome: io::Result<()>,
}

/// The handle on the thread. Dropping it waits for all jobs.
pub(super) struct SpillIo {
    /// `None` only while it is dropped.
    thread: Option<(Sender<Job>, JoinHandle<()>)>,
    written: Receiver<Written>,
    queued_bytes: u64,
    /// The writes that have failed, for the caller to take.
    pub failures: Vec<(Header, io::Error)>,
}

impl SpillIo {
    pub fn start(folder: PathBuf) -> io::Result<Self> {
        let (sender, jobs) = channel::<Job>();
        let (report, written) = channel();
        let work = move || jobs.into_iter().for_each(|job| job.run(&folder, &report));
        let thread = thread::Builder::new().name("tensorweld-spill".into()).spawn(work)?;
        Ok(Self { thread: Some((sender, thread)), written, queued_bytes: 0, failures: Vec::new() })
    }

    /// Queues a block's file. It first waits for earlier writes if too many bytes are queued.
    pub fn write(&mut self, block: Header, state: Vec<u8>) {
        self.collect_writes(MAX_QUEUED_BYTES);
        self.queued_bytes += state.len() as u64;
        self.send(Job::Write(block, state));
    }

    /// Has a block's state read, checked and sent to `reply`.
    pub fn read(&self, block: Header, reply: Sender<io::Result<Vec<u8>>>) {
        self.send(Job::Read(block, reply));
    }

    /// Sets the time at which a file was last changed.
    pub fn touch(&self, name: String, time: SystemTime) {
        self.send(Job::Touch(name, time));
    }

    pub fn remove(&self, name: String) {
        self.send(Job::Remove(name));
    }

    /// Waits for all jobs.
    pub fn flush(&mut self) {
        let (sender, receiver) = channel();
        self.send(Job::Barrier(sender));
        _ = receiver.recv();
        self.collect_writes(u64::MAX);
    }

    /// Takes in the writes that have ended, and waits for more until at most `max_bytes` are queued.
    pub fn collect_writes(&mut self, max_bytes: u64) {
        loop {
            let next =
                if self.queued_bytes > max_bytes { self.written.recv().ok() } else { self.written.try_recv().ok() };
            let Some(Written { block, bytes, outcome }) = next else { return };
            self.queued_bytes -= bytes;
            self.failures.extend(outcome.err().map(|why| (block, why)));
        }
    }

    fn send(&self, job: Job) {
        let (sender, _) = self.thread.as_ref().expect("it is not being dropped");
        sender.send(job).expect("the thread runs until it is dropped");
    }
}

impl Drop for SpillIo {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.thread.take() {
            drop(sender);
            _ = thread.join();
        }
    }
}

impl Job {
    fn run(self, folder: &Path, report: &Sender<Written>) {
        match self {
            Self::Write(block, state) => {
                _ = report.send(Written { block, bytes: state.len() as u64, outcome: block.write(folder, &state) });
            }
            Self::Read(block, reply) => _ = reply.send(block.read(folder)),
            Self::Touch(name, time) => {
                _ = File::options().write(true).open(folder.join(name)).and_then(|file| file.set_modified(time));
            }
            Self::Remove(name) => _ = fs::remove_file(folder.join(name)),
            Self::Barrier(_) => {}
        }
    }
}
