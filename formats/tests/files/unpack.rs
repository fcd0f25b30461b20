//! Every format's unpack, against its scalar decoder.

use half::{bf16, f16};
use tensorweld_formats::Format;
use tensorweld_formats::unpack::{BlockLayout, Field, Levels, ScaleCoding, Unpacked};

fn layouts() -> impl Iterator<Item = (Format, BlockLayout)> {
    Format::all().filter_map(|format| Some((format, format.block_layout()?)))
}

fn fields(layout: &BlockLayout) -> [Field; 6] {
    [layout.d, layout.m, layout.scales, layout.mins, layout.codes, layout.signs]
}

/// Bytes from a linear congruential generator.
fn random_bytes(count: usize) -> Vec<u8> {
    let mut state = 1u64;
    let next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 56) as u8
    };
    std::iter::repeat_with(next).take(count).collect()
}

fn e4m3(code: u8) -> f64 {
    let fraction = f64::from(code & 7) / 8.0;
    let magnitude = match code >> 3 & 15 {
        0 => fraction / 64.0,
        exponent => (1.0 + fraction) * 2f64.powi(i32::from(exponent) - 7),
    };
    if code < 0x80 { magnitude } else { -magnitude }
}

/// The level of weight `j` of the unpacked 128.
fn level(format: Format, layout: &BlockLayout, unpacked: &Unpacked, j: usize) -> f64 {
    let code = unpacked.codes[j / 4].to_le_bytes()[j % 4];
    let point_weights = format.block_weights() / layout.codes.count();
    let point_code = || unpacked.codes[j / point_weights] as usize;
    let coordinate = |codebook: &[i8], point: usize| f64::from(codebook[point * point_weights + j % point_weights]);
    match layout.levels {
        Levels::Unsigned { zero } => f64::from(code) - f64::from(zero),
        Levels::Signed => f64::from(code as i8),
        Levels::Binary => 2.0 * f64::from(code) - 1.0,
        Levels::BaseThree => f64::from(code) - 1.0,
        Levels::Table(levels) => f64::from(levels[usize::from(code)]),
        Levels::E4M3 => e4m3(code),
        Levels::Codebook(codebook) => {
            let signs = unpacked.signs[j / 8];
            let is_implied = j % 8 >= layout.signs.width();
            let is_negative = if is_implied { signs.count_ones() % 2 == 1 } else { signs >> (j % 8) & 1 == 1 };
            coordinate(codebook, point_code()) * if is_negative { -1.0 } else { 1.0 }
        }
        Levels::ShiftedCodebook(codebook) => {
            let points = 1 << (layout.codes.width() - 1);
            coordinate(codebook, point_code() % points) + if point_code() < points { 0.125 } else { -0.125 }
        }
    }
}

/// Weight `j` of the unpacked 128, by the formula that [`BlockLayout`] documents.
fn weight(format: Format, layout: &BlockLayout, unpacked: &Unpacked, j: usize) -> f32 {
    let float = |nth: usize| match layout.floats {
        Format::F16 => f16::from_bits(unpacked.floats[nth]).to_f32(),
        Format::BF16 => bf16::from_bits(unpacked.floats[nth]).to_f32(),
        _ => f32::from_bits(u32::from(unpacked.floats[2 * nth]) | u32::from(unpacked.floats[2 * nth + 1]) << 16),
    };
    let first_float = j / format.block_weights() * (layout.d.count() + layout.m.count());
    let d = if layout.d.count() == 0 { 1.0 } else { float(first_float) };
    let m = if layout.m.count() == 0 { 0.0 } else { float(first_float + 1) };

    let sub_block = j * layout.scales.count() / format.block_weights();
    let stored = unpacked.scales[sub_block];
    let scale = match layout.scale_coding {
        _ if layout.scales.count() == 0 => 1.0,
        ScaleCoding::Biased(bias) => f64::from(stored) - f64::from(bias),
        ScaleCoding::Signed => f64::from(stored as i8),
        ScaleCoding::Odd => 2.0 * f64::from(stored) + 1.0,
        ScaleCoding::E8M0 => 2f64.powi(i32::from(stored) - 127),
        ScaleCoding::E4M3 if stored == 0x7F => 0.0,
        ScaleCoding::E4M3 => e4m3(stored).abs(),
    };
    if layout.m_is_zero_point {
        return (level(format, layout, unpacked, j) as f32 - m) * d;
    }
    let offset = if layout.mins.count() == 0 { m } else { -m * f32::from(unpacked.mins[sub_block]) };
    (f64::from(d) * scale * f64::from(layout.unit) * level(format, layout, unpacked, j)) as f32 + offset
}

#[test]
fn the_unpack_of_every_format_reproduces_its_decoder() {
    const WEIGHTS: usize = 4096;
    for (format, layout) in layouts() {
        let row = random_bytes(format.row_bytes(WEIGHTS));
        let mut decoded = vec![0.0; WEIGHTS];
        format.decode(&row, &mut decoded);
        // Random bytes make a few scales infinite or NaN.
        assert!(decoded.iter().filter(|weight| weight.is_finite()).count() >= WEIGHTS * 3 / 4, "{format}");
        for (chunk, decoded) in decoded.chunks(Unpacked::WEIGHTS).enumerate() {
            let unpacked = format.unpack(&row, chunk);
            for (j, &expected) in decoded.iter().enumerate().filter(|(_, weight)| weight.is_finite()) {
                assert_eq!(weight(format, &layout, &unpacked, j), expected, "{format}: weight {j} of chunk {chunk}");
            }
        }
    }
}

#[test]
fn only_floats_and_trellises_have_no_unpack() {
    for format in Format::all() {
        let is_moved_whole = format.is_float() || matches!(format, Format::Trellis(_));
        assert_eq!(format.block_layout().is_none(), is_moved_whole, "{format}");
    }
}

/// This shows that no bit is lost, and that a field's readers agree with the positions that `write` uses.
#[test]
fn a_block_is_rebuilt_exactly_from_its_fields() {
    for (format, layout) in layouts() {
        let block = random_bytes(format.block_bytes());
        let mut rebuilt = Vec::from_iter(block.iter().map(|byte| !byte));
        for field in fields(&layout) {
            for index in 0..field.count() {
                field.write(&mut rebuilt, index, field.read(&block, index));
            }
        }
        assert_eq!(rebuilt, block, "{format}");
    }
}
