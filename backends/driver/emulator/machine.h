// The emulated GPU, which runs one launch at a time, and one cube (thread block) of that launch at a time. Each of the
// cube's units (threads) is a fiber.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "include/interface.h"

namespace emulator {

constexpr unsigned LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr unsigned MAX_WARPS = 32;
constexpr unsigned MAX_UNITS = MAX_WARPS * LANES;
constexpr size_t MAX_SHARED_BYTES = 227 << 10;

// The shared memory that a cube may have on a card, whose compute capability is written as 89 for 8.9.
constexpr size_t shared_bytes_of_card(int capability) {
  if (capability == 90) return MAX_SHARED_BYTES;
  return (capability == 80 ? 163 : capability < 80 ? 64 : 99) << 10;
}

// A deliberate flaw in the tensor cores, for testing the engine's self-check. With 1, wgmma and mma.sync differ in
// their last bits. With 2, both keep only a few bits of their float sums.
extern const long FLAW;

// The bits of a float accumulator that survive an instruction: all of them, unless there is a flaw.
inline uint32_t accumulator_mask(bool is_wgmma) {
  return FLAW == 2 ? ~0u << 19 : FLAW == 1 && is_wgmma ? ~0u << 4 : ~0u;
}

using Bytes = std::span<const std::byte>;

// Whether `outer` contains the `bytes` from `start`.
inline bool holds(Bytes outer, const void* start, size_t bytes) {
  const uintptr_t offset = uintptr_t(start) - uintptr_t(outer.data());
  return offset <= outer.size() && bytes <= outer.size() - offset;
}

struct Launch {
  Entry entry;
  Index grid;
  unsigned units;
  unsigned shared_bytes;
  // The bytes of each parameter, padded to whole words.
  std::vector<std::vector<uint64_t>> arguments;
  bool starts_early = false;
};

// Runs a launch that may touch only `allocations`, and returns its fault or null. `backwards` reverses the order of
// cubes, warps and lanes, so that a kernel which depends on that order gives unsteady results.
const char* run(const Launch& launch, std::span<const Bytes> allocations, bool backwards);

#pragma GCC visibility push(hidden)

// Calls `visit` with the index of each set bit.
void for_each_bit(unsigned bits, auto visit) {
  for (; bits; bits &= bits - 1) visit(unsigned(__builtin_ctz(bits)));
}

// units.cpp

// Not a power of two, so that the tops of the stacks fall in different sets of the cache.
constexpr size_t STACK_BYTES = (256 << 10) + 832;
extern std::byte stacks[MAX_UNITS][STACK_BYTES];

// The launch that is running, or null.
extern const Launch* running;
// The unit that is running.
extern unsigned current;
inline unsigned current_warp() { return current / LANES; }
inline unsigned current_lane() { return current % LANES; }

// Abandons the launch, and makes `run` return this message.
[[noreturn, gnu::cold, gnu::format(printf, 1, 2)]] void fault(const char* format, ...);

// Waits for the lanes in `members`. One of them then calls `operation`, with the warp's first unit. A null operation
// only synchronises, and does not wait for lanes that have ended. All must give the same source `line`.
using WarpOperation = void (*)(unsigned first_unit);
void rendezvous(WarpOperation operation, int line, unsigned members = ALL_LANES);

// Units that are blocked until something happens.
class Waiters {
  unsigned warps = 0;
  unsigned lanes[MAX_WARPS] = {};

 public:
  // Blocks the current unit. A deadlock is reported with `reason`, followed by `detail`.
  void wait(const char* reason, unsigned detail);
  void wake_all();
};

// checks.cpp

void begin_access_checks(std::span<const Bytes> allocations);
// Checks an access to device memory.
void check_global(const void* address, size_t bytes, size_t alignment, bool writing);

// barriers.cpp

void reset_barriers();
void require_copies_awaited();

// warpgroups.cpp

void reset_warpgroups();
void require_warpgroups_agreed();

// overlap.cpp

void begin_overlap(bool starts_early);
void check_overlap(const std::byte* address, size_t bytes, bool writing);
void end_overlap();

#pragma GCC visibility pop

}  // namespace emulator
