//! The prefix cache on disk, as a tree of blocks in one folder. Whatever goes wrong there costs a miss and a line in
//! the log.

use std::collections::{BTreeSet, HashMap};
use std::error::Error;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, SystemTime};

use tensorweld_graph::PAGE_TOKENS;

use super::spill_format::{Digest, EXTENSION, Header, PARTIAL_EXTENSION};
use super::spill_io::{MAX_QUEUED_BYTES, SpillIo};
use super::{CacheScope, Sequence, StatePart, common_prefix_len};
use crate::runner::ModelRunner;

/// The most files in the folder. This bounds the memory of the index, and the time to read it.
const MAX_FILES: usize = 100_000;

/// A file that counts against the limit.
struct SpillFile {
    bytes: u64,
    last_used: SystemTime,
    /// The digest of the block before it, or `None` if it is for another model, other settings or another version.
    parent: Option<Digest>,
}

/// The blocks that hold a prefix of a sequence.
#[derive(Default)]
pub(crate) struct Chain {
    blocks: Vec<Header>,
    /// The number of tokens that can be resumed from them.
    pub length: usize,
}

/// A chain that is being read into a sequence.
pub(crate) struct SpillLoad {
    chain: Chain,
    /// How many of its blocks have been asked for.
    requested: usize,
    /// How many of its blocks are in the sequence.
    restored: usize,
    sender: Sender<io::Result<Vec<u8>>>,
    states: Receiver<io::Result<Vec<u8>>>,
}

impl SpillLoad {
    pub fn new(chain: Chain) -> Self {
        let (sender, states) = channel();
        Self { chain, requested: 0, restored: 0, sender, states }
    }
}

/// How far a [`SpillLoad`] has come.
pub(crate) enum LoadState {
    Reading,
    /// The sequence holds the chain's tokens.
    Done,
    /// The block at fault is gone, and the sequence still empty.
    Failed,
}

/// The index of a folder of spilled prefixes.
pub(crate) struct Spill {
    folder: PathBuf,
    io: SpillIo,
    /// The fingerprint of the model and its arithmetic.
    key: Digest,
    /// The most bytes that the files may take.
    limit: u64,
    bytes: u64,
    files: HashMap<String, SpillFile>,
    /// The files, least recently used first. A block is always more recent than those that follow it.
    order: BTreeSet<(SystemTime, String)>,
    /// The blocks that follow each block, by its digest.
    children: HashMap<Digest, Vec<Header>>,
    /// The last time of use that was given out. No two are equal.
    clock: SystemTime,
}

impl Spill {
    /// Makes a folder within `parent` that only this user can enter, or makes sure of that.
    pub fn prepare(parent: &Path) -> io::Result<PathBuf> {
        let folder = parent.join("prefixes");
        fs::create_dir_all(&folder)?;
        #[cfg(unix)]
        fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        Ok(folder)
    }

    /// Reads the headers in a prepared folder, and removes what is damaged or was left half written.
    pub fn open(folder: PathBuf, key: Digest, limit: u64) -> io::Result<Self> {
        let mut spill = Self {
            io: SpillIo::start(folder.clone())?,
            folder,
            key,
            limit,
            bytes: 0,
            files: HashMap::new(),
            order: BTreeSet::new(),
            children: HashMap::new(),
            clock: SystemTime::now(),
        };
        for entry in fs::read_dir(&spill.folder).into_iter().flatten().flatten() {
            let path = entry.path();
            let name = entry.file_name().to_string_lossy().into_owned();
            let read = || match path.extension().and_then(|extension| extension.to_str()) {
                Some(EXTENSION) => Ok(Some((Header::of_file(&path, key)?, entry.metadata()?))),
                Some(PARTIAL_EXTENSION) => Err(io::Error::other("it was left half written")),
                _ => Ok(None),
            };
            match read() {
                Ok(Some((header, file))) => spill.add(name, header, file.len(), file.modified().unwrap_or(spill.clock)),
                Ok(None) => {}
                Err(why) => spill.discard(&name, &why),
            }
        }
        let foreign = spill.files.values().filter(|file| file.parent.is_none()).count();
        if foreign > 0 {
            tracing::info!(
                "{foreign} files in {} are for other weights or settings, or another build, and are not used",
                spill.folder.display()
            );
        }
        spill.make_room(0, None);
        Ok(spill)
    }

    /// The longest prefix of `tokens` that can be resumed. With recurrent state, that ends in a block that has a slot.
    pub fn find(&self, scope: CacheScope, tokens: &[u32], can_truncate: bool) -> Chain {
        // The full pages that match so far.
        let mut path = Vec::new();
        // The last block of the best chain, and how many pages of the path come before it.
        let mut best = None;
        let mut length = 0;
        let mut parent = scope.root(self.key);
        while let Some(children) = parent.take().and_then(|parent| self.children.get(&parent)) {
            let start = path.len() * PAGE_TOKENS;
            let mut next = None;
            for child in children {
                let common = common_prefix_len(child.tokens(), &tokens[start..]);
                let can_resume = can_truncate || (child.has_slot() && common == child.tokens().len());
                if can_resume && start + common > start.max(length) {
                    best = Some((*child, path.len()));
                    length = start + common;
                }
                if next.is_none() && common == PAGE_TOKENS && !child.has_slot() {
                    next = Some(*child);
                }
            }
            parent = next.as_ref().map(Header::digest);
            path.extend(next);
        }
        let Some((last, pages_before)) = best else { return Chain::default() };
        Chain { blocks: [&path[..pages_before], &[last]].concat(), length }
    }

    /// Goes on filling an empty sequence, which has room, with a chain that was found for `tokens`. It takes the blocks
    /// that have been read, and waits up to `patience` for the first.
    pub fn continue_load(
        &mut self,
        runner: &mut ModelRunner,
        load: &mut SpillLoad,
        tokens: &[u32],
        sequence: &mut Sequence,
        mut patience: Duration,
    ) -> LoadState {
        let blocks = &load.chain.blocks;
        let block_bytes =
            blocks.first().and_then(|first| self.files.get(&first.file_name())).map_or(1, |file| file.bytes);
        let read_ahead = MAX_QUEUED_BYTES.div_ceil(block_bytes.max(1)) as usize;
        for &block in blocks.iter().take(load.restored + read_ahead).skip(load.requested) {
            self.io.read(block, load.sender.clone());
            load.requested += 1;
        }
        while let Some(block) = blocks.get(load.restored) {
            let Ok(state) = load.states.recv_timeout(std::mem::take(&mut patience)) else { return LoadState::Reading };
            let restore = || -> Result<(), Box<dyn Error>> {
                let mut state = &state?[..];
                runner.restore(sequence, StatePart::Page(load.restored), &mut state)?;
                if block.has_slot() {
                    runner.restore(sequence, StatePart::Slot, &mut state)?;
                }
                if state.is_empty() { Ok(()) } else { Err("it is too long".into()) }
            };
            if let Err(why) = restore() {
                self.discard(&block.file_name(), &*why);
                return LoadState::Failed;
            }
            load.restored += 1;
        }
        self.touch(blocks);
        sequence.set_tokens(&tokens[..load.chain.length], blocks.last().map_or(0, |last| last.replay as usize));
        LoadState::Done
    }

    /// Has the blocks of a sequence written that are not yet there, as far as the limit allows.
    pub fn save(&mut self, runner: &mut ModelRunner, sequence: &Sequence) {
        let Some(root) = sequence.scope.root(self.key) else { return };
        self.forget_failed_writes();
        let began = self.tick();
        let pages = sequence.tokens().len().div_ceil(PAGE_TOKENS);
        let mut blocks = Vec::<Header>::new();
        for (index, tokens) in sequence.tokens().chunks(PAGE_TOKENS).enumerate() {
            let replay = (!runner.can_truncate && index + 1 == pages).then(|| sequence.replay());
            let block = Header::new(self.key, blocks.last().map_or(root, Header::digest), tokens, replay);
            let mut write = || -> Result<(), Box<dyn Error>> {
                if self.files.contains_key(&block.file_name()) {
                    self.touch(&[block]);
                    return Ok(());
                }
                let mut state = Vec::new();
                runner.save(sequence, StatePart::Page(index), &mut state)?;
                if block.has_slot() {
                    runner.save(sequence, StatePart::Slot, &mut state)?;
                }
                let bytes = Header::file_bytes(&state);
                if !self.make_room(bytes, Some(began)) {
                    return Err("it is larger than --spill-gib allows".into());
                }
                self.io.write(block, state);
                let now = self.tick();
                self.add(block.file_name(), Some(block), bytes, now);
                Ok(())
            };
            if let Err(why) = write() {
                let length = sequence.tokens().len();
                let folder = self.folder.display();
                tracing::warn!("a prefix of {length} tokens was not saved in {folder}: {why}");
                break;
            }
            blocks.push(block);
        }
        self.touch(&blocks);
    }

    /// Waits until the files are as the index says.
    pub fn flush(&mut self) {
        self.io.flush();
        self.forget_failed_writes();
    }

    fn forget_failed_writes(&mut self) {
        self.io.collect_writes(u64::MAX);
        let failures = std::mem::take(&mut self.io.failures);
        if let Some((_, why)) = failures.first() {
            let tokens: usize = failures.iter().map(|(block, _)| block.tokens().len()).sum();
            tracing::warn!("a prefix of {tokens} tokens was not saved in {}: {why}", self.folder.display());
        }
        for (block, _) in failures {
            self.remove(&block.file_name());
        }
    }

    fn tick(&mut self) -> SystemTime {
        self.clock = SystemTime::now().max(self.clock + Duration::from_micros(1));
        self.clock
    }

    /// Marks a chain as used, from its end to its start. The files' times carry that to the next process.
    fn touch(&mut self, blocks: &[Header]) {
        for name in blocks.iter().rev().map(Header::file_name) {
            let now = self.tick();
            let Some(file) = self.files.get_mut(&name) else { continue };
            self.io.touch(name.clone(), now);
            self.order.remove(&(std::mem::replace(&mut file.last_used, now), name.clone()));
            self.order.insert((now, name));
        }
    }

    /// Removes the oldest files until one of `bytes` fits, but none that was used after `spared`.
    fn make_room(&mut self, bytes: u64, spared: Option<SystemTime>) -> bool {
        while bytes <= self.limit && (self.bytes + bytes > self.limit || self.files.len() >= MAX_FILES) {
            let oldest = self.order.first().filter(|(last_used, _)| spared.is_none_or(|spared| *last_used < spared));
            let Some((_, name)) = oldest.cloned() else { return false };
            self.remove(&name);
        }
        bytes <= self.limit
    }

    fn add(&mut self, name: String, header: Option<Header>, bytes: u64, last_used: SystemTime) {
        if let Some(header) = header {
            self.children.entry(header.parent).or_default().push(header);
        }
        self.bytes += bytes;
        self.clock = self.clock.max(last_used);
        self.order.insert((last_used, name.clone()));
        self.files.insert(name, SpillFile { bytes, last_used, parent: header.map(|header| header.parent) });
    }

    fn discard(&mut self, name: &str, why: &dyn Error) {
        tracing::warn!("{} cannot be used, and is removed: {why}", self.folder.join(name).display());
        self.remove(name);
    }

    fn remove(&mut self, name: &str) {
        self.io.remove(name.to_owned());
        let Some(SpillFile { bytes, last_used, parent }) = self.files.remove(name) else { return };
        self.bytes -= bytes;
        self.order.remove(&(last_used, name.to_owned()));
        if let Some((parent, mut siblings)) = parent.and_then(|parent| self.children.remove_entry(&parent)) {
            siblings.retain(|sibling| sibling.file_name() != name);
            if !siblings.is_empty() {
                self.children.insert(parent, siblings);
            }
        }
    }
}
