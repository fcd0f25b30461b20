// CUDA's built-in variables and functions, as far as the engine's kernels use them. A kernel that uses any other fails
// to compile.
#pragma once

#include "interface.h"

#define __CUDA_ARCH__ (10 * EMULATED_CAPABILITY)
#if EMULATED_CAPABILITY == 90
#define __CUDA_ARCH_FEAT_SM90_ALL 1
#endif

#define __global__
#define __host__
#define __device__ __attribute__((always_inline))
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

#define threadIdx (emulator::Index{emulator::unit_index(), 0, 0})
#define blockIdx (emulator::cube_index())
#define blockDim (emulator::Index{emulator::cube_size(), 1, 1})
#define gridDim (emulator::grid_size())
#define __syncthreads() emulator::synchronise_units(__LINE__)

#define BUILTIN inline __device__

using size_t = decltype(sizeof 0);
constexpr int warpSize = 32;

#define LINE int line = __builtin_LINE()

template <class T>
BUILTIN T __shfl_sync(unsigned members, T value, unsigned lane, unsigned width = warpSize, LINE) {
  const unsigned from = width == warpSize ? lane : (threadIdx.x & -width) | (lane & (width - 1));
  return __builtin_bit_cast(T, emulator::shuffle(members, __builtin_bit_cast(unsigned, value), from, line));
}

template <class T>
BUILTIN T __shfl_xor_sync(unsigned members, T value, unsigned bits, LINE) {
  return __shfl_sync(members, value, threadIdx.x ^ bits, warpSize, line);
}

template <class T>
BUILTIN T __shfl_up_sync(unsigned members, T value, unsigned by, unsigned width = warpSize, LINE) {
  return __shfl_sync(members, value, threadIdx.x - (threadIdx.x % width < by ? 0 : by), warpSize, line);
}

template <class T>
BUILTIN T __shfl_down_sync(unsigned members, T value, unsigned by, unsigned width = warpSize, LINE) {
  return __shfl_sync(members, value, threadIdx.x + (threadIdx.x % width + by < width ? by : 0), warpSize, line);
}

BUILTIN unsigned __ballot_sync(unsigned members, bool vote, LINE) {
  return emulator::reduce(members, unsigned(vote) << threadIdx.x % warpSize, emulator::Reduction::bitwise_or, line);
}
BUILTIN int __any_sync(unsigned members, bool vote, LINE) { return __ballot_sync(members, vote, line) != 0; }
BUILTIN int __all_sync(unsigned members, bool vote, LINE) { return __ballot_sync(members, !vote, line) == 0; }

#if EMULATED_CAPABILITY >= 80
BUILTIN unsigned __reduce_add_sync(unsigned members, unsigned value, LINE) {
  return emulator::reduce(members, value, emulator::Reduction::add, line);
}
BUILTIN unsigned __reduce_or_sync(unsigned members, unsigned value, LINE) {
  return emulator::reduce(members, value, emulator::Reduction::bitwise_or, line);
}
BUILTIN unsigned __reduce_max_sync(unsigned members, unsigned value, LINE) {
  return emulator::reduce(members, value, emulator::Reduction::max, line);
}
BUILTIN int __reduce_max_sync(unsigned members, int value, LINE) {
  return __reduce_max_sync(members, value ^ 0x80000000, line) ^ 0x80000000;
}
#endif

#undef LINE

BUILTIN void __syncwarp(unsigned members = 0xffffffff) { emulator::synchronise_members(members); }
// Cubes run one at a time, and units see each other's writes at once.
BUILTIN void __threadfence() {}
BUILTIN void __threadfence_block() {}

#define ATOMIC(name, T, operation) \
  BUILTIN T name(T* word, T value) { return emulator::update_atomically(word, value, emulator::Atomic::operation); }
ATOMIC(atomicExch, unsigned, exchange) ATOMIC(atomicExch, int, exchange)
ATOMIC(atomicAdd, unsigned, add) ATOMIC(atomicAdd, int, add)
ATOMIC(atomicMax, unsigned, max) ATOMIC(atomicMax, int, signed_max)
ATOMIC(atomicInc, unsigned, increment) ATOMIC(atomicOr, unsigned, bitwise_or)
#undef ATOMIC

template <class T> BUILTIN T __ldg(const T* from) { return *from; }
template <class T> BUILTIN T __ldcg(const T* from) { return *from; }
template <class T> BUILTIN void __stcg(T* to, T value) { *to = value; }

BUILTIN unsigned __cvta_generic_to_shared(const void* pointer) { return emulator::shared_address(pointer); }

BUILTIN unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
BUILTIN float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
BUILTIN int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
BUILTIN float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

BUILTIN int __popc(unsigned x) { return __builtin_popcount(x); }
BUILTIN int __ffs(int x) { return __builtin_ffs(x); }
BUILTIN int __clz(int x) { return x ? __builtin_clz(x) : 32; }
BUILTIN unsigned __umulhi(unsigned a, unsigned b) { return size_t(a) * b >> 32; }
BUILTIN unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return (size_t(high) << 32 | low) >> by % 32;
}
BUILTIN unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
  return emulator::permute_bytes(a, b, selector & 0x7777);
}

BUILTIN int min(int a, int b) { return a < b ? a : b; }
BUILTIN int max(int a, int b) { return a > b ? a : b; }
BUILTIN unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
BUILTIN unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }
BUILTIN unsigned min(int a, unsigned b) { return min(unsigned(a), b); }
BUILTIN unsigned min(unsigned a, int b) { return min(a, unsigned(b)); }
BUILTIN unsigned max(int a, unsigned b) { return max(unsigned(a), b); }
BUILTIN unsigned max(unsigned a, int b) { return max(a, unsigned(b)); }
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
BUILTIN float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
BUILTIN float fminf(float a, float b) { return min(a, b); }
BUILTIN float fmaxf(float a, float b) { return max(a, b); }
BUILTIN float rintf(float x) { return rint(x); }
BUILTIN float sqrtf(float x) { return sqrt(x); }
BUILTIN float rsqrtf(float x) { return rsqrt(x); }
BUILTIN float expf(float x) { return exp(x); }
BUILTIN float exp2f(float x) { return __builtin_exp2f(x); }
BUILTIN float __fadd_rn(float a, float b) { return a + b; }
BUILTIN float __fsub_rn(float a, float b) { return a - b; }
BUILTIN float __fmul_rn(float a, float b) { return a * b; }
BUILTIN float __fdiv_rn(float a, float b) { return a / b; }
BUILTIN float __fmaf_rn(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
BUILTIN float __frcp_rn(float x) { return 1 / x; }
BUILTIN float __int2float_rn(int x) { return x; }
BUILTIN int __float2int_rn(float x) { return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : int(rint(max(x, -0x1p31f))); }

#define VECTORS(name, T)                                                           \
  struct alignas(8) name##2 { T x, y; };                                           \
  struct alignas(16) name##4 { T x, y, z, w; };                                    \
  BUILTIN name##2 make_##name##2(T x, T y) { return {x, y}; }                      \
  BUILTIN name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(int, int) VECTORS(uint, unsigned)
#undef VECTORS

#include "ptx.h"
