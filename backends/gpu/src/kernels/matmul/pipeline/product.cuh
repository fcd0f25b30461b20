// What the GEMM and the GEMV share: a product's operands, and the arithmetic that both must do alike.
//
// A kernel describes each product and each piece by a *form*, a struct of constants, and joins its hooks to that.

enum { HALVES, INT8, FP8 };

// The form has:
//   INDEX, FIRST_PART   its place among the products of its piece, and that of its first split among all of theirs
//   ARITHMETIC, GROUP   HALVES; or INT8 or FP8, with a scale for each GROUP activations
//   HAS_OFFSET          whether a group of bytes adds an offset
//   IS_FLOATS           whether its weights are plain floats
//   SPANS, SPLIT_SPANS  the spans of a tile, and of every split but the last
//   RECORD, SHARED      the bytes of a span's own weights, and of the scales that two spans share
//   TILE_BYTES          the distance between tiles
//   RUN                 the spans that are copied at once, which divides every split
//   WORDS               the registers that `load` fills
template <class Form, class Load, class Unpack>
struct Product : Form {
  static constexpr int SPLITS = (Form::SPANS + Form::SPLIT_SPANS - 1) / Form::SPLIT_SPANS;
  static constexpr int RUN_BYTES = Form::RUN * Form::RECORD + (Form::RUN + 1) / 2 * Form::SHARED;
  static constexpr int STEPS = Form::ARITHMETIC == HALVES ? 8 : 4;
  static constexpr int GROUPS = 128 / Form::GROUP;

  const unsigned char* weights;
  // The rounded activations.
  const unsigned char* x;
  // (two spans, which of them, magnitudes, words) reads a lane's share of a span. For bytes, the first words are floats:
  // the scale and the offset of each output, for one group after another.
  Load load;
  // (words, operands) gives the A operand of each step.
  Unpack unpack;

  DEVICE const unsigned char* tile(int nth) const { return weights + size_t(nth) * Form::TILE_BYTES; }

  // Which of its splits a part of its piece is.
  static DEVICE int split_of(int part) { return part - Form::FIRST_PART; }
  static DEVICE bool has_part(int part) { return unsigned(split_of(part)) < SPLITS; }

  // Where the copy of the run that starts at `span` begins in a tile.
  static DEVICE int run_start(int span) { return span * Form::RECORD + span / 2 * Form::SHARED; }

  static DEVICE int split_spans(int split) { return min(int(Form::SPLIT_SPANS), Form::SPANS - split * Form::SPLIT_SPANS); }

  // The powers of two of a pair of outputs, as the upper halfwords of floats.
  static DEVICE unsigned magnitudes_of(const unsigned char* tile, int pair) {
    if constexpr (Form::ARITHMETIC == HALVES) return ((const unsigned*)(tile + Form::TILE_BYTES))[pair - 8];
    else return 0;
  }

  // Loads the `nth` span of a copied run that starts at span `first`.
  DEVICE void load_span(const unsigned char* run, int first, int nth, unsigned magnitudes, unsigned* words) const {
    if constexpr (Form::SHARED == 0) load(run + nth * Form::RECORD, 0, magnitudes, words);
    else if constexpr (Form::RUN > 1) load(run + run_start(nth / 2 * 2), nth % 2, magnitudes, words);
    else load(run - (first & 1) * Form::RECORD, first & 1, magnitudes, words);
  }

  // Adds a group's sum of bytes to one output's total. `x_sum` is the sum of the group's activations.
  template <class Exact>
  static DEVICE float fold(float total, Exact exact, float x_scale, float x_sum, const unsigned* words, int group, int half) {
    const unsigned* terms = words + 4 * group + 2 * half;
    total = fmaf(__fmul_rn(float(exact), x_scale), __uint_as_float(terms[0]), total);
    if constexpr (Form::HAS_OFFSET) total = fmaf(x_sum, __uint_as_float(terms[1]), total);
    return total;
  }
};

// Undoes the powers of two by which an output's weights and a row's activations were divided.
DEVICE float restore(float total, unsigned magnitudes, int half, float x_magnitude) {
  return __fmul_rn(__fmul_rn(total, __uint_as_float(half ? magnitudes & 0xffff0000 : magnitudes << 16)), x_magnitude);
}

// What tensor cores sum an arithmetic in.
template <int ARITHMETIC> struct SumOf { using Type = float; };
template <> struct SumOf<INT8> { using Type = int; };

template <class Form, class Load, class Unpack>
DEVICE Product<Form, Load, Unpack> make_product(const void* weights, const void* x, Load load, Unpack unpack) {
  return {{}, (const unsigned char*)weights, (const unsigned char*)x, load, unpack};
}

// A run of tiles of one result, which is each of its products too. Fold expressions visit those, since NVRTC takes no
// generic lambda. The form has its TILES, its PRODUCTS, and its PARTS, which are all their splits.
template <class Form, class Combine, class Store, class... P>
struct Piece : P... {
  // (row, output, totals, result) applies the epilogue to one total of each product.
  Combine combine;
  // (row, output, result) stores that, if there is such an output.
  Store store;
};

template <class Form, class Combine, class Store, class... P>
DEVICE Piece<Form, Combine, Store, P...> make_piece(Combine combine, Store store, P... products) {
  return {products..., combine, store};
}
