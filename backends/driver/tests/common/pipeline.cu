// A producer warp streams a row through a ring of two stages, and a consumer warpgroup multiplies each stage by ones.
// Tests break one line at a time. A stage is 8 columns of 16 halves, which all equal the stage's number plus one.
constexpr int STAGES = 2, STAGE_BYTES = 256, ROUNDS = 4, CONSUMERS = 4;

#define DEVICE __device__ __forceinline__

DEVICE void init(unsigned barrier, int arrivals) { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals)); }
DEVICE void arrive(unsigned barrier) { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier)); }
DEVICE void fence() { asm volatile("fence.proxy.async.shared::cta;"); }

DEVICE void await(unsigned barrier, int parity) {
  asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}"
               ::"r"(barrier), "r"(parity));
}

DEVICE void expect(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes));
}

DEVICE void copy(unsigned to, const char* from, int bytes, unsigned barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier));
}

DEVICE void start_wgmma(float (&d)[4], const unsigned* a, unsigned stage) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, {%4, %5, %6, %7}, %8, 1, 1, 1, 0;"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(stage >> 4 | 8ull << 16));
  asm volatile("wgmma.commit_group.sync.aligned;");
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;"); }
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;"); }
DEVICE void await_inputs() { asm volatile("griddepcontrol.wait;"); }

extern "C" __global__ void pipeline(const char* input, float* output) {
  extern __shared__ __align__(128) unsigned char dynamic_shared_mem[];
  const unsigned stages = __cvta_generic_to_shared(dynamic_shared_mem);
  const unsigned full = stages + STAGES * STAGE_BYTES, empty = full + 8 * STAGES;
  if (threadIdx.x < STAGES) init(full + 8 * threadIdx.x, 1), init(empty + 8 * threadIdx.x, CONSUMERS), fence();
  __syncthreads();

  if (threadIdx.x >= 32 * CONSUMERS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x != 32 * CONSUMERS) return;
    await_inputs();
    for (int round = 0; round < ROUNDS; round++) {
      const int stage_index = round % STAGES;
      await(empty + 8 * stage_index, round / STAGES % 2 ^ 1);
      expect(full + 8 * stage_index, STAGE_BYTES);
      copy(stages + stage_index * STAGE_BYTES, input + round * STAGE_BYTES, STAGE_BYTES, full + 8 * stage_index);
    }
    return;
  }

  asm volatile("setmaxnreg.inc.sync.aligned.u32 256;");
  unsigned ones[4] = {0x3c003c00, 0x3c003c00, 0x3c003c00, 0x3c003c00};
  float sums[4] = {};
  for (int round = 0; round < ROUNDS; round++) {
    const int stage_index = round % STAGES;
    await(full + 8 * stage_index, round / STAGES % 2);
    wgmma_fence();
    start_wgmma(sums, ones, stages + stage_index * STAGE_BYTES);
    wgmma_wait();
    if (threadIdx.x % 32 == 0) arrive(empty + 8 * stage_index);
  }
  output[threadIdx.x] = sums[0];
}
