// The GEMV: one row by mma.sync, with the bits of the GEMM. A warp takes one split of one product for one tile, and
// streams it through a ring of its own, which it starts to fill before the launch's inputs exist.
//
// The row lies in shared memory, and every column of the B operand is that row. A span of it is [step / 2][word of a
// core][4 cores], so that a lane loads two steps at once. With bytes, four scales and four sums follow.
//
// The form G has MAX_SLOTS, and the offsets in shared memory RINGS_AT and BARRIERS_AT; the board comes first.
// A piece's form also has BLOCK_TILES and RING_BYTES. A product's has SLOTS, the runs that a ring holds, and
// SPAN_BYTES, the size of a span of the row. With halves, the row's magnitude follows its last span.

// A warp's split of a product.
template <class G, class Q, class P>
struct Stream {
  const P& product;
  const unsigned char* tile;
  int first_span, runs;
  unsigned char* ring;
  Barrier* full;

  DEVICE Stream(const P& product, int stored_tile, int warp)
      : product(product),
        tile(product.tile(stored_tile)),
        first_span(P::split_of(warp % Q::PARTS) * P::SPLIT_SPANS),
        runs(P::split_spans(P::split_of(warp % Q::PARTS)) / P::RUN),
        ring(dynamic_shared_mem + G::RINGS_AT + warp * Q::RING_BYTES),
        full((Barrier*)(dynamic_shared_mem + G::BARRIERS_AT) + warp * G::MAX_SLOTS) {}

  DEVICE void request(int run, int slot) const {
    begin_fill(full + slot, P::RUN_BYTES);
    copy_each(1, full + slot, [&](int) ALWAYS_INLINE {
      return Transfer{ring + slot * P::RUN_BYTES, tile + P::run_start(first_span + run * P::RUN), P::RUN_BYTES};
    });
    end_fill(full + slot);
  }

  // Returns the magnitudes of the lane's outputs.
  DEVICE unsigned start() const {
    if (lane_index() < P::SLOTS) init(full + lane_index(), FILL_ARRIVALS);
    fence_async();
    __syncwarp();
    for (int run = 0; run < min(runs, int(P::SLOTS)); run++) request(run, run);
    return P::magnitudes_of(tile, lane_index() / 4);
  }

  // Adds a span to sums 0 and 2, which are the lane's two outputs.
  DEVICE void add_span(float (&sums)[4], const unsigned* words, int span) const {
    const unsigned char* x = product.x + span * P::SPAN_BYTES;
    unsigned a[4 * P::STEPS];
    product.unpack(words, a);
    const auto multiply = [&](typename SumOf<P::ARITHMETIC>::Type* to, int step) ALWAYS_INLINE {
      const uint4 b = ((const uint4*)x)[step / 2 * 4 + lane_index() % 4];
      mma(to, a + 4 * step, step % 2 ? b.z : b.x, step % 2 ? b.w : b.y);
    };
    if constexpr (P::ARITHMETIC == HALVES) {
#pragma unroll
      for (int step = 0; step < P::STEPS; step++) multiply(sums, step);
    } else {
      static_assert(P::ARITHMETIC == INT8, "mma.sync and wgmma sum FP8 differently");
      constexpr int GROUP_STEPS = P::STEPS / P::GROUPS;
#pragma unroll
      for (int group = 0; group < P::GROUPS; group++) {
        int exact[4] = {};
#pragma unroll
        for (int step = 0; step < GROUP_STEPS; step++) multiply(exact, group * GROUP_STEPS + step);
        const float* scale = (const float*)(x + 128) + group;
        const float x_sum = scale[P::HAS_OFFSET ? 4 : 0];
        sums[0] = P::fold(sums[0], exact[0], *scale, x_sum, words, group, 0);
        sums[2] = P::fold(sums[2], exact[2], *scale, x_sum, words, group, 1);
      }
    }
  }

  // The next launch is admitted once the last weights are requested. Sooner, it would take bandwidth from this one.
  DEVICE void sum(float (&sums)[4], unsigned magnitudes) const {
    int slot = 0;
    int parity = 0;
    if (runs <= P::SLOTS) admit_next_launch();
#pragma unroll 1
    for (int run = 0; run < runs; run++) {
      await(full + slot, parity);
#pragma unroll
      for (int nth = 0; nth < P::RUN; nth++) {
        unsigned words[P::WORDS];
        product.load_span(ring + slot * P::RUN_BYTES, first_span + run * P::RUN, nth, magnitudes, words);
        add_span(sums, words, first_span + run * P::RUN + nth);
      }
      __syncwarp();
      if (run + P::SLOTS < runs) {
        if (lane_index() == 0) fence_async();
        request(run + P::SLOTS, slot);
      }
      if (run + P::SLOTS == runs - 1) admit_next_launch();
      if (++slot == P::SLOTS) {
        slot = 0;
        parity ^= 1;
      }
    }
  }
};

// A line of the board has a warp's 16 sums, and then the magnitudes of its 8 pairs.
constexpr int BOARD_LINE = 24;

// A product's total for one output of a tile, whose first part has the line `lines`.
template <class P>
DEVICE float add_splits(const P& product, const float* lines, int output) {
  const float* line = lines + P::FIRST_PART * BOARD_LINE;
  float total = line[output];
#pragma unroll
  for (int split = 1; split < P::SPLITS; split++) total = __fadd_rn(total, line[split * BOARD_LINE + output]);
  if constexpr (P::ARITHMETIC != HALVES) return total;
  const float x_magnitude = *(const float*)(product.x + P::SPANS * P::SPAN_BYTES);
  return restore(total, __float_as_uint(line[16 + output % 8]), output / 8, x_magnitude);
}

// Computes the piece's `block`th run of BLOCK_TILES tiles, with one matrix of its stack, into one row of the result.
// All units call the hook `stage_rows()`, which rounds the inputs of the piece's products into shared memory.
template <class G, class Q, class Combine, class Store, class... P, class StageRows>
DEVICE void gemv(const Piece<Q, Combine, Store, P...>& piece, StageRows stage_rows, int block, int matrix, int row) {
  const int warp = warp_index();
  const int lane = lane_index();
  const int first_tile = block * Q::BLOCK_TILES;
  const int tiles = min(int(Q::BLOCK_TILES), Q::TILES - first_tile);
  const int stored_tile = matrix * Q::TILES + first_tile + warp / Q::PARTS;
  // A warp past the block's last tile has no part.
  const int part = warp < tiles * Q::PARTS ? warp % Q::PARTS : -1;

  unsigned magnitudes = 0;
  ((P::has_part(part) ? void(magnitudes = Stream<G, Q, P>(piece, stored_tile, warp).start()) : void()), ...);
  await_inputs();
  stage_rows();
  __syncthreads();

  float* const board = (float*)dynamic_shared_mem;
  float sums[4] = {};
  ((P::has_part(part) ? Stream<G, Q, P>(piece, stored_tile, warp).sum(sums, magnitudes) : void()), ...);
  if (lane % 4 == 0) {
    board[warp * BOARD_LINE + lane / 4] = sums[0];
    board[warp * BOARD_LINE + 8 + lane / 4] = sums[2];
    board[warp * BOARD_LINE + 16 + lane / 4] = __uint_as_float(magnitudes);
  }
  __syncthreads();

  if (threadIdx.x < 16 * tiles) {
    const float totals[] = {add_splits<P>(piece, board + threadIdx.x / 16 * Q::PARTS * BOARD_LINE, threadIdx.x % 16)...};
    float result;
    piece.combine(row, 16 * first_tile + threadIdx.x, totals, &result);
    piece.store(row, 16 * first_tile + threadIdx.x, &result);
  }
}
