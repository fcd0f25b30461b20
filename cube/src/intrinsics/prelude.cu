__device__ __forceinline__ unsigned dot_bytes(unsigned a, unsigned b, unsigned sum) {
  unsigned result;
  asm("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(sum));
  return result;
}

__device__ __forceinline__ unsigned unpack_half(unsigned word, unsigned which, unsigned) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"((unsigned short)(word >> 16 * which)));
  return __float_as_uint(result);
}

__device__ __forceinline__ unsigned nearest_half(unsigned bits) {
  const float value = __uint_as_float(bits);
  unsigned short result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(fabsf(value) > 65504.0f ? copysignf(65504.0f, value) : value));
  return result;
}

__device__ __forceinline__ unsigned pack_halves(unsigned low, unsigned high, unsigned) {
  return nearest_half(low) | nearest_half(high) << 16;
}
