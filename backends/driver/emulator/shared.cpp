// Finds races in shared memory. Shadow memory holds each warp's latest read and latest write of each two-byte *cell*. A
// summary for each granule lets most accesses skip the cells of other warps.
#include "shared.h"

#include <algorithm>
#include <cstring>

extern "C" {
alignas(1024) std::byte dynamic_shared_mem[emulator::MAX_SHARED_BYTES];
}

namespace emulator {

unsigned shared_bytes;

namespace {

// As on recent cards, the first addresses of the shared window are not the kernel's.
constexpr unsigned FIRST_ADDRESS = 1024;
// The narrowest value that kernels share is a half.
constexpr unsigned CELL_BYTES = 2;
constexpr unsigned GRANULE_CELLS = GRANULE_BYTES / CELL_BYTES;
constexpr unsigned MAX_GRANULES = MAX_SHARED_BYTES / GRANULE_BYTES;

// The record of an access: its time, and in the low bits its lane or SEVERAL_LANES.
using Stamp = uint32_t;
constexpr unsigned LANE_BITS = 32 - TIME_BITS;
constexpr Stamp LANE_MASK = (1 << LANE_BITS) - 1;
constexpr Stamp SEVERAL_LANES = LANES;

enum Kind { READ, WRITE };
alignas(64) Stamp stamps[2][MAX_WARPS][MAX_GRANULES * GRANULE_CELLS + 16];

constexpr Time IN_FLIGHT = ~Time(0);

// The summary of one granule of shared memory.
struct Granule {
  // For reads and for writes: the time of the latest, and the warps that have made any since the cube last
  // synchronised.
  struct {
    Time latest;
    unsigned warps;
  } accesses[2];
  // The warps whose writes no proxy fence is known to follow.
  unsigned unfenced_warps;
  // When the last copy to the granule landed, and as whose event.
  Time copied;
  uint16_t copier;
  bool is_copy_unfenced;
  // The `wgmma` instructions in flight that read the granule.
  unsigned async_readers;
};
alignas(64) Granule granules[MAX_GRANULES];

struct Variable {
  unsigned key, offset;
};
std::vector<Variable> variables;

Event event_of(unsigned warp, Stamp stamp) {
  const unsigned lane = stamp & LANE_MASK;
  return {lane == SEVERAL_LANES ? warp_agent(warp) : unit_agent(warp * LANES + lane), stamp >> LANE_BITS};
}

[[gnu::noinline]] void check_cells(Kind earlier, unsigned first, unsigned count) {
  const auto& accesses = granules[first / GRANULE_CELLS].accesses[earlier];
  for_each_bit(accesses.warps, [&](unsigned warp) {
    const Time horizon = horizon_of_warp(warp);
    if (accesses.latest < horizon) return;
    for (unsigned cell = first; cell < first + count; cell++) {
      const Event event = event_of(warp, stamps[earlier][warp][cell]);
      if (event.time < horizon || precedes(event)) continue;
      fault("it races with another unit for byte %u of shared memory: no barrier orders it after a %s by warp %u",
            cell * CELL_BYTES, earlier == READ ? "read" : "write", warp);
    }
  });
}

// Requires that accesses of one kind to some cells of a granule precede the current unit.
inline void check_accesses(Kind earlier, unsigned first, unsigned count) {
  if (granules[first / GRANULE_CELLS].accesses[earlier].latest >= cube_synchronised) check_cells(earlier, first, count);
}

[[gnu::noinline]] void check_recent_copy(unsigned index) {
  const Granule& granule = granules[index];
  if (granule.copied == IN_FLIGHT || !precedes({granule.copier, granule.copied})) {
    fault("it races with a copy to byte %u of shared memory, which it has not waited for", index * GRANULE_BYTES);
  }
}

// The last copy that was seen to precede a unit, which saves checking each granule of a stage.
struct {
  unsigned unit;
  Time copied;
} last_seen;

inline void check_copy(unsigned index) {
  const Time copied = granules[index].copied;
  if (copied < cube_synchronised || (copied == last_seen.copied && current == last_seen.unit)) return;
  check_recent_copy(index);
  last_seen = {current, copied};
}

inline void check_async_readers(unsigned index) {
  if (granules[index].async_readers == 0) return;
  fault("it overwrites byte %u of shared memory while wgmma may be reading it", index * GRANULE_BYTES);
}

// Requires a proxy fence between ordinary writes of a granule and the current unit.
[[gnu::noinline]] void check_fences(unsigned index) {
  Granule& granule = granules[index];
  bool is_fenced = !granule.is_copy_unfenced || precedes_through_fence({granule.copier, granule.copied});
  for_each_bit(granule.unfenced_warps, [&](unsigned warp) {
    for (const Stamp stamp : std::span(&stamps[WRITE][warp][index * GRANULE_CELLS], GRANULE_CELLS)) {
      const Event write = event_of(warp, stamp);
      is_fenced &= write.time < cube_began || precedes_through_fence(write);
    }
  });
  if (!is_fenced) fault("no fence.proxy.async follows the write of byte %u of shared memory", index * GRANULE_BYTES);
  granule.unfenced_warps = 0;
  granule.is_copy_unfenced = false;
}

inline void check_async_proxy(unsigned index) {
  if (granules[index].unfenced_warps || granules[index].is_copy_unfenced) check_fences(index);
}

inline void record_access(Kind kind, unsigned index) {
  auto& accesses = granules[index].accesses[kind];
  accesses.warps = (accesses.latest < cube_synchronised ? 0 : accesses.warps) | 1u << current_warp();
  accesses.latest = now;
}

// Checks and records an access to some cells of one granule. Two writes may race, since they may store the same value.
// If they do not, the changing order of units shows it.
[[gnu::always_inline]] inline void access_cells(unsigned first, unsigned count, bool writing) {
  const unsigned index = first / GRANULE_CELLS;
  check_copy(index);
  check_accesses(writing ? READ : WRITE, first, count);
  if (writing) {
    check_async_readers(index);
    granules[index].unfenced_warps |= 1u << current_warp();
  }
  const Kind kind = writing ? WRITE : READ;
  record_access(kind, index);
  const Stamp lane = current_lane();
  const Stamp own = now << LANE_BITS | lane;
  const Stamp first_unordered = warp_synchronised[current_warp()] << LANE_BITS;
  Stamp* const cells = &stamps[kind][current_warp()][first];
  for (unsigned nth = 0; nth < count; nth++) {
    const Stamp old = cells[nth];
    cells[nth] = old >= first_unordered && (old & LANE_MASK) != lane ? (old & ~LANE_MASK) | SEVERAL_LANES : own;
  }
}

inline void note_warp_read(unsigned index) {
  record_access(READ, index);
  std::fill_n(&stamps[READ][current_warp()][index * GRANULE_CELLS], GRANULE_CELLS, now << LANE_BITS | SEVERAL_LANES);
}

void for_each_granule(unsigned offset, unsigned bytes, auto visit) {
  for (unsigned index = offset / GRANULE_BYTES; index < (offset + bytes) / GRANULE_BYTES; index++) visit(index);
}

// Fills bytes so that whatever reads them before they are written gets a NaN, or a huge index.
void poison(unsigned offset, unsigned bytes) { memset(dynamic_shared_mem + offset, 0xff, bytes); }

void grow_to(unsigned bytes) {
  const unsigned first_granule = (shared_bytes + GRANULE_BYTES - 1) / GRANULE_BYTES;
  const unsigned end_granule = (bytes + GRANULE_BYTES - 1) / GRANULE_BYTES;
  memset(granules + first_granule, 0, (end_granule - first_granule) * sizeof(Granule));
  poison(shared_bytes, bytes - shared_bytes);
  shared_bytes = bytes;
}

}  // namespace

unsigned shared_address(const void* pointer) {
  return static_cast<const std::byte*>(pointer) - dynamic_shared_mem + FIRST_ADDRESS;
}

unsigned offset_of(unsigned address, unsigned bytes, unsigned alignment) {
  const unsigned offset = address - FIRST_ADDRESS;
  if (offset > shared_bytes || bytes > shared_bytes - offset) {
    fault("it names %u bytes at byte %d, outside its %u of shared memory", bytes, int(offset), shared_bytes);
  }
  if (offset % alignment != 0)
    fault("it names byte %u of shared memory, which is misaligned for %u", offset, alignment);
  return offset;
}

void* shared_variable(unsigned key, unsigned bytes) {
  const auto known = std::ranges::find(variables, key, &Variable::key);
  if (known != variables.end()) return dynamic_shared_mem + known->offset;
  const unsigned offset = (shared_bytes + GRANULE_BYTES - 1) / GRANULE_BYTES * GRANULE_BYTES;
  if (offset + bytes > shared_bytes_of_card(running->entry.capability)) fault("its shared memory exceeds the card's");
  grow_to(offset + bytes);
  variables.push_back({key, offset});
  return dynamic_shared_mem + offset;
}

void access_shared(unsigned offset, unsigned bytes, bool writing) {
  // The usual sizes get loops of a known length.
  if (bytes == 4 && offset % 4 == 0) return access_cells(offset / CELL_BYTES, 4 / CELL_BYTES, writing);
  if (bytes == 16 && offset % 16 == 0) return access_cells(offset / CELL_BYTES, 16 / CELL_BYTES, writing);
  const unsigned end = (offset + bytes + CELL_BYTES - 1) / CELL_BYTES;
  for (unsigned cell = offset / CELL_BYTES; cell < end;) {
    const unsigned count = std::min(end - cell, GRANULE_CELLS - cell % GRANULE_CELLS);
    access_cells(cell, count, writing);
    cell += count;
  }
}

void read_as_warp(unsigned offset) {
  const unsigned index = offset / GRANULE_BYTES;
  check_copy(index);
  check_accesses(WRITE, index * GRANULE_CELLS, GRANULE_CELLS);
  note_warp_read(index);
}

void begin_async_read(unsigned offset, unsigned bytes) {
  for_each_granule(offset, bytes, [](unsigned index) {
    check_copy(index);
    check_accesses(WRITE, index * GRANULE_CELLS, GRANULE_CELLS);
    check_async_proxy(index);
    granules[index].async_readers++;
  });
}

void end_async_read(unsigned offset, unsigned bytes) {
  for_each_granule(offset, bytes, [](unsigned index) {
    granules[index].async_readers--;
    note_warp_read(index);
  });
}

void Copy::begin() const {
  if (source_bytes > 0) check_global(source, source_bytes, GRANULE_BYTES, false);
  for_each_granule(offset, bytes, [&](unsigned index) {
    check_copy(index);
    check_async_readers(index);
    check_accesses(READ, index * GRANULE_CELLS, GRANULE_CELLS);
    check_accesses(WRITE, index * GRANULE_CELLS, GRANULE_CELLS);
    if (is_bulk) check_async_proxy(index);
    // Whatever follows this copy also follows all that it follows.
    granules[index] = {};
    granules[index].copied = IN_FLIGHT;
  });
  poison(offset, bytes);
}

void Copy::land(Event event) const {
  memcpy(dynamic_shared_mem + offset, source, source_bytes);
  memset(dynamic_shared_mem + offset + source_bytes, 0, bytes - source_bytes);
  for_each_granule(offset, bytes, [&](unsigned index) {
    granules[index].copied = event.time;
    granules[index].copier = event.agent;
    granules[index].is_copy_unfenced = !is_bulk;
  });
}

void reset_shared_memory() {
  variables.clear();
  last_seen = {};
  shared_bytes = 0;
  grow_to(running->shared_bytes);
}

void forget_accesses() { memset(stamps, 0, sizeof stamps); }

}  // namespace emulator
