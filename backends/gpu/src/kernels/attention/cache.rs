//! The layout of a page of keys and values, and the kernel that appends to it.

use cubecl::prelude::*;
use tensorweld_codegen::KvCacheType;
use tensorweld_driver::Access;
use tensorweld_formats::Format;
use tensorweld_graph::{Extent, PAGE_TOKENS, Rows};

use crate::definition::{Definition, Kernel, Quad, UNITS};
use crate::intrinsics::{pack_halves, unpack_half};
use crate::kernels::banks::{Banking, Banks};
use crate::kernels::matmul::matrix::widen;
use crate::kernels::quads::{quad_of_run, view};
use crate::kernels::table::Table;

pub(super) type Halves = Vector<u32, Const<2>>;

/// Where a token goes that ends no block.
const NO_PAGE: usize = u32::MAX as usize;

/// The quads of a coded piece: two groups, whose scales share the word after their codes.
const PIECE_QUADS: usize = 2 * GROUP_QUADS;
const GROUP_QUADS: usize = KvCacheType::GROUP / 4;

/// Flash attention's instructions take this many columns at a time.
pub(super) const FLASH_COLUMNS: usize = 16;

/// A page holds, for each head, its keys as `[element, token]` and then its values as `[token, element]`. So
/// neighbouring units read neighbouring elements when each scores a token, and also when each sums a quad of the
/// values.
///
/// An *element* is a quad of floats, or a word of a coded piece. A *piece* is what one unit appends: a quad, or two
/// groups.
///
/// For flash attention, rows of halves are padded with zeros to [`FLASH_COLUMNS`]. Keys and values are then both in the
/// *cores* that tensor cores read, `[token / 8, column / 8, 8 tokens, 8 columns]`, so that one copy stages them.
/// Quantised values are `[element, token]`, like keys. Latents stay `[token, element]`, since they may be gathered.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PageShape {
    pub heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    pub element: KvCacheType,
    pub extent: Extent,
    /// The pages of its ring, if it is a window.
    pub ring: Option<usize>,
    /// Whether the device has flash attention.
    pub is_for_flash: bool,
}

impl PageShape {
    pub fn bytes(self) -> usize {
        let element_bytes = if self.element.is_quantised() { 4 } else { self.element.bits() / 2 };
        self.heads * self.token_pieces() * self.piece_elements() * self.extent.page_rows() * element_bytes
    }

    pub(super) fn key_quads(self) -> usize {
        self.key_width.div_ceil(4)
    }

    fn piece_quads(self) -> usize {
        if self.element.is_quantised() { PIECE_QUADS } else { 1 }
    }

    /// The quads of codes in a word.
    fn word_quads(self) -> usize {
        (8 / self.element.bits()).max(1)
    }

    fn piece_elements(self) -> usize {
        if self.element.is_quantised() { PIECE_QUADS / self.word_quads() + 1 } else { 1 }
    }

    fn is_padded(self) -> bool {
        self.is_for_flash && self.element == KvCacheType::F16 && self.value_width > 0
    }

    fn is_in_cores(self) -> bool {
        self.is_padded() && self.key_width > 0 && self.extent.block() == 1
    }

    /// Whether the keys, or the values, are `[element, token]` if they are not in cores.
    fn is_by_element(self, is_key: bool) -> bool {
        is_key || (self.is_for_flash && self.element.is_quantised() && self.key_width > 0)
    }

    fn width(self, is_key: bool) -> usize {
        if is_key { self.key_width } else { self.value_width }
    }

    fn pieces(self, is_key: bool) -> usize {
        let padding = if self.is_padded() { FLASH_COLUMNS } else { 1 };
        self.width(is_key).next_multiple_of(padding).div_ceil(4 * self.piece_quads())
    }

    fn token_pieces(self) -> usize {
        self.pieces(true) + self.pieces(false)
    }
}

/// All pages. The banks of the other element types have no buffers.
#[derive(CubeType)]
pub(crate) struct Cache {
    halves: Banks<Halves>,
    floats: Banks<Quad<f32>>,
    words: Banks<u32>,
    #[cube(comptime)]
    shape: PageShape,
}

impl Cache {
    pub fn declare(definition: &mut Definition, shape: PageShape, pages: Banking, access: Access) -> CacheExpand {
        let only_if = |is_used| if is_used { pages } else { Banking { banks: 0, ..pages } };
        let halves = Banks::declare(definition, only_if(shape.element == KvCacheType::F16), access);
        let floats = Banks::declare(definition, only_if(shape.element == KvCacheType::F32), access);
        CacheExpand {
            halves,
            floats,
            words: Banks::declare(definition, only_if(shape.element.is_quantised()), access),
            shape,
        }
    }
}

impl CacheExpand {
    /// A C++ expression for the first byte of a page of halves.
    pub(super) fn address(&self, page: &str) -> String {
        self.halves.address(page, self.shape.bytes())
    }
}

#[cube]
impl Cache {
    /// Where the `nth` page of a token's sequence is kept. A window's are counted through the rings of all slots.
    pub fn page(&self, table: &Table, row: usize, nth: usize) -> usize {
        let ring = comptime![self.shape.ring];
        if comptime![ring.is_some()] {
            table.slot(row) * comptime![ring.unwrap()] + nth % comptime![ring.unwrap()]
        } else {
            table.page(row, nth)
        }
    }

    /// The page that has the `nth` key or latent of a token's sequence, and its index there.
    pub fn locate(&self, table: &Table, row: usize, nth: usize) -> (usize, usize) {
        let (block, tokens) = (comptime![self.shape.extent.block()], comptime![self.shape.extent.page_rows()]);
        (self.page(table, row, (nth * block + comptime![block - 1]) / PAGE_TOKENS), nth % tokens)
    }

    pub fn key(&self, page: usize, head: usize, token: usize, quad: usize) -> Quad<f32> {
        self.read(page, head, token, quad, true)
    }

    pub fn value(&self, page: usize, head: usize, token: usize, quad: usize) -> Quad<f32> {
        self.read(page, head, token, quad, false)
    }

    /// A quad of a key or a value as it is stored, if that is as halves.
    pub fn halves(&self, page: usize, head: usize, token: usize, quad: usize, #[comptime] is_key: bool) -> Halves {
        self.halves.read(page, self.at(head, token, quad, is_key))
    }

    /// Where a page has the `nth` element of a token's key or value.
    pub fn at(&self, head: usize, token: usize, nth: usize, #[comptime] is_key: bool) -> usize {
        let each = comptime![self.shape.piece_elements()];
        let (keys, values) = (comptime![self.shape.pieces(true) * each], comptime![self.shape.pieces(false) * each]);
        let tokens = comptime![self.shape.extent.page_rows()];
        if comptime![self.shape.is_in_cores()] {
            let start = (head * comptime![keys + values] + comptime![if is_key { 0 } else { keys }]) * tokens;
            let quads = comptime![if is_key { keys } else { values }];
            start + token / 8 * comptime![8 * quads] + nth / 2 * 16 + token % 8 * 2 + nth % 2
        } else if comptime![self.shape.is_by_element(is_key)] {
            (head * comptime![keys + values] + comptime![if is_key { 0 } else { keys }] + nth) * tokens + token
        } else {
            (head * comptime![keys + values] + keys) * tokens + token * values + nth
        }
    }

    fn read(&self, page: usize, head: usize, token: usize, nth: usize, #[comptime] is_key: bool) -> Quad<f32> {
        if comptime![self.shape.element == KvCacheType::F16] {
            let words = self.halves(page, head, token, nth, is_key);
            widen(words[0], words[1], comptime![Format::F16])
        } else if comptime![self.shape.element == KvCacheType::F32] {
            self.floats.read(page, self.at(head, token, nth, is_key))
        } else {
            let (each, per_word) = (comptime![self.shape.piece_elements()], comptime![self.shape.word_quads()]);
            let first = nth / PIECE_QUADS * each;
            let within = nth % PIECE_QUADS;
            let word = self.words.read(page, self.at(head, token, first + within / per_word, is_key));
            let scales = self.words.read(page, self.at(head, token, first + each - 1, is_key));
            self.dequantise(word, within % per_word, unpack_half(scales, (within / GROUP_QUADS) as u32))
        }
    }

    /// The `nth` quad of a word of codes.
    fn dequantise(&self, word: u32, nth: usize, scale: f32) -> Quad<f32> {
        let bits = comptime![self.shape.element.bits() as u32];
        let codes = word >> (nth as u32 * 16);
        let mut values = Quad::<f32>::empty();
        #[unroll]
        for lane in 0..4usize {
            let code = (codes >> comptime![lane as u32 * bits]) & comptime![(1u32 << bits) - 1];
            values[lane] = f32::cast_from(code) - comptime![(1u32 << (bits - 1)) as f32];
        }
        values * Quad::new(scale)
    }

    /// The elements of a quantised key or value that share one scale. It is for CUDA alone.
    #[allow(dead_code, reason = "a hook calls its expansion")]
    pub fn read_group(
        &self,
        page: usize,
        head: usize,
        token: usize,
        group: usize,
        values: &mut Array<f32>,
        #[comptime] is_key: bool,
    ) {
        let each = comptime![self.shape.piece_elements()];
        let per_word = comptime![self.shape.word_quads()];
        let words = comptime![GROUP_QUADS / per_word];
        let stride = comptime![if self.shape.is_by_element(is_key) { self.shape.extent.page_rows() } else { 1 }];
        let scales = self.words.read(page, self.at(head, token, group / 2 * each + each - 1, is_key));
        let scale = unpack_half(scales, (group % 2) as u32);
        let first = self.at(head, token, group / 2 * each + group % 2 * words, is_key);
        #[unroll]
        for word in 0..words {
            let codes = self.words.read_displaced(page, first, comptime![word * stride]);
            #[unroll]
            for nth in 0..per_word {
                let quad = self.dequantise(codes, nth, scale);
                #[unroll]
                for lane in 0..4usize {
                    values[comptime![4 * (word * per_word + nth) + lane]] = quad[lane];
                }
            }
        }
    }

    /// Stores a piece of one head of a token.
    fn write(&mut self, place: &Place, piece: usize, from: &Array<Quad<f32>>, #[comptime] is_key: bool) {
        let (shape, from) = (comptime![self.shape], view::<f32>(from));
        let width = comptime![shape.width(is_key)];
        let quads = comptime![shape.pieces(is_key) * shape.piece_quads()];
        if comptime![shape.element.is_quantised()] {
            let (first, zero) =
                (piece * comptime![shape.piece_elements()], comptime![(1u32 << (shape.element.bits() - 1)) as f32]);
            let (group_quads, per_word) = (comptime![PIECE_QUADS / 2], comptime![shape.word_quads()]);
            let mut scales = 0u32;
            for group in 0..2usize {
                let (start, mut low, mut high) =
                    (piece * PIECE_QUADS + group * group_quads, Quad::new(0.0f32), Quad::new(0.0f32));
                for nth in 0..group_quads {
                    let quad = quad_of_run::<f32>(&from, place.run, start + nth, width, quads);
                    low = low.min(quad);
                    high = high.max(quad);
                }
                let (low, high) =
                    (low[0].min(low[1]).min(low[2].min(low[3])), high[0].max(high[1]).max(high[2].max(high[3])));
                let exact = select(high > -low, high, low) * comptime![-1.0 / zero];
                let half = pack_halves(exact, exact) & 0xFFFF;
                scales |= half << (16 * group as u32);
                let scale = unpack_half(half, 0u32);
                let divisor = Quad::new(select(scale == 0.0, 1.0f32, scale));
                for word in 0..comptime![group_quads / per_word] {
                    let mut codes = 0u32;
                    #[unroll]
                    for nth in 0..per_word {
                        let quad =
                            quad_of_run::<f32>(&from, place.run, start + word * per_word + nth, width, quads) / divisor;
                        #[unroll]
                        for lane in 0..4usize {
                            let code =
                                (quad[lane] + comptime![zero + 0.5]).max(0.0f32).min(comptime![2.0 * zero - 1.0]);
                            codes |=
                                u32::cast_from(code) << comptime![((4 * nth + lane) * shape.element.bits()) as u32];
                        }
                    }
                    let at = self.at(
                        place.head,
                        place.token,
                        first + group * comptime![group_quads / per_word] + word,
                        is_key,
                    );
                    self.words.write(place.page, at, codes);
                }
            }
            let at = self.at(place.head, place.token, first + comptime![shape.piece_elements() - 1], is_key);
            self.words.write(place.page, at, scales);
        } else {
            self.write_quad(place, piece, quad_of_run::<f32>(&from, place.run, piece, width, quads), is_key);
        }
    }

    fn write_quad(&mut self, place: &Place, nth: usize, quad: Quad<f32>, #[comptime] is_key: bool) {
        let at = self.at(place.head, place.token, nth, is_key);
        if comptime![self.shape.element == KvCacheType::F16] {
            let mut words = Halves::empty();
            words[0] = pack_halves(quad[0], quad[1]);
            words[1] = pack_halves(quad[2], quad[3]);
            self.halves.write(place.page, at, words);
        } else {
            self.floats.write(place.page, at, quad);
        }
    }

    /// The page that a token is appended to and its index there, from the table alone. If the token ends no block, the
    /// page is [`NO_PAGE`].
    #[allow(dead_code, reason = "row programs call only its expansion")]
    pub fn destination(&self, table: &Table, row: usize) -> (usize, usize) {
        let position = table.position(row);
        let block = comptime![self.shape.extent.block()];
        let mut page = NO_PAGE.runtime();
        let mut token = 0usize.runtime();
        if (position + 1) % block == 0 {
            let (own_page, own_token) = self.locate(table, row, position / block);
            page = own_page;
            token = own_token;
        }
        (page, token)
    }

    /// Appends the `nth` quad of one head's key or value of a token, to a cache that is not quantised. A latent is a
    /// value.
    ///
    /// Every quad of the head must be appended, with zeros past its width. A token that ends no block stores nothing.
    /// Lowering has the operands of [`declare`](Self::declare) from `Lowering::pages`.
    pub fn append_quad(
        &mut self,
        page: usize,
        token: usize,
        head: usize,
        nth: usize,
        quad: Quad<f32>,
        #[comptime] is_key: bool,
    ) {
        if page != NO_PAGE {
            let place = Place { page, head, token, run: 0usize };
            self.write_quad(&place, nth, quad, is_key);
            let quads = comptime![self.shape.width(is_key).div_ceil(4)];
            #[unroll]
            for padding in quads..comptime![self.shape.pieces(is_key)] {
                if nth + 1 == quads {
                    self.write_quad(&place, padding, Quad::new(0.0f32), is_key);
                }
            }
        }
    }
}

/// How many rows have been added to a cache, with this token's.
#[cube]
pub(super) fn rows_added(table: &Table, row: usize, #[comptime] shape: PageShape) -> usize {
    (table.position(row) + 1) / comptime![shape.extent.block()]
}

/// One head of one token: where it is kept, and its index among all heads of the step.
#[derive(CubeType)]
pub(super) struct Place {
    page: usize,
    head: usize,
    token: usize,
    run: usize,
}

/// Its buffers are the table, the pages, and the keys or the values or both.
#[derive(Debug)]
pub(crate) struct Append {
    pub shape: PageShape,
    pub pages: Banking,
}

impl Append {
    /// For each token.
    pub fn cubes(&self) -> usize {
        (self.shape.heads * self.shape.token_pieces()).div_ceil(UNITS)
    }
}

impl Kernel for Append {
    fn name(&self) -> &'static str {
        "append"
    }

    fn describe(&self) -> String {
        format!("{:?} pages, a piece to a unit", self.shape.element)
    }

    fn define(&self, definition: &mut Definition) {
        let table = Table::declare(definition);
        let cache = Cache::declare(definition, self.shape, self.pages, Access::Write);
        let keys = definition.buffer(Access::Read);
        let has_both = self.shape.key_width > 0 && self.shape.value_width > 0;
        let values = if has_both { definition.buffer(Access::Read) } else { keys.clone() };
        append::expand(definition.scope(), table, cache, keys, values, self.shape);
    }
}

#[cube]
#[allow(clippy::collapsible_if, reason = "the outer ones are settled at compile time")]
fn append(
    table: &Table,
    cache: &mut Cache,
    keys: &Array<Quad<f32>>,
    values: &Array<Quad<f32>>,
    #[comptime] shape: PageShape,
) {
    let (row, unit) = (table.own_row(comptime![Rows::Tokens]), CUBE_POS_Y as usize * UNITS + UNIT_POS_X as usize);
    let (key_pieces, pieces) = (comptime![shape.pieces(true)], comptime![shape.token_pieces()]);
    let (head, nth) = (unit / pieces, unit % pieces);
    let (position, block) = (table.position(row), comptime![shape.extent.block()]);
    if head < shape.heads && (position + 1) % block == 0 {
        let (page, token) = cache.locate(table, row, position / block);
        let place = Place { page, head, token, run: row * shape.heads + head };
        if comptime![key_pieces > 0] {
            if nth < key_pieces {
                cache.write(&place, nth, keys, true);
            }
        }
        if comptime![pieces > key_pieces] {
            if nth >= key_pieces {
                cache.write(&place, nth - key_pieces, values, false);
            }
        }
    }
}
