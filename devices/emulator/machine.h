// The emulated GPU, which runs one launch at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "include/interface.h"

namespace emulator {

constexpr unsigned LANES = 32;
constexpr unsigned MOST_UNITS = 1024;
constexpr size_t MOST_SHARED_BYTES = 227 << 10;

using Bytes = std::span<const std::byte>;

inline bool holds(Bytes outer, const void* start, size_t bytes) {
  const uintptr_t offset = uintptr_t(start) - uintptr_t(outer.data());
  return offset <= outer.size() && bytes <= outer.size() - offset;
}

struct Launch {
  Entry entry;
  Index grid;
  unsigned units;
  unsigned shared_bytes;
  std::vector<void*> arguments;
  bool starts_early = false;
};

// units.cpp

// Runs a launch that may touch only `allocations`, and returns its fault or null. `backwards` reverses the order of
// cubes and units, so that a kernel which depends on that order gives unsteady results.
const char* run(const Launch& launch, std::span<const Bytes> allocations, bool backwards);

// Abandons the launch.
[[noreturn, gnu::format(printf, 1, 2)]] void fault(const char* format, ...);

// Waits for the other lanes of the warp; `operation` is then called once, with every lane's operands.
using WarpOperation = void (*)(void* const operands[LANES]);
void meet(WarpOperation operation, void* operands, int line);

// checks.cpp

void watch_cube(std::span<const Bytes> allocations, Bytes stacks, size_t shared_bytes);
void note_barrier();

// overlap.cpp

void begin_overlap(bool starts_early);
void reset_waits();
void check_overlap(const std::byte* address, size_t bytes, bool writing);
void end_overlap();

}  // namespace emulator
