//! A tensor's weights as a run of blocks, whether or not a file holds them so.

mod packed;
mod separate;
mod strided;

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use packed::{PackedIntegers, Packing};
pub(crate) use separate::{BlockScaleGrid, Scales, SeparateScales};
use strided::Strided;

use crate::{Bytes, Format};

/// A range of a tensor's quantised blocks, row after row. It is cheap to clone. Ranges count bytes of blocks, and must
/// cover whole blocks, or for EXL3 whole bands.
///
/// Where a file keeps codes and scales in separate tensors, blocks are put together only while they are read, so the
/// weights are never held twice.
#[derive(Clone, Debug)]
pub struct Blocks {
    storage: Arc<Storage>,
    range: Range<usize>,
}

/// How a file holds a tensor's blocks.
#[derive(Debug)]
pub(crate) enum Storage {
    /// The blocks lie one after another, as in GGUF.
    Contiguous(Bytes),
    Separate(SeparateScales),
    /// An EXL3 trellis, whose rings lie as `[inputs, bands]`.
    Rings {
        bytes: Bytes,
        bands: usize,
        ring_bytes: usize,
    },
    /// Several tensors one after another, such as the experts of a layer. They are equally long, except that the last
    /// may be shorter.
    Stack(Vec<Blocks>),
    Transposed(Transposed),
    /// The even or the odd rows of another tensor.
    AlternateRows {
        source: Blocks,
        row_bytes: usize,
        first: usize,
    },
    Packed(PackedIntegers),
    /// The same ranges of each period of another tensor, such as some rows of every expert.
    Strided(Blocks, Strided),
}

impl Blocks {
    pub(crate) fn new(storage: Storage) -> Self {
        let length = match &storage {
            Storage::Contiguous(bytes) | Storage::Rings { bytes, .. } => bytes.len(),
            Storage::Separate(separate) => separate.count() * separate.format.block_bytes(),
            Storage::Stack(members) => members.iter().map(Self::byte_len).sum(),
            Storage::Transposed(transposed) => transposed.rows * transposed.floats().row_bytes(transposed.columns),
            Storage::AlternateRows { source, .. } => source.byte_len() / 2,
            Storage::Strided(source, strided) => strided.byte_len(source.byte_len()),
            Storage::Packed(packed) => packed.rows * packed.row_bytes(),
        };
        Self { storage: storage.into(), range: 0..length }
    }

    /// The number of bytes that the blocks fill.
    pub fn byte_len(&self) -> usize {
        self.range.len()
    }

    /// Selects some of the blocks, without copying.
    ///
    /// # Panics
    ///
    /// If `range` is out of bounds.
    pub fn slice(&self, range: Range<usize>) -> Self {
        Self { storage: self.storage.clone(), range: self.absolute(range) }
    }

    /// Selects the same `runs` of every `period` bytes, without copying. The runs ascend, and lie within a period.
    pub fn strided(&self, period: usize, runs: Vec<Range<usize>>) -> Self {
        match &runs[..] {
            [run] if period == self.byte_len() => self.slice(run.clone()),
            _ => Self::new(Storage::Strided(self.clone(), Strided { period, runs })),
        }
    }

    fn absolute(&self, range: Range<usize>) -> Range<usize> {
        assert!(range.start <= range.end && range.end <= self.byte_len(), "{range:?} is outside {:?}", self.range);
        self.range.start + range.start..self.range.start + range.end
    }

    /// Returns the bytes of some blocks. They are copied only if the file does not hold them contiguously.
    ///
    /// # Panics
    ///
    /// If `range` is out of bounds.
    pub fn read<'s>(&'s self, range: Range<usize>) -> Cow<'s, [u8]> {
        let range = self.absolute(range);
        match &*self.storage {
            Storage::Contiguous(bytes) => Cow::Borrowed(&bytes[range]),
            Storage::Separate(separate) => Cow::Owned(separate.join(in_units(range, separate.format.block_bytes()))),
            &Storage::Rings { ref bytes, bands, ring_bytes } => {
                let rings = |band: usize| bytes.chunks_exact(ring_bytes).skip(band).step_by(bands);
                Cow::Owned(Vec::from_iter(in_units(range, bytes.len() / bands).flat_map(rings)).concat())
            }
            Storage::Stack(members) => join(split_among(members, range).map(|(member, range)| member.read(range))),
            Storage::Strided(source, strided) => join(strided.source_ranges(range).map(|range| source.read(range))),
            Storage::Transposed(transposed) => {
                Cow::Owned(transposed.read(in_units(range, transposed.floats().block_bytes())))
            }
            &Storage::AlternateRows { ref source, row_bytes, first } => by_rows(range, row_bytes, |rows| {
                let pairs = source.read(2 * rows.start * row_bytes..2 * rows.end * row_bytes);
                Vec::from_iter(pairs.chunks(row_bytes).skip(first).step_by(2)).concat()
            }),
            Storage::Packed(packed) => by_rows(range, packed.row_bytes(), |rows| packed.read(rows)),
        }
    }

    /// Returns the bytes of all the blocks. They are copied only if the file does not hold them contiguously.
    pub fn to_bytes(&self) -> Bytes {
        match &*self.storage {
            Storage::Contiguous(bytes) => bytes.slice(self.range.clone()),
            _ => self.read(0..self.byte_len()).into_owned().into(),
        }
    }

    /// The ranges of the file that hold these blocks. An EXL3 band is spread over its whole trellis, which is counted
    /// with the last band.
    pub fn parts(&self) -> Vec<Bytes> {
        let range = self.range.clone();
        match &*self.storage {
            Storage::Contiguous(bytes) => vec![bytes.slice(range)],
            Storage::Separate(separate) => separate.parts(in_units(range, separate.format.block_bytes())),
            Storage::Rings { bytes, .. } => Vec::from_iter((range.end == bytes.len()).then(|| bytes.clone())),
            Storage::Stack(members) => {
                split_among(members, range).flat_map(|(member, range)| member.slice(range).parts()).collect()
            }
            Storage::Strided(source, strided) => {
                strided.source_ranges(range).flat_map(|range| source.slice(range).parts()).collect()
            }
            Storage::Transposed(transposed) => transposed.source.parts(),
            &Storage::AlternateRows { ref source, row_bytes, .. } => source
                .slice(range.start / row_bytes * 2 * row_bytes..range.end.div_ceil(row_bytes) * 2 * row_bytes)
                .parts(),
            Storage::Packed(packed) => packed.parts(in_units(range, packed.row_bytes())),
        }
    }

    /// Maps in the file's pages for these blocks. See [`Bytes::populate`].
    pub fn populate(&self) {
        self.parts().iter().for_each(Bytes::populate);
    }

    /// Drops the file's pages for these blocks from the resident set. See [`Bytes::release`].
    pub fn release(&self) {
        self.parts().iter().for_each(Bytes::release);
    }
}

/// Joins bytes, with no copy if they come in one piece.
fn join<'a>(pieces: impl Iterator<Item = Cow<'a, [u8]>>) -> Cow<'a, [u8]> {
    let append = |mut all: Cow<'a, [u8]>, piece: Cow<'a, [u8]>| {
        all.to_mut().extend_from_slice(&piece);
        all
    };
    pieces.reduce(append).unwrap_or_default()
}

fn in_units(bytes: Range<usize>, unit: usize) -> Range<usize> {
    bytes.start / unit..bytes.end / unit
}

/// Some bytes of a tensor that can only be put together in whole rows, which `read_rows` does.
fn by_rows(
    bytes: Range<usize>,
    row_bytes: usize,
    read_rows: impl FnOnce(Range<usize>) -> Vec<u8>,
) -> Cow<'static, [u8]> {
    let mut rows = read_rows(bytes.start / row_bytes..bytes.end.div_ceil(row_bytes));
    rows.drain(..rows.len().min(bytes.start % row_bytes));
    rows.truncate(bytes.len());
    Cow::Owned(rows)
}

/// The members of a stack that a range of it meets, each with its own part of that.
fn split_among(
    members: &[Blocks],
    Range { start, end }: Range<usize>,
) -> impl Iterator<Item = (&Blocks, Range<usize>)> {
    let member_bytes = members[0].byte_len().max(1);
    (start / member_bytes..end.div_ceil(member_bytes)).map(move |nth| {
        let first = nth * member_bytes;
        (&members[nth], start.saturating_sub(first)..member_bytes.min(end - first))
    })
}

/// A matrix that the file holds transposed.
#[derive(Debug)]
pub(crate) struct Transposed {
    pub source: Blocks,
    pub format: Format,
    /// The number of rows in the source.
    pub rows: usize,
    /// The number of columns in the source.
    pub columns: usize,
}

impl Transposed {
    /// The format of the transposed matrix. Scales run along the source's rows, so quantised weights become F32.
    pub fn floats(&self) -> Format {
        if self.format.is_float() { self.format } else { Format::F32 }
    }

    /// Returns the bytes of these weights of the transposed matrix.
    pub fn read(&self, weights: Range<usize>) -> Vec<u8> {
        let Self { rows, columns, .. } = *self;
        let size = self.floats().block_bytes();
        let mut floats = self.source.read(0..self.source.byte_len());
        if !self.format.is_float() {
            let mut decoded = vec![0.0; rows * columns];
            self.format.decode(&floats, &mut decoded);
            floats = decoded.into_iter().flat_map(f32::to_le_bytes).collect();
        }
        weights.flat_map(|at| &floats[(at % rows * columns + at / rows) * size..][..size]).copied().collect()
    }
}
