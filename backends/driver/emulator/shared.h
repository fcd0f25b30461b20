// A cube's shared memory, and the races in it. Places in it are given as offsets from its start.
#pragma once

#include "order.h"

extern "C" std::byte dynamic_shared_mem[];

#pragma GCC visibility push(hidden)
namespace emulator {

// Copies and matrix instructions move aligned *granules* of this many bytes.
constexpr unsigned GRANULE_BYTES = 16;

// The shared memory that the cube has: the launch's dynamic part, and then its `__shared__` variables.
extern unsigned shared_bytes;

// The offset of an address in the shared window, which must be aligned and be followed by `bytes` of shared memory.
unsigned offset_of(unsigned address, unsigned bytes, unsigned alignment);

// Checks and records a load or a store of the current unit.
void access_shared(unsigned offset, unsigned bytes, bool writing);

// Checks and records a load of one granule by the current warp as a whole.
void read_as_warp(unsigned offset);

// `wgmma` may read these granules at any time between the two calls.
void begin_async_read(unsigned offset, unsigned bytes);
void end_async_read(unsigned offset, unsigned bytes);

// An asynchronous copy from device memory. Its destination holds garbage until it lands.
struct Copy {
  unsigned offset;
  unsigned bytes;
  // Bytes past `source_bytes` become zeros.
  const void* source;
  unsigned source_bytes;
  // Bulk copies are in the async proxy.
  bool is_bulk;

  void begin() const;
  // Delivers the bytes, which whatever follows `event` may then use.
  void land(Event event) const;
};

void reset_shared_memory();
// Clears the shadow memory, so that time can start again.
void forget_accesses();

}  // namespace emulator
#pragma GCC visibility pop
