// The consumer warps of flash attention, which do its arithmetic.
//
// A warp takes 16 queries of a tile, and Shape::SUM_COLUMNS columns of their values. If those are not all, another warp
// computes the same scores for the rest. A unit has two queries, 8 apart, which are its rows 0 and 1: its element 4i +
// j of `scores` or `sums` belongs to row j >> 1 and column 8i + 2 (lane % 4) + (j & 1).
//
// Each KV chunk is an online softmax from a fresh state, a block of keys at a time. A block that a query does not see
// leaves its state exactly as it was, so nothing depends on which other queries share the tile.

// The row max of no keys. It is finite, so that a query which sees nothing of a chunk merges as exactly nothing. It
// equals `Attend::NO_SCORE`.
constexpr float NO_SCORE = -1e30f;
constexpr float LN_2 = 0.693147181f;
// What the hook `partial_at` gives for a chunk that the query does not see.
constexpr unsigned NO_PARTIAL = 0xffffffff;

struct alignas(8) TwoFloats {
  float values[2];
};

struct alignas(16) FourFloats {
  float values[4];
};

// A softmax's highest score, and its sum of exp(score - row_max).
struct SoftmaxStats {
  float row_max;
  float row_sum;
};

DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

DEVICE float exp2_approx(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Reductions over the four lanes that share a query.
DEVICE float max_in_row(float x) {
  x = max(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return max(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

DEVICE float sum_in_row(float x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

template <class Shape, class Hooks>
struct Consumer {
  static constexpr int SUMS = Shape::SUM_COLUMNS / 2;
  static constexpr int SCORES = Shape::BLOCK_KEYS / 2;
  static constexpr int QUERY_WARPS = Shape::TILE_QUERIES / 16;
  static constexpr int VALUE_PARTS = Shape::CONSUMER_WARPS / QUERY_WARPS;
#ifdef WARPGROUP
  // The warps that issue an MMA instruction together.
  static constexpr int MMA_WARPS = 4;
#else
  static constexpr int MMA_WARPS = 1;
#endif

  const Hooks& hooks;
  FlashRing<Shape> ring;
  // The tile's queries, as halves in cores.
  unsigned char* const queries;
  Barrier* const consumer_barrier;
  const int warp;
  int consumer_parity = 0;

  // For each of the unit's queries: the keys that it sees, and the power of two that turns its dot products into scores
  // in base 2.
  KeyRange visible[2];
  float scales[2];
  // The keys that all the warp's queries see, which need no mask.
  KeyRange unmasked;

  // The chunk's online softmax so far. The row maxima are in base 2, and each row sum is over this unit's columns
  // alone.
  SoftmaxStats running[2];
  float sums[SUMS];
  float scores[SCORES];
  unsigned weights[SCORES / 2];

  // The totals of the item's earlier chunks. Where registers are short, the result's own memory holds their sums.
  SoftmaxStats totals[2];
  float total_sums[Shape::KEEPS_TOTALS ? SUMS : 1];

  DEVICE void run(WorkQueue<Shape> work, WorkItem item) {
    do {
      sync_consumers();
      stage_queries(item);
      fence_async();
      sync_consumers();
      if (item.first_query + 16 * first_mma_warp() < item.end_query) {
        attend(item);
      } else {
        skip_stages(item);
      }
    } while (work.next(hooks, item));
  }

  // A barrier for all consumer warps.
  DEVICE void sync_consumers() {
    __syncwarp();
    if (lane_index() == 0) arrive(consumer_barrier);
    await(consumer_barrier, consumer_parity);
    consumer_parity ^= 1;
  }

  DEVICE void release(int stage_index) {
    if (lane_index() == 0) arrive(ring.empty + stage_index);
  }

  DEVICE int first_mma_warp() const { return warp % QUERY_WARPS / MMA_WARPS * MMA_WARPS; }
  DEVICE int first_column() const { return VALUE_PARTS > 1 ? warp / QUERY_WARPS * Shape::SUM_COLUMNS : 0; }
  // The index in the tile of one of the unit's two queries.
  DEVICE int in_tile(int half_tile) const { return 16 * (warp % QUERY_WARPS) + 8 * half_tile + lane_index() / 4; }
  static DEVICE int head_of(const WorkItem& item, int query) {
    return item.kv_head * Shape::GROUP + query % Shape::GROUP;
  }

  // A query's index among all query heads of the batch.
  static DEVICE unsigned index_of(const WorkItem& item, int query) {
    return query / Shape::GROUP * (Shape::GROUP * Shape::KV_HEADS) + head_of(item, query);
  }

  // Rounds the warp's queries to halves, each scaled by a power of two that puts its largest element just below 2^15.
  DEVICE void stage_queries(const WorkItem& item) {
    constexpr int CORES = Shape::QUERY_COLUMNS / 8;
    constexpr int OWN_CORES = (CORES + 3) / 4;
#pragma unroll
    for (int half_tile = 0; half_tile < 2; half_tile++) {
      // A decoding token fills few of a tile's rows. The results of the others are never stored.
      scales[half_tile] = 1;
      if (item.first_query + 16 * (warp % QUERY_WARPS) + 8 * half_tile >= item.end_query) continue;
      const int query = item.first_query + in_tile(half_tile);
      const float* from = hooks.queries + index_of(item, query) * Shape::KEY_WIDTH;
      float values[8 * OWN_CORES];
#pragma unroll
      for (int i = 0; i < 2 * OWN_CORES; i++) {
        const int column = 32 * (i / 2) + 8 * (lane_index() % 4) + 4 * (i % 2);
        load_query_quad(values + 4 * i, from, column - Shape::QUERY_PADDING, query < item.end_query);
      }
      float largest = 0;
#pragma unroll
      for (int i = 0; i < 8 * OWN_CORES; i++) {
        values[i] *= hooks.scale_in_base_2;
        largest = max(largest, fabsf(values[i]));
      }
      // The exponent is biased, and large enough for both powers of two to be normal.
      const int exponent = max(int(__float_as_uint(max_in_row(largest)) >> 23), 15);
      const float factor = __uint_as_float((2 * 127 + 14 - exponent) << 23);
      scales[half_tile] = __uint_as_float((exponent - 14) << 23);
#pragma unroll
      for (int i = 0; i < 8 * OWN_CORES; i++) values[i] *= factor;

      unsigned char* to = row_in_cores<Shape::QUERY_COLUMNS>(queries, in_tile(half_tile));
#pragma unroll
      for (int i = 0; i < OWN_CORES; i++) {
        const int core = 4 * i + lane_index() % 4;
        if (first_column() == 0 && core < CORES) {
          *(EightHalves*)(to + core * CORE_BYTES) = nearest_halves(values + 8 * i);
        }
      }
    }
  }

  // Loads four elements of a query from `first`, with zeros outside it.
  static DEVICE void load_query_quad(float* to, const float* query, int first, bool exists) {
    FourFloats quad = {};
    if constexpr (Shape::KEY_WIDTH % 4 == 0 && Shape::QUERY_PADDING % 4 == 0) {
      if (exists && first >= 0 && first < Shape::KEY_WIDTH) quad = *(const FourFloats*)(query + first);
    } else {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if (exists && first + i >= 0 && first + i < Shape::KEY_WIDTH) quad.values[i] = query[first + i];
      }
    }
#pragma unroll
    for (int i = 0; i < 4; i++) to[i] = quad.values[i];
  }

  // Keeps the ring moving for a tile that has none of this warp's queries.
  DEVICE void skip_stages(const WorkItem& item) {
    const KeyRange blocks = blocks_of<Shape>(item);
    const int stages = divide_up(blocks.end - blocks.first, Shape::BLOCK_KEYS) * (Shape::HAS_LATENTS ? 1 : 2);
    for (int stage = 0; stage < stages; stage++) {
      await(ring.full + ring.stage_index, ring.parity);
      __syncwarp();
      release(ring.stage_index);
      ring.advance();
    }
  }

  DEVICE void attend(const WorkItem& item) {
#pragma unroll
    for (int half_tile = 0; half_tile < 2; half_tile++) {
      hooks.visible(min(item.first_query + in_tile(half_tile), item.end_query - 1) / Shape::GROUP, visible[half_tile]);
      totals[half_tile] = {NO_SCORE, 0};
    }
    unmasked = {__shfl_sync(ALL_LANES, visible[1].first, 31), __shfl_sync(ALL_LANES, visible[0].end, 0)};
#pragma unroll
    for (float& sum : total_sums) sum = 0;

    const KeyRange blocks = blocks_of<Shape>(item);
    int chunk;
    hooks.chunk_of(blocks.first, chunk);
    for (int first = blocks.first; first < blocks.end; chunk++) {
      int end;
      hooks.chunk_start(chunk + 1, end);
      attend_to_chunk(first, min(end, blocks.end));
#pragma unroll
      for (int half_tile = 0; half_tile < 2; half_tile++) {
        const float sum = sum_in_row(running[half_tile].row_sum);
        const SoftmaxStats stats = {sum == 0 ? NO_SCORE : running[half_tile].row_max * LN_2, sum};
        if (item.first_query + in_tile(half_tile) >= item.end_query) continue;
        if (Shape::SPLITS_ALL || item.is_split) {
          store_partial(item, half_tile, chunk, stats);
        } else {
          merge_chunk(item, half_tile, stats, first == blocks.first, end >= blocks.end);
        }
      }
      first = end;
    }
  }

  // The main loop over one chunk's blocks of keys. The next block's scores are queued behind this block's values, so
  // the tensor cores have both to do.
  DEVICE void attend_to_chunk(int first, int end) {
    running[0] = running[1] = {NO_SCORE, 0};
#pragma unroll
    for (float& sum : sums) sum = 0;
    // They are overwritten, but `wgmma` names them as inputs, which would keep their registers busy between chunks.
#pragma unroll
    for (float& score : scores) score = 0;
    start_scores();
    wgmma_await<0>();
    int block = first;
    for (; block + Shape::BLOCK_KEYS < end; block += Shape::BLOCK_KEYS) {
      online_softmax(block);
      const int stage_index = start_values();
#ifdef WARPGROUP
      start_scores();
      wgmma_await<1>();
      release(stage_index);
#else
      wgmma_await<0>();
      release(stage_index);
      start_scores();
#endif
      wgmma_await<0>();
      pin(sums);
    }
    online_softmax(block);
    const int stage_index = start_values();
    wgmma_await<0>();
    pin(sums);
    release(stage_index);
  }

  // Starts to multiply the queries by the next block of keys (S = Q K^T).
  DEVICE void start_scores() {
    constexpr int STAGED_COLUMNS = Shape::HAS_LATENTS ? Shape::STAGED_VALUE_COLUMNS : Shape::STAGED_KEY_COLUMNS;
    unsigned char* own_queries = row_in_cores<Shape::QUERY_COLUMNS>(queries, 16 * first_mma_warp());
    // The compiler cannot tell that this is zero. It would otherwise keep every descriptor of the queries in registers.
    const int zero = ring.stage_index & -16;
    const Descriptor query_tile = make_descriptor(own_queries + zero, CORE_BYTES, 16 * Shape::QUERY_COLUMNS);
    await(ring.full + ring.stage_index, ring.parity);
    // A latent's key is its last columns.
    const unsigned char* first_core = ring.stage() + 16 * (STAGED_COLUMNS - Shape::QUERY_COLUMNS);
    const Descriptor keys = make_descriptor(first_core, CORE_BYTES, 16 * STAGED_COLUMNS);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < Shape::QUERY_COLUMNS / 16; i++) {
      const int offset = i * (2 * CORE_BYTES / 16);
#ifdef WARPGROUP
      wgmma_shared(scores, query_tile + offset, keys + offset, i > 0);
#else
      unsigned fragment[4];
      load_cores<false>(fragment, query_tile + offset, lane_index() / 16, lane_index() / 8 % 2);
      wgmma(scores, fragment, keys + offset, i > 0);
#endif
    }
    wgmma_commit();
  }

  // Masks a block's scores, turns them into attention weights, and rescales the earlier sums to the new row max.
  DEVICE void online_softmax(int block) {
    pin(scores);
    if constexpr (!Shape::HAS_LATENTS) {
      release(ring.stage_index);
      ring.advance();
    }
    if (block + Shape::BLOCK_KEYS > unmasked.end || (Shape::HIDES_EARLY_KEYS && block < unmasked.first)) {
      const int first_key = block + 2 * (lane_index() % 4);
#pragma unroll
      for (int i = 0; i < SCORES; i++) {
        const KeyRange seen = {visible[i / 2 % 2].first - first_key, visible[i / 2 % 2].end - first_key};
        const int key = i / 4 * 8 + i % 2;
        if (key >= seen.end || (Shape::HIDES_EARLY_KEYS && key < seen.first)) scores[i] = minus_infinity();
      }
    }
#pragma unroll
    for (int half_tile = 0; half_tile < 2; half_tile++) {
      float new_max = minus_infinity();
#pragma unroll
      for (int i = 2 * half_tile; i < SCORES; i += 4) new_max = max(new_max, max(scores[i], scores[i + 1]));
      new_max = max(running[half_tile].row_max, max_in_row(new_max) * scales[half_tile]);
      const float rescale = exp2_approx(running[half_tile].row_max - new_max);
      running[half_tile] = {new_max, running[half_tile].row_sum * rescale};
#pragma unroll
      for (int i = 2 * half_tile; i < SCORES; i += 4) {
        const float even = exp2_approx(fma(scores[i], scales[half_tile], -new_max));
        const float odd = exp2_approx(fma(scores[i + 1], scales[half_tile], -new_max));
        running[half_tile].row_sum += even + odd;
        weights[i / 2] = nearest_halves(even, odd);
      }
#pragma unroll
      for (int i = 2 * half_tile; i < SUMS; i += 4) {
        sums[i] *= rescale;
        sums[i + 1] *= rescale;
      }
    }
  }

  // Starts to add a block's weighted values (O += P V), and returns the stage that holds them.
  DEVICE int start_values() {
    constexpr int EIGHT_KEYS = 16 * Shape::STAGED_VALUE_COLUMNS;
    if constexpr (!Shape::HAS_LATENTS) await(ring.full + ring.stage_index, ring.parity);
    const Descriptor values = make_descriptor(ring.stage() + 16 * first_column(), EIGHT_KEYS, CORE_BYTES);
    pin(weights);
    pin(sums);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < Shape::BLOCK_KEYS / 16; i++) {
      wgmma_transposed(sums, weights + 4 * i, values + i * (2 * EIGHT_KEYS / 16), 1);
    }
    wgmma_commit();
    const int stage_index = ring.stage_index;
    ring.advance();
    return stage_index;
  }

  DEVICE int own_column() const { return first_column() + 2 * (lane_index() % 4); }

  // Whether the column at `offset` from this unit's first lies within `width`.
  DEVICE bool is_within(int offset, int width) const {
    return width >= VALUE_PARTS * Shape::SUM_COLUMNS || own_column() + offset < width;
  }

  // Leaves a chunk's unnormalised result in scratch, for the combine of split-KV.
  DEVICE void store_partial(const WorkItem& item, int half_tile, int chunk, SoftmaxStats stats) {
    constexpr int WIDTH = (Shape::VALUE_WIDTH + 3) / 4 * 4;
    const int query = item.first_query + in_tile(half_tile);
    unsigned quad;
    hooks.partial_at(query / Shape::GROUP, head_of(item, query), chunk, quad);
    if (quad == NO_PARTIAL) return;
    float* to = hooks.partials + 4 * quad + own_column();
#pragma unroll
    for (int i = 0; i < SUMS / 4; i++) {
      if (is_within(8 * i, WIDTH))
        *(TwoFloats*)(to + 8 * i) = {{sums[4 * i + 2 * half_tile], sums[4 * i + 2 * half_tile + 1]}};
    }
    if (own_column() == 0) *(FourFloats*)(to + WIDTH) = {{stats.row_max, stats.row_sum, 0, 0}};
  }

  // Merges a chunk into the totals, and after the last stores the result. It has the arithmetic of
  // `OnlineSoftmax::merge` and `OnlineSoftmax::result`, which combine the chunks of a split segment.
  DEVICE void merge_chunk(const WorkItem& item, int half_tile, SoftmaxStats stats, bool is_first, bool is_last) {
    float old_scale;
    float new_scale;
    float inverse;
    hooks.merge(totals[half_tile], stats, old_scale, new_scale, inverse);
    const unsigned index = index_of(item, item.first_query + in_tile(half_tile));
    float* result = hooks.results + index * (Shape::VALUE_WIDTH + Shape::TRAILER) + own_column();
#pragma unroll
    for (int i = 0; i < SUMS / 4; i++) {
      const TwoFloats old = Shape::KEEPS_TOTALS || is_first ? TwoFloats{} : load_result(result, 8 * i);
#pragma unroll
      for (int j = 0; j < 2; j++) {
        const int at = 4 * i + 2 * half_tile + j;
        if constexpr (Shape::KEEPS_TOTALS) {
          sums[at] = total_sums[at] = fma(sums[at], new_scale, total_sums[at] * old_scale);
        } else {
          sums[at] = fma(sums[at], new_scale, old.values[j] * old_scale);
        }
      }
    }
    if (Shape::KEEPS_TOTALS && !is_last) return;

#pragma unroll
    for (int i = 0; i < SUMS / 4; i++) {
      TwoFloats pair = {{sums[4 * i + 2 * half_tile], sums[4 * i + 2 * half_tile + 1]}};
      if (is_last) pair = {{fma(pair.values[0], inverse, 0.0f), fma(pair.values[1], inverse, 0.0f)}};
      store_result(result, 8 * i, pair);
    }
    if (Shape::TRAILER > 0 && is_last && own_column() == 0) {
      const float trailer[] = {totals[half_tile].row_max, totals[half_tile].row_sum, 0, 0};
#pragma unroll
      for (int i = 0; i < Shape::TRAILER; i++) result[Shape::VALUE_WIDTH + i] = trailer[i];
    }
  }

  // Results of an odd width are not aligned for pairs.
  DEVICE TwoFloats load_result(const float* result, int offset) const {
    TwoFloats pair = {};
    if constexpr (Shape::VALUE_WIDTH % 2 == 0) {
      if (is_within(offset, Shape::VALUE_WIDTH)) pair = *(const TwoFloats*)(result + offset);
    } else {
      if (is_within(offset, Shape::VALUE_WIDTH)) pair.values[0] = result[offset];
      if (is_within(offset + 1, Shape::VALUE_WIDTH)) pair.values[1] = result[offset + 1];
    }
    return pair;
  }

  DEVICE void store_result(float* result, int offset, TwoFloats pair) const {
    if constexpr (Shape::VALUE_WIDTH % 2 == 0) {
      if (is_within(offset, Shape::VALUE_WIDTH)) *(TwoFloats*)(result + offset) = pair;
    } else {
      if (is_within(offset, Shape::VALUE_WIDTH)) result[offset] = pair.values[0];
      if (is_within(offset + 1, Shape::VALUE_WIDTH)) result[offset + 1] = pair.values[1];
    }
  }
};
