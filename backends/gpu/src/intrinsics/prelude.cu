// The intrinsics of `intrinsics/mod.rs` and `halves.rs`, in CUDA. A call always passes three words, so floats travel as
// their bits and spare parameters have no name.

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

__device__ __forceinline__ void multiply_halves(unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
                                                unsigned b1, unsigned c0, unsigned c1, unsigned c2, unsigned c3,
                                                unsigned& d0, unsigned& d1, unsigned& d2, unsigned& d3) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"
               : "=r"(d0), "=r"(d1), "=r"(d2), "=r"(d3)
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1), "r"(c0), "r"(c1), "r"(c2), "r"(c3));
}

__device__ __forceinline__ unsigned divide_floats(unsigned a, unsigned b, unsigned) {
  float result;
  asm("div.full.f32 %0, %1, %2;" : "=f"(result) : "f"(__uint_as_float(a)), "f"(__uint_as_float(b)));
  return __float_as_uint(result);
}

__device__ __forceinline__ unsigned reciprocal(unsigned bits, unsigned, unsigned) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(__uint_as_float(bits)));
  return __float_as_uint(result);
}

// The move holds the load in place until ptxas, which drops it.
__device__ __forceinline__ unsigned pin(unsigned word, unsigned, unsigned) {
  unsigned copy;
  asm volatile("mov.b32 %0, %1;" : "=r"(copy) : "r"(word));
  return copy;
}

#if __CUDA_ARCH__ >= 700
__device__ __forceinline__ unsigned count_arrival(unsigned* counters, unsigned at, unsigned share, unsigned total) {
  unsigned earlier;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(counters + at), "r"(share) : "memory");
  const bool is_last = earlier + share == total;
  if (is_last) counters[at] = 0;
  return is_last;
}
#endif

// Programmatic dependent launch, by which launches overlap, exists from compute capability 9.0 on.
__device__ __forceinline__ void admit_next_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ unsigned nearest_halves(unsigned low, unsigned high, unsigned) {
  unsigned result;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(__uint_as_float(high)), "f"(__uint_as_float(low)));
  return result;
}

__device__ __forceinline__ unsigned add_halves(unsigned a, unsigned b, unsigned) {
  unsigned result;
  asm("add.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

__device__ __forceinline__ unsigned mul_halves(unsigned a, unsigned b, unsigned) {
  unsigned result;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

__device__ __forceinline__ unsigned fma_halves(unsigned a, unsigned b, unsigned c) {
  unsigned result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

__device__ __forceinline__ unsigned mask_and_flip(unsigned word, unsigned mask, unsigned flipped) {
  unsigned result;
  asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(result) : "r"(word), "r"(mask), "r"(flipped), "n"((0xf0 & 0xcc) ^ 0xaa));
  return result;
}
#endif

#if __CUDA_ARCH__ >= 890
__device__ __forceinline__ unsigned nearest_e4m3(unsigned low, unsigned high, unsigned) {
  unsigned short result;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(result) : "f"(__uint_as_float(high)), "f"(__uint_as_float(low)));
  return result;
}
#endif
