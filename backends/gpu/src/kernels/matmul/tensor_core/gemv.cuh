// The GEMV: one row by mma.sync, with the same bits as the GEMM. A warp takes one split of one matmul for one weight
// tile, and streams it through a ring of its own, which it starts to fill before the launch's inputs exist.
//
// The row is staged in shared memory, and every column of the B fragment is that row. A K block of it is laid out as [K
// step / 2][word of a core][4 cores], so that a lane loads two K steps at once. With int8, four scales and four sums
// follow each K block. With halves, the row's magnitude follows the last.
//
// Config has MAX_STAGES, PARTIAL_WORDS, and the offsets in shared memory RINGS_AT and BARRIERS_AT. A slice's config
// also has BLOCK_TILES, the weight tiles of a cube, and RING_BYTES. A matmul's has STAGES, the runs that a ring holds,
// and K_BLOCK_BYTES, the size of a K block of the staged row.

// One warp's split of a matmul.
template <class Config, class Slice, class Matmul>
struct SplitStream {
  const Matmul& matmul;
  const unsigned char* tile;
  int first_k_block;
  int runs;
  unsigned char* ring;
  Barrier* full;

  DEVICE SplitStream(const Matmul& matmul, int stored_tile, int warp)
      : matmul(matmul),
        tile(matmul.tile(stored_tile)),
        first_k_block(Matmul::split_of(warp % Slice::PARTS) * Matmul::SPLIT_K_BLOCKS),
        runs(Matmul::split_k_blocks(Matmul::split_of(warp % Slice::PARTS)) / Matmul::RUN),
        ring(dynamic_shared_mem + Config::RINGS_AT + warp * Slice::RING_BYTES),
        full((Barrier*)(dynamic_shared_mem + Config::BARRIERS_AT) + warp * Config::MAX_STAGES) {}

  DEVICE void request(int run, int stage_index) const {
    begin_fill(full + stage_index, Matmul::RUN_BYTES);
    copy_each(1, full + stage_index, [&](int) ALWAYS_INLINE {
      return Transfer{ring + stage_index * Matmul::RUN_BYTES,
                      tile + Matmul::run_start(first_k_block + run * Matmul::RUN), Matmul::RUN_BYTES};
    });
    end_fill(full + stage_index);
  }

  // Starts to fill the ring, and returns the magnitudes of the lane's two outputs.
  DEVICE unsigned start() const {
    if (lane_index() < Matmul::STAGES) init(full + lane_index(), FILL_ARRIVALS);
    fence_async();
    __syncwarp();
    for (int run = 0; run < min(runs, int(Matmul::STAGES)); run++) request(run, run);
    return Matmul::magnitudes_of(tile, lane_index() / 4);
  }

  // Adds a K block to accumulators 0 and 2, which are the lane's two outputs.
  DEVICE void add_k_block(float (&sums)[4], const unsigned* words, int k_block) const {
    const unsigned char* x = matmul.x + k_block * Matmul::K_BLOCK_BYTES;
    unsigned a[4 * Matmul::K_STEPS];
    matmul.unpack(words, a);
    const auto multiply = [&](typename SumOf<Matmul::ARITHMETIC>::Type* accumulators, int k_step) ALWAYS_INLINE {
      const uint4 b = ((const uint4*)x)[k_step / 2 * 4 + lane_index() % 4];
      mma(accumulators, a + 4 * k_step, k_step % 2 ? b.z : b.x, k_step % 2 ? b.w : b.y);
    };
    if constexpr (Matmul::ARITHMETIC == HALVES) {
#pragma unroll
      for (int k_step = 0; k_step < Matmul::K_STEPS; k_step++) multiply(sums, k_step);
    } else {
      static_assert(Matmul::ARITHMETIC == INT8, "mma.sync and wgmma sum FP8 differently");
      constexpr int GROUP_K_STEPS = Matmul::K_STEPS / Matmul::GROUPS;
#pragma unroll
      for (int group = 0; group < Matmul::GROUPS; group++) {
        int group_sums[4] = {};
#pragma unroll
        for (int k_step = 0; k_step < GROUP_K_STEPS; k_step++) multiply(group_sums, group * GROUP_K_STEPS + k_step);
        const float* scale = (const float*)(x + 128) + group;
        const float x_sum = scale[Matmul::HAS_OFFSET ? 4 : 0];
        sums[0] = Matmul::fold(sums[0], group_sums[0], *scale, x_sum, words, group, 0);
        sums[2] = Matmul::fold(sums[2], group_sums[2], *scale, x_sum, words, group, 1);
      }
    }
  }

  // The main loop. The next launch is admitted once the last weights are requested. Sooner, it would take bandwidth
  // from this one.
  DEVICE void sum(float (&sums)[4], unsigned magnitudes) const {
    int stage_index = 0;
    int parity = 0;
    if (runs <= Matmul::STAGES) admit_next_launch();
#pragma unroll 1
    for (int run = 0; run < runs; run++) {
      await(full + stage_index, parity);
#pragma unroll
      for (int nth = 0; nth < Matmul::RUN; nth++) {
        unsigned words[Matmul::WORDS];
        matmul.load_k_block(ring + stage_index * Matmul::RUN_BYTES, first_k_block + run * Matmul::RUN, nth, magnitudes,
                            words);
        add_k_block(sums, words, first_k_block + run * Matmul::RUN + nth);
      }
      __syncwarp();
      if (run + Matmul::STAGES < runs) {
        if (lane_index() == 0) fence_async();
        request(run + Matmul::STAGES, stage_index);
      }
      if (run + Matmul::STAGES == runs - 1) admit_next_launch();
      if (++stage_index == Matmul::STAGES) {
        stage_index = 0;
        parity ^= 1;
      }
    }
  }
};

// Adds a matmul's splits in order, for one output of the weight tile whose first part left `first_partial`. A warp's
// partial results are its 16 sums, and then the magnitudes of its 8 pairs.
template <class Config, class Matmul>
DEVICE float add_splits(const Matmul& matmul, const float* first_partial, int output) {
  const float* partial = first_partial + Matmul::FIRST_PART * Config::PARTIAL_WORDS;
  float total = partial[output];
#pragma unroll
  for (int split = 1; split < Matmul::SPLITS; split++)
    total = __fadd_rn(total, partial[split * Config::PARTIAL_WORDS + output]);
  if constexpr (Matmul::ARITHMETIC != HALVES) return total;
  const float x_magnitude = *(const float*)(matmul.x + Matmul::K_BLOCKS * Matmul::K_BLOCK_BYTES);
  return restore_magnitudes(total, __float_as_uint(partial[16 + output % 8]), output / 8, x_magnitude);
}

// Computes the `cube`th run of BLOCK_TILES weight tiles of a slice, with one matrix of its stack, into one row of the
// result. All units call the hook `stage_rows()`, which rounds the inputs of the slice's matmuls into shared memory.
template <class Config, class Slice, class Combine, class Store, class... Matmul, class StageRows>
DEVICE void gemv(const OutputSlice<Slice, Combine, Store, Matmul...>& slice, StageRows stage_rows, int cube, int matrix,
                 int row) {
  const int warp = warp_index();
  const int lane = lane_index();
  const int first_tile = cube * Slice::BLOCK_TILES;
  const int tiles = min(int(Slice::BLOCK_TILES), Slice::TILES - first_tile);
  const int stored_tile = matrix * Slice::TILES + first_tile + warp / Slice::PARTS;
  // A warp past the cube's last weight tile has no part.
  const int part = warp < tiles * Slice::PARTS ? warp % Slice::PARTS : -1;

  unsigned magnitudes = 0;
  ((Matmul::has_part(part) ? void(magnitudes = SplitStream<Config, Slice, Matmul>(slice, stored_tile, warp).start())
                           : void()),
   ...);
  await_inputs();
  stage_rows();
  __syncthreads();

  float* const partials = (float*)dynamic_shared_mem;
  float sums[4] = {};
  ((Matmul::has_part(part) ? SplitStream<Config, Slice, Matmul>(slice, stored_tile, warp).sum(sums, magnitudes)
                           : void()),
   ...);
  if (lane % 4 == 0) {
    partials[warp * Config::PARTIAL_WORDS + lane / 4] = sums[0];
    partials[warp * Config::PARTIAL_WORDS + 8 + lane / 4] = sums[2];
    partials[warp * Config::PARTIAL_WORDS + 16 + lane / 4] = __uint_as_float(magnitudes);
  }
  __syncthreads();

  if (threadIdx.x < 16 * tiles) {
    const float totals[] = {add_splits<Config, Matmul>(
        slice, partials + threadIdx.x / 16 * Slice::PARTS * Config::PARTIAL_WORDS, threadIdx.x % 16)...};
    float result;
    slice.combine(row, 16 * first_tile + threadIdx.x, totals, &result);
    slice.store(row, 16 * first_tile + threadIdx.x, &result);
  }
}
