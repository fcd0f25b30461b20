// Emulates the matrix instructions of one warp: `mma.sync`, `ldmatrix` and `wmma`. Each lane leaves its operands in its
// own places, and finds its results there.
#include "shared.h"
#include "tensor_core.h"

namespace emulator {
namespace {

struct MmaOperands {
  OperandA a_operand;
  uint32_t b_operand[2][LANES];
  Column sums[8];
};
MmaOperands mma_operands[MAX_WARPS];

template <Element element>
void multiply_fragments(unsigned first) {
  MmaOperands& operands = mma_operands[first / LANES];
  const auto* b_operand = reinterpret_cast<const std::byte*>(operands.b_operand);
  const bool is_narrow = element == Element::e4m3 && running->entry.capability == 89;
  TensorCore<element>(operands.a_operand).multiply({b_operand, b_operand + 4 * LANES}, operands.sums,
                                              is_narrow ? FP8_ACCUMULATOR_MASK : accumulator_mask(false));
}

unsigned row_addresses[MAX_UNITS];
FourWords loaded[MAX_UNITS];

template <unsigned COUNT, bool TRANSPOSED>
void load_rows(unsigned first) {
  for (unsigned nth = 0; nth < COUNT; nth++) {
    uint16_t matrix[8][8];
    for (unsigned row = 0; row < 8; row++) {
      const unsigned offset = offset_of(row_addresses[first + 8 * nth + row], GRANULE_BYTES, GRANULE_BYTES);
      read_as_warp(offset);
      memcpy(matrix[row], dynamic_shared_mem + offset, GRANULE_BYTES);
    }
#pragma GCC unroll 32
    for (unsigned lane = 0; lane < LANES; lane++) {
      const unsigned group = lane / 4;
      const unsigned pair = lane % 4 * 2;
      loaded[first + lane][nth] = TRANSPOSED ? matrix[pair][group] | matrix[pair + 1][group] << 16
                                             : matrix[group][pair] | matrix[group][pair + 1] << 16;
    }
  }
}

struct Tile {
  const void* address;
  unsigned stride;
};
Tile tiles[MAX_UNITS];

void compare_tiles(unsigned first) {
  for (unsigned lane = 1; lane < LANES; lane++) {
    if (tiles[first + lane].address != tiles[first].address || tiles[first + lane].stride != tiles[first].stride) {
      fault("lane %u gives a fragment another address or stride", lane);
    }
  }
}

struct WmmaOperands {
  float a_operand[64], b_operand[64], sums[64];
};
WmmaOperands wmma_operands[MAX_WARPS];

void multiply_float_fragments(unsigned first) {
  auto& [a_operand, b_operand, sums] = wmma_operands[first / LANES];
  for (unsigned row = 0; row < 8; row++) {
    for (unsigned k = 0; k < 8; k++) {
      for (unsigned column = 0; column < 8; column++)
        sums[8 * row + column] += a_operand[8 * row + k] * b_operand[8 * k + column];
    }
  }
}

}  // namespace

FourWords multiply_matrices(Element element, FourWords a, unsigned b0, unsigned b1, FourWords c) {
  static constexpr WarpOperation BY_ELEMENT[] = {multiply_fragments<Element::f16>, multiply_fragments<Element::bf16>,
                                                 multiply_fragments<Element::s8>, multiply_fragments<Element::e4m3>};
  MmaOperands& operands = mma_operands[current_warp()];
  const unsigned lane = current_lane();
  for (unsigned nth = 0; nth < 4; nth++) {
    operands.a_operand.of(lane, nth) = a[nth];
    sum_of(operands.sums, lane, nth) = c[nth];
  }
  operands.b_operand[0][lane] = b0;
  operands.b_operand[1][lane] = b1;
  rendezvous(BY_ELEMENT[int(element)], 0);
  const auto sum = [&](unsigned nth) { return sum_of(operands.sums, lane, nth); };
  return FourWords{sum(0), sum(1), sum(2), sum(3)};
}

FourWords load_matrices(unsigned address, unsigned count, bool transposed) {
  static constexpr WarpOperation FORMS[2][3] = {{load_rows<1, false>, load_rows<2, false>, load_rows<4, false>},
                                                {load_rows<1, true>, load_rows<2, true>, load_rows<4, true>}};
  row_addresses[current] = address;
  rendezvous(FORMS[transposed][count / 2], 0);
  return loaded[current];
}

void require_same_tile(const void* address, unsigned stride, int line) {
  tiles[current] = {address, stride};
  rendezvous(compare_tiles, line);
}

Pair multiply_floats(Pair a, Pair b, Pair c, int line) {
  auto& [a_operand, b_operand, sums] = wmma_operands[current_warp()];
  const unsigned at = 2 * current_lane();
  memcpy(a_operand + at, &a, sizeof a);
  memcpy(b_operand + at, &b, sizeof b);
  memcpy(sums + at, &c, sizeof c);
  rendezvous(multiply_float_fragments, line);
  return {sums[at], sums[at + 1]};
}

}  // namespace emulator
