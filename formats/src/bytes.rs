//! Shared, read-only bytes of a mapped file.

use std::fmt;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use crate::{Error, Result, files, pages};

/// A range of a mapped file or of a buffer. It is cheap to clone, and keeps its source alive.
///
/// The bytes have no particular alignment.
#[derive(Clone)]
pub struct Bytes {
    source: Arc<Source>,
    range: Range<usize>,
}

enum Source {
    Mapped(Mmap),
    Owned(Vec<u8>),
}

impl Bytes {
    /// Maps a whole file, reading none of it.
    #[allow(unsafe_code)]
    pub(crate) fn map(path: &Path) -> Result<Self> {
        let file = files::open(path)?;
        // SAFETY: this process never writes to the file. Like every reader that maps weights, we rely on no other
        // process changing or truncating a model while it is in use.
        let map = unsafe { Mmap::map(&file) }.map_err(|cause| Error::io(path, cause))?;
        Ok(Self { range: 0..map.len(), source: Arc::new(Source::Mapped(map)) })
    }

    /// Selects a part of these bytes, without copying.
    ///
    /// # Panics
    ///
    /// If `range` is out of bounds.
    pub fn slice(&self, range: Range<usize>) -> Bytes {
        assert!(range.start <= range.end && range.end <= self.len(), "{range:?} is outside {} bytes", self.len());
        let start = self.range.start;
        Self { source: Arc::clone(&self.source), range: start + range.start..start + range.end }
    }

    /// Maps these pages in, where the system allows it. A prefetch of a page that is not mapped does nothing.
    pub fn populate(&self) {
        if let Source::Mapped(map) = &*self.source {
            pages::populate(map, self.range.clone());
        }
    }

    /// Tells the system, where it listens, that small parts of these bytes will be read in no order.
    pub fn expect_scattered_reads(&self) {
        if let Source::Mapped(map) = &*self.source {
            pages::scatter(map, self.range.clone());
        }
    }

    /// Drops these pages from the resident set, where the system allows it. The bytes stay readable.
    ///
    /// Call it once weights have been repacked, so that the process does not hold them twice.
    pub fn release(&self) {
        if let Source::Mapped(map) = &*self.source {
            pages::release(map, self.range.clone());
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &*self.source {
            Source::Mapped(map) => &map[self.range.clone()],
            Source::Owned(buffer) => &buffer[self.range.clone()],
        }
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(buffer: Vec<u8>) -> Self {
        Self { range: 0..buffer.len(), source: Arc::new(Source::Owned(buffer)) }
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bytes({:?})", self.range)
    }
}
