//! A tensor's weights as a run of blocks, whether or not a file holds them so.

mod apart;
mod transposed;

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use apart::{Apart, Grid, Scales};
pub(crate) use transposed::Transposed;

use crate::Bytes;

/// Some blocks of a tensor. It is cheap to clone. Ranges are bytes of blocks, and must hold whole ones, or whole bands.
///
/// Blocks whose parts lie apart are put together only while they are read, so the weights are never held twice.
#[derive(Clone, Debug)]
pub struct Blocks {
    storage: Arc<Storage>,
    range: Range<usize>,
}

#[derive(Debug)]
pub(crate) enum Storage {
    Whole(Bytes),
    Apart(Apart),
    /// A trellis as `[inputs, bands]` of rings.
    Rings {
        bytes: Bytes,
        bands: usize,
        ring_bytes: usize,
    },
    /// Tensors one after another. They are equally long, except that the last may be shorter.
    Stack(Vec<Blocks>),
    Transposed(Transposed),
}

impl Blocks {
    pub(crate) fn new(storage: Storage) -> Self {
        let length = match &storage {
            Storage::Whole(bytes) | Storage::Rings { bytes, .. } => bytes.len(),
            Storage::Apart(apart) => apart.count() * apart.format.block_bytes(),
            Storage::Stack(members) => members.iter().map(Self::byte_len).sum(),
            Storage::Transposed(it) => it.shape[0] * it.floats().row_bytes(it.shape[1]),
        };
        Self { storage: storage.into(), range: 0..length }
    }

    /// The bytes that the blocks fill.
    pub fn byte_len(&self) -> usize {
        self.range.len()
    }

    /// Some of the blocks, without copying.
    ///
    /// # Panics
    ///
    /// If `range` is out of bounds.
    pub fn slice(&self, range: Range<usize>) -> Self {
        Self { storage: self.storage.clone(), range: self.absolute(range) }
    }

    fn absolute(&self, range: Range<usize>) -> Range<usize> {
        assert!(range.start <= range.end && range.end <= self.byte_len(), "{range:?} is outside {:?}", self.range);
        self.range.start + range.start..self.range.start + range.end
    }

    /// The bytes of some blocks, which are copied only if their parts lie apart.
    ///
    /// # Panics
    ///
    /// If `range` is out of bounds.
    pub fn read<'s>(&'s self, range: Range<usize>) -> Cow<'s, [u8]> {
        let range = self.absolute(range);
        match &*self.storage {
            Storage::Whole(bytes) => Cow::Borrowed(&bytes[range]),
            Storage::Apart(apart) => Cow::Owned(apart.join(in_units(range, apart.format.block_bytes()))),
            &Storage::Rings { ref bytes, bands, ring_bytes } => {
                let rings = |band: usize| bytes.chunks_exact(ring_bytes).skip(band).step_by(bands);
                Cow::Owned(Vec::from_iter(in_units(range, bytes.len() / bands).flat_map(rings)).concat())
            }
            Storage::Stack(members) => {
                let pieces = shares(members, range).map(|(member, range)| member.read(range));
                let append = |mut all: Cow<'s, [u8]>, piece: Cow<'s, [u8]>| {
                    all.to_mut().extend_from_slice(&piece);
                    all
                };
                pieces.reduce(append).unwrap_or_default()
            }
            Storage::Transposed(it) => Cow::Owned(it.read(in_units(range, it.floats().block_bytes()))),
        }
    }

    /// All the blocks, likewise.
    pub fn to_bytes(&self) -> Bytes {
        match &*self.storage {
            Storage::Whole(bytes) => bytes.slice(self.range.clone()),
            _ => self.read(0..self.byte_len()).into_owned().into(),
        }
    }

    /// What the file holds for these blocks. A band is spread over all of its trellis, which counts with the last one.
    pub fn parts(&self) -> Vec<Bytes> {
        let range = self.range.clone();
        match &*self.storage {
            Storage::Whole(bytes) => vec![bytes.slice(range)],
            Storage::Apart(apart) => apart.parts(in_units(range, apart.format.block_bytes())),
            Storage::Rings { bytes, .. } => Vec::from_iter((range.end == bytes.len()).then(|| bytes.clone())),
            Storage::Stack(members) => shares(members, range).flat_map(|(it, range)| it.slice(range).parts()).collect(),
            Storage::Transposed(it) => it.source.parts(),
        }
    }

    /// As [`Bytes::populate`].
    pub fn populate(&self) {
        self.parts().iter().for_each(Bytes::populate);
    }

    /// As [`Bytes::release`].
    pub fn release(&self) {
        self.parts().iter().for_each(Bytes::release);
    }
}

fn in_units(bytes: Range<usize>, unit: usize) -> Range<usize> {
    bytes.start / unit..bytes.end / unit
}

/// The members of a stack that a range of it meets, each with its own part of that.
fn shares(members: &[Blocks], Range { start, end }: Range<usize>) -> impl Iterator<Item = (&Blocks, Range<usize>)> {
    let each = members[0].byte_len().max(1);
    let share = move |nth: usize| (&members[nth], start.saturating_sub(nth * each)..each.min(end - nth * each));
    (start / each..end.div_ceil(each)).map(share)
}
