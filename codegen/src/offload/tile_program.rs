//! A CPU matmul's arithmetic for one output, as data that another device can run to the same bits.

use std::fmt;

/// How to multiply a tile of weights by a row of activations. One *lane* computes one output.
///
/// A tile is a run of blocks, and a block has several groups of inputs. From a sum of zero, each group in turn is
/// unpacked and then folded into the sum.
pub struct TileProgram {
    /// The weight's format and shape, and the type of the activations. A model's programs with equal names are equal.
    pub name: String,
    /// The form of the activations.
    pub input: InputLayout,
    /// The 32-bit words from one block to the next.
    pub block_words: usize,
    /// For each group of a block, the code that gives its weights. All give equally many words.
    pub unpack: Vec<LaneCode>,
    /// The code that gives the next sum. Its arguments are the sum, the unpacked words, and the group's input entry.
    pub fold: LaneCode,
    /// The codebooks and other tables that the code looks up.
    pub tables: Vec<u32>,
}

impl TileProgram {
    /// The outputs of a tile.
    pub const LANES: usize = 64;
}

impl fmt::Debug for TileProgram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// The *entry* in which one group of a row's activations is given.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InputLayout {
    /// This many floats, padded to at least four.
    Floats(usize),
    /// This many signed bytes, and then four words: their scale; the negated sum of the bytes, times the scale; and as
    /// integers, the sum of the first 16 bytes and the sum of all.
    Int8(usize),
}

impl InputLayout {
    /// The inputs in a group.
    pub fn group(self) -> usize {
        let (Self::Floats(group) | Self::Int8(group)) = self;
        group
    }

    /// The 32-bit words of an entry, which is a multiple of four.
    pub fn entry_words(self) -> usize {
        match self {
            Self::Floats(group) => group.next_multiple_of(4),
            Self::Int8(group) => group / 4 + 4,
        }
    }
}

/// Straight-line code over 32-bit words, in SSA form. A value's number is the index of its instruction.
#[derive(Debug, Clone, Default)]
pub struct LaneCode {
    /// The instructions, in order.
    pub instructions: Vec<LaneInstruction>,
    /// The numbers of the values that it gives.
    pub results: Vec<usize>,
}

/// One operation on earlier values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct LaneInstruction {
    /// What it computes.
    pub op: LaneOp,
    /// The numbers of the values `a`, `b` and `c`, as far as the operation takes them.
    pub operands: [Option<usize>; 3],
}

/// An operation on words. Integers wrap around. Floats are IEEE 754 singles, and each operation rounds once.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum LaneOp {
    /// This word.
    Constant(u32),
    /// The code's argument of this index.
    Argument(usize),
    /// The lane's own word of the table that starts at this index.
    PerLane(usize),
    /// Word `a` of the table that starts at this index.
    Table(usize),
    /// Word `a` of the block, counted from this one.
    Load(usize),
    /// `a & b`.
    And,
    /// `a | b`.
    Or,
    /// `a ^ b`.
    Xor,
    /// `a + b`.
    Add,
    /// `a · b`.
    Mul,
    /// `a << b`.
    ShiftLeft,
    /// `a >> b`, filled with zeros.
    ShiftRight,
    /// `a >> b`, filled with the sign.
    ShiftRightSigned,
    /// `c` plus the dot product of the four signed bytes of `a` and of `b`.
    Dot,
    /// The signed integer `a` as a float.
    Convert,
    /// The half-precision float in the low bits of `a`, as a float.
    WidenHalf,
    /// The float `a + b`.
    FloatAdd,
    /// The float `a − b`.
    FloatSub,
    /// The float `a · b`.
    FloatMul,
    /// The float `a · b + c`.
    FloatMulAdd,
    /// The smaller of the floats `a` and `b`.
    FloatMin,
}
