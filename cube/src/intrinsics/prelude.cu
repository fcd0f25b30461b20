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

// Launches overlap from compute capability 9.0 on.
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

template <class T>
__device__ __forceinline__ unsigned start_copy(T* to, const T* from, unsigned at, unsigned source, unsigned further) {
  to += further, from += further;
#if __CUDA_ARCH__ >= 800
  const unsigned address = __cvta_generic_to_shared(to + at);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from + source) : "memory");
#else
  to[at] = from[source];
#endif
  return 0;
}

__device__ __forceinline__ void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}
