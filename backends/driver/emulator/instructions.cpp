// Emulates warp shuffles and votes, and the arithmetic that kernels do not inline, which keeps them quick to compile.
#include <algorithm>
#include <bit>
#include <cmath>

#include "machine.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace emulator {
namespace {

// One lane's operands and result in a shuffle or a reduction.
struct Exchange {
  unsigned value, from_lane, members, result;
};
Exchange exchanges[MAX_UNITS];

void shuffle_values(unsigned first) {
  Exchange* const lanes = exchanges + first;
  const unsigned members = exchanges[current].members;
  for_each_bit(members, [&](unsigned lane) {
    const unsigned from = lanes[lane].from_lane;
    lanes[lane].result = members >> from & 1 ? lanes[from].value : 0xffffffff;
  });
}

template <Reduction reduction>
void reduce_values(unsigned first) {
  Exchange* const lanes = exchanges + first;
  const unsigned members = lanes[current_lane()].members;
  unsigned total = 0;
  for_each_bit(members, [&](unsigned lane) {
    const unsigned value = lanes[lane].value;
    if constexpr (reduction == Reduction::add) total += value;
    else if constexpr (reduction == Reduction::max) total = std::max(total, value);
    else total |= value;
  });
  for_each_bit(members, [&](unsigned lane) { lanes[lane].result = total; });
}

unsigned exchange(WarpOperation operation, Exchange own, int line) {
  exchanges[current] = own;
  rendezvous(operation, line, own.members);
  return exchanges[current].result;
}

using Doubles = double __attribute__((vector_size(16)));
using DoubleBits = uint64_t __attribute__((vector_size(16)));

Doubles widen_pair(unsigned halves) {
#ifdef __F16C__
  return _mm_cvtps_pd(_mm_cvtph_ps(_mm_cvtsi32_si128(halves)));
#else
  return Doubles{std::bit_cast<_Float16>(uint16_t(halves)), std::bit_cast<_Float16>(uint16_t(halves >> 16))};
#endif
}

unsigned nearest_halves(Doubles values) {
#ifdef __F16C__
  // Rounding to an odd float first makes the two roundings act as one.
  constexpr uint64_t DROPPED = (1 << 29) - 1;
  const DoubleBits bits = DoubleBits(values);
  const Doubles odd = Doubles((bits | ((bits & DROPPED) + DROPPED)) & ~DROPPED);
  return _mm_cvtsi128_si32(_mm_cvtps_ph(_mm_cvtpd_ps(odd), _MM_FROUND_TO_NEAREST_INT));
#else
  return std::bit_cast<uint16_t>(_Float16(values[0])) | std::bit_cast<uint16_t>(_Float16(values[1])) << 16;
#endif
}

}  // namespace

unsigned shuffle(unsigned members, unsigned value, unsigned from_lane, int line) {
  return exchange(shuffle_values, {value, from_lane % LANES, members, 0}, line);
}

unsigned reduce(unsigned members, unsigned value, Reduction reduction, int line) {
  static constexpr WarpOperation OPERATIONS[] = {reduce_values<Reduction::add>, reduce_values<Reduction::max>,
                                                 reduce_values<Reduction::bitwise_or>};
  return exchange(OPERATIONS[int(reduction)], {value, 0, members, 0}, line);
}

void synchronise_members(unsigned members) { rendezvous(nullptr, 0, members); }

unsigned dot_bytes(unsigned a, unsigned b, unsigned sum) {
  for (unsigned shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
  return sum;
}

unsigned permute_bytes(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  unsigned result = 0;
  for (unsigned nth = 0; nth < 4; nth++, selector >>= 4) {
    const int8_t byte = bytes >> 8 * (selector & 7);
    result |= uint8_t(selector & 8 ? byte >> 7 : byte) << 8 * nth;
  }
  return result;
}

// `lop3`: the bitwise function of three words whose truth table is `table`.
unsigned look_up_bits(unsigned a, unsigned b, unsigned c, unsigned table) {
  const auto choose = [](unsigned selector, unsigned set, unsigned clear) {
    return (selector & set) | (~selector & clear);
  };
  const auto by_c = [&](unsigned row) { return choose(c, -(table >> (row + 1) & 1), -(table >> row & 1)); };
  return choose(a, choose(b, by_c(6), by_c(4)), choose(b, by_c(2), by_c(0)));
}

unsigned multiply_add_halves(unsigned a, unsigned b, unsigned c) {
  return nearest_halves(widen_pair(a) * widen_pair(b) + widen_pair(c));
}

unsigned nearest_e4m3(float value) {
  if (std::isnan(value)) return 0x7f;
  const float size = std::min(std::abs(value), 448.0f);
  const int exponent = std::max(std::ilogb(size), -6);
  // A fraction that rounds up to 16 eighths carries into the exponent.
  const int eighths = std::lrint(std::ldexp(size, 3 - exponent));
  return std::signbit(value) << 7 | (8 * (exponent + 6) + eighths);
}

unsigned e4m3_as_half(unsigned byte) {
  if ((byte & 0x7f) == 0x7f) return 0x7fff;
  return nearest_halves(256 * widen_pair((byte & 0x80) << 8 | (byte & 0x7f) << 7));
}

float power_of_two(float exponent) { return exponent < -126 ? 0 : std::exp2(exponent); }

}  // namespace emulator
