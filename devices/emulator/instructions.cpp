// Shuffles, dot products and matrix products.
#include <bit>

#include "machine.h"

namespace emulator {
namespace {

// Calls `Operands::apply` once the whole warp has arrived.
template <class Operands>
Operands with_warp(Operands own, int line) {
  meet([](void* const lanes[LANES]) { Operands::apply(reinterpret_cast<Operands* const*>(lanes)); }, &own, line);
  return own;
}

// A register's elements are numbered from its low end.
int8_t element(const unsigned* registers, unsigned nth) { return int8_t(registers[nth / 4] >> nth % 4 * 8); }

struct Shuffle {
  unsigned value, from_lane, result;

  static void apply(Shuffle* const lanes[LANES]) {
    for (unsigned lane = 0; lane < LANES; lane++) lanes[lane]->result = lanes[lanes[lane]->from_lane]->value;
  }
};

struct Tile {
  const void* address;
  unsigned stride;

  static void apply(Tile* const lanes[LANES]) {
    for (unsigned lane = 1; lane < LANES; lane++) {
      if (lanes[lane]->address != lanes[0]->address || lanes[lane]->stride != lanes[0]->stride) {
        fault("lane %u gives a fragment another address or stride", lane);
      }
    }
  }
};

// The rows and columns are those of "Matrix Fragments for mma.m16n8k32" in NVIDIA's PTX ISA, for s8 and s32.
struct ByteProduct {
  unsigned a[4], b[2], c[4];

  static void apply(ByteProduct* const lanes[LANES]) {
    int8_t left[16][32], right_by_column[8][32];
    for (unsigned lane = 0; lane < LANES; lane++) {
      const unsigned group = lane >> 2, in_group = lane % 4;
      for (unsigned i = 0; i < 16; i++) {
        const unsigned row = i < 4 || (8 <= i && i < 12) ? group : group + 8;
        const unsigned column = in_group * 4 + (i & 3) + (i < 8 ? 0 : 16);
        left[row][column] = element(lanes[lane]->a, i);
      }
      for (unsigned i = 0; i < 8; i++) {
        const unsigned row = in_group * 4 + (i & 3) + (i < 4 ? 0 : 16), column = group;
        right_by_column[column][row] = element(lanes[lane]->b, i);
      }
    }
    for (unsigned lane = 0; lane < LANES; lane++) {
      const unsigned group = lane >> 2, in_group = lane % 4;
      for (unsigned i = 0; i < 4; i++) {
        const unsigned row = i < 2 ? group : group + 8, column = in_group * 2 + (i & 1);
        int sum = 0;
        for (unsigned k = 0; k < 32; k++) sum += left[row][k] * right_by_column[column][k];
        lanes[lane]->c[i] += sum;
      }
    }
  }
};

// Likewise "Matrix Fragments for mma.m16n8k16", for f16 and f32.
struct HalfProduct {
  unsigned a[4], b[2], c[4];

  static float half(const unsigned* registers, unsigned nth) {
    return std::bit_cast<_Float16>(uint16_t(registers[nth / 2] >> nth % 2 * 16));
  }

  static void apply(HalfProduct* const lanes[LANES]) {
    float left[16][16], right_by_column[8][16];
    for (unsigned lane = 0; lane < LANES; lane++) {
      const unsigned group = lane >> 2, first = lane % 4 * 2;
      for (unsigned i = 0; i < 8; i++) left[group + (i & 2) * 4][first + (i & 1) + (i & 4) * 2] = half(lanes[lane]->a, i);
      for (unsigned i = 0; i < 4; i++) right_by_column[group][first + (i & 1) + (i & 2) * 4] = half(lanes[lane]->b, i);
    }
    for (unsigned lane = 0; lane < LANES; lane++) {
      for (unsigned i = 0; i < 4; i++) {
        const unsigned row = lane / 4 + (i & 2) * 4, column = lane % 4 * 2 + (i & 1);
        double sum = std::bit_cast<float>(lanes[lane]->c[i]);
        for (unsigned k = 0; k < 16; k++) sum += left[row][k] * right_by_column[column][k];
        lanes[lane]->c[i] = std::bit_cast<unsigned>(float(sum));
      }
    }
  }
};

struct FloatProduct {
  float a[2], b[2], c[2];

  static void apply(FloatProduct* const lanes[LANES]) {
    float left[64], right[64];
    for (unsigned at = 0; at < 64; at++) left[at] = lanes[at / 2]->a[at % 2], right[at] = lanes[at / 2]->b[at % 2];
    for (unsigned at = 0; at < 64; at++) {
      for (unsigned k = 0; k < 8; k++) lanes[at / 2]->c[at % 2] += left[at / 8 * 8 + k] * right[k * 8 + at % 8];
    }
  }
};

}  // namespace

unsigned shuffle(unsigned value, unsigned from_lane, int line) {
  return with_warp(Shuffle{value, from_lane, 0}, line).result;
}

void require_same_tile(const void* address, unsigned stride, int line) { with_warp(Tile{address, stride}, line); }

FourSums multiply_bytes(unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1, FourSums c) {
  const ByteProduct done = with_warp(ByteProduct{{a0, a1, a2, a3}, {b0, b1}, {c.d0, c.d1, c.d2, c.d3}}, 0);
  return {done.c[0], done.c[1], done.c[2], done.c[3]};
}

FourSums multiply_halves(unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1, FourSums c) {
  const HalfProduct done = with_warp(HalfProduct{{a0, a1, a2, a3}, {b0, b1}, {c.d0, c.d1, c.d2, c.d3}}, 0);
  return {done.c[0], done.c[1], done.c[2], done.c[3]};
}

Pair multiply_floats(Pair a, Pair b, Pair c, int line) {
  const auto done = with_warp(FloatProduct{{a.first, a.second}, {b.first, b.second}, {c.first, c.second}}, line);
  return {done.c[0], done.c[1]};
}

unsigned dot_bytes(unsigned a, unsigned b, unsigned sum) {
  for (unsigned nth = 0; nth < 4; nth++) sum += element(&a, nth) * element(&b, nth);
  return sum;
}

}  // namespace emulator
