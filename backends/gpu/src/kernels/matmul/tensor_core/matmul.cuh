// What the GEMM and the GEMV share: a matmul's operands, and the arithmetic that both must do alike.
//
// A kernel describes each matmul and each output slice by a *config*, a struct of constants, and joins its hooks to
// that.

enum { HALVES, INT8, FP8 };

// One matmul's weights, activations and hooks. Its config has:
//   INDEX, FIRST_PART          its index among the matmuls of its slice, and that of its first split among their parts
//   ARITHMETIC, GROUP          HALVES; or INT8 or FP8, with a scale for each GROUP activations
//   HAS_OFFSET                 whether the weights have offsets as well as scales
//   IS_FLOATS                  whether the weights are plain floats
//   K_BLOCKS, SPLIT_K_BLOCKS   the K blocks of a weight tile, and of every split but the last
//   RECORD_BYTES               the size of a K block's own codes and scales
//   SHARED_SCALE_BYTES         the size of the scales that two K blocks share
//   TILE_BYTES                 the distance between weight tiles
//   RUN                        the K blocks that are copied at once, which divides every split
//   WORDS                      the registers that `load` fills
template <class Config, class Load, class Unpack>
struct MatmulOperands : Config {
  static constexpr int SPLITS = (Config::K_BLOCKS + Config::SPLIT_K_BLOCKS - 1) / Config::SPLIT_K_BLOCKS;
  static constexpr int RUN_BYTES =
      Config::RUN * Config::RECORD_BYTES + (Config::RUN + 1) / 2 * Config::SHARED_SCALE_BYTES;
  // The MMA instructions along one K block.
  static constexpr int K_STEPS = Config::ARITHMETIC == HALVES ? 8 : 4;
  static constexpr int GROUPS = 128 / Config::GROUP;

  const unsigned char* weights;
  // The packed activations.
  const unsigned char* x;
  // `load(two K blocks, which of them, magnitudes, words)` reads a lane's share of a K block. For int8 and FP8, the
  // first words are floats: the scale and the offset of each output, for one group after another.
  Load load;
  // `unpack(words, fragments)` gives the A fragment of each K step.
  Unpack unpack;

  DEVICE const unsigned char* tile(int nth) const { return weights + size_t(nth) * Config::TILE_BYTES; }

  // Which of this matmul's splits a part of its slice is.
  static DEVICE int split_of(int part) { return part - Config::FIRST_PART; }
  static DEVICE bool has_part(int part) { return unsigned(split_of(part)) < SPLITS; }

  // The byte of a weight tile at which the copy of the run that starts at `k_block` begins.
  static DEVICE int run_start(int k_block) {
    return k_block * Config::RECORD_BYTES + k_block / 2 * Config::SHARED_SCALE_BYTES;
  }

  static DEVICE int split_k_blocks(int split) {
    return min(int(Config::SPLIT_K_BLOCKS), Config::K_BLOCKS - split * Config::SPLIT_K_BLOCKS);
  }

  // The magnitudes of a pair of outputs: powers of two, as the upper halfwords of floats.
  static DEVICE unsigned magnitudes_of(const unsigned char* tile, int pair) {
    if constexpr (Config::ARITHMETIC == HALVES) return ((const unsigned*)(tile + Config::TILE_BYTES))[pair - 8];
    else return 0;
  }

  // Loads the `nth` K block of a copied run that starts at K block `first`.
  DEVICE void load_k_block(const unsigned char* run, int first, int nth, unsigned magnitudes, unsigned* words) const {
    if constexpr (Config::SHARED_SCALE_BYTES == 0) load(run + nth * Config::RECORD_BYTES, 0, magnitudes, words);
    else if constexpr (Config::RUN > 1) load(run + run_start(nth / 2 * 2), nth % 2, magnitudes, words);
    else load(run - (first & 1) * Config::RECORD_BYTES, first & 1, magnitudes, words);
  }

  // Scales a group's sum and adds it to one output's total. `x_sum` is the sum of the group's activations.
  template <class GroupSum>
  static DEVICE float fold(float total, GroupSum group_sum, float x_scale, float x_sum, const unsigned* words,
                           int group, int member) {
    const unsigned* scale_offset = words + 4 * group + 2 * member;
    total = fmaf(__fmul_rn(float(group_sum), x_scale), __uint_as_float(scale_offset[0]), total);
    if constexpr (Config::HAS_OFFSET) total = fmaf(x_sum, __uint_as_float(scale_offset[1]), total);
    return total;
  }
};

// Undoes the powers of two by which an output's weights and a row's activations were divided.
DEVICE float restore_magnitudes(float total, unsigned magnitudes, int member, float x_magnitude) {
  return __fmul_rn(__fmul_rn(total, __uint_as_float(member ? magnitudes & 0xffff0000 : magnitudes << 16)), x_magnitude);
}

// The type in which tensor cores accumulate an arithmetic.
template <int ARITHMETIC> struct SumOf { using Type = float; };
template <> struct SumOf<INT8> { using Type = int; };

template <class Config, class Load, class Unpack>
DEVICE MatmulOperands<Config, Load, Unpack> make_matmul(const void* weights, const void* x, Load load, Unpack unpack) {
  return {{}, (const unsigned char*)weights, (const unsigned char*)x, load, unpack};
}

// A range of the weight tiles of one result. It inherits from each of its matmuls, and fold expressions visit those,
// since NVRTC takes no generic lambda. Its config has TILES, MATMULS, and PARTS, which counts all their splits.
template <class Config, class Combine, class Store, class... Matmul>
struct OutputSlice : Matmul... {
  // `combine(row, output, totals, result)` applies the fused epilogue to one total of each matmul.
  Combine combine;
  // `store(row, output, result)` stores that, if there is such an output.
  Store store;
};

template <class Config, class Combine, class Store, class... Matmul>
DEVICE OutputSlice<Config, Combine, Store, Matmul...> make_slice(Combine combine, Store store, Matmul... matmuls) {
  return {matmuls..., combine, store};
}
