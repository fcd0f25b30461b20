// The producer warps of flash attention, which fill the ring.
//
// A stage holds one block's keys, its values, or its latents, as halves in cores: [key / 8][column / 8][8 keys][8]. A
// page may hold anything outside an item's keys, and zero times NaN is NaN, so values from there are staged as zeros.

constexpr int PRODUCER_WARPS = 4;
constexpr int PRODUCER_UNITS = 32 * PRODUCER_WARPS;
constexpr int CORE_BYTES = 128;

// One row of a core.
struct alignas(16) EightHalves {
  unsigned words[4];
};

DEVICE unsigned nearest_halves(float low, float high) {
  unsigned word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

DEVICE EightHalves nearest_halves(const float* eight) {
  return {{nearest_halves(eight[0], eight[1]), nearest_halves(eight[2], eight[3]), nearest_halves(eight[4], eight[5]),
           nearest_halves(eight[6], eight[7])}};
}

// The address of a row's first eight columns, in a matrix of cores with this many columns. Each next eight are one core
// further on.
template <int COLUMNS> DEVICE unsigned char* row_in_cores(unsigned char* matrix, unsigned row) {
  return matrix + row / 8 * (16 * COLUMNS) + row % 8 * 16;
}

template <class Shape> using FlashRing = Ring<Shape::STAGES, Shape::STAGE_BYTES>;

template <class Shape, class Hooks>
struct Producer {
  template <bool IS_KEY>
  static constexpr int COLUMNS = IS_KEY ? Shape::STAGED_KEY_COLUMNS : Shape::STAGED_VALUE_COLUMNS;

  const Hooks& hooks;
  FlashRing<Shape> ring;
  // This unit's index among the producers.
  const unsigned unit;

  DEVICE void run(WorkQueue<Shape> work, WorkItem item) {
    do {
      const KeyRange blocks = blocks_of<Shape>(item);
      for (int block = blocks.first; block < blocks.end; block += Shape::BLOCK_KEYS) {
        if constexpr (!Shape::HAS_LATENTS) fill<true>(item, block);
        fill<false>(item, block);
      }
    } while (work.next(hooks, item));
    end_all_fills();
  }

  template <bool IS_KEY> DEVICE void fill(const WorkItem& item, int block) {
    const bool is_whole = block >= item.keys.first && block + Shape::BLOCK_KEYS <= item.keys.end;
    if constexpr (Shape::IS_QUANTISED) {
      dequantise<IS_KEY>(item, block);
    } else if (!Shape::HAS_LATENTS && (IS_KEY || is_whole)) {
      // The score of a key that is not seen is replaced, so that key may be anything.
      copy_block<IS_KEY>(item, block);
    } else {
      gather_values(item, block, is_whole);
    }
    ring.advance();
  }

  DEVICE void await_stage() { await(ring.empty + ring.stage_index, ring.parity ^ 1); }

  // Hands over a stage that the units wrote themselves.
  DEVICE void publish_stage() {
    fence_async();
    __syncwarp();
    if (lane_index() < FILL_ARRIVALS) arrive(ring.full + ring.stage_index);
  }

  // Copies a block whose page has the stage's layout. Each warp copies a quarter.
  template <bool IS_KEY> DEVICE void copy_block(const WorkItem& item, int block) {
    constexpr int BYTES = 2 * Shape::BLOCK_KEYS * COLUMNS<IS_KEY> / PRODUCER_WARPS;
    const int offset = unit / 32 * BYTES;
    const unsigned char* from = address_of<IS_KEY>(item, block) + offset;
    Barrier* full = ring.full + ring.stage_index;
    await_stage();
    begin_fill(full, BYTES);
    copy_each(1, full, [&](int) ALWAYS_INLINE { return Transfer{ring.stage() + offset, from, BYTES}; });
    end_fill(full);
  }

  // Gathers values or latents row by row. Two neighbouring units copy 32 bytes of one row at a time, which is a whole
  // sector of a latent.
  DEVICE void gather_values(const WorkItem& item, int block, bool is_whole) {
    constexpr int CORES = COLUMNS<false> / 8;
    constexpr int UNITS_PER_KEY = PRODUCER_UNITS / Shape::BLOCK_KEYS;
    constexpr int STORED_STRIDE = Shape::HAS_LATENTS ? 16 : CORE_BYTES;
    const int row = unit / 2 % Shape::BLOCK_KEYS;
    const int first_core = unit / 2 / Shape::BLOCK_KEYS * 2 + unit % 2;
    const bool is_visible = block + row >= item.keys.first && block + row < item.keys.end;
    const unsigned char* from = is_visible ? address_of<false>(item, block + row) : nullptr;
    await_stage();

    unsigned char* to = row_in_cores<COLUMNS<false>>(ring.stage(), row);
    if (is_visible) {
#pragma unroll 4
      for (int core = first_core; core < CORES; core += UNITS_PER_KEY) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                     ::"r"(shared_address(to + core * CORE_BYTES)), "l"(from + core * STORED_STRIDE) : "memory");
      }
    } else {
      for (int core = first_core; core < CORES; core += UNITS_PER_KEY) *(EightHalves*)(to + core * CORE_BYTES) = {};
    }
#ifndef WARPGROUP
    // Only zeros need the wait, since no other proxy reads the stage.
    if (is_whole) return end_fill(ring.full + ring.stage_index);
#endif
    asm volatile("cp.async.wait_all;" ::: "memory");
    publish_stage();
  }

  // Stages a block of a quantised KV cache as halves. A warp takes eight rows of four groups at a time, which coalesces
  // its loads and spreads its stores over the banks of shared memory. Nothing branches, so that the loads of a whole
  // stage can be in flight together.
  template <bool IS_KEY> DEVICE void dequantise(const WorkItem& item, int block) {
    constexpr int GROUP_COLUMNS = Shape::QUANTISED_GROUP;
    constexpr int GROUPS = (COLUMNS<IS_KEY> + GROUP_COLUMNS - 1) / GROUP_COLUMNS;
    constexpr int ROWS_AT_ONCE = Shape::BLOCK_KEYS < 32 ? Shape::BLOCK_KEYS : 32;
    constexpr int GROUPS_AT_ONCE = PRODUCER_UNITS / ROWS_AT_ONCE;
    constexpr int OWN_ROWS = Shape::BLOCK_KEYS / ROWS_AT_ONCE;
    constexpr float MAX_HALF = 65504.0f;
    const int first_row = unit / (8 * GROUPS_AT_ONCE) * 8 + unit % 8;

    // Values saturate, as an F16 cache's do. A row that is not seen reads the first page, and saturates at zero.
    unsigned pages[OWN_ROWS] = {};
    unsigned tokens[OWN_ROWS] = {};
    float limits[OWN_ROWS] = {};
#pragma unroll
    for (int i = 0; i < OWN_ROWS; i++) {
      const int key = block + first_row + i * ROWS_AT_ONCE;
      if (key >= item.keys.first && key < item.keys.end) {
        hooks.locate(item.first_query / Shape::GROUP, key, pages[i], tokens[i]);
        limits[i] = MAX_HALF;
      }
    }
    await_stage();

#pragma unroll
    for (int first_group = 0; first_group < GROUPS; first_group += GROUPS_AT_ONCE) {
      const unsigned group = first_group + unit / 8 % GROUPS_AT_ONCE;
#pragma unroll
      for (int i = 0; i < OWN_ROWS; i++) {
        float values[GROUP_COLUMNS];
        if constexpr (IS_KEY) {
          hooks.read_key_group(pages[i], item.kv_head, tokens[i], min(group, GROUPS - 1u), values);
        } else {
          hooks.read_value_group(pages[i], item.kv_head, tokens[i], min(group, GROUPS - 1u), values);
        }
#pragma unroll
        for (float& value : values) value = min(max(value, -limits[i]), limits[i]);
        unsigned char* to = row_in_cores<COLUMNS<IS_KEY>>(ring.stage(), first_row + i * ROWS_AT_ONCE);
#pragma unroll
        for (int nth = 0; nth < GROUP_COLUMNS / 8; nth++) {
          const unsigned core = GROUP_COLUMNS / 8 * group + nth;
          if (8 * core < COLUMNS<IS_KEY>) *(EightHalves*)(to + core * CORE_BYTES) = nearest_halves(values + 8 * nth);
        }
      }
    }
    publish_stage();
  }

  // The address at which an F16 cache has the start of a key or a value.
  template <bool IS_KEY> DEVICE const unsigned char* address_of(const WorkItem& item, int key) const {
    unsigned page;
    unsigned token;
    unsigned quad;
    hooks.locate(item.first_query / Shape::GROUP, key, page, token);
    if constexpr (IS_KEY) {
      hooks.key_at(item.kv_head, token, quad);
    } else {
      hooks.value_at(item.kv_head, token, quad);
    }
    return hooks.page_address(page) + 8 * quad;
  }
};
