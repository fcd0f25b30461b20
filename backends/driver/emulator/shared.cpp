// Shadow memory holds each warp's latest read and latest write of each cell. A summary for each piece lets most accesses
// skip the cells of other warps.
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
constexpr unsigned PIECE_CELLS = PIECE_BYTES / CELL_BYTES;
constexpr unsigned MAX_PIECES = MAX_SHARED_BYTES / PIECE_BYTES;

// A time, and in the low bits a lane or SEVERAL_LANES.
using Stamp = uint32_t;
constexpr unsigned LANE_BITS = 32 - TIME_BITS;
constexpr Stamp LANE_MASK = (1 << LANE_BITS) - 1;
constexpr Stamp SEVERAL_LANES = LANES;

enum Kind { READ, WRITE };
alignas(64) Stamp stamps[2][MAX_WARPS][MAX_PIECES * PIECE_CELLS + 16];

constexpr Time IN_FLIGHT = ~Time(0);

struct Piece {
  // For reads and for writes: the latest, and the warps that have made any since the cube last synchronised.
  struct {
    Time latest;
    unsigned warps;
  } users[2];
  // The warps whose writes no proxy fence is known to follow.
  unsigned unfenced_warps;
  // When the last copy to it landed, and as whose event.
  Time copied;
  uint16_t copier;
  bool is_copy_unfenced;
  // Instructions in flight that read it.
  unsigned async_readers;
};
alignas(64) Piece pieces[MAX_PIECES];

struct Variable {
  unsigned key, offset;
};
std::vector<Variable> variables;

Event event_of(unsigned warp, Stamp stamp) {
  const unsigned lane = stamp & LANE_MASK;
  return {lane == SEVERAL_LANES ? warp_agent(warp) : unit_agent(warp * LANES + lane), stamp >> LANE_BITS};
}

[[gnu::noinline]] void check_cells(Kind earlier, unsigned first, unsigned count) {
  const auto& users = pieces[first / PIECE_CELLS].users[earlier];
  for_each_bit(users.warps, [&](unsigned warp) {
    const Time horizon = horizon_of_warp(warp);
    if (users.latest < horizon) return;
    for (unsigned cell = first; cell < first + count; cell++) {
      const Event event = event_of(warp, stamps[earlier][warp][cell]);
      if (event.time < horizon || precedes(event)) continue;
      fault("it races with another unit for byte %u of shared memory: no barrier orders it after a %s by warp %u",
            cell * CELL_BYTES, earlier == READ ? "read" : "write", warp);
    }
  });
}

// Requires that accesses of one kind to some cells of a piece precede the current unit.
inline void check_users(Kind earlier, unsigned first, unsigned count) {
  if (pieces[first / PIECE_CELLS].users[earlier].latest >= cube_synchronised) check_cells(earlier, first, count);
}

[[gnu::noinline]] void check_recent_copy(unsigned index) {
  const Piece& piece = pieces[index];
  if (piece.copied == IN_FLIGHT || !precedes({piece.copier, piece.copied})) {
    fault("it races with a copy to byte %u of shared memory, which it has not waited for", index * PIECE_BYTES);
  }
}

// A copy that was seen to precede a unit. A stage is usually one copy or a few.
struct {
  unsigned unit;
  Time copied;
} last_seen;

inline void check_copy(unsigned index) {
  const Time copied = pieces[index].copied;
  if (copied < cube_synchronised || (copied == last_seen.copied && current == last_seen.unit)) return;
  check_recent_copy(index);
  last_seen = {current, copied};
}

inline void check_async_readers(unsigned index) {
  if (pieces[index].async_readers == 0) return;
  fault("it overwrites byte %u of shared memory while wgmma may be reading it", index * PIECE_BYTES);
}

// Requires a proxy fence between ordinary writes of a piece and the current unit.
[[gnu::noinline]] void check_fences(unsigned index) {
  Piece& piece = pieces[index];
  bool is_fenced = !piece.is_copy_unfenced || precedes_through_fence({piece.copier, piece.copied});
  for_each_bit(piece.unfenced_warps, [&](unsigned warp) {
    for (const Stamp stamp : std::span(&stamps[WRITE][warp][index * PIECE_CELLS], PIECE_CELLS)) {
      const Event write = event_of(warp, stamp);
      is_fenced &= write.time < cube_began || precedes_through_fence(write);
    }
  });
  if (!is_fenced) fault("no fence.proxy.async follows the write of byte %u of shared memory", index * PIECE_BYTES);
  piece.unfenced_warps = 0;
  piece.is_copy_unfenced = false;
}

inline void check_async_proxy(unsigned index) {
  if (pieces[index].unfenced_warps || pieces[index].is_copy_unfenced) check_fences(index);
}

inline void note_user(Kind kind, unsigned index) {
  auto& users = pieces[index].users[kind];
  users.warps = (users.latest < cube_synchronised ? 0 : users.warps) | 1u << current_warp();
  users.latest = now;
}

// Two writes may race, since they may store one value; if they do not, the changing order of units shows it.
[[gnu::always_inline]] inline void access_cells(unsigned first, unsigned count, bool writing) {
  const unsigned index = first / PIECE_CELLS;
  check_copy(index);
  check_users(writing ? READ : WRITE, first, count);
  if (writing) {
    check_async_readers(index);
    pieces[index].unfenced_warps |= 1u << current_warp();
  }
  const Kind kind = writing ? WRITE : READ;
  note_user(kind, index);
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
  note_user(READ, index);
  std::fill_n(&stamps[READ][current_warp()][index * PIECE_CELLS], PIECE_CELLS, now << LANE_BITS | SEVERAL_LANES);
}

void for_each_piece(unsigned offset, unsigned bytes, auto visit) {
  for (unsigned index = offset / PIECE_BYTES; index < (offset + bytes) / PIECE_BYTES; index++) visit(index);
}

// Whatever is read before it is written is a NaN, or a huge index.
void spoil(unsigned offset, unsigned bytes) { memset(dynamic_shared_mem + offset, 0xff, bytes); }

void grow_to(unsigned bytes) {
  const unsigned first_piece = (shared_bytes + PIECE_BYTES - 1) / PIECE_BYTES;
  const unsigned end_piece = (bytes + PIECE_BYTES - 1) / PIECE_BYTES;
  memset(pieces + first_piece, 0, (end_piece - first_piece) * sizeof(Piece));
  spoil(shared_bytes, bytes - shared_bytes);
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
  if (offset % alignment != 0) fault("it names byte %u of shared memory, which is misaligned for %u", offset, alignment);
  return offset;
}

void* shared_variable(unsigned key, unsigned bytes) {
  const auto known = std::ranges::find(variables, key, &Variable::key);
  if (known != variables.end()) return dynamic_shared_mem + known->offset;
  const unsigned offset = (shared_bytes + PIECE_BYTES - 1) / PIECE_BYTES * PIECE_BYTES;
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
    const unsigned count = std::min(end - cell, PIECE_CELLS - cell % PIECE_CELLS);
    access_cells(cell, count, writing);
    cell += count;
  }
}

void read_as_warp(unsigned offset) {
  const unsigned index = offset / PIECE_BYTES;
  check_copy(index);
  check_users(WRITE, index * PIECE_CELLS, PIECE_CELLS);
  note_warp_read(index);
}

void begin_async_read(unsigned offset, unsigned bytes) {
  for_each_piece(offset, bytes, [](unsigned index) {
    check_copy(index);
    check_users(WRITE, index * PIECE_CELLS, PIECE_CELLS);
    check_async_proxy(index);
    pieces[index].async_readers++;
  });
}

void end_async_read(unsigned offset, unsigned bytes) {
  for_each_piece(offset, bytes, [](unsigned index) {
    pieces[index].async_readers--;
    note_warp_read(index);
  });
}

void Copy::begin() const {
  if (source_bytes > 0) check_global(source, source_bytes, PIECE_BYTES, false);
  for_each_piece(offset, bytes, [&](unsigned index) {
    check_copy(index);
    check_async_readers(index);
    check_users(READ, index * PIECE_CELLS, PIECE_CELLS);
    check_users(WRITE, index * PIECE_CELLS, PIECE_CELLS);
    if (is_bulk) check_async_proxy(index);
    // Whatever follows this copy also follows all that it follows.
    pieces[index] = {};
    pieces[index].copied = IN_FLIGHT;
  });
  spoil(offset, bytes);
}

void Copy::land(Event event) const {
  memcpy(dynamic_shared_mem + offset, source, source_bytes);
  memset(dynamic_shared_mem + offset + source_bytes, 0, bytes - source_bytes);
  for_each_piece(offset, bytes, [&](unsigned index) {
    pieces[index].copied = event.time;
    pieces[index].copier = event.agent;
    pieces[index].is_copy_unfenced = !is_bulk;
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
