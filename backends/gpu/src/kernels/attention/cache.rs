//! The layout of a page of the KV cache, its readers and writers, and the kernel that appends to it.

use cubecl::prelude::*;
use tensorweld_codegen::KvCacheType;
use tensorweld_driver::Access;
use tensorweld_formats::Format;
use tensorweld_graph::{Extent, PAGE_TOKENS, Rows};

use crate::definition::{Definition, Kernel, Quad, UNITS};
use crate::intrinsics::{pack_halves, unpack_half};
use crate::kernels::banks::{Banking, Banks};
use crate::kernels::batch_table::BatchTable;
use crate::kernels::matmul::matrix::widen;
use crate::kernels::quads::{quad_of_run, view};

/// Four halves, packed in two words.
pub(super) type HalfQuad = Vector<u32, Const<2>>;

/// The page of a token that stores nothing, because the cache has a row only for each whole block of tokens and this
/// token ends none.
const NO_PAGE: usize = u32::MAX as usize;

/// The quads of a packet of a quantised KV cache: two groups, whose scales share the word after their codes.
const PACKET_QUADS: usize = 2 * GROUP_QUADS;
const GROUP_QUADS: usize = KvCacheType::GROUP / 4;

/// Flash attention's instructions take this many columns at a time.
pub(super) const FLASH_COLUMNS: usize = 16;

/// The layout of a page. For each KV head, it holds the keys as `[element, token]` and then the values as
/// `[token, element]`. So neighbouring units read neighbouring elements when each scores a token, and also when each
/// sums a quad of the values.
///
/// An *element* is a quad of floats or halves or, in a quantised KV cache, a word. A *packet* is what one unit appends:
/// a quad or, in a quantised KV cache, two groups with their scales.
///
/// For flash attention, rows of halves are padded with zeros to [`FLASH_COLUMNS`]. Keys and values are then both in the
/// *cores* that tensor cores read, `[token / 8, column / 8, 8 tokens, 8 columns]`, so that one copy stages them.
/// Quantised values are `[element, token]`, like keys. MLA's latents stay `[token, element]`, since they may be
/// gathered.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PageShape {
    /// The KV heads.
    pub heads: usize,
    /// The width of a key, or 0 if the cache holds latents.
    pub key_width: usize,
    /// The width of a value or a latent, or 0 if the cache holds only keys.
    pub value_width: usize,
    pub element: KvCacheType,
    /// Which tokens have rows: all, a sliding window, or one for each block.
    pub extent: Extent,
    /// For a sliding window, the pages of each sequence's ring.
    pub ring: Option<usize>,
    /// Whether the device has flash attention.
    pub is_for_flash: bool,
}

impl PageShape {
    /// The size of one page.
    pub fn bytes(self) -> usize {
        let element_bytes = if self.element.is_quantised() { 4 } else { self.element.bits() / 2 };
        self.heads * self.token_packets() * self.packet_elements() * self.extent.page_rows() * element_bytes
    }

    pub(super) fn key_quads(self) -> usize {
        self.key_width.div_ceil(4)
    }

    fn packet_quads(self) -> usize {
        if self.element.is_quantised() { PACKET_QUADS } else { 1 }
    }

    /// The quads of codes in a word.
    fn word_quads(self) -> usize {
        (8 / self.element.bits()).max(1)
    }

    /// The elements of a packet: one, or in a quantised KV cache the words of its codes and its scales.
    fn packet_elements(self) -> usize {
        if self.element.is_quantised() { PACKET_QUADS / self.word_quads() + 1 } else { 1 }
    }

    /// Whether keys and values are padded to [`FLASH_COLUMNS`].
    fn is_padded(self) -> bool {
        self.is_for_flash && self.element == KvCacheType::F16 && self.value_width > 0
    }

    /// Whether keys and values are laid out as the cores that tensor cores read.
    fn is_in_cores(self) -> bool {
        self.is_padded() && self.key_width > 0 && self.extent.block() == 1
    }

    /// Whether the keys, or the values, are `[element, token]`, unless they are in cores.
    fn is_by_element(self, is_key: bool) -> bool {
        is_key || (self.is_for_flash && self.element.is_quantised() && self.key_width > 0)
    }

    fn width(self, is_key: bool) -> usize {
        if is_key { self.key_width } else { self.value_width }
    }

    /// The packets of one head's key, or of its value.
    fn packets(self, is_key: bool) -> usize {
        let padding = if self.is_padded() { FLASH_COLUMNS } else { 1 };
        self.width(is_key).next_multiple_of(padding).div_ceil(4 * self.packet_quads())
    }

    fn token_packets(self) -> usize {
        self.packets(true) + self.packets(false)
    }
}

/// A kernel's view of a KV cache. Only the banks of the cache's own element type have buffers.
#[derive(CubeType)]
pub(crate) struct Cache {
    halves: Banks<HalfQuad>,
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
    /// A C++ expression for the address of a page of an F16 cache.
    pub(super) fn address(&self, page: &str) -> String {
        self.halves.address(page, self.shape.bytes())
    }
}

#[cube]
impl Cache {
    /// The physical page that holds the `nth` page of a token's sequence. A sliding window's pages are counted through
    /// the rings of all slots.
    pub fn page(&self, table: &BatchTable, row: usize, nth: usize) -> usize {
        let ring = comptime![self.shape.ring];
        if comptime![ring.is_some()] {
            table.slot(row) * comptime![ring.unwrap()] + nth % comptime![ring.unwrap()]
        } else {
            table.page(row, nth)
        }
    }

    /// The physical page that holds the `nth` key or latent of a token's sequence, and its index in that page.
    pub fn locate(&self, table: &BatchTable, row: usize, nth: usize) -> (usize, usize) {
        let block = comptime![self.shape.extent.block()];
        let tokens = comptime![self.shape.extent.page_rows()];
        (self.page(table, row, (nth * block + comptime![block - 1]) / PAGE_TOKENS), nth % tokens)
    }

    /// One quad of a token's key, as floats.
    pub fn key(&self, page: usize, head: usize, token: usize, quad: usize) -> Quad<f32> {
        self.read(page, head, token, quad, true)
    }

    /// One quad of a token's value or latent, as floats.
    pub fn value(&self, page: usize, head: usize, token: usize, quad: usize) -> Quad<f32> {
        self.read(page, head, token, quad, false)
    }

    /// A quad of a key or a value of an F16 cache, as it is stored.
    pub fn halves(&self, page: usize, head: usize, token: usize, quad: usize, #[comptime] is_key: bool) -> HalfQuad {
        self.halves.read(page, self.element_index(head, token, quad, is_key))
    }

    /// The index in a page of the `nth` element of a token's key or value.
    pub fn element_index(&self, head: usize, token: usize, nth: usize, #[comptime] is_key: bool) -> usize {
        let packet_elements = comptime![self.shape.packet_elements()];
        let keys = comptime![self.shape.packets(true) * packet_elements];
        let values = comptime![self.shape.packets(false) * packet_elements];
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

    /// The `nth` quad of a key or a value, as floats.
    fn read(&self, page: usize, head: usize, token: usize, nth: usize, #[comptime] is_key: bool) -> Quad<f32> {
        if comptime![self.shape.element == KvCacheType::F16] {
            let words = self.halves(page, head, token, nth, is_key);
            widen(words[0], words[1], comptime![Format::F16])
        } else if comptime![self.shape.element == KvCacheType::F32] {
            self.floats.read(page, self.element_index(head, token, nth, is_key))
        } else {
            let packet_elements = comptime![self.shape.packet_elements()];
            let per_word = comptime![self.shape.word_quads()];
            let first = nth / PACKET_QUADS * packet_elements;
            let within = nth % PACKET_QUADS;
            let word = self.words.read(page, self.element_index(head, token, first + within / per_word, is_key));
            let scales = self.words.read(page, self.element_index(head, token, first + packet_elements - 1, is_key));
            self.dequantise(word, within % per_word, unpack_half(scales, (within / GROUP_QUADS) as u32))
        }
    }

    /// Dequantises the `nth` quad of a word of codes.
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

    /// Dequantises one group of a key or a value, which shares one scale, into `values`. It is for CUDA alone.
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
        let packet_elements = comptime![self.shape.packet_elements()];
        let per_word = comptime![self.shape.word_quads()];
        let words = comptime![GROUP_QUADS / per_word];
        let stride = comptime![if self.shape.is_by_element(is_key) { self.shape.extent.page_rows() } else { 1 }];
        let scales = self
            .words
            .read(page, self.element_index(head, token, group / 2 * packet_elements + packet_elements - 1, is_key));
        let scale = unpack_half(scales, (group % 2) as u32);
        let first = self.element_index(head, token, group / 2 * packet_elements + group % 2 * words, is_key);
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

    /// Stores a packet of one head of a token, quantising it if the cache is quantised.
    fn write(&mut self, location: &HeadLocation, packet: usize, input: &Array<Quad<f32>>, #[comptime] is_key: bool) {
        let shape = comptime![self.shape];
        let input = view::<f32>(input);
        let width = comptime![shape.width(is_key)];
        let quads = comptime![shape.packets(is_key) * shape.packet_quads()];
        if comptime![shape.element.is_quantised()] {
            let first = packet * comptime![shape.packet_elements()];
            let zero_point = comptime![(1u32 << (shape.element.bits() - 1)) as f32];
            let group_quads = comptime![PACKET_QUADS / 2];
            let per_word = comptime![shape.word_quads()];
            let mut scales = 0u32;
            for group in 0..2usize {
                let start = packet * PACKET_QUADS + group * group_quads;
                let mut low = Quad::new(0.0f32);
                let mut high = Quad::new(0.0f32);
                for nth in 0..group_quads {
                    let quad = quad_of_run::<f32>(&input, location.batch_head, start + nth, width, quads);
                    low = low.min(quad);
                    high = high.max(quad);
                }
                let low = low[0].min(low[1]).min(low[2].min(low[3]));
                let high = high[0].max(high[1]).max(high[2].max(high[3]));
                // The value of the largest magnitude gets the lowest code.
                let exact_scale = select(high > -low, high, low) * comptime![-1.0 / zero_point];
                let scale_bits = pack_halves(exact_scale, exact_scale) & 0xFFFF;
                scales |= scale_bits << (16 * group as u32);
                let scale = unpack_half(scale_bits, 0u32);
                let divisor = Quad::new(select(scale == 0.0, 1.0f32, scale));
                for word in 0..comptime![group_quads / per_word] {
                    let mut codes = 0u32;
                    #[unroll]
                    for nth in 0..per_word {
                        let quad = quad_of_run::<f32>(
                            &input,
                            location.batch_head,
                            start + word * per_word + nth,
                            width,
                            quads,
                        ) / divisor;
                        #[unroll]
                        for lane in 0..4usize {
                            let code = (quad[lane] + comptime![zero_point + 0.5])
                                .max(0.0f32)
                                .min(comptime![2.0 * zero_point - 1.0]);
                            codes |=
                                u32::cast_from(code) << comptime![((4 * nth + lane) * shape.element.bits()) as u32];
                        }
                    }
                    let index = self.element_index(
                        location.head,
                        location.token,
                        first + group * comptime![group_quads / per_word] + word,
                        is_key,
                    );
                    self.words.write(location.page, index, codes);
                }
            }
            let index = self.element_index(
                location.head,
                location.token,
                first + comptime![shape.packet_elements() - 1],
                is_key,
            );
            self.words.write(location.page, index, scales);
        } else {
            self.write_quad(
                location,
                packet,
                quad_of_run::<f32>(&input, location.batch_head, packet, width, quads),
                is_key,
            );
        }
    }

    fn write_quad(&mut self, location: &HeadLocation, nth: usize, quad: Quad<f32>, #[comptime] is_key: bool) {
        let index = self.element_index(location.head, location.token, nth, is_key);
        if comptime![self.shape.element == KvCacheType::F16] {
            let mut words = HalfQuad::empty();
            words[0] = pack_halves(quad[0], quad[1]);
            words[1] = pack_halves(quad[2], quad[3]);
            self.halves.write(location.page, index, words);
        } else {
            self.floats.write(location.page, index, quad);
        }
    }

    /// The page that a token is appended to and its index there, from the batch table alone. If the token ends no
    /// block, the page is [`NO_PAGE`].
    #[allow(dead_code, reason = "row programs call only its expansion")]
    pub fn destination(&self, table: &BatchTable, row: usize) -> (usize, usize) {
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

    /// Appends the `nth` quad of one head's key or value of a token, to a cache that is not quantised. A latent counts
    /// as a value.
    ///
    /// Every quad of the head must be appended, with zeros past its width. A token that ends no block stores nothing.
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
            let location = HeadLocation { page, head, token, batch_head: 0usize };
            self.write_quad(&location, nth, quad, is_key);
            let quads = comptime![self.shape.width(is_key).div_ceil(4)];
            #[unroll]
            for padding in quads..comptime![self.shape.packets(is_key)] {
                if nth + 1 == quads {
                    self.write_quad(&location, padding, Quad::new(0.0f32), is_key);
                }
            }
        }
    }
}

/// The rows that a token's sequence has in the cache, with the token's own.
#[cube]
pub(super) fn cached_rows(table: &BatchTable, row: usize, #[comptime] shape: PageShape) -> usize {
    (table.position(row) + 1) / comptime![shape.extent.block()]
}

/// Where one head of one token goes in the cache.
#[derive(CubeType)]
pub(super) struct HeadLocation {
    page: usize,
    head: usize,
    token: usize,
    /// The head's index among all KV heads of the batch.
    batch_head: usize,
}

/// The kernel that appends keys and values, or latents, to the KV cache. A unit takes one packet. Its buffers are the
/// batch table, the cache's banks, and the keys or the values or both.
#[derive(Debug)]
pub(crate) struct Append {
    pub shape: PageShape,
    pub pages: Banking,
}

impl Append {
    /// The cubes for each token.
    pub fn cubes(&self) -> usize {
        (self.shape.heads * self.shape.token_packets()).div_ceil(UNITS)
    }
}

impl Kernel for Append {
    fn name(&self) -> &'static str {
        "kv_append"
    }

    fn describe(&self) -> String {
        format!("{:?} pages, one packet per unit", self.shape.element)
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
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
    table: &BatchTable,
    cache: &mut Cache,
    keys: &Array<Quad<f32>>,
    values: &Array<Quad<f32>>,
    #[comptime] shape: PageShape,
) {
    let row = table.cube_row(comptime![Rows::Tokens]);
    let unit = CUBE_POS_Y as usize * UNITS + UNIT_POS_X as usize;
    let key_packets = comptime![shape.packets(true)];
    let packets = comptime![shape.token_packets()];
    let head = unit / packets;
    let nth = unit % packets;
    let position = table.position(row);
    let block = comptime![shape.extent.block()];
    if head < shape.heads && (position + 1) % block == 0 {
        let (page, token) = cache.locate(table, row, position / block);
        let location = HeadLocation { page, head, token, batch_head: row * shape.heads + head };
        if comptime![key_packets > 0] {
            if nth < key_packets {
                cache.write(&location, nth, keys, true);
            }
        }
        if comptime![packets > key_packets] {
            if nth >= key_packets {
                cache.write(&location, nth - key_packets, values, false);
            }
        }
    }
}
