// Shuffles, votes, and the arithmetic that kernels do not inline, which keeps them quick to compile.
#include <algorithm>
#include <bit>
#include <cmath>

#include "machine.h"

namespace emulator {
namespace {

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
    total = reduction == Reduction::add ? total + value : reduction == Reduction::max ? std::max(total, value) : total | value;
  });
  for_each_bit(members, [&](unsigned lane) { lanes[lane].result = total; });
}

unsigned exchange(WarpOperation operation, Exchange own, int line) {
  exchanges[current] = own;
  meet(operation, line, own.members);
  return exchanges[current].result;
}

float half_of(unsigned word, unsigned nth) { return std::bit_cast<_Float16>(uint16_t(word >> 16 * nth)); }

// Rounding to an odd float first makes the two roundings act as one.
unsigned nearest_half(double value) {
  constexpr uint64_t DROPPED = (1 << 29) - 1;
  const uint64_t bits = std::bit_cast<uint64_t>(value);
  float odd = std::bit_cast<double>((bits | ((bits & DROPPED) + DROPPED)) & ~DROPPED);
  return std::bit_cast<uint16_t>(_Float16(odd));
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

void synchronise_members(unsigned members) { meet(nullptr, 0, members); }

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

unsigned look_up_bits(unsigned a, unsigned b, unsigned c, unsigned table) {
  const auto choose = [](unsigned selector, unsigned set, unsigned clear) { return (selector & set) | (~selector & clear); };
  const auto by_c = [&](unsigned row) { return choose(c, -(table >> (row + 1) & 1), -(table >> row & 1)); };
  return choose(a, choose(b, by_c(6), by_c(4)), choose(b, by_c(2), by_c(0)));
}

unsigned multiply_add_halves(unsigned a, unsigned b, unsigned c) {
  const auto own = [&](unsigned nth) { return nearest_half(double(half_of(a, nth) * half_of(b, nth)) + half_of(c, nth)); };
  return own(0) | own(1) << 16;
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
  return nearest_half(256 * half_of((byte & 0x80) << 8 | (byte & 0x7f) << 7, 0));
}

float power_of_two(float exponent) { return exponent < -126 ? 0 : std::exp2(exponent); }

}  // namespace emulator
