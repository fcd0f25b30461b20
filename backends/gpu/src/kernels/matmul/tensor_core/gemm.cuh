// The GEMM, from a few rows to thousands. It is persistent and warp-specialised: each cube takes *output tiles* of 64
// WARPGROUPS outputs by ROWS rows, in turn with the other cubes. A producer warp copies runs of K blocks into a ring in
// shared memory, and each consumer warp unpacks one weight tile into registers as the A operand.
//
// With SERIAL_SPLITS, one cube runs all the parts (splits of K) of an output tile. Otherwise several cubes run them in
// parallel: each leaves its sums in a workspace, and the last to finish adds them. Both ways add the parts in order.

// Up to ROWS rows that meet one matrix.
struct RowBlock {
  // The matrix, counted from the first that is bound.
  int matrix;
  // The block's first row among the packed activations, a multiple of 8.
  int first;
  // The number of rows, which may be 0.
  int count;
  // What the hook `result_row` needs in order to find the block's rows in the result.
  int first_result;
};

struct OutputTile {
  int row_block;
  int part;
  int first_tile;
};

// Where parallel parts leave their sums. There is a counter for each weight tile of each block of rows, which is left
// at zero.
struct SplitKWorkspace {
  float4* sums;
  unsigned* counters;
};

// The state of one warp. Config has:
//   ROWS, WARPGROUPS      the size of an output tile
//   STAGES, STAGE_BYTES   the ring. A stage is the activations of a run of K blocks, and then each weight tile's run
//   BARRIER_BYTES         the space for the barriers, which come first in shared memory. The ring and any totals follow
//   SERIAL_SPLITS         see above
//   TOTALS_IN_SHARED      whether totals wait for later parts in shared memory, or in registers
//   CONSUMER_REGISTERS    if not 0, the producer has a whole warpgroup, which leaves this many to each consumer's lane
//   IS_STACK, IS_ROUTED   whether there are several matrices, and whether an earlier launch chooses among them
// A matmul's config also has CHUNK_BYTES, the size of eight rows of a K block. A slice's has FIRST_TILE and FIRST_PART:
// the weight tiles of the slices before it, and the parts of those tiles.
template <class Config>
struct Gemm {
  static constexpr int ROWS = Config::ROWS;
  static constexpr int SUMS = ROWS / 2;
  static constexpr int WARPS = 4 * Config::WARPGROUPS;
  static_assert(Config::STAGES >= 2, "a stage is released only after the next has arrived");
  static_assert(2 * Config::STAGES * sizeof(Barrier) <= Config::BARRIER_BYTES, "the barriers must fit");

  template <class Slice> static constexpr int PARALLEL_PARTS = Config::SERIAL_SPLITS ? 1 : Slice::PARTS;
  template <class Slice> static constexpr int STAGED_TILES = Slice::TILES < WARPS ? Slice::TILES : WARPS;
  template <class Matmul> static constexpr int X_BYTES = ROWS / 8 * Matmul::CHUNK_BYTES;

  Ring<Config::STAGES, Config::STAGE_BYTES> ring;
  int warp;
  int lane;
  // The cube's next output tile, counted from the first of the current slice.
  unsigned next_tile;
  int row_blocks;
  int packed_rows;
  // Whether the producer has waited for earlier launches.
  bool has_waited;

  // Copies `k_blocks` K blocks from `first` on. A cube's first call fills the ring with weights before the launch's
  // inputs exist. Weight tiles past the last repeat it.
  template <class Slice, class Matmul>
  DEVICE void copy_k_blocks(const Matmul& matmul, const RowBlock& block, int first_tile, int first, int k_blocks) {
    const int x_bytes = (block.count + 7) / 8 * Matmul::CHUNK_BYTES;
    const auto copy_weights = [&](int run, int stage_index) ALWAYS_INLINE {
      unsigned char* to = ring.stages + stage_index * Config::STAGE_BYTES + Matmul::RUN * X_BYTES<Matmul>;
      begin_fill(ring.full + stage_index, STAGED_TILES<Slice> * Matmul::RUN_BYTES + Matmul::RUN * x_bytes);
      copy_each(STAGED_TILES<Slice>, ring.full + stage_index, [&](int nth) ALWAYS_INLINE {
        const unsigned char* tile = matmul.tile(block.matrix * Slice::TILES + min(first_tile + nth, Slice::TILES - 1));
        return Transfer{to + nth * Matmul::RUN_BYTES, tile + Matmul::run_start(first + run * Matmul::RUN),
                        Matmul::RUN_BYTES};
      });
    };
    const int runs = k_blocks / Matmul::RUN;
    const int prefetched = has_waited ? 0 : min(runs, int(Config::STAGES));
#pragma unroll 1
    for (int run = 0; run < prefetched; run++) copy_weights(run, run);
    if (!has_waited) await_inputs();
    has_waited = true;
#pragma unroll 1
    for (int run = 0; run < runs; run++, ring.advance()) {
      if (run >= prefetched) {
        await(ring.empty + ring.stage_index, ring.parity ^ 1);
        copy_weights(run, ring.stage_index);
      }
      copy_each(Matmul::RUN, ring.full + ring.stage_index, [&](int nth) ALWAYS_INLINE {
        const unsigned chunk = (first + run * Matmul::RUN + nth) * (packed_rows / 8) + block.first / 8;
        return Transfer{ring.stage() + nth * X_BYTES<Matmul>, matmul.x + size_t(chunk) * Matmul::CHUNK_BYTES, x_bytes};
      });
      end_fill(ring.full + ring.stage_index);
    }
  }

  // The producer's work: copies what an output tile needs of one matmul.
  template <class Slice, class Matmul>
  DEVICE void produce(const Matmul& matmul, const OutputTile& output_tile, const RowBlock& block) {
    const int split = Matmul::split_of(output_tile.part);
    if constexpr (PARALLEL_PARTS<Slice> == 1) {
      copy_k_blocks<Slice>(matmul, block, output_tile.first_tile, 0, Matmul::K_BLOCKS);
    } else if (Matmul::has_part(output_tile.part)) {
      copy_k_blocks<Slice>(matmul, block, output_tile.first_tile, split * Matmul::SPLIT_K_BLOCKS,
                           Matmul::split_k_blocks(split));
    }
  }

  // This warp's run of weights in the present stage.
  template <class Slice, class Matmul>
  DEVICE const unsigned char* staged_run() const {
    return ring.stage() + Matmul::RUN * X_BYTES<Matmul> + min(warp, STAGED_TILES<Slice> - 1) * Matmul::RUN_BYTES;
  }

  // The lane, as a value that the compiler takes to be new each time. Otherwise it keeps each of an output tile's rows
  // and addresses in a register from one tile to the next.
  DEVICE int fresh_lane() const {
    int copy[] = {lane};
    pin(copy);
    return copy[0];
  }

  DEVICE void release(int stage_index) {
    if (lane == 0) arrive(ring.empty + stage_index);
  }

  // The main loop for halves. Half a K block is unpacked while the tensor cores work on the half before.
  template <class Slice, class Matmul>
  DEVICE void sum_halves(const Matmul& matmul, float (&sums)[SUMS], int first, int k_blocks, unsigned magnitudes) {
    unsigned a[2][16];
    int previous_stage = 0;
    pin(sums);
#pragma unroll 1
    for (int done = 0; done < k_blocks; done += Matmul::RUN) {
      await(ring.full + ring.stage_index, ring.parity);
#pragma unroll
      for (int k_block = 0; k_block < Matmul::RUN; k_block++) {
        unsigned words[Matmul::WORDS];
        if constexpr (!Matmul::IS_FLOATS)
          matmul.load_k_block(staged_run<Slice, Matmul>(), first + done, k_block, magnitudes, words);
        const Descriptor x = make_descriptor(ring.stage() + k_block * X_BYTES<Matmul>, 128, Matmul::CHUNK_BYTES);
#pragma unroll
        for (int half = 0; half < 2; half++) {
          wgmma_await<1>();
          if (k_block == 0 && half == 1 && done > 0) release(previous_stage);
          // Halves are loaded straight into the operands. Doing that before the wait makes ptxas serialise `wgmma`.
          if constexpr (Matmul::IS_FLOATS)
            matmul.load_k_block(staged_run<Slice, Matmul>(), first + done, k_block, magnitudes, words);
          unsigned fragments[32];
          matmul.unpack(words, fragments);
#pragma unroll
          for (int i = 0; i < 16; i++) a[half][i] = fragments[16 * half + i];
          pin(a[half]);
          wgmma_begin();
#pragma unroll
          for (int i = 0; i < 4; i++) wgmma(sums, a[half] + 4 * i, x + 16 * (4 * half + i), true);
          wgmma_commit();
        }
      }
      previous_stage = ring.stage_index;
      ring.advance();
    }
    wgmma_await<0>();
    pin(sums);
    release(previous_stage);
  }

  // The main loop for int8 and FP8. One warpgroup scales its groups' sums into floats while another has the tensor
  // cores. With few rows, two K blocks share a wait.
  template <class Slice, class Matmul>
  DEVICE void sum_bytes(const Matmul& matmul, float (&sums)[SUMS], int first, int k_blocks) {
    constexpr int BLOCKS_PER_WAIT = ROWS <= 16 && Matmul::RUN % 2 == 0 ? 2 : 1;
    constexpr int GROUP_K_STEPS = Matmul::K_STEPS / Matmul::GROUPS;
    typename SumOf<Matmul::ARITHMETIC>::Type group_sums[BLOCKS_PER_WAIT][SUMS] = {};
#pragma unroll 1
    for (int done = 0; done < k_blocks; done += Matmul::RUN, ring.advance()) {
      await(ring.full + ring.stage_index, ring.parity);
#pragma unroll
      for (int k_block = 0; k_block < Matmul::RUN; k_block += BLOCKS_PER_WAIT) {
        // Groups are folded in order, so K blocks can share a wait only if each is one group.
        constexpr int GROUPS_PER_WAIT = Matmul::GROUPS == 1 ? BLOCKS_PER_WAIT : 1;
        unsigned words[BLOCKS_PER_WAIT][Matmul::WORDS];
        unsigned a[BLOCKS_PER_WAIT][16];
#pragma unroll
        for (int n = 0; n < BLOCKS_PER_WAIT; n++) {
          matmul.load_k_block(staged_run<Slice, Matmul>(), first + done, k_block + n, 0, words[n]);
          matmul.unpack(words[n], a[n]);
          pin(a[n]);
        }
#pragma unroll
        for (int batch = 0; batch < BLOCKS_PER_WAIT * Matmul::GROUPS; batch += GROUPS_PER_WAIT) {
          wgmma_begin();
#pragma unroll
          for (int i = 0; i < GROUPS_PER_WAIT * GROUP_K_STEPS; i++) {
            const int n = (batch * GROUP_K_STEPS + i) / Matmul::K_STEPS;
            const int k_step = (batch * GROUP_K_STEPS + i) % Matmul::K_STEPS;
            const Descriptor x = make_descriptor(ring.stage(), 128, Matmul::CHUNK_BYTES) +
                                 (k_block + n) * (X_BYTES<Matmul> / 16) + 16 * k_step;
            if constexpr (Matmul::ARITHMETIC == FP8)
              wgmma_fp8(group_sums[n], a[n] + 4 * k_step, x, i % GROUP_K_STEPS > 0);
            else wgmma(group_sums[n], a[n] + 4 * k_step, x, i % GROUP_K_STEPS > 0);
          }
          wgmma_commit();
          wgmma_await<0>();
#pragma unroll
          for (int i = batch; i < batch + GROUPS_PER_WAIT; i++) {
            const int n = i / Matmul::GROUPS;
            pin(group_sums[n]);
            fold_group<Matmul>(sums, group_sums[n], ring.stage() + (k_block + n) * X_BYTES<Matmul>, words[n],
                               i % Matmul::GROUPS);
          }
        }
      }
      __syncwarp();
      release(ring.stage_index);
    }
  }

  // Scales one group's sums and adds them to `sums`. Eight rows' scales follow their eight cores of codes, and their
  // sums of activations follow those.
  template <class Matmul, class GroupSum>
  DEVICE void fold_group(float (&sums)[SUMS], GroupSum (&group_sums)[SUMS], const unsigned char* x,
                         const unsigned* words, int group) {
#pragma unroll
    for (int i = 0; i < SUMS; i += 4) {
      const float2* row_scales = (const float2*)(x + i / 4 * Matmul::CHUNK_BYTES + 8 * 128) + 4 * group + lane % 4;
      const float2 scales = row_scales[0];
      const float2 x_sums = row_scales[Matmul::HAS_OFFSET ? 16 : 0];
#pragma unroll
      for (int j = 0; j < 4; j++) {
        sums[i + j] = Matmul::fold(sums[i + j], group_sums[i + j], j & 1 ? scales.y : scales.x,
                                   j & 1 ? x_sums.y : x_sums.x, words, group, j / 2);
      }
    }
  }

  template <class Slice, class Matmul>
  DEVICE void sum_split(const Matmul& matmul, float (&sums)[SUMS], int first, int k_blocks, unsigned magnitudes) {
#pragma unroll
    for (int i = 0; i < SUMS; i++) sums[i] = 0;
    if constexpr (Matmul::ARITHMETIC == HALVES) sum_halves<Slice>(matmul, sums, first, k_blocks, magnitudes);
    else sum_bytes<Slice>(matmul, sums, first, k_blocks);
  }

  // A total with its magnitudes restored. Those of the rows follow the last K block of the activations.
  template <class Matmul>
  DEVICE float restored(const Matmul& matmul, float total, unsigned magnitudes, int member, int packed_row) const {
    if constexpr (Matmul::ARITHMETIC != HALVES) return total;
    const float* rows = (const float*)(matmul.x + size_t(Matmul::K_BLOCKS * (packed_rows / 8)) * Matmul::CHUNK_BYTES);
    return restore_magnitudes(total, magnitudes, member, rows[packed_row]);
  }

  // Stores a part's sums in the workspace, and returns whether all other parts of its weight tile are there too.
  template <class Slice>
  DEVICE bool store_part(const float (&sums)[SUMS], float4* parts, int part, unsigned* counter) const {
#pragma unroll
    for (int i = 0; i < SUMS; i += 4)
      parts[8 * (part * SUMS + i)] = make_float4(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]);
    __threadfence();
    __syncwarp();
    const unsigned earlier = lane == 0 ? atomicInc(counter, Slice::PARTS - 1) : 0;
    const bool is_last = __shfl_sync(ALL_LANES, earlier, 0) == Slice::PARTS - 1;
    if (is_last) __threadfence();
    return is_last;
  }

  // A lane's sums of the current part, and the totals of each matmul so far.
  template <class Slice>
  struct Totals {
    float* in_shared;
    float in_registers[Slice::MATMULS][SUMS];
    float sums[SUMS];

    DEVICE float& waiting(int index, int i) {
      if constexpr (Config::TOTALS_IN_SHARED) return in_shared[(index * SUMS + i) * 32 * WARPS];
      else return in_registers[index][i];
    }

    DEVICE void set_aside(int index) {
#pragma unroll
      for (int i = 0; i < SUMS; i++) waiting(index, i) = sums[i];
    }
  };

  // Sums all splits of a matmul, in order. The last matmul's totals stay in `sums`, and the others' are set aside.
  template <class Slice, class Matmul>
  DEVICE void sum_serial_splits(const Matmul& matmul, Totals<Slice>& totals, unsigned magnitudes) {
#pragma unroll 1
    for (int split = 0;; split++) {
      sum_split<Slice>(matmul, totals.sums, split * Matmul::SPLIT_K_BLOCKS, Matmul::split_k_blocks(split), magnitudes);
      if (Matmul::SPLITS > 1 && split > 0) {
#pragma unroll
        for (int i = 0; i < SUMS; i++) totals.sums[i] = __fadd_rn(totals.waiting(Matmul::INDEX, i), totals.sums[i]);
      }
      if (Matmul::SPLITS == 1 || split == Matmul::SPLITS - 1) break;
      totals.set_aside(Matmul::INDEX);
    }
    if constexpr (Matmul::INDEX + 1 < Slice::MATMULS) totals.set_aside(Matmul::INDEX);
  }

  template <class Slice, class Matmul>
  DEVICE void sum_own_part(const Matmul& matmul, Totals<Slice>& totals, int part, unsigned magnitudes) {
    if (Slice::MATMULS > 1 && !Matmul::has_part(part)) return;
    const int split = Matmul::split_of(part);
    sum_split<Slice>(matmul, totals.sums, split * Matmul::SPLIT_K_BLOCKS, Matmul::split_k_blocks(split), magnitudes);
  }

  // A matmul's totals for the four sums from `i`, from wherever its parts have left them.
  template <class Slice, class Matmul>
  DEVICE void four_totals(float* four, Totals<Slice>& totals, const float4* parts, int i) const {
    if constexpr (PARALLEL_PARTS<Slice> == 1) {
#pragma unroll
      for (int j = 0; j < 4; j++)
        four[j] = Matmul::INDEX + 1 < Slice::MATMULS ? totals.waiting(Matmul::INDEX, i + j) : totals.sums[i + j];
    } else {
#pragma unroll
      for (int split = 0; split < Matmul::SPLITS; split++) {
        const float4 part = __ldcg(parts + 8 * ((Matmul::FIRST_PART + split) * SUMS + i));
        const float part_sums[] = {part.x, part.y, part.z, part.w};
#pragma unroll
        for (int j = 0; j < 4; j++) four[j] = split == 0 ? part_sums[j] : __fadd_rn(four[j], part_sums[j]);
      }
    }
  }

  // A consumer's work: sums its weight tile of an output tile, and runs the fused epilogue.
  template <class Slice, class Combine, class Store, class... Matmul, class ResultRow>
  DEVICE void consume(const OutputSlice<Slice, Combine, Store, Matmul...>& slice, const OutputTile& output_tile,
                      const RowBlock& block, const SplitKWorkspace& workspace, ResultRow result_row) {
    const int tile = output_tile.first_tile + warp;
    const int stored_tile = block.matrix * Slice::TILES + min(tile, Slice::TILES - 1);
    const unsigned magnitudes[] = {Matmul::magnitudes_of(slice.Matmul::tile(stored_tile), lane / 4)...};
    // Registers that had no value would count as in use from the kernel's first instruction.
    Totals<Slice> totals{(float*)(ring.stages + Config::STAGES * Config::STAGE_BYTES) + threadIdx.x, {}, {}};
    float4* parts = nullptr;
    if constexpr (PARALLEL_PARTS<Slice> == 1) {
      (sum_serial_splits<Slice, Matmul>(slice, totals, magnitudes[Matmul::INDEX]), ...);
      if (tile >= Slice::TILES) return;
    } else {
      (sum_own_part<Slice, Matmul>(slice, totals, output_tile.part, magnitudes[Matmul::INDEX]), ...);
      if (tile >= Slice::TILES) return;
      const int first_part =
          (Slice::FIRST_PART + tile * Slice::PARTS) * row_blocks + output_tile.row_block * Slice::PARTS;
      parts = workspace.sums + size_t(first_part) * 8 * SUMS + lane;
      unsigned* const counter = workspace.counters + (Slice::FIRST_TILE + tile) * row_blocks + output_tile.row_block;
      if (!store_part<Slice>(totals.sums, parts, output_tile.part, counter)) return;
    }

    // The epilogue goes in batches, whose loads come before their stores so that they are in flight together.
    constexpr int BATCH = SUMS < 16 ? SUMS : 16;
    const int epilogue_lane = fresh_lane();
    const auto nth_row = [&](int i) ALWAYS_INLINE { return i / 4 * 8 + 2 * (epilogue_lane % 4) + i % 2; };
    const auto output = [&](int i) ALWAYS_INLINE { return 16 * tile + epilogue_lane / 4 + (i & 2) * 4; };
#pragma unroll
    for (int first = 0; first < SUMS; first += BATCH) {
      // The branch also keeps the compiler from starting every batch's loads at once, for which it has no registers.
      if (2 * first >= block.count) break;
      int rows[BATCH];
      float results[BATCH];
#pragma unroll
      for (int i = first; i < first + BATCH && i < SUMS; i += 4) {
        float fours[Slice::MATMULS][4];
        (four_totals<Slice, Matmul>(fours[Matmul::INDEX], totals, parts, i), ...);
#pragma unroll
        for (int j = 0; j < 4; j++) {
          const int nth = min(nth_row(i + j), block.count - 1);
          const float element_totals[] = {
              restored<Matmul>(slice, fours[Matmul::INDEX][j], magnitudes[Matmul::INDEX], j / 2, block.first + nth)...};
          result_row(block, nth, rows[i + j - first]);
          slice.combine(rows[i + j - first], output(j), element_totals, results + (i + j - first));
        }
      }
#pragma unroll
      for (int i = first; i < first + BATCH && i < SUMS; i++) {
        if (nth_row(i) < block.count) slice.store(rows[i - first], output(i), results + (i - first));
      }
    }
  }

  // Runs this cube's output tiles of a slice, as the producer or as a consumer. Neighbouring cubes share weights, so
  // that those come from memory once. In a stack of matrices they share activations.
  template <bool PRODUCES, class Slice, class Combine, class Store, class... Matmul, class FindBlock, class ResultRow>
  DEVICE void run_output_tiles(const OutputSlice<Slice, Combine, Store, Matmul...>& slice,
                               const SplitKWorkspace& workspace, FindBlock find_block, ResultRow result_row) {
    constexpr unsigned PARTS = PARALLEL_PARTS<Slice>;
    constexpr unsigned TILES_PER_ROW_BLOCK = PARTS * ((Slice::TILES + WARPS - 1) / WARPS);
    const unsigned output_tiles = TILES_PER_ROW_BLOCK * row_blocks;
#pragma unroll 1
    for (; next_tile < output_tiles; next_tile += gridDim.y) {
      const unsigned column = Config::IS_STACK ? next_tile % TILES_PER_ROW_BLOCK : next_tile / row_blocks;
      const unsigned row_block = Config::IS_STACK ? next_tile / TILES_PER_ROW_BLOCK : next_tile % row_blocks;
      const OutputTile output_tile{int(row_block), int(column % PARTS), int(column / PARTS * WARPS)};
      RowBlock block;
      find_block(output_tile.row_block, block);
      // The shuffle tells the compiler that all lanes agree.
      block.count = __shfl_sync(ALL_LANES, block.count, 0);
      if (block.count == 0) continue;
      if constexpr (PRODUCES) (produce<Slice, Matmul>(slice, output_tile, block), ...);
      else consume(slice, output_tile, block, workspace, result_row);
    }
    next_tile -= output_tiles;
  }
};

// The hooks are:
//   count_rows(blocks, rows)      how many blocks of rows there are, and how many rows the packed activations have
//   find_block(nth, block)        one of those blocks
//   result_row(block, nth, row)   the row of the result for one of a block's rows
template <class Config, class CountRows, class FindBlock, class ResultRow, class... Slices>
DEVICE void gemm(CountRows count_rows, FindBlock find_block, ResultRow result_row, SplitKWorkspace workspace,
                 const Slices&... slices) {
  constexpr int WARPS = Gemm<Config>::WARPS;
  Barrier* const full = (Barrier*)dynamic_shared_mem;
  Barrier* const empty = full + Config::STAGES;
  if (threadIdx.x < Config::STAGES) {
    init(full + threadIdx.x, FILL_ARRIVALS);
    init(empty + threadIdx.x, WARPS);
    fence_async();
  }
  __syncthreads();

  const auto start = [&]() ALWAYS_INLINE {
    Gemm<Config> state{
        {dynamic_shared_mem + Config::BARRIER_BYTES, full, empty}, warp_index(), lane_index(), blockIdx.y};
    count_rows(state.row_blocks, state.packed_rows);
    state.row_blocks = __shfl_sync(ALL_LANES, state.row_blocks, 0);
    return state;
  };
  if (warp_index() >= WARPS) {
    if constexpr (Config::CONSUMER_REGISTERS > 0) release_registers<40>();
    if (warp_index() > WARPS) return;
    if constexpr (Config::IS_ROUTED) await_inputs();
    Gemm<Config> state = start();
    state.has_waited = Config::IS_ROUTED;
    (state.template run_output_tiles<true>(slices, workspace, find_block, result_row), ...);
    // Not before the last weights are requested: the next launch would take bandwidth that this one can still use.
    admit_next_launch();
    end_all_fills();
  } else {
    if constexpr (Config::CONSUMER_REGISTERS > 0) acquire_registers<Config::CONSUMER_REGISTERS>();
    await_inputs();
    Gemm<Config> state = start();
    (state.template run_output_tiles<false>(slices, workspace, find_block, result_row), ...);
  }
}
