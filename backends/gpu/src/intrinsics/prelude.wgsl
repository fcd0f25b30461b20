// The intrinsics of `intrinsics/mod.rs`. A call always passes three words, so floats travel as their bits.

fn dot_bytes(a: u32, b: u32, sum: u32) -> u32 {
    return sum + bitcast<u32>(dot4I8Packed(a, b));
}

fn unpack_half(word: u32, which: u32, unused: u32) -> u32 {
    return bitcast<u32>(unpack2x16float(word >> (16u * which)).x);
}

fn divide_floats(a: u32, b: u32, unused: u32) -> u32 {
    return bitcast<u32>(bitcast<f32>(a) / bitcast<f32>(b));
}

fn reciprocal(bits: u32, unused: u32, also_unused: u32) -> u32 {
    return bitcast<u32>(1.0 / bitcast<f32>(bits));
}

// Drivers may round a conversion either way, so the value is first rounded to what a half holds exactly.
fn nearest_half(bits: u32) -> f32 {
    let value = clamp(bitcast<f32>(bits), -65504.0, 65504.0);
    let exponent = max(bitcast<u32>(value) & 0x7f800000u, 113u << 23u) - (10u << 23u);
    return round(value * bitcast<f32>((254u << 23u) - exponent)) * bitcast<f32>(exponent);
}

fn pack_halves(low: u32, high: u32, unused: u32) -> u32 {
    return pack2x16float(vec2(nearest_half(low), nearest_half(high)));
}
