//! The bookkeeping that both drivers need, and the checks of [`Driver`](crate::Driver)'s rules, which are made here so
//! that a mistake fails alike on every device.

use std::collections::HashMap;
use std::ops::Range;

use crate::{Binding, BufferId, Dispatch, Error, ReadId, Result, Target};

/// The most cubes on an axis that every device allows.
const MAX_CUBES_PER_AXIS: u32 = 65_535;

/// Resources by numeric id. An id is never used twice, so a stale one is an error.
pub(crate) struct HandleTable<T> {
    /// What an entry is called in errors.
    noun: &'static str,
    entries: HashMap<usize, T>,
    next: usize,
}

impl<T> HandleTable<T> {
    pub fn new(noun: &'static str) -> Self {
        Self { noun, entries: HashMap::new(), next: 0 }
    }

    pub fn insert(&mut self, entry: T) -> usize {
        self.entries.insert(self.next, entry);
        self.next += 1;
        self.next - 1
    }

    pub fn get(&self, id: usize) -> Result<&T> {
        self.entries.get(&id).ok_or_else(|| stale(self.noun, id))
    }

    #[cfg(feature = "cuda")]
    fn get_mut(&mut self, id: usize) -> Result<&mut T> {
        self.entries.get_mut(&id).ok_or_else(|| stale(self.noun, id))
    }

    pub fn remove(&mut self, id: usize) -> Option<T> {
        self.entries.remove(&id)
    }
}

/// The staging buffers of the reads that have been started, and the spare ones.
pub(crate) struct Reads<T> {
    /// Each read's staging buffer, with the bytes that were read into it.
    started: HandleTable<(T, usize)>,
    /// The spare buffers by their capacity, which is a power of two.
    spare: HashMap<usize, Vec<T>>,
}

impl<T> Reads<T> {
    /// The smallest capacity, so that all small reads share their buffers.
    const MIN_CAPACITY: usize = 64 << 10;

    pub fn new() -> Self {
        Self { started: HandleTable::new("read"), spare: HashMap::new() }
    }

    fn capacity(bytes: usize) -> usize {
        bytes.max(Self::MIN_CAPACITY).next_power_of_two()
    }

    /// Has `start` read `bytes` into a spare buffer, or into one that `create` makes with the given capacity.
    pub fn start(
        &mut self,
        bytes: usize,
        create: impl FnOnce(usize) -> Result<T>,
        start: impl FnOnce(&mut T) -> Result<()>,
    ) -> Result<ReadId> {
        let capacity = Self::capacity(bytes);
        let mut staging = self.spare.entry(capacity).or_default().pop().map_or_else(|| create(capacity), Ok)?;
        let outcome = start(&mut staging);
        // Even after a failure a copy may be queued, so the buffer must live on.
        let read = ReadId(self.started.insert((staging, bytes)));
        outcome.map(|()| read)
    }

    /// Has `finish` fill `out` from a read's buffer, which is then spare.
    pub fn finish(
        &mut self,
        read: ReadId,
        out: &mut [u8],
        finish: impl FnOnce(&mut T, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let &(_, bytes) = self.started.get(read.0)?;
        if out.len() > bytes {
            return Err(Error::Refused(format!("a read of {bytes} bytes cannot fill {}", out.len())));
        }
        let (mut staging, _) = self.started.remove(read.0).expect("it was just found");
        finish(&mut staging, out)?;
        self.spare.entry(Self::capacity(bytes)).or_default().push(staging);
        Ok(())
    }
}

/// A driver's buffers, each with its length in bytes.
pub(crate) struct Buffers<T> {
    table: HandleTable<(T, usize)>,
    /// The bytes that may still be allocated.
    free_bytes: u64,
}

impl<T> Buffers<T> {
    /// Allocations are capped at `total_bytes`, because some systems grant more and then page or drop work.
    pub fn new(total_bytes: Option<u64>) -> Self {
        Self { table: HandleTable::new("buffer"), free_bytes: total_bytes.unwrap_or(u64::MAX) }
    }

    /// Adds a buffer if it fits. `allocate` is given a padded length that every API accepts.
    pub fn add(&mut self, bytes: usize, purpose: &str, allocate: impl FnOnce(usize) -> Result<T>) -> Result<BufferId> {
        let padded = bytes.max(1).checked_next_multiple_of(16).filter(|&padded| padded as u64 <= self.free_bytes);
        let padded = padded.ok_or_else(|| Error::out_of_memory(purpose, bytes))?;
        let buffer = allocate(padded)?;
        self.free_bytes -= padded as u64;
        Ok(BufferId(self.table.insert((buffer, padded))))
    }

    /// Lengthens a buffer if that fits. `grow` is given the padded length, and says whether it could.
    #[cfg(feature = "cuda")]
    pub fn grow(
        &mut self,
        id: BufferId,
        bytes: usize,
        purpose: &str,
        grow: impl FnOnce(&mut T, usize) -> Result<bool>,
    ) -> Result<bool> {
        let (buffer, length) = self.table.get_mut(id.0)?;
        let added = bytes.saturating_sub(*length).checked_next_multiple_of(16);
        let added = added.filter(|&added| added as u64 <= self.free_bytes);
        let added = added.ok_or_else(|| Error::out_of_memory(purpose, bytes))?;
        let has_grown = grow(buffer, *length + added)?;
        if has_grown {
            *length += added;
            self.free_bytes -= added as u64;
        }
        Ok(has_grown)
    }

    pub fn remove(&mut self, id: BufferId) -> Option<T> {
        let (buffer, bytes) = self.table.remove(id.0)?;
        self.free_bytes += bytes as u64;
        Some(buffer)
    }

    /// Looks up a buffer, and checks that `length` bytes from `offset` are whole words inside it.
    pub fn containing(&self, id: BufferId, offset: usize, length: usize) -> Result<&T> {
        let (buffer, bytes) = self.table.get(id.0)?;
        let inside = offset.checked_add(length).is_some_and(|end| end <= *bytes);
        require(inside && (offset | length).is_multiple_of(4), || {
            format!("{length} bytes from {offset} are not whole words in a buffer of {bytes}")
        })?;
        Ok(buffer)
    }

    /// Checks a read into `out`, and returns its buffer.
    pub fn for_read(&self, from: &Binding, out: &[u8]) -> Result<&T> {
        require(from.bytes.len() == out.len(), || format!("cannot read {:?} into {} bytes", from.bytes, out.len()))?;
        self.containing(from.buffer, from.bytes.start, out.len())
    }

    /// Checks a copy, and returns its source and its destination.
    pub fn for_copy(&self, from: &Binding, to: BufferId, offset: usize) -> Result<(&T, &T)> {
        require(from.buffer != to, || "cannot copy a buffer to itself".into())?;
        Ok((
            self.containing(from.buffer, from.bytes.start, from.bytes.len())?,
            self.containing(to, offset, from.bytes.len())?,
        ))
    }

    /// Checks a launch of a kernel that takes `count` buffers, and returns each buffer with the bytes that are bound.
    pub fn bindings_of(&self, dispatch: &Dispatch, kernel: &str, count: usize) -> Result<Vec<(&T, Range<usize>)>> {
        let Dispatch { bindings, grid, .. } = dispatch;
        require(bindings.len() == count, || format!("kernel {kernel} takes {count} buffers, not {}", bindings.len()))?;
        let fixed_axes_fit = [grid.y, grid.z].iter().all(|cubes| (1..=MAX_CUBES_PER_AXIS).contains(cubes));
        require(grid.row_count_index < 2 && grid.rows_per_cube > 0 && fixed_axes_fit, || {
            format!("kernel {kernel} cannot be launched on {grid:?}")
        })?;
        let resolve = |Binding { buffer, bytes }: &Binding| {
            require(bytes.start.is_multiple_of(Target::ALIGNMENT) && bytes.len() >= 16, || {
                format!("kernel {kernel} cannot bind the bytes {bytes:?}, which are misaligned or too few")
            })?;
            Ok((self.containing(*buffer, bytes.start, bytes.len())?, bytes.clone()))
        };
        bindings.iter().map(resolve).collect()
    }

    /// Checks that none of a recording's buffers has been freed.
    pub fn check_live(&self, ids: &[BufferId]) -> Result<()> {
        ids.iter().try_for_each(|id| self.table.get(id.0).map(drop))
    }
}

/// The distinct buffers that these launches bind.
pub(crate) fn bound_buffers(dispatches: &[Dispatch]) -> Vec<BufferId> {
    let bindings = dispatches.iter().flat_map(|dispatch| &dispatch.bindings);
    let mut ids: Vec<_> = bindings.map(|binding| binding.buffer).collect();
    ids.sort_by_key(|id| id.0);
    ids.dedup();
    ids
}

fn stale(noun: &str, id: usize) -> Error {
    Error::Refused(format!("{noun} {id} does not exist any more"))
}

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Refused(otherwise())) }
}
