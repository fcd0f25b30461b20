// The part of CUDA C++ that kernels use. Every kernel begins with this file; anything that it lacks fails to compile.
#pragma once

#include "interface.h"

#define __CUDA_ARCH__ (10 * EMULATED_CAPABILITY)
#define __global__
#define __shared__
#define __device__ __attribute__((always_inline))
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

#define threadIdx (emulator::Index{emulator::unit_index(), 0, 0})
#define blockIdx (emulator::cube_index())
#define blockDim (emulator::Index{emulator::cube_size(), 1, 1})
#define gridDim (emulator::grid_size())
#define __syncthreads() emulator::barrier(__LINE__)

#define BUILTIN inline __device__

constexpr int warpSize = 32;

template <class T>
BUILTIN T __shfl_sync(unsigned, T value, unsigned lane, int line = __builtin_LINE()) {
  return __builtin_bit_cast(T, emulator::shuffle(__builtin_bit_cast(unsigned, value), lane % warpSize, line));
}

template <class T>
BUILTIN T __shfl_xor_sync(unsigned members, T value, unsigned bits, int line = __builtin_LINE()) {
  return __shfl_sync(members, value, threadIdx.x ^ bits, line);
}

BUILTIN void __syncwarp(int line = __builtin_LINE()) { emulator::shuffle(0, 0, line); }

BUILTIN unsigned atomicAdd(unsigned* word, unsigned value) { return emulator::update_atomically(word, value, true); }
BUILTIN unsigned atomicExch(unsigned* word, unsigned value) { return emulator::update_atomically(word, value, false); }

BUILTIN unsigned __cvta_generic_to_shared(const void* address) { return emulator::shared_offset(address); }

BUILTIN unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
BUILTIN float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }

BUILTIN int __popc(unsigned x) { return __builtin_popcount(x); }
BUILTIN int min(int a, int b) { return a < b ? a : b; }
BUILTIN int max(int a, int b) { return a > b ? a : b; }
BUILTIN unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
BUILTIN unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }
BUILTIN unsigned min(int a, unsigned b) { return min(unsigned(a), b); }
BUILTIN float min(float a, float b) { return __builtin_fminf(a, b); }
BUILTIN float max(float a, float b) { return __builtin_fmaxf(a, b); }

BUILTIN float abs(float x) { return __builtin_fabsf(x); }
BUILTIN float fabsf(float x) { return __builtin_fabsf(x); }
BUILTIN float copysignf(float x, float sign) { return __builtin_copysignf(x, sign); }
BUILTIN float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
BUILTIN float ceil(float x) { return __builtin_ceilf(x); }
BUILTIN float floor(float x) { return __builtin_floorf(x); }
BUILTIN float rint(float x) { return __builtin_rintf(x); }
BUILTIN float sqrt(float x) { return __builtin_sqrtf(x); }
BUILTIN float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
BUILTIN float exp(float x) { return __builtin_expf(x); }
BUILTIN float log(float x) { return __builtin_logf(x); }

// Inline PTX becomes a call of the function that is named after its opcode, with its operands in their written order.
namespace ptx {

BUILTIN void dp4a_s32_s32(unsigned& d, unsigned a, unsigned b, unsigned c) { d = emulator::dot_bytes(a, b, c); }
BUILTIN void cvt_f32_f16(float& d, unsigned short a) { d = __builtin_bit_cast(_Float16, a); }
BUILTIN void cvt_rn_f16_f32(unsigned short& d, float a) { d = __builtin_bit_cast(unsigned short, _Float16(a)); }

#if EMULATED_CAPABILITY >= 90
BUILTIN void griddepcontrol_launch_dependents() {}
BUILTIN void griddepcontrol_wait() { emulator::await_earlier_launches(); }
#endif

#if EMULATED_CAPABILITY >= 80
BUILTIN void cp_async_cg_shared_global(unsigned to, const void* from) { emulator::start_copy(to, from); }
BUILTIN void cp_async_wait_all() { emulator::await_copies(); }

BUILTIN void mma_sync_aligned_m16n8k32_row_col_s32_s8_s8_s32(unsigned& d0, unsigned& d1, unsigned& d2, unsigned& d3,
                                                             unsigned a0, unsigned a1, unsigned a2, unsigned a3,
                                                             unsigned b0, unsigned b1,
                                                             unsigned c0, unsigned c1, unsigned c2, unsigned c3) {
  const emulator::FourSums d = emulator::multiply_bytes(a0, a1, a2, a3, b0, b1, {c0, c1, c2, c3});
  d0 = d.d0, d1 = d.d1, d2 = d.d2, d3 = d.d3;
}
#endif

// Every kernel's prelude names this one, whatever the card.
BUILTIN void mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32(unsigned& d0, unsigned& d1, unsigned& d2, unsigned& d3,
                                                               unsigned a0, unsigned a1, unsigned a2, unsigned a3,
                                                               unsigned b0, unsigned b1,
                                                               unsigned c0, unsigned c1, unsigned c2, unsigned c3) {
  if (EMULATED_CAPABILITY < 80) __builtin_trap();
  const emulator::FourSums d = emulator::multiply_halves(a0, a1, a2, a3, b0, b1, {c0, c1, c2, c3});
  d0 = d.d0, d1 = d.d1, d2 = d.d2, d3 = d.d3;
}

}  // namespace ptx

namespace emulator {

template <class... Element>
void call_with_arguments(void (*kernel)(Element*...)) {
  // Only in braces are arguments evaluated from left to right.
  struct Call {
    Call(void (*kernel)(Element*...), Element*... buffers) { kernel(buffers...); }
  };
  unsigned next = 0;
  Call{kernel, static_cast<Element*>(argument(next++))...};
}

template <auto kernel, class... Element>
constexpr Entry entry_of(void (*)(Element*...)) {
  return {[] { call_with_arguments(kernel); }, sizeof...(Element), EMULATED_CAPABILITY};
}

}  // namespace emulator

#define EXPORT_KERNEL(name) extern "C" const emulator::Entry emulated_##name = emulator::entry_of<name>(name);
