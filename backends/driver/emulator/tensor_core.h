// The arithmetic that `mma.sync` and `wgmma` share, so that they give the same bits: 16 rows by 8 columns, over 32
// bytes of K. The products of one instruction are exact. They are added in order from zero, and then to the old sum.
#pragma once

#include <bit>
#include <cstring>

#include "machine.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace emulator {

using Floats = float __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));
using Integers = int32_t __attribute__((vector_size(32)));
using Shorts = uint16_t __attribute__((vector_size(16)));
using SignedBytes = int8_t __attribute__((vector_size(8)));

// One word for each of 16 rows.
union Column {
  Words halves[2];
  uint32_t rows[16];
};

// The A operand of one warp. Its rows and columns are those of "Matrix Fragments for mma.m16n8k16" and "m16n8k32" in
// NVIDIA's PTX ISA.
struct OperandA {
  Column words[8];

  uint32_t& of(unsigned lane, unsigned nth) { return words[lane % 4 + nth / 2 * 4].rows[lane / 4 + nth % 2 * 8]; }
};

// A lane's `nth` accumulator register.
inline uint32_t& sum_of(Column* sums, unsigned lane, unsigned nth) {
  return sums[nth / 4 * 8 + lane % 4 * 2 + nth % 2].rows[lane / 4 + (nth & 2) * 4];
}

inline Floats widen_halves(Shorts halves) {
#ifdef __F16C__
  return _mm256_cvtph_ps(__m128i(halves));
#else
  Floats values;
  for (int nth = 0; nth < 8; nth++) values[nth] = std::bit_cast<_Float16>(uint16_t(halves[nth]));
  return values;
#endif
}

template <Element element>
class TensorCore {
  static constexpr unsigned BITS = element == Element::f16 || element == Element::bf16 ? 16 : 8;
  static constexpr unsigned PER_WORD = 32 / BITS;
  static constexpr unsigned K = 8 * PER_WORD;

  Floats a_values[K][2];

  // Widens the element in the low bits of each word to a float.
  static Floats widen(Words words) {
    if constexpr (element == Element::f16) {
      return widen_halves(__builtin_convertvector(words, Shorts));
    } else if constexpr (element == Element::bf16) {
      return Floats(words << 16);
    } else if constexpr (element == Element::s8) {
      return __builtin_convertvector(Integers(words << 24) >> 24, Floats);
    } else {
      const Words halves = (words & 0x7f) == 0x7f ? 0x7e00 : (words & 0x80) << 8 | (words & 0x7f) << 7;
      return widen_halves(__builtin_convertvector(halves, Shorts)) * 256;
    }
  }

  static Floats widen_eight(const std::byte* elements) {
    if constexpr (BITS == 16) {
      Shorts shorts;
      memcpy(&shorts, elements, sizeof shorts);
      return element == Element::f16 ? widen_halves(shorts) : widen(__builtin_convertvector(shorts, Words));
    } else {
#ifdef __AVX2__
      return widen(Words(_mm256_cvtepi8_epi32(_mm_loadu_si64(elements))));
#else
      SignedBytes bytes;
      memcpy(&bytes, elements, sizeof bytes);
      return widen(Words(__builtin_convertvector(bytes, Integers)));
#endif
    }
  }

 public:
  explicit TensorCore(const OperandA& operand) {
#pragma GCC unroll 32
    for (unsigned k = 0; k < K; k++) {
      for (unsigned half = 0; half < 2; half++) {
        a_values[k][half] = widen(operand.words[k / PER_WORD].halves[half] >> k % PER_WORD * BITS);
      }
    }
  }

  // Adds A times B to eight columns of sums. B is two cores of 8 rows of 16 bytes, one for each half of K. A core's
  // rows are B's columns, unless it is TRANSPOSED. Only the bits of `mask` remain of a float sum.
  template <bool TRANSPOSED = false>
  void multiply(const std::byte* const (&cores)[2], Column* sums, uint32_t mask = ~0u) const {
    constexpr unsigned HALF = K / 2;
    alignas(32) float b_values[2][8 * HALF];
    for (unsigned core = 0; core < 2; core++) {
      for (unsigned at = 0; at < 8 * HALF; at += 8) {
        const Floats values = widen_eight(cores[core] + at * BITS / 8);
        memcpy(&b_values[core][at], &values, sizeof values);
      }
    }
    for (unsigned first = 0; first < 8; first += 4) {
      Floats steps[4][2] = {};
      for (unsigned core = 0; core < 2; core++) {
#pragma GCC unroll 2
        for (unsigned k = 0; k < HALF; k++) {
#pragma GCC unroll 4
          for (unsigned nth = 0; nth < 4; nth++) {
            const float factor = b_values[core][TRANSPOSED ? 8 * k + first + nth : (first + nth) * HALF + k];
            steps[nth][0] += a_values[core * HALF + k][0] * factor;
            steps[nth][1] += a_values[core * HALF + k][1] * factor;
          }
        }
      }
#pragma GCC unroll 8
      for (unsigned at = 0; at < 8; at++) {
        Words& sum = sums[first + at / 2].halves[at % 2];
        const Floats step = steps[at / 2][at % 2];
        // A step of integers stays below 2^24, so floats hold it exactly.
        sum = element == Element::s8 ? sum + Words(__builtin_convertvector(step, Integers))
                                     : Words(Floats(sum) + step) & mask;
      }
    }
  }
};

// FP8 tensor cores are reported to keep 13 bits of a sum's fraction, in `wgmma` and in `mma.sync` on sm_89. Hopper has
// no FP8 `mma.sync` of its own, so there the two instructions must not be expected to agree.
constexpr uint32_t FP8_ACCUMULATOR_MASK = ~0u << 10;

}  // namespace emulator
