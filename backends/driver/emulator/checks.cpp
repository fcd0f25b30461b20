// Checks every memory access of a kernel for bounds, alignment and races, which graphics APIs forgive and CUDA does
// not.
//
// Kernels are compiled with GCC's thread and undefined-behaviour sanitisers, and the hooks that those call are defined
// here in place of their run-time libraries.
#include <algorithm>

#include "shared.h"

namespace emulator {
namespace {

// The allocations that the running launch may touch, and the one that it touched last.
std::span<const Bytes> allocations;
Bytes last_allocation;

bool is_shared(const void* address, size_t bytes) { return holds({dynamic_shared_mem, shared_bytes}, address, bytes); }

void check_alignment(const void* address, size_t bytes, size_t alignment, bool writing) {
  if ((uintptr_t(address) & (alignment - 1)) == 0) return;
  fault("it %s %zu bytes at a misaligned address", writing ? "writes" : "reads", bytes);
}

[[gnu::noinline]] void check_memory(const std::byte* address, size_t bytes, size_t alignment, bool writing) {
  // Host code that is compiled together with its kernels calls the hooks too.
  if (!running) return;
  if (!is_shared(address, bytes)) return check_global(address, bytes, alignment, writing);
  check_alignment(address, bytes, alignment, writing);
  access_shared(address - dynamic_shared_mem, bytes, writing);
}

// Checks an access, unless it is to a unit's own stack.
inline void check(const std::byte* address, size_t bytes, size_t alignment, bool writing) {
  if (uintptr_t(address) - uintptr_t(stacks) >= sizeof stacks) check_memory(address, bytes, alignment, writing);
}

}  // namespace

void begin_access_checks(std::span<const Bytes> its_allocations) {
  allocations = its_allocations;
  last_allocation = {};
}

void check_global(const void* address, size_t bytes, size_t alignment, bool writing) {
  if (!holds(last_allocation, address, bytes)) {
    const auto found = std::ranges::find_if(allocations, [&](Bytes each) { return holds(each, address, bytes); });
    if (found == allocations.end()) {
      const Entry& entry = running->entry;
      const bool is_constant = holds(std::as_bytes(std::span(entry.module_start, entry.module_end)), address, bytes);
      if (is_constant && !writing) return;
      fault("it %s %zu bytes outside its buffers and its shared memory", writing ? "writes" : "reads", bytes);
    }
    last_allocation = *found;
  }
  check_alignment(address, bytes, alignment, writing);
  check_overlap(static_cast<const std::byte*>(address), bytes, writing);
}

// Atomics do not race, so only the address is checked.
unsigned update_atomically(void* address, unsigned value, Atomic operation) {
  if (!is_shared(address, 4)) check_global(address, 4, 4, true);
  check_alignment(address, 4, 4, true);
  unsigned& word = *static_cast<unsigned*>(address);
  const unsigned old = word;
  switch (operation) {
    case Atomic::exchange: word = value; break;
    case Atomic::add: word += value; break;
    case Atomic::increment: word = old >= value ? 0 : old + 1; break;
    case Atomic::max: word = std::max(old, value); break;
    case Atomic::signed_max: word = std::max(int(old), int(value)); break;
    case Atomic::bitwise_or: word |= value; break;
  }
  return old;
}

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
