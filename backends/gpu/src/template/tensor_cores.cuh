// Tensor-core instructions: `mma.sync`, and `wgmma`, which without WARPGROUP is emulated by `ldmatrix` and `mma.sync`.
//
// Fragment layout: lane 4p + q of a warp has rows p and p + 8 of A. Its register r holds row p + 8 (r & 1), at word q
// of the (r >> 1)th 16 bytes of K. Its accumulator 4i + j is row p + 8 (j >> 1), column 8i + 2q + (j & 1).

DEVICE void mma(float* d, const unsigned* a, unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE void mma(int* d, const unsigned* a, unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Only cards with FP8 tensor cores are given kernels that call this.
DEVICE void mma_fp8(float* d, const unsigned* a, unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 890
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  __trap();
#endif
}

// These keep the compiler from moving the writes or reads of registers across a fence or a wait of wgmma.
template <int N> DEVICE void pin(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(d[i])::"memory");
}

template <class Word, int N> DEVICE void pin(Word (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+r"(d[i])::"memory");
}

// A matrix descriptor names an operand in shared memory, which is made of unswizzled *cores* (NVIDIA's core matrices),
// each 8 rows of 16 bytes. The strides are in bytes, from core to core along K and along M or N. Adding n to a
// descriptor moves it 16 n bytes on.
using Descriptor = unsigned long long;

DEVICE Descriptor make_descriptor(const void* address, int k_stride, int mn_stride) {
  return (shared_address(address) & 0x3FFFF) >> 4 | Descriptor(k_stride >> 4) << 16 | Descriptor(mn_stride >> 4) << 32;
}

// Loads four cores with `ldmatrix`. Lanes 8i to 8i + 7 name the ith, by counting cores along each axis.
template <bool TRANSPOSED> DEVICE void load_cores(unsigned (&to)[4], Descriptor operand, int k_core, int mn_core) {
  const unsigned first = operand & 0x3FFF;
  const unsigned k_stride = operand >> 16 & 0x3FFF;
  const unsigned mn_stride = operand >> 32 & 0x3FFF;
  const unsigned address = 16 * (first + k_core * k_stride + mn_core * mn_stride + threadIdx.x % 8);
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address));
  }
}

#ifdef WARPGROUP

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_await() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

#else

DEVICE void wgmma_begin() {}
DEVICE void wgmma_commit() {}
template <int PENDING> DEVICE void wgmma_await() { __syncwarp(); }

// Computes d = a b, plus the old d if `keep` is set. A is in registers, and B is in shared memory.
template <bool TRANSPOSED = false, bool IS_FP8 = false, class Sum, int N>
DEVICE void wgmma(Sum (&d)[N], const unsigned* a, Descriptor b, int keep) {
  const int core = lane_index() / 8;
  if (!keep) {
#pragma unroll
    for (int i = 0; i < N; i++) d[i] = 0;
  }
#pragma unroll
  for (int i = 0; i < N; i += 8) {
    const bool has_sixteen = i + 4 < N;
    unsigned b_fragments[4];
    load_cores<TRANSPOSED>(b_fragments, b, core % 2, i / 4 + (has_sixteen ? core / 2 : 0));
#pragma unroll
    for (int j = 0; j < (has_sixteen ? 2 : 1); j++) {
      if constexpr (IS_FP8) mma_fp8(d + i + 4 * j, a, b_fragments[2 * j], b_fragments[2 * j + 1]);
      else mma(d + i + 4 * j, a, b_fragments[2 * j], b_fragments[2 * j + 1]);
    }
  }
}

template <int N> DEVICE void wgmma_fp8(float (&d)[N], const unsigned* a, Descriptor b, int keep) {
  wgmma<false, true>(d, a, b, keep);
}

template <int N> DEVICE void wgmma_transposed(float (&d)[N], const unsigned* a, Descriptor b, int keep) {
  wgmma<true>(d, a, b, keep);
}

template <int N> DEVICE void wgmma_shared(float (&d)[N], Descriptor a, Descriptor b, int keep) {
  unsigned a_fragment[4];
  load_cores<false>(a_fragment, a, lane_index() / 16, threadIdx.x / 32 % 4 * 2 + threadIdx.x / 8 % 2);
  wgmma(d, a_fragment, b, keep);
}

#endif
