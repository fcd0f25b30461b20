// The halves that the trials use, by the PTX that CUDA's own header has.
#pragma once

using half = _Float16;
struct alignas(4) half2 {
  half x, y;
};

BUILTIN float __half2float(half x) { return x; }
BUILTIN half __float2half(float x) { return x; }
BUILTIN half __ushort_as_half(unsigned short bits) { return __builtin_bit_cast(half, bits); }
BUILTIN float2 __half22float2(half2 pair) { return {pair.x, pair.y}; }
BUILTIN half2 __low2half2(half2 pair) { return {pair.x, pair.x}; }
BUILTIN half2 __high2half2(half2 pair) { return {pair.y, pair.y}; }
BUILTIN half2 __hneg2(half2 pair) { return {-pair.x, -pair.y}; }

template <auto instruction>
BUILTIN half2 pair_from(auto... operands) {
  unsigned result;
  instruction(result, operands...);
  return __builtin_bit_cast(half2, result);
}

BUILTIN unsigned word_of(half2 pair) { return __builtin_bit_cast(unsigned, pair); }
BUILTIN half2 __floats2half2_rn(float low, float high) { return pair_from<ptx::cvt_rn_f16x2_f32>(high, low); }
BUILTIN half2 __hsub2(half2 a, half2 b) { return pair_from<ptx::sub_f16x2>(word_of(a), word_of(b)); }
BUILTIN half2 __hfma2(half2 a, half2 b, half2 c) {
  return pair_from<ptx::fma_rn_f16x2>(word_of(a), word_of(b), word_of(c));
}
