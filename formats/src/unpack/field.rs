//! Arrays of bit fields inside a quantised block, and the code that reads them.
//!
//! The readers are always inlined. A caller that holds a constant [`Field`] therefore compiles to the same loads,
//! shifts and masks that one would write by hand for that format.

/// A word with the value 1 in each of its four bytes.
const ONE_PER_BYTE: u32 = 0x0101_0101;
/// The most planes in a field. IQ1_M scatters its block scale over four nibbles.
const MAX_PLANES: usize = 4;

/// A group of adjacent bits that every element of a [`Field`] has, such as the low nibble of each code.
///
/// Bits are numbered from the lowest bit of the block's first byte. An element's position is found by writing its index
/// as three digits, in the radices `counts`, and multiplying each digit by its stride.
#[derive(Clone, Copy, Debug)]
pub(super) struct BitPlane {
    first_bit: usize,
    width: usize,
    counts: [usize; 2],
    strides: [usize; 3],
}

impl BitPlane {
    /// Elements of `width` bits that follow each other from `first_byte` on, lowest bits first.
    pub const fn packed(first_byte: usize, width: usize) -> Self {
        Self { first_bit: 8 * first_byte, width, counts: [1, 1], strides: [width; 3] }
    }

    /// ggml's usual order. The lowest `width` bits of `run` adjacent bytes hold `run` elements, the next bits of those
    /// bytes hold the next `run`, and so on until the bytes are full and the following `run` bytes begin.
    pub const fn striped(first_byte: usize, width: usize, run: usize) -> Self {
        Self { first_bit: 8 * first_byte, width, counts: [run, 8 / width], strides: [8, width, 8 * run] }
    }

    /// Elements in groups of four. They are `stride` bits apart within a group, and groups are `group_stride` bits
    /// apart.
    pub const fn in_fours(first_bit: usize, width: usize, stride: usize, group_stride: usize) -> Self {
        Self { first_bit, width, counts: [4, 1], strides: [stride, 0, group_stride] }
    }

    /// Elements that start every `stride` bits.
    pub const fn strided(first_bit: usize, width: usize, stride: usize) -> Self {
        Self { first_bit, width, counts: [1, 1], strides: [stride; 3] }
    }

    /// The position of an element's lowest bit.
    #[inline(always)]
    const fn position(&self, index: usize) -> usize {
        let run = index / self.counts[0];
        self.first_bit
            + index % self.counts[0] * self.strides[0]
            + run % self.counts[1] * self.strides[1]
            + run / self.counts[1] * self.strides[2]
    }

    /// Whether the elements form one stream of bits, with no gaps.
    #[inline(always)]
    const fn is_packed(&self) -> bool {
        self.counts[0] == 1 && self.strides[2] == self.width
    }

    /// This plane's bits of elements `4 · quad` to `4 · quad + 3`, in the low bits of a byte each.
    #[inline(always)]
    fn read_quad(&self, block: &[u8], quad: usize) -> u32 {
        let position = self.position(4 * quad);
        let mask = (1 << self.width) - 1;
        if self.strides[0] == 8 {
            return read_bits(block, position / 8 * 8, 32) >> (position % 8) & (mask * ONE_PER_BYTE);
        }
        assert!(self.is_packed(), "codes are striped or packed");
        let bits = read_bits(block, position, 4 * self.width);
        match self.width {
            1 => (bits * 0x0020_4081) & ONE_PER_BYTE,
            2 => (bits | bits << 6 | bits << 12 | bits << 18) & (3 * ONE_PER_BYTE),
            width => {
                let pairs = bits & ((1 << (2 * width)) - 1) | bits >> (2 * width) << 16;
                let even_bytes = mask * 0x0001_0001;
                pairs & even_bytes | (pairs >> width & even_bytes) << 8
            }
        }
    }
}

/// Reads `width` bits from bit `position`, touching no byte beyond them. They must lie within four bytes.
#[inline(always)]
fn read_bits(block: &[u8], position: usize, width: usize) -> u32 {
    let at = position / 8;
    let shift = position % 8;
    let window = match shift + width {
        0..=8 => block[at] as u32,
        9..=16 => block[at] as u32 | (block[at + 1] as u32) << 8,
        17..=24 => block[at] as u32 | (block[at + 1] as u32) << 8 | (block[at + 2] as u32) << 16,
        _ => u32::from_le_bytes(*block[at..].first_chunk().expect("the field is in the block")),
    };
    window >> shift & u32::MAX >> (32 - width)
}

/// An array of unsigned integers in a block, such as its codes or its sub-block scales, and where their bits lie.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    count: usize,
    width: usize,
    plane_count: usize,
    /// The planes from an element's lowest bits to its highest.
    planes: [BitPlane; MAX_PLANES],
}

impl Field {
    /// A field that the format does not have.
    pub(super) const ABSENT: Self = Self::new(0, &[]);

    /// `count` elements, each made of its bits in these planes, lowest first.
    #[inline(always)]
    pub(super) const fn new(count: usize, planes: &[BitPlane]) -> Self {
        let mut field = Self { count, width: 0, plane_count: 0, planes: [BitPlane::packed(0, 0); MAX_PLANES] };
        while field.plane_count < planes.len() {
            field.planes[field.plane_count] = planes[field.plane_count];
            field.width += planes[field.plane_count].width;
            field.plane_count += 1;
        }
        field
    }

    /// `count` elements of `width` bits that follow each other from `first_byte` on.
    #[inline(always)]
    pub(super) const fn packed(count: usize, first_byte: usize, width: usize) -> Self {
        Self::new(count, &[BitPlane::packed(first_byte, width)])
    }

    /// One half-precision float at this byte.
    pub(super) const fn half(byte: usize) -> Self {
        Self::packed(1, byte, 16)
    }

    /// The number of elements in a block. It is zero if the format does not have this field.
    #[inline(always)]
    pub const fn count(&self) -> usize {
        self.count
    }

    /// The number of bits in an element.
    #[inline(always)]
    pub const fn width(&self) -> usize {
        self.width
    }

    /// The position in the block of each bit of an element, lowest first.
    pub fn bit_positions(&self, index: usize) -> impl Iterator<Item = usize> + '_ {
        assert!(index < self.count, "the field has {} elements, and no element {index}", self.count);
        self.planes[..self.plane_count].iter().flat_map(move |plane| (plane.position(index)..).take(plane.width))
    }

    /// The bytes of a block that hold this field, if its elements are whole bytes that follow each other.
    pub const fn byte_range(&self) -> Option<std::ops::Range<usize>> {
        let plane = &self.planes[0];
        if self.plane_count != 1 || !plane.is_packed() || !(plane.first_bit | plane.width).is_multiple_of(8) {
            return None;
        }
        Some(plane.first_bit / 8..(plane.first_bit + self.count * plane.width) / 8)
    }

    /// Reads one element.
    #[inline(always)]
    pub fn read(&self, block: &[u8], index: usize) -> u32 {
        let mut value = 0;
        let mut remaining = self.plane_count;
        while remaining > 0 {
            remaining -= 1;
            let plane = &self.planes[remaining];
            value =
                u32::unbounded_shl(value, plane.width as u32) | read_bits(block, plane.position(index), plane.width);
        }
        value
    }

    /// Reads a *quad*: elements `4 · quad` to `4 · quad + 3` as the bytes of a word, the first lowest.
    #[inline(always)]
    pub fn read_quad(&self, block: &[u8], quad: usize) -> u32 {
        let low = self.planes[0].read_quad(block, quad);
        match self.plane_count {
            1 => low,
            2 => low | self.planes[1].read_quad(block, quad) << self.planes[0].width,
            _ => panic!("codes have one or two planes"),
        }
    }

    /// Reads `count` elements from `first` on into one word, with no gaps and the first lowest.
    #[inline(always)]
    pub fn read_packed(&self, block: &[u8], first: usize, count: usize) -> u32 {
        if self.plane_count == 1 && self.planes[0].is_packed() {
            return read_bits(block, self.planes[0].position(first), count * self.width);
        }
        (0..count).fold(0, |word, nth| word | self.read(block, first + nth) << (nth * self.width))
    }

    /// Overwrites one element with the low bits of `value`, and leaves the rest of the block alone.
    pub fn write(&self, block: &mut [u8], index: usize, value: u32) {
        for (bit, position) in self.bit_positions(index).enumerate() {
            let byte = &mut block[position / 8];
            *byte = *byte & !(1 << (position % 8)) | ((value >> bit & 1) as u8) << (position % 8);
        }
    }
}
