// Catches what graphics APIs forgive and CUDA does not. Kernels are compiled with GCC's thread and undefined-behaviour
// sanitisers, and the hooks that those call are defined here in place of their run-time libraries.
#include <algorithm>
#include <cstring>
#include <utility>

#include "machine.h"

extern "C" {
alignas(256) std::byte dynamic_shared_mem[emulator::MOST_SHARED_BYTES];
}

namespace emulator {
namespace {

// Who has read or written a cell of shared memory in one phase, which is the time between two barriers.
struct Users {
  static constexpr unsigned SEVERAL = MOST_UNITS;
  uint64_t phase;
  unsigned unit;
};

// The narrowest value that kernels share is a half.
constexpr size_t CELL_BYTES = 2;
struct {
  Users readers, writers;
} cells[MOST_SHARED_BYTES / CELL_BYTES];

uint64_t phase;
Bytes stacks, shared;
std::span<const Bytes> allocations;

// Two writes may race, since they may store one value; if they do not, the changing order of units shows it.
void check_for_races(size_t offset, size_t bytes, bool writing) {
  const unsigned unit = unit_index();
  for (size_t at = offset / CELL_BYTES; at * CELL_BYTES < offset + bytes; at++) {
    Users& alike = writing ? cells[at].writers : cells[at].readers;
    const Users& opposite = writing ? cells[at].readers : cells[at].writers;
    if (opposite.phase == phase && opposite.unit != unit) {
      fault("it races with another unit for byte %zu of shared memory", at * CELL_BYTES);
    }
    alike = {phase, alike.phase == phase && alike.unit != unit ? Users::SEVERAL : unit};
  }
}

void check(const std::byte* address, size_t bytes, size_t alignment, bool writing) {
  if (holds(stacks, address, bytes)) return;
  const char* verb = writing ? "writes" : "reads";
  if (uintptr_t(address) % alignment != 0) fault("it %s %zu bytes at a misaligned address", verb, bytes);
  if (holds(shared, address, bytes)) return check_for_races(address - shared.data(), bytes, writing);
  if (std::ranges::none_of(allocations, [&](Bytes each) { return holds(each, address, bytes); })) {
    fault("it %s %zu bytes outside its buffers and its shared memory", verb, bytes);
  }
  check_overlap(address, bytes, writing);
}

struct Copy {
  std::byte* to;
  const std::byte* from;
};
std::vector<Copy> copies_in_flight[MOST_UNITS];

}  // namespace

void watch_cube(std::span<const Bytes> its_allocations, Bytes its_stacks, size_t shared_bytes) {
  allocations = its_allocations, stacks = its_stacks, shared = {dynamic_shared_mem, shared_bytes};
  for (auto& copies : copies_in_flight) copies.clear();
  // Whatever is read before it is written is a NaN, or a huge index.
  memset(dynamic_shared_mem, 0xff, shared_bytes);
}

void note_barrier() { phase++; }

unsigned update_atomically(unsigned* word, unsigned value, bool adding) {
  // Atomics do not race, so only the address is checked.
  if (!holds(shared, word, 4)) check(reinterpret_cast<std::byte*>(word), 4, 4, true);
  return std::exchange(*word, adding ? *word + value : value);
}

// The copy may land at any time until it is waited for, so it counts as a write at both ends, with garbage between.
void start_copy(unsigned shared_offset, const void* from) {
  const Copy copy = {dynamic_shared_mem + shared_offset, static_cast<const std::byte*>(from)};
  check(copy.from, 16, 16, false), check(copy.to, 16, 16, true);
  memset(copy.to, 0xff, 16);
  copies_in_flight[unit_index()].push_back(copy);
}

void await_copies() {
  for (const auto [to, from] : copies_in_flight[unit_index()]) check(to, 16, 16, true), memcpy(to, from, 16);
  copies_in_flight[unit_index()].clear();
}

unsigned shared_offset(const void* address) { return static_cast<const std::byte*>(address) - dynamic_shared_mem; }

#define HOOKS(bytes)                                                                  \
  void __tsan_read##bytes(std::byte* address) { check(address, bytes, bytes, false); } \
  void __tsan_write##bytes(std::byte* address) { check(address, bytes, bytes, true); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(std::byte* address, size_t bytes) { check(address, bytes, 1, false); }
void __tsan_write_range(std::byte* address, size_t bytes) { check(address, bytes, 1, true); }
void __tsan_init() {}

struct Site {
  const char* file;
  unsigned line;
};
void __ubsan_handle_shift_out_of_bounds_abort(Site* site) { fault("line %u shifts by 32 or more", site->line); }
void __ubsan_handle_divrem_overflow_abort(Site* site) { fault("line %u divides by zero", site->line); }
void __ubsan_handle_out_of_bounds_abort(Site* site) { fault("line %u indexes past a local array", site->line); }
}

}  // namespace emulator
