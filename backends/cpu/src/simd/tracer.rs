//! An instruction set that computes nothing, and writes down what one lane would do as [`LaneCode`].
//!
//! A format's unpack is generic over [`Simd`], so running it on the [`Tracer`] turns it into data that a GPU can follow.
//! No tile layout is thus written a second time. A load is recognised by its address within a stand-in for the block.
//! A vector that is stored elsewhere leaves its value's number there, which a later gather finds.

use std::array::from_fn;
use std::cell::RefCell;
use std::collections::HashMap;
use std::marker::PhantomData;
use std::ops::Range;

use half::f16;
use tensorweld_codegen::offload::{LaneCode, LaneInstruction, LaneOp, TileProgram};

use super::{Index, LANES, Lanes, Simd, decode_e4m3};

const TILE: usize = TileProgram::LANES;
const EVEN_BYTES: u32 = 0x00FF_00FF;
const LOW_BITS: u32 = 0x0101_0101;
const HIGH_BITS: u32 = 0x8080_8080;

/// The number of a value in the code that is being written.
#[derive(Clone, Copy)]
pub(crate) struct Value(u32);

/// Traces code for the tile layouts of the instruction set `S`, whose wide codes are unsigned if `IS_BIASED`.
#[derive(Clone, Copy)]
pub(crate) struct Tracer<S, const IS_BIASED: bool>(PhantomData<S>);

/// The code that is being written on this thread. [`Simd`] is `Copy` and `'static`, so the tracer cannot hold it.
#[derive(Default)]
struct Trace {
    instructions: Vec<LaneInstruction>,
    /// The value of each instruction, so that none is written twice.
    known: HashMap<LaneInstruction, Value>,
    tables: Vec<u32>,
    /// The addresses of the stand-in for the block.
    block: Range<usize>,
    /// For each panel that has been traced, the offset in the block of each of its loads.
    loads: Vec<Vec<usize>>,
}

thread_local! {
    static TRACE: RefCell<Trace> = RefCell::default();
}

/// Returns the tables of all the code that this thread has traced since the last call.
pub(crate) fn take_tables() -> Vec<u32> {
    TRACE.take().tables
}

/// Traces code that loads no vector from a block. `body` returns its results.
pub(crate) fn trace(body: impl FnOnce() -> Vec<Value>) -> LaneCode {
    let results = body().into_iter().map(|value| value.0 as usize).collect();
    TRACE.with_borrow_mut(|trace| {
        trace.known.clear();
        LaneCode { instructions: std::mem::take(&mut trace.instructions), results }
    })
}

/// Traces code that loads from `block`. `body` is called for each panel of the tile, and must do the same for all but
/// for its addresses. The last call, by when all of those are known, gives the code.
pub(crate) fn trace_panels(block: &[u8], body: &dyn Fn(usize) -> Vec<Value>) -> LaneCode {
    let addresses = block.as_ptr_range();
    TRACE.with_borrow_mut(|trace| {
        trace.block = addresses.start.addr()..addresses.end.addr();
        trace.loads.clear();
    });
    let mut code = LaneCode::default();
    for panel in 0..TILE / LANES {
        TRACE.with_borrow_mut(|trace| trace.loads.push(Vec::new()));
        code = trace(|| body(panel));
    }
    code
}

#[inline(never)]
pub(crate) fn emit(op: LaneOp, operands: &[Value]) -> Value {
    let instruction = LaneInstruction { op, operands: from_fn(|nth| operands.get(nth).map(|value| value.0 as usize)) };
    TRACE.with_borrow_mut(|Trace { instructions, known, .. }| {
        *known.entry(instruction).or_insert_with(|| {
            instructions.push(instruction);
            Value(instructions.len() as u32 - 1)
        })
    })
}

pub(crate) fn constant(word: u32) -> Value {
    emit(LaneOp::Constant(word), &[])
}

#[inline(never)]
fn with_constant(op: LaneOp, x: Value, word: u32) -> Value {
    emit(op, &[x, constant(word)])
}

/// The index of a table among all, where it is added unless it is there.
fn table_start(table: &[u32]) -> usize {
    TRACE.with_borrow_mut(|Trace { tables, .. }| {
        tables.windows(table.len()).position(|known| known == table).unwrap_or_else(|| {
            tables.extend(table);
            tables.len() - table.len()
        })
    })
}

/// A word that depends only on the lane's output in the tile.
pub(crate) fn per_output(word: impl Fn(usize) -> u32) -> Value {
    emit(LaneOp::PerLane(table_start(&from_fn::<u32, TILE, _>(word))), &[])
}

/// Loads a field of one, two or four `bytes`, which lies at `offset(output)` in the block, and extends it with zeros.
pub(crate) fn load_field(bytes: usize, offset: impl Fn(usize) -> usize) -> Value {
    let first_word = (0..TILE).map(&offset).fold(usize::MAX, usize::min) / 4;
    let word = emit(LaneOp::Load(first_word), &[per_output(|output| (offset(output) / 4 - first_word) as u32)]);
    if bytes == 4 {
        return word;
    }
    let shifted = emit(LaneOp::ShiftRight, &[word, per_output(|output| (offset(output) % 4 * 8) as u32)]);
    with_constant(LaneOp::And, shifted, (1 << (8 * bytes)) - 1)
}

/// Loads the vector at `address` in the block. Its lane `i` is its element `place(i)`, of `bytes` bytes.
#[inline(never)]
fn load_vector(address: usize, bytes: usize, place: fn(usize) -> usize) -> Value {
    let starts: [usize; TILE / LANES] = TRACE.with_borrow_mut(|Trace { block, loads, .. }| {
        assert!(block.contains(&address), "only the block is loaded from");
        let own = loads.last_mut().expect("a panel is being traced");
        own.push(address - block.start);
        let nth = own.len() - 1;
        // Panels that are still to come are stood in for by this one, in code that is thrown away.
        from_fn(|panel| loads[panel.min(loads.len() - 1)][nth])
    });
    match TRACE.with_borrow(|trace| trace.loads.len() == starts.len()) {
        true => load_field(bytes, |output| starts[output / LANES] + place(output % LANES) * bytes),
        false => constant(0),
    }
}

fn load<T>(from: &Lanes<T>) -> Value {
    load_vector(from.as_ptr().addr(), size_of::<T>(), |lane| lane)
}

/// Looks up each word of an entry of `WORDS` words, at `indices`, which are a field of the block or a stored vector.
fn gather<I: Index, const WORDS: usize>(table: &[u32], indices: &Lanes<I>) -> [Value; WORDS] {
    let is_in_block = TRACE.with_borrow(|trace| trace.block.contains(&indices.as_ptr().addr()));
    let index = if is_in_block { load(indices) } else { Value(indices[0].into()) };
    let index = with_constant(LaneOp::And, index, (table.len() / WORDS - 1) as u32);
    let start = table_start(table);
    from_fn(|word| emit(LaneOp::Table(start + word), &[with_constant(LaneOp::Mul, index, WORDS as u32)]))
}

/// Replaces each byte by that entry of the table, two bytes at a time.
fn look_up(table: &[u8; 16], indices: Value) -> Value {
    let pairs: [u32; 256] = from_fn(|both| u32::from(table[both % 16]) | u32::from(table[both / 16]) << 8);
    let start = table_start(&pairs);
    let joined = emit(LaneOp::Or, &[indices, with_constant(LaneOp::ShiftRight, indices, 4)]);
    let [low, high] = [0, 16].map(|shift| {
        emit(
            LaneOp::Table(start),
            &[with_constant(LaneOp::And, with_constant(LaneOp::ShiftRight, joined, shift), 0xFF)],
        )
    });
    emit(LaneOp::Or, &[low, with_constant(LaneOp::ShiftLeft, high, 16)])
}

/// Adds the low seven bits of each byte, which cannot carry, and then their top bits without a carry.
fn add_bytes(a: Value, b: Value) -> Value {
    let low_sums = emit(LaneOp::Add, &[a, b].map(|x| with_constant(LaneOp::And, x, !HIGH_BITS)));
    emit(LaneOp::Xor, &[low_sums, with_constant(LaneOp::And, emit(LaneOp::Xor, &[a, b]), HIGH_BITS)])
}

fn with_signs(x: Value, signs: Value) -> Value {
    let ones = with_constant(LaneOp::And, with_constant(LaneOp::ShiftRight, signs, 7), LOW_BITS);
    add_bytes(emit(LaneOp::Xor, &[x, with_constant(LaneOp::Mul, ones, 0xFF)]), ones)
}

/// Adds the dot product of unsigned `codes` with signed `bytes`. Each code is 128 more than a signed byte.
fn dot_unsigned(sum: Value, codes: Value, bytes: Value) -> Value {
    let bias = with_constant(LaneOp::Mul, emit(LaneOp::Dot, &[constant(LOW_BITS), bytes, constant(0)]), 128);
    emit(LaneOp::Dot, &[with_constant(LaneOp::Xor, codes, HIGH_BITS), bytes, emit(LaneOp::Add, &[sum, bias])])
}

impl<S, const IS_BIASED: bool> Tracer<S, IS_BIASED> {
    pub fn new() -> Self {
        Self(PhantomData)
    }
}

macro_rules! methods {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        fn $name(self, $($argument: $type),*) $(-> $result)? $body
    )*};
}

/// Implements methods that no matmul's unpack or fold calls.
macro_rules! untraced {
    ($(fn $name:ident($($type:ty),*) $(-> $result:ty)?;)*) => {$(
        fn $name(self, $(_: $type),*) $(-> $result)? {
            unreachable!("lane code has no {}", stringify!($name))
        }
    )*};
}

impl<S: Simd, const IS_BIASED: bool> Simd for Tracer<S, IS_BIASED> {
    type Floats = Value;
    type Ints = Value;

    const REGISTERS: usize = S::REGISTERS;
    const WIDE_BIAS: f32 = if IS_BIASED { 128.0 } else { 0.0 };

    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    fn gather<const N: usize, I: Index>(self, table: &[u32; N], indices: &Lanes<I>) -> Value {
        gather::<I, 1>(table, indices)[0]
    }

    fn gather_pairs<const N: usize, I: Index>(self, table: &[u64; N], indices: &Lanes<I>) -> [Value; 2] {
        gather(bytemuck::cast_slice(table), indices)
    }

    methods! {
        fn splat(x: f32) -> Value { constant(x.to_bits()) }
        fn load(from: &Lanes) -> Value { load(from) }
        fn load_f16(from: &Lanes<f16>) -> Value { emit(LaneOp::WidenHalf, &[load(from)]) }
        fn load_e4m3(from: &Lanes<u8>) -> Value {
            decode_e4m3(Self::new(), load_vector(from.as_ptr().addr(), 1, S::e4m3_place))
        }
        fn add(a: Value, b: Value) -> Value { emit(LaneOp::FloatAdd, &[a, b]) }
        fn sub(a: Value, b: Value) -> Value { emit(LaneOp::FloatSub, &[a, b]) }
        fn mul(a: Value, b: Value) -> Value { emit(LaneOp::FloatMul, &[a, b]) }
        fn mul_add(a: Value, b: Value, c: Value) -> Value { emit(LaneOp::FloatMulAdd, &[a, b, c]) }
        fn min(a: Value, b: Value) -> Value { emit(LaneOp::FloatMin, &[a, b]) }

        fn as_ints(x: Value) -> Value { x }
        fn as_floats(x: Value) -> Value { x }
        fn convert(x: Value) -> Value { emit(LaneOp::Convert, &[x]) }

        fn splat_word(x: u32) -> Value { constant(x) }
        fn load_words(from: &Lanes<u32>) -> Value { load(from) }
        fn load_halfwords(from: &Lanes<u16>) -> Value { load(from) }
        fn load_bytes(from: &Lanes<u8>) -> Value { load(from) }
        fn store_words(x: Value, to: &mut Lanes<u32>) { *to = [x.0; LANES] }
        fn and(a: Value, b: Value) -> Value { emit(LaneOp::And, &[a, b]) }
        fn or(a: Value, b: Value) -> Value { emit(LaneOp::Or, &[a, b]) }
        fn xor(a: Value, b: Value) -> Value { emit(LaneOp::Xor, &[a, b]) }
        fn add_words(a: Value, b: Value) -> Value { emit(LaneOp::Add, &[a, b]) }
        fn mul_words(a: Value, b: Value) -> Value { emit(LaneOp::Mul, &[a, b]) }
        fn shift_left(x: Value, bits: u32) -> Value { with_constant(LaneOp::ShiftLeft, x, bits) }
        fn shift_right_signed(x: Value, bits: u32) -> Value { with_constant(LaneOp::ShiftRightSigned, x, bits) }
        fn shift_right(x: Value, bits: u32) -> Value { with_constant(LaneOp::ShiftRight, x, bits) }

        fn times_low_byte(x: Value, factor: u8) -> Value {
            with_constant(LaneOp::Mul, with_constant(LaneOp::And, x, EVEN_BYTES), factor.into())
        }
        fn times_high_byte(x: Value, factor: u8) -> Value {
            Self::new().times_low_byte(with_constant(LaneOp::ShiftRight, x, 8), factor)
        }
        fn join_high_bytes(low: Value, high: Value) -> Value {
            let low = with_constant(LaneOp::And, with_constant(LaneOp::ShiftRight, low, 8), EVEN_BYTES);
            emit(LaneOp::Or, &[low, with_constant(LaneOp::And, high, !EVEN_BYTES)])
        }
        fn add_bytes(a: Value, b: Value) -> Value { add_bytes(a, b) }
        fn with_signs(x: Value, signs: Value) -> Value { with_signs(x, signs) }
        fn look_up(table: &[u8; 16], indices: Value) -> Value { look_up(table, indices) }

        fn dot_narrow(sum: Value, codes: Value, bytes: Value) -> Value { emit(LaneOp::Dot, &[codes, bytes, sum]) }
        fn finish_narrow(sum: Value) -> Value { sum }
        fn wide_codes(signed: Value) -> Value {
            if IS_BIASED { with_constant(LaneOp::Xor, signed, HIGH_BITS) } else { signed }
        }
        fn dot_wide(sum: Value, codes: Value, bytes: Value) -> Value {
            if IS_BIASED { dot_unsigned(sum, codes, bytes) } else { emit(LaneOp::Dot, &[codes, bytes, sum]) }
        }

        fn prefetch(_address: *const u8) {}
    }

    untraced! {
        fn store(Value, &mut Lanes);
        fn store_f16(Value, &mut Lanes<f16>);
        fn store_low_bytes(Value, &mut Lanes<u8>);
        fn div(Value, Value) -> Value;
        fn max(Value, Value) -> Value;
        fn sqrt(Value) -> Value;
        fn swap_lanes(Value, usize) -> Value;
    }
}
