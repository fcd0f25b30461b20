//! Repacks the affine formats, from a plan that is made once for each format.
//!
//! A [`Codec`](super::codec::Codec) lists the fields of its tile in terms of the format's [`BlockLayout`]: "bits 0 to 3
//! of these codes", "this scale". The plan looks up where the file has each bit, and merges all bits that travel the
//! same distance into one shift and mask. A word that keeps its arrangement thus becomes a plain copy. The plan then
//! runs on all 64 rows of a tile at once, in loops that the compiler vectorises.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use bytemuck::cast_slice_mut;
use tensorweld_formats::Format;
use tensorweld_formats::unpack::{BlockLayout, Field};
use tensorweld_reference::host::TILE;

use crate::matmul::routines::{Repack, prefetch_next_tile};
use crate::simd::Simd;

/// Room for the longest block, and for a word that starts in its last byte.
const ROW_BYTES: usize = 224;
/// The most words that a plan loads from each block.
const MAX_LOADS: usize = 56;

/// One word for each row of a tile.
pub(super) type Column = [u32; TILE];

/// Applies a function to every word of a column.
#[inline(always)]
pub(super) fn map(column: &mut Column, function: impl Fn(u32) -> u32) {
    for word in column {
        *word = function(*word);
    }
}

/// A value that is put together from bits of a file's block. It holds the position of each of its bits, lowest first.
pub(super) struct Bits(Vec<usize>);

impl Bits {
    fn of(field: &Field, index: usize) -> Self {
        Self(field.bit_positions(index).collect())
    }

    /// Concatenates values, the first lowest.
    pub fn join(parts: impl IntoIterator<Item = Self>) -> Self {
        Self(parts.into_iter().flat_map(|part| part.0).collect())
    }

    /// A word in which each byte is made of `parts` values, which `part(byte, nth)` gives.
    pub fn per_byte(parts: usize, part: impl Fn(usize, usize) -> Self) -> Self {
        Self::join((0..4 * parts).map(|index| part(index / parts, index % parts)))
    }

    pub fn slice(&self, bits: Range<usize>) -> Self {
        Self(self.0[bits].to_vec())
    }
}

/// Takes some bits from one loaded word to their place in a value: `value |= shifted word & mask`.
struct Move {
    /// An index into [`RepackPlan::loads`].
    load: usize,
    /// How far the word is shifted left, or right if this is negative.
    shift: i32,
    mask: u32,
}

/// A value that is computed for each row, and stored as one or more fields of the tile.
struct Output {
    moves: Vec<Move>,
    /// Changes the value before it is stored.
    map: Option<fn(&mut Column)>,
    /// The size of the value: 1, 2 or 4.
    bytes: usize,
    /// Whether each byte of the value is a field of its own.
    splits_bytes: bool,
}

/// How to turn a block of each of a tile's rows into the fields of a repacked block.
pub(crate) struct RepackPlan {
    layout: BlockLayout,
    block_bytes: usize,
    /// The byte offsets in a block of the words that are loaded from it.
    loads: Vec<usize>,
    outputs: Vec<Output>,
}

impl RepackPlan {
    /// The repack of a format. `list_fields` builds its plan, when a process first needs that.
    pub(super) fn routine<S: Simd>(format: Format, list_fields: fn(&mut Self)) -> Repack<S> {
        let plan = Self::cached(format, list_fields);
        Arc::new(move |s, file, tile| plan.repack(s, file, tile))
    }

    fn cached(format: Format, list_fields: fn(&mut Self)) -> Arc<Self> {
        static PLANS: LazyLock<Mutex<HashMap<Format, Arc<RepackPlan>>>> = LazyLock::new(Mutex::default);
        let build = || {
            let layout = format.block_layout().expect("an affine format is quantised");
            let mut plan = Self { layout, block_bytes: format.block_bytes(), loads: Vec::new(), outputs: Vec::new() };
            list_fields(&mut plan);
            let bytes: usize = plan.outputs.iter().map(|output| output.bytes).sum();
            assert_eq!(bytes, plan.block_bytes, "the fields of {format} fill its block");
            assert!(plan.loads.len() <= MAX_LOADS && plan.block_bytes + 3 <= ROW_BYTES, "{format} fits the buffers");
            Arc::new(plan)
        };
        PLANS.lock().unwrap_or_else(PoisonError::into_inner).entry(format).or_insert_with(build).clone()
    }

    pub(super) fn code(&self, index: usize) -> Bits {
        Bits::of(&self.layout.codes, index)
    }

    pub(super) fn scale(&self, sub_block: usize) -> Bits {
        Bits::of(&self.layout.scales, sub_block)
    }

    pub(super) fn min(&self, sub_block: usize) -> Bits {
        Bits::of(&self.layout.mins, sub_block)
    }

    /// The stored signs of a group of 32 weights, the first lowest.
    pub(super) fn signs(&self, group: usize) -> Bits {
        Bits::join((4 * group..4 * group + 4).map(|index| Bits::of(&self.layout.signs, index)))
    }

    /// The same `bits` of each of these codes, concatenated.
    pub(super) fn code_bits(&self, codes: Range<usize>, bits: Range<usize>) -> Bits {
        Bits::join(codes.map(|index| self.code(index).slice(bits.clone())))
    }

    /// The same `bits` of the scale of each of these sub-blocks, concatenated.
    pub(super) fn scale_bits(&self, sub_blocks: Range<usize>, bits: Range<usize>) -> Bits {
        Bits::join(sub_blocks.map(|index| self.scale(index).slice(bits.clone())))
    }

    /// Appends a field of one, two or four bytes.
    pub(super) fn push(&mut self, value: Bits) {
        self.push_output(value, None, false);
    }

    /// Appends a field that holds a function of the value.
    pub(super) fn push_mapped(&mut self, value: Bits, map: fn(&mut Column)) {
        self.push_output(value, Some(map), false);
    }

    /// Appends `d`, and `m` if the format has it.
    pub(super) fn push_floats(&mut self) {
        for field in [self.layout.d, self.layout.m].iter().filter(|field| field.count() > 0) {
            self.push(Bits::of(field, 0));
        }
    }

    /// Appends the low byte of each of four codebook indices, as fields that scalar loads can reach.
    pub(super) fn push_index_bytes(&mut self, first_point: usize) {
        self.push_output(self.code_bits(first_point..first_point + 4, 0..8), None, true);
    }

    /// Appends a *plane*, which has these `bits` of the 32 codes of a group.
    ///
    /// A plane of `width` bits is `width` words. Quad `q` lies in word `q % width`, with one code in each byte, at bit
    /// `q / width · width`. One shift and one mask therefore give a quad.
    pub(super) fn push_code_plane(&mut self, group: usize, bits: Range<usize>) {
        let width = bits.len();
        for word in 0..width {
            let code = |byte: usize, nth: usize| self.code(32 * group + 4 * (nth * width + word) + byte);
            self.push(Bits::per_byte(8 / width, |byte, nth| code(byte, nth).slice(bits.clone())));
        }
    }

    fn push_output(&mut self, Bits(positions): Bits, map: Option<fn(&mut Column)>, splits_bytes: bool) {
        assert!(matches!(positions.len(), 8 | 16 | 32), "a field has {} bits", positions.len());
        let mut moves = Vec::new();
        let mut unplaced = u32::MAX >> (32 - positions.len());
        while unplaced != 0 {
            let next = self.widest_move(&positions, unplaced);
            unplaced &= !next.mask;
            moves.push(next);
        }
        self.outputs.push(Output { moves, map, bytes: positions.len() / 8, splits_bytes });
    }

    /// The move that places the lowest of a value's `unplaced` bits, and as many others as possible. It reads a word
    /// that is loaded already, unless a new one would place more bits.
    fn widest_move(&mut self, positions: &[usize], unplaced: u32) -> Move {
        let lowest = unplaced.trailing_zeros() as usize;
        let move_from = |(load, &byte): (usize, &usize)| {
            let shift_of = |bit: usize| {
                let source = positions[bit].checked_sub(8 * byte).filter(|&source| source < 32)?;
                Some(bit as i32 - source as i32)
            };
            let shift = shift_of(lowest)?;
            let moved = (0..positions.len()).filter(|&bit| shift_of(bit) == Some(shift));
            Some(Move { load, shift, mask: moved.fold(0, |mask, bit| mask | 1 << bit) & unplaced })
        };
        let new_load = positions[lowest] / 8;
        let candidates = self.loads.iter().chain([&new_load]).enumerate().filter_map(move_from);
        let widest = candidates.min_by_key(|candidate| candidate.mask.count_zeros()).expect("the new load has the bit");
        if widest.load == self.loads.len() {
            self.loads.push(new_load);
        }
        widest
    }

    /// Fills a tile from up to [`TILE`] rows of the file.
    fn repack<S: Simd>(&self, s: S, file: &[u8], tile: &mut [u8]) {
        let row_bytes = tile.len() / TILE;
        let mut blocks = [[0; ROW_BYTES]; TILE];
        let mut loaded = [[0; TILE]; MAX_LOADS];
        for (block_index, packed) in tile.chunks_mut(TILE * self.block_bytes).enumerate() {
            for (row, (block, bytes)) in blocks.iter_mut().zip(file.chunks_exact(row_bytes)).enumerate() {
                prefetch_next_tile(s, file, block_index * TILE + row, self.block_bytes);
                block[..self.block_bytes].copy_from_slice(&bytes[block_index * self.block_bytes..][..self.block_bytes]);
            }
            for (column, &byte) in loaded.iter_mut().zip(&self.loads) {
                load_column(&blocks, byte, column);
            }
            s.enter(
                #[inline(always)]
                || {
                    let mut rest = packed;
                    for output in &self.outputs {
                        output.write(
                            &loaded,
                            rest.split_off_mut(..TILE * output.bytes).expect("the fields fit the block"),
                        );
                    }
                },
            );
        }
    }
}

/// Loads the word at `byte` of each row's block.
#[inline(never)]
fn load_column(blocks: &[[u8; ROW_BYTES]; TILE], byte: usize, column: &mut Column) {
    for (word, block) in column.iter_mut().zip(blocks) {
        *word = u32::from_le_bytes(*block[byte..].first_chunk().expect("the word is in the buffer"));
    }
}

/// Stores the eight bits from `first_bit` of each word as a one-byte field.
#[inline(always)]
fn store_byte(words: &Column, first_bit: u32, field: &mut [u8]) {
    for (to, word) in cast_slice_mut::<u8, [u8; TILE]>(field)[0].iter_mut().zip(words) {
        *to = word.wrapping_shr(first_bit) as u8;
    }
}

impl Output {
    /// Computes the value for every row, and stores it in `fields`.
    #[inline(always)]
    fn write(&self, loaded: &[Column], fields: &mut [u8]) {
        match (&self.moves[..], self.map) {
            (&[Move { load, shift: 0, .. }], None) => return self.store(&loaded[load], fields),
            (&[Move { load, shift, .. }], None) if self.bytes == 1 => {
                return store_byte(&loaded[load], shift.unsigned_abs(), fields);
            }
            _ => {}
        }
        let mut values = [0; TILE];
        for &Move { load, shift, mask } in &self.moves {
            let pairs = values.iter_mut().zip(&loaded[load]);
            if shift >= 0 {
                for (value, word) in pairs {
                    *value |= word.wrapping_shl(shift as u32) & mask;
                }
            } else {
                for (value, word) in pairs {
                    *value |= word.wrapping_shr(shift.unsigned_abs()) & mask;
                }
            }
        }
        if let Some(map) = self.map {
            map(&mut values);
        }
        self.store(&values, fields);
    }

    #[inline(always)]
    fn store(&self, values: &Column, fields: &mut [u8]) {
        if self.splits_bytes {
            // Bytes are taken from halfwords, since a vector narrows twice as many of those at a time.
            let low: [u16; TILE] = std::array::from_fn(|row| values[row] as u16);
            let high: [u16; TILE] = std::array::from_fn(|row| (values[row] >> 16) as u16);
            let fields = &mut cast_slice_mut::<u8, [[u8; TILE]; 4]>(fields)[0];
            for row in 0..TILE {
                fields[0][row] = low[row] as u8;
                fields[1][row] = (low[row] >> 8) as u8;
                fields[2][row] = high[row] as u8;
                fields[3][row] = (high[row] >> 8) as u8;
            }
        } else if self.bytes == 1 {
            store_byte(values, 0, fields);
        } else if self.bytes == 2 {
            for (to, &value) in cast_slice_mut::<u8, [u16; TILE]>(fields)[0].iter_mut().zip(values) {
                *to = value as u16;
            }
        } else {
            cast_slice_mut::<u8, Column>(fields)[0] = *values;
        }
    }
}
