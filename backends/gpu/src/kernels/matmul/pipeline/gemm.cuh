// The GEMM, from a few rows to thousands. Each block takes *patches* of 64 WARPGROUPS outputs by ROWS rows, in turns with
// the others. One warp copies runs of spans into a ring, and each other warp unpacks one tile into registers.
//
// A piece's parts run IN_TURN in one block, or else side by side in several. Then each leaves its sums in device memory,
// and the last to finish adds them. Both ways add them in order.

// Up to ROWS rows that meet one matrix.
struct RowBlock {
  // Counted from the first that is bound.
  int matrix;
  // Its first row among the packed activations, a multiple of 8.
  int first;
  // It may be 0.
  int count;
  // What the hook `result_row` needs.
  int result;
};

struct Patch {
  int row_block, part, first_tile;
};

// Where parts that run side by side meet. There is a counter for each tile of each block of rows, which is left at zero.
struct Meeting {
  float4* sums;
  unsigned* counters;
};

// The form G has:
//   ROWS, WARPGROUPS     the size of a patch
//   STAGES, STAGE_BYTES  the ring. A stage is the activations of each span of a run, and then each tile's run
//   IN_TURN              see above
//   KEEPS_IN_SHARED      whether totals wait for later parts in shared memory, or in registers
//   TRADED_REGISTERS     if not 0, the copying warp has a whole warpgroup, which leaves this many to each other lane
//   IS_STACK, IS_ROUTED  whether there are several matrices, and whether an earlier launch chooses among them
// A product's form also has CHUNK, the bytes of eight rows of a span. A piece's has FIRST_TILE and FIRST_PART: the
// tiles of the pieces before it, and the parts of those tiles.
template <class G>
struct Gemm {
  static constexpr int ROWS = G::ROWS;
  static constexpr int SUMS = ROWS / 2;
  static constexpr int WARPS = 4 * G::WARPGROUPS;
  // The barriers come first in shared memory, then the ring, and then any totals.
  static constexpr int BARRIER_BYTES = 256;
  static_assert(G::STAGES >= 2, "a stage is released only after the next has arrived");
  static_assert(2 * G::STAGES * sizeof(Barrier) <= BARRIER_BYTES, "the barriers must fit their room");

  template <class Q> static constexpr int PARTS_ABREAST = G::IN_TURN ? 1 : Q::PARTS;
  template <class Q> static constexpr int STAGED_TILES = Q::TILES < WARPS ? Q::TILES : WARPS;
  template <class P> static constexpr int X_BYTES = ROWS / 8 * P::CHUNK;

  Ring<G::STAGES, G::STAGE_BYTES> ring;
  int warp, lane;
  // Its next patch, counted from the first of the piece in hand.
  unsigned at;
  int row_blocks, packed_rows;
  // Whether the producer has waited for earlier launches.
  bool has_waited;

  // A block's first spans fill the ring with weights before the launch's inputs exist. Tiles past the last repeat it.
  template <class Q, class P>
  DEVICE void copy_spans(const P& product, const RowBlock& block, int first_tile, int first, int spans) {
    const int x_bytes = (block.count + 7) / 8 * P::CHUNK;
    const auto copy_weights = [&](int stage, int slot) ALWAYS_INLINE {
      unsigned char* to = ring.stages + slot * G::STAGE_BYTES + P::RUN * X_BYTES<P>;
      begin_fill(ring.full + slot, STAGED_TILES<Q> * P::RUN_BYTES + P::RUN * x_bytes);
      copy_each(STAGED_TILES<Q>, ring.full + slot, [&](int nth) ALWAYS_INLINE {
        const unsigned char* tile = product.tile(block.matrix * Q::TILES + min(first_tile + nth, Q::TILES - 1));
        return Transfer{to + nth * P::RUN_BYTES, tile + P::run_start(first + stage * P::RUN), P::RUN_BYTES};
      });
    };
    const int stages = spans / P::RUN;
    const int early = has_waited ? 0 : min(stages, int(G::STAGES));
#pragma unroll 1
    for (int stage = 0; stage < early; stage++) copy_weights(stage, stage);
    if (!has_waited) await_inputs();
    has_waited = true;
#pragma unroll 1
    for (int stage = 0; stage < stages; stage++, ring.advance()) {
      if (stage >= early) {
        await(ring.empty + ring.slot, ring.parity ^ 1);
        copy_weights(stage, ring.slot);
      }
      copy_each(P::RUN, ring.full + ring.slot, [&](int nth) ALWAYS_INLINE {
        const unsigned chunk = (first + stage * P::RUN + nth) * (packed_rows / 8) + block.first / 8;
        return Transfer{ring.stage() + nth * X_BYTES<P>, product.x + size_t(chunk) * P::CHUNK, x_bytes};
      });
      end_fill(ring.full + ring.slot);
    }
  }

  // Copies what a patch needs of one product.
  template <class Q, class P>
  DEVICE void produce(const P& product, const Patch& patch, const RowBlock& block) {
    const int split = P::split_of(patch.part);
    if constexpr (PARTS_ABREAST<Q> == 1) {
      copy_spans<Q>(product, block, patch.first_tile, 0, P::SPANS);
    } else if (P::has_part(patch.part)) {
      copy_spans<Q>(product, block, patch.first_tile, split * P::SPLIT_SPANS, P::split_spans(split));
    }
  }

  // This warp's run of weights in the present stage.
  template <class Q, class P>
  DEVICE const unsigned char* staged_run() const {
    return ring.stage() + P::RUN * X_BYTES<P> + min(warp, STAGED_TILES<Q> - 1) * P::RUN_BYTES;
  }

  // The lane, as a value that is new each time. Otherwise the compiler keeps each of a patch's rows and addresses in a
  // register from one patch to the next.
  DEVICE int fresh_lane() const {
    int copy[] = {lane};
    pin(copy);
    return copy[0];
  }

  DEVICE void release(int slot) {
    if (lane == 0) arrive(ring.empty + slot);
  }

  // Half a span is unpacked while the tensor cores work on the half before.
  template <class Q, class P>
  DEVICE void sum_halves(const P& product, float (&sums)[SUMS], int first, int spans, unsigned magnitudes) {
    unsigned a[2][16];
    int earlier_slot = 0;
    pin(sums);
#pragma unroll 1
    for (int done = 0; done < spans; done += P::RUN) {
      await(ring.full + ring.slot, ring.parity);
#pragma unroll
      for (int span = 0; span < P::RUN; span++) {
        unsigned words[P::WORDS];
        if constexpr (!P::IS_FLOATS) product.load_span(staged_run<Q, P>(), first + done, span, magnitudes, words);
        const Descriptor x = describe(ring.stage() + span * X_BYTES<P>, 128, P::CHUNK);
#pragma unroll
        for (int half = 0; half < 2; half++) {
          wgmma_await<1>();
          if (span == 0 && half == 1 && done > 0) release(earlier_slot);
          // Halves are loaded straight into the operands. Doing that before the wait makes ptxas serialise `wgmma`.
          if constexpr (P::IS_FLOATS) product.load_span(staged_run<Q, P>(), first + done, span, magnitudes, words);
          unsigned operands[32];
          product.unpack(words, operands);
#pragma unroll
          for (int i = 0; i < 16; i++) a[half][i] = operands[16 * half + i];
          pin(a[half]);
          wgmma_begin();
#pragma unroll
          for (int i = 0; i < 4; i++) wgmma(sums, a[half] + 4 * i, x + 16 * (4 * half + i), true);
          wgmma_commit();
        }
      }
      earlier_slot = ring.slot;
      ring.advance();
    }
    wgmma_await<0>();
    pin(sums);
    release(earlier_slot);
  }

  // One warpgroup folds its groups into floats while another has the tensor cores. With few rows, two spans share a wait.
  template <class Q, class P>
  DEVICE void sum_bytes(const P& product, float (&sums)[SUMS], int first, int spans) {
    constexpr int TOGETHER = ROWS <= 16 && P::RUN % 2 == 0 ? 2 : 1;
    constexpr int GROUP_STEPS = P::STEPS / P::GROUPS;
    typename SumOf<P::ARITHMETIC>::Type exact[TOGETHER][SUMS] = {};
#pragma unroll 1
    for (int done = 0; done < spans; done += P::RUN, ring.advance()) {
      await(ring.full + ring.slot, ring.parity);
#pragma unroll
      for (int span = 0; span < P::RUN; span += TOGETHER) {
        // Groups are folded in order, so spans can share a wait only if each is one group.
        constexpr int AT_ONCE = P::GROUPS == 1 ? TOGETHER : 1;
        unsigned words[TOGETHER][P::WORDS];
        unsigned a[TOGETHER][16];
#pragma unroll
        for (int n = 0; n < TOGETHER; n++) {
          product.load_span(staged_run<Q, P>(), first + done, span + n, 0, words[n]);
          product.unpack(words[n], a[n]);
          pin(a[n]);
        }
#pragma unroll
        for (int batch = 0; batch < TOGETHER * P::GROUPS; batch += AT_ONCE) {
          wgmma_begin();
#pragma unroll
          for (int i = 0; i < AT_ONCE * GROUP_STEPS; i++) {
            const int n = (batch * GROUP_STEPS + i) / P::STEPS;
            const int step = (batch * GROUP_STEPS + i) % P::STEPS;
            const Descriptor x = describe(ring.stage(), 128, P::CHUNK) + (span + n) * (X_BYTES<P> / 16) + 16 * step;
            if constexpr (P::ARITHMETIC == FP8) wgmma_fp8(exact[n], a[n] + 4 * step, x, i % GROUP_STEPS > 0);
            else wgmma(exact[n], a[n] + 4 * step, x, i % GROUP_STEPS > 0);
          }
          wgmma_commit();
          wgmma_await<0>();
#pragma unroll
          for (int i = batch; i < batch + AT_ONCE; i++) {
            const int n = i / P::GROUPS;
            pin(exact[n]);
            fold_group<P>(sums, exact[n], ring.stage() + (span + n) * X_BYTES<P>, words[n], i % P::GROUPS);
          }
        }
      }
      __syncwarp();
      release(ring.slot);
    }
  }

  // Eight rows' scales follow their eight cores of codes, and their sums follow those.
  template <class P, class Exact>
  DEVICE void fold_group(float (&sums)[SUMS], Exact (&exact)[SUMS], const unsigned char* x, const unsigned* words, int group) {
#pragma unroll
    for (int i = 0; i < SUMS; i += 4) {
      const float2* own = (const float2*)(x + i / 4 * P::CHUNK + 8 * 128) + 4 * group + lane % 4;
      const float2 scales = own[0];
      const float2 x_sums = own[P::HAS_OFFSET ? 16 : 0];
#pragma unroll
      for (int j = 0; j < 4; j++) {
        sums[i + j] = P::fold(sums[i + j], exact[i + j], j & 1 ? scales.y : scales.x, j & 1 ? x_sums.y : x_sums.x, words, group, j / 2);
      }
    }
  }

  template <class Q, class P>
  DEVICE void sum_split(const P& product, float (&sums)[SUMS], int first, int spans, unsigned magnitudes) {
#pragma unroll
    for (int i = 0; i < SUMS; i++) sums[i] = 0;
    if constexpr (P::ARITHMETIC == HALVES) sum_halves<Q>(product, sums, first, spans, magnitudes);
    else sum_bytes<Q>(product, sums, first, spans);
  }

  // A total with its magnitudes restored. Those of the rows follow the last span of the activations.
  template <class P>
  DEVICE float restored(const P& product, float total, unsigned magnitudes, int half, int packed_row) const {
    if constexpr (P::ARITHMETIC != HALVES) return total;
    const float* rows = (const float*)(product.x + size_t(P::SPANS * (packed_rows / 8)) * P::CHUNK);
    return restore(total, magnitudes, half, rows[packed_row]);
  }

  // Leaves a part's sums among those of its tile, and returns whether all the others are there too.
  template <class Q>
  DEVICE bool hand_in(const float (&sums)[SUMS], float4* parts, int part, unsigned* counter) const {
#pragma unroll
    for (int i = 0; i < SUMS; i += 4) parts[8 * (part * SUMS + i)] = make_float4(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]);
    __threadfence();
    __syncwarp();
    const unsigned earlier = lane == 0 ? atomicInc(counter, Q::PARTS - 1) : 0;
    const bool is_last = __shfl_sync(ALL_LANES, earlier, 0) == Q::PARTS - 1;
    if (is_last) __threadfence();
    return is_last;
  }

  // A lane's sums of the part in hand, and the totals of each product so far.
  template <class Q>
  struct Totals {
    float* in_shared;
    float in_registers[Q::PRODUCTS][SUMS];
    float sums[SUMS];

    DEVICE float& kept(int product, int i) {
      if constexpr (G::KEEPS_IN_SHARED) return in_shared[(product * SUMS + i) * 32 * WARPS];
      else return in_registers[product][i];
    }

    DEVICE void keep(int product) {
#pragma unroll
      for (int i = 0; i < SUMS; i++) kept(product, i) = sums[i];
    }
  };

  // The last product's totals stay in `sums`.
  template <class Q, class P>
  DEVICE void sum_in_turn(const P& product, Totals<Q>& totals, unsigned magnitudes) {
#pragma unroll 1
    for (int split = 0;; split++) {
      sum_split<Q>(product, totals.sums, split * P::SPLIT_SPANS, P::split_spans(split), magnitudes);
      if (P::SPLITS > 1 && split > 0) {
#pragma unroll
        for (int i = 0; i < SUMS; i++) totals.sums[i] = __fadd_rn(totals.kept(P::INDEX, i), totals.sums[i]);
      }
      if (P::SPLITS == 1 || split == P::SPLITS - 1) break;
      totals.keep(P::INDEX);
    }
    if constexpr (P::INDEX + 1 < Q::PRODUCTS) totals.keep(P::INDEX);
  }

  template <class Q, class P>
  DEVICE void sum_own_part(const P& product, Totals<Q>& totals, int part, unsigned magnitudes) {
    if (Q::PRODUCTS > 1 && !P::has_part(part)) return;
    const int split = P::split_of(part);
    sum_split<Q>(product, totals.sums, split * P::SPLIT_SPANS, P::split_spans(split), magnitudes);
  }

  // A product's totals for the four sums from `i`, from wherever its parts have left them.
  template <class Q, class P>
  DEVICE void four_totals(float* four, Totals<Q>& totals, const float4* parts, int i) const {
    if constexpr (PARTS_ABREAST<Q> == 1) {
#pragma unroll
      for (int j = 0; j < 4; j++) four[j] = P::INDEX + 1 < Q::PRODUCTS ? totals.kept(P::INDEX, i + j) : totals.sums[i + j];
    } else {
#pragma unroll
      for (int split = 0; split < P::SPLITS; split++) {
        const float4 part = __ldcg(parts + 8 * ((P::FIRST_PART + split) * SUMS + i));
        const float own[] = {part.x, part.y, part.z, part.w};
#pragma unroll
        for (int j = 0; j < 4; j++) four[j] = split == 0 ? own[j] : __fadd_rn(four[j], own[j]);
      }
    }
  }

  template <class Q, class Combine, class Store, class... P, class ResultRow>
  DEVICE void consume(const Piece<Q, Combine, Store, P...>& piece, const Patch& patch, const RowBlock& block,
                      const Meeting& meeting, ResultRow result_row) {
    const int tile = patch.first_tile + warp;
    const int stored_tile = block.matrix * Q::TILES + min(tile, Q::TILES - 1);
    const unsigned magnitudes[] = {P::magnitudes_of(piece.P::tile(stored_tile), lane / 4)...};
    // Registers that had no value would count as in use from the kernel's first instruction.
    Totals<Q> totals{(float*)(ring.stages + G::STAGES * G::STAGE_BYTES) + threadIdx.x, {}, {}};
    float4* parts = nullptr;
    if constexpr (PARTS_ABREAST<Q> == 1) {
      (sum_in_turn<Q, P>(piece, totals, magnitudes[P::INDEX]), ...);
      if (tile >= Q::TILES) return;
    } else {
      (sum_own_part<Q, P>(piece, totals, patch.part, magnitudes[P::INDEX]), ...);
      if (tile >= Q::TILES) return;
      const int first_part = (Q::FIRST_PART + tile * Q::PARTS) * row_blocks + patch.row_block * Q::PARTS;
      parts = meeting.sums + size_t(first_part) * 8 * SUMS + lane;
      unsigned* const counter = meeting.counters + (Q::FIRST_TILE + tile) * row_blocks + patch.row_block;
      if (!hand_in<Q>(totals.sums, parts, patch.part, counter)) return;
    }

    // A batch's loads come before its stores, so that they are in flight together.
    constexpr int BATCH = SUMS < 16 ? SUMS : 16;
    const int own_lane = fresh_lane();
    const auto nth_row = [&](int i) ALWAYS_INLINE { return i / 4 * 8 + 2 * (own_lane % 4) + i % 2; };
    const auto output = [&](int i) ALWAYS_INLINE { return 16 * tile + own_lane / 4 + (i & 2) * 4; };
#pragma unroll
    for (int first = 0; first < SUMS; first += BATCH) {
      // The branch also keeps the compiler from starting every batch's loads at once, for which it has no registers.
      if (2 * first >= block.count) break;
      int rows[BATCH];
      float results[BATCH];
#pragma unroll
      for (int i = first; i < first + BATCH && i < SUMS; i += 4) {
        float fours[Q::PRODUCTS][4];
        (four_totals<Q, P>(fours[P::INDEX], totals, parts, i), ...);
#pragma unroll
        for (int j = 0; j < 4; j++) {
          const int nth = min(nth_row(i + j), block.count - 1);
          const float own[] = {restored<P>(piece, fours[P::INDEX][j], magnitudes[P::INDEX], j / 2, block.first + nth)...};
          result_row(block, nth, rows[i + j - first]);
          piece.combine(rows[i + j - first], output(j), own, results + (i + j - first));
        }
      }
#pragma unroll
      for (int i = first; i < first + BATCH && i < SUMS; i++) {
        if (nth_row(i) < block.count) piece.store(rows[i - first], output(i), results + (i - first));
      }
    }
  }

  // Takes this block's patches of a piece.
  // Neighbouring blocks share weights, so that those come from memory once. In a stack they share activations.
  template <bool PRODUCES, class Q, class Combine, class Store, class... P, class FindBlock, class ResultRow>
  DEVICE void take_patches(const Piece<Q, Combine, Store, P...>& piece, const Meeting& meeting,
                           FindBlock find_block, ResultRow result_row) {
    constexpr unsigned PARTS = PARTS_ABREAST<Q>;
    constexpr unsigned COLUMNS = PARTS * ((Q::TILES + WARPS - 1) / WARPS);
    const unsigned patches = COLUMNS * row_blocks;
#pragma unroll 1
    for (; at < patches; at += gridDim.y) {
      const unsigned column = G::IS_STACK ? at % COLUMNS : at / row_blocks;
      const unsigned row_block = G::IS_STACK ? at / COLUMNS : at % row_blocks;
      const Patch patch{int(row_block), int(column % PARTS), int(column / PARTS * WARPS)};
      RowBlock block;
      find_block(patch.row_block, block);
      // The shuffle tells the compiler that all lanes agree.
      block.count = __shfl_sync(ALL_LANES, block.count, 0);
      if (block.count == 0) continue;
      if constexpr (PRODUCES) (produce<Q, P>(piece, patch, block), ...);
      else consume(piece, patch, block, meeting, result_row);
    }
    at -= patches;
  }
};

// The hooks are:
//   count_rows(blocks, rows)      how many blocks of rows there are, and how many rows the packed activations have
//   find_block(nth, block)        one of those blocks
//   result_row(block, nth, row)   the row of the result for one of a block's rows
template <class G, class CountRows, class FindBlock, class ResultRow, class... Pieces>
DEVICE void gemm(CountRows count_rows, FindBlock find_block, ResultRow result_row, Meeting meeting, const Pieces&... pieces) {
  constexpr int WARPS = Gemm<G>::WARPS;
  Barrier* const full = (Barrier*)dynamic_shared_mem;
  Barrier* const empty = full + G::STAGES;
  if (threadIdx.x < G::STAGES) {
    init(full + threadIdx.x, FILL_ARRIVALS);
    init(empty + threadIdx.x, WARPS);
    fence_async();
  }
  __syncthreads();

  const auto start = [&]() ALWAYS_INLINE {
    Gemm<G> own{{dynamic_shared_mem + Gemm<G>::BARRIER_BYTES, full, empty}, warp_index(), lane_index(), blockIdx.y};
    count_rows(own.row_blocks, own.packed_rows);
    own.row_blocks = __shfl_sync(ALL_LANES, own.row_blocks, 0);
    return own;
  };
  if (warp_index() >= WARPS) {
    if constexpr (G::TRADED_REGISTERS > 0) give_up_registers<40>();
    if (warp_index() > WARPS) return;
    if constexpr (G::IS_ROUTED) await_inputs();
    Gemm<G> own = start();
    own.has_waited = G::IS_ROUTED;
    (own.template take_patches<true>(pieces, meeting, find_block, result_row), ...);
    // Not before the last weights are requested: the next launch would take bandwidth that this one can still use.
    admit_next_launch();
    end_all_fills();
  } else {
    if constexpr (G::TRADED_REGISTERS > 0) take_registers<G::TRADED_REGISTERS>();
    await_inputs();
    Gemm<G> own = start();
    (own.template take_patches<false>(pieces, meeting, find_block, result_row), ...);
  }
}
