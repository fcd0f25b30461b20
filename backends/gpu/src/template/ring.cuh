// A multi-stage ring buffer in shared memory, which a producer warp fills in the background: by bulk asynchronous
// copies if WARPGROUP is defined, and by cp.async otherwise. Each stage has a `full` and an `empty` mbarrier.

#define DEVICE __device__ __forceinline__
#define ALWAYS_INLINE __attribute__((always_inline))

constexpr unsigned ALL_LANES = 0xffffffff;

// Hooks read C++ variables through `first_of`, and write them through `assign`. cubecl passes three words to every such
// call.
DEVICE unsigned first_of(unsigned value, unsigned, unsigned, unsigned) { return value; }
template <class T> DEVICE unsigned assign(T& variable, unsigned value, unsigned, unsigned) { return variable = value; }

extern __shared__ __align__(128) unsigned char dynamic_shared_mem[];

DEVICE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
DEVICE int lane_index() { return threadIdx.x % 32; }
// The shuffle tells the compiler that all lanes agree, without which it serialises wgmma.
DEVICE int warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

using Barrier = unsigned long long;

DEVICE void init(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

DEVICE void arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// A copy from device memory to shared memory. Both addresses and the size are multiples of 16.
struct Transfer {
  void* to;
  const void* from;
  int bytes;
};

// A whole warp fills a stage: `begin_fill` with the bytes to come, `copy_each` any number of times, and `end_fill`. The
// stage's barrier is made for FILL_ARRIVALS, and its phase ends when all those bytes have landed.
#ifdef WARPGROUP

constexpr int FILL_ARRIVALS = 1;

// Returns once the phase of this parity has ended. On a new barrier, parity 1 has.
DEVICE void await(Barrier* barrier, int parity) {
  asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}"
               ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

// Makes new barriers, and this unit's earlier accesses to shared memory, precede later bulk copies and wgmma.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void begin_fill(Barrier* full, int bytes) {
  if (lane_index() == 0) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(shared_address(full)), "r"(bytes) : "memory");
  }
  __syncwarp();
}

// Starts `transfer(i)` for each `i` below `count`, which is at most 32.
template <class Describe> DEVICE void copy_each(int count, Barrier* full, Describe transfer) {
  if (lane_index() < count) {
    const Transfer copy = transfer(lane_index());
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(copy.to)), "l"(copy.from), "r"(copy.bytes), "r"(shared_address(full)) : "memory");
  }
}

DEVICE void end_fill(Barrier*) {}
DEVICE void end_all_fills() {}

// These move registers from producer warps to consumer warps. The warps of a warpgroup call them together.
template <int REGISTERS> DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS> DEVICE void acquire_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

#else

constexpr int FILL_ARRIVALS = 32;

DEVICE void await(Barrier* barrier, int parity) {
  asm volatile("{.reg .pred done; again: mbarrier.test_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}"
               ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

DEVICE void fence_async() {}
DEVICE void begin_fill(Barrier*, int) {}

template <class Describe> DEVICE void copy_each(int count, Barrier*, Describe transfer) {
  for (int i = 0; i < count; i++) {
    const Transfer copy = transfer(i);
    for (int offset = 16 * lane_index(); offset < copy.bytes; offset += 16 * 32) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                   ::"r"(shared_address(copy.to) + offset), "l"((const char*)copy.from + offset) : "memory");
    }
  }
}

DEVICE void end_fill(Barrier* full) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(full)) : "memory");
}

// A warp that only copies calls this before it ends, so that its last arrivals do not outlive it.
DEVICE void end_all_fills() { asm volatile("cp.async.wait_all;" ::: "memory"); }

template <int REGISTERS> DEVICE void release_registers() {}
template <int REGISTERS> DEVICE void acquire_registers() {}

#endif

// A unit's position in a ring. The producer awaits `empty` with the opposite parity, and consumers await `full`.
template <int STAGES, int STAGE_BYTES>
struct Ring {
  unsigned char* stages;
  Barrier* full;
  Barrier* empty;
  int stage_index = 0;
  int parity = 0;

  DEVICE unsigned char* stage() const { return stages + stage_index * STAGE_BYTES; }

  DEVICE void advance() {
    if (++stage_index == STAGES) {
      stage_index = 0;
      parity ^= 1;
    }
  }
};
