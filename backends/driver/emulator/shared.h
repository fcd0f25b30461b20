// A cube's shared memory, and the races in it. Places in it are given as offsets from its start.
#pragma once

#include "order.h"

extern "C" std::byte dynamic_shared_mem[];

#pragma GCC visibility push(hidden)
namespace emulator {

// Copies and matrix instructions move aligned pieces of this many bytes.
constexpr unsigned PIECE_BYTES = 16;

// The bytes that the cube has: the launch's own, and then its `__shared__` variables.
extern unsigned shared_bytes;

// The offset of an address in the shared window, which must be aligned and have room for `bytes`.
unsigned offset_of(unsigned address, unsigned bytes, unsigned alignment);

// A load or a store of the current unit.
void access_shared(unsigned offset, unsigned bytes, bool writing);

// A load of one piece by the current warp as a whole.
void read_as_warp(unsigned offset);

// `wgmma` may read these pieces at any time between the two calls.
void begin_async_read(unsigned offset, unsigned bytes);
void end_async_read(unsigned offset, unsigned bytes);

// A copy from device memory that runs in the background. Its destination holds garbage until it lands.
struct Copy {
  unsigned offset, bytes;
  // Bytes past `source_bytes` become zeros.
  const void* source;
  unsigned source_bytes;
  // Bulk copies are in the async proxy.
  bool is_bulk;

  void begin() const;
  // Whatever follows `event` may then use the bytes.
  void land(Event event) const;
};

void reset_shared_memory();
// Lets the time start again.
void forget_accesses();

}  // namespace emulator
#pragma GCC visibility pop
