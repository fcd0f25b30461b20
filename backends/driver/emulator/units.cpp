// Runs the units of a cube as fibers. A warp runs until all its lanes are blocked before another starts, so warps drift
// as far apart as their barriers allow.
#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <string>
#include <utility>

#include "fiber.h"
#include "order.h"
#include "shared.h"

namespace emulator {

alignas(64) std::byte stacks[MAX_UNITS][STACK_BYTES];
const Launch* running;
unsigned current;

namespace {

// A warp-wide operation at which lanes wait for each other.
struct Rendezvous {
  WarpOperation operation;
  int line;
  unsigned members;

  bool operator==(const Rendezvous&) const = default;
};

struct Unit {
  Fiber fiber;
  Rendezvous waiting_at;
  // What the unit waits for, to report in a deadlock.
  const char* reason;
  unsigned detail;
};

// The state of a warp. Each member but the last is a set of lanes.
struct Warp {
  unsigned live;
  unsigned ready;
  // The lanes that wait at a warp-wide operation, and those among them that are at the same one as the first to arrive.
  unsigned waiting_at;
  unsigned agreeing;
  Rendezvous first_rendezvous;
};

Unit units[MAX_UNITS];
Warp warps[MAX_WARPS];
unsigned ready_warps, live_units;
bool is_backwards;
Index cube;

struct {
  Waiters waiters;
  unsigned arrived;
  int line;
} cube_barrier;

Fiber host;
unsigned prepared_fibers;
// The buffer of `__builtin_setjmp`, to which a fault jumps.
void* abandon[5];
char message[1024];

unsigned first_in_order(unsigned bits) { return is_backwards ? 31 - __builtin_clz(bits) : __builtin_ctz(bits); }

void make_ready(unsigned warp, unsigned lanes) {
  warps[warp].ready |= lanes;
  ready_warps |= 1u << warp;
}

Fiber& take_lane(unsigned warp) {
  const unsigned lane = first_in_order(warps[warp].ready);
  warps[warp].ready &= ~(1u << lane);
  current = warp * LANES + lane;
  return units[current].fiber;
}

// Switches to the next unit that is ready, or to the host if there is none.
[[gnu::always_inline]] inline void yield() {
  Fiber& own = units[current].fiber;
  unsigned warp = current_warp();
  if (!warps[warp].ready) {
    ready_warps &= ~(1u << warp);
    if (!ready_warps) return own.switch_to(host);
    const unsigned lower = (1u << warp) - 1;
    const unsigned ahead = ready_warps & (is_backwards ? lower : ~lower);
    warp = first_in_order(ahead ? ahead : ready_warps);
  }
  Fiber& next = take_lane(warp);
  if (&next != &own) own.switch_to(next);
}

// Completes a warp-wide operation in the current warp, if all its members have come.
[[gnu::noinline]] void try_to_complete(const Rendezvous& rendezvous_point) {
  Warp& warp = warps[current_warp()];
  const unsigned first = current - current_lane();
  const unsigned needed = rendezvous_point.operation ? rendezvous_point.members : rendezvous_point.members & warp.live;
  if (needed & ~warp.waiting_at) return;
  if (needed & ~warp.agreeing) {
    bool agree = true;
    for_each_bit(needed, [&](unsigned lane) { agree &= units[first + lane].waiting_at == rendezvous_point; });
    if (!agree) return;
  }
  if (rendezvous_point.members == ALL_LANES) {
    synchronise_warp();
  } else {
    synchronise_lanes(needed);
  }
  if (rendezvous_point.operation) {
    rendezvous_point.operation(first);
    // What the operation itself has read also precedes whatever the lanes do next.
    if (rendezvous_point.members == ALL_LANES) synchronise_warp();
  }
  warp.waiting_at &= ~needed;
  warp.agreeing &= ~needed;
  make_ready(current_warp(), needed);
}

void try_to_release_cube_barrier() {
  if (cube_barrier.arrived == 0 || cube_barrier.arrived < live_units) return;
  cube_barrier.arrived = 0;
  synchronise_cube();
  cube_barrier.waiters.wake_all();
}

// The body of each fiber, which runs its unit of one cube after another.
void run_units() {
  while (true) {
    running->entry.call();
    Warp& warp = warps[current_warp()];
    warp.live &= ~(1u << current_lane());
    live_units--;
    if (warp.waiting_at) try_to_complete(units[current - current_lane() + __builtin_ctz(warp.waiting_at)].waiting_at);
    try_to_release_cube_barrier();
    yield();
  }
}

std::string state_of(unsigned index) {
  const Unit& unit = units[index];
  const Warp& warp = warps[index / LANES];
  const unsigned lane = 1u << index % LANES;
  if (!(warp.live & lane)) return "has ended";
  if (warp.waiting_at & lane) return "is at a warp-wide operation at line " + std::to_string(unit.waiting_at.line);
  return std::string("waits ") + unit.reason + " " + std::to_string(unit.detail);
}

[[noreturn]] void report_deadlock() {
  // A lane that waits at a barrier holds up the rest of its warp, but the barrier is then the cause.
  std::string waits;
  for (unsigned warp = 0; warp < running->units / LANES; warp++) {
    const unsigned blocked = warps[warp].live & ~warps[warp].waiting_at;
    if (warps[warp].waiting_at && !blocked) {
      current = warp * LANES + __builtin_ctz(warps[warp].waiting_at);
      const Rendezvous& rendezvous_point = units[current].waiting_at;
      for_each_bit(rendezvous_point.members, [&](unsigned lane) {
        const unsigned other = warp * LANES + lane;
        if (warps[warp].waiting_at >> lane & 1 && units[other].waiting_at == rendezvous_point) return;
        fault("it diverges at line %d from unit %u, which %s", rendezvous_point.line, other, state_of(other).c_str());
      });
    }
    if (!blocked) continue;
    current = warp * LANES + __builtin_ctz(blocked);
    waits += "; warp " + std::to_string(warp) + (warps[warp].waiting_at ? " diverges, and " : " ") + state_of(current);
  }
  fault("the cube is deadlocked%s", waits.c_str());
}

void run_cube() {
  reset_order();
  reset_shared_memory();
  reset_barriers();
  reset_warpgroups();
  cube_barrier = {};
  live_units = running->units;
  ready_warps = 0;
  for (unsigned warp = 0; warp < running->units / LANES; warp++) {
    warps[warp] = {.live = ALL_LANES, .ready = 0, .waiting_at = 0, .agreeing = 0, .first_rendezvous = {}};
    make_ready(warp, ALL_LANES);
  }
  host.switch_to(take_lane(first_in_order(ready_warps)));
  if (live_units > 0) report_deadlock();
  require_warpgroups_agreed();
  require_copies_awaited();
}

}  // namespace

const char* run(const Launch& launch, std::span<const Bytes> allocations, bool backwards) {
  for (; prepared_fibers < launch.units; prepared_fibers++) {
    units[prepared_fibers].fiber.prepare(stacks[prepared_fibers], run_units);
  }
  running = &launch;
  is_backwards = backwards;
  if (__builtin_setjmp(abandon)) {
    prepared_fibers = 0;
    running = nullptr;
    return message;
  }

  begin_access_checks(allocations);
  begin_overlap(launch.starts_early);
  const auto [x, y, z] = launch.grid;
  const size_t cubes = size_t(x) * y * z;
  for (size_t done = 0; done < cubes; done++) {
    const size_t at = backwards ? cubes - 1 - done : done;
    cube = {unsigned(at % x), unsigned(at / x % y), unsigned(at / x / y)};
    run_cube();
  }
  end_overlap();
  running = nullptr;
  return nullptr;
}

[[gnu::noipa]] void fault(const char* format, ...) {
  const int used = snprintf(message, sizeof message, "unit %u of cube (%u, %u, %u): ", current, cube.x, cube.y, cube.z);
  va_list values;
  va_start(values, format);
  vsnprintf(message + used, sizeof message - used, format, values);
  va_end(values);
  __builtin_longjmp(abandon, 1);
}

void rendezvous(WarpOperation operation, int line, unsigned members) {
  Warp& warp = warps[current_warp()];
  const unsigned lane = 1u << current_lane();
  if (!(members & lane)) fault("its lane is not in the mask at line %d", line);
  // Field by field, since a load of the whole would wait for these stores.
  Rendezvous& own = units[current].waiting_at;
  own.operation = operation;
  own.line = line;
  own.members = members;
  Rendezvous& first = warp.first_rendezvous;
  if (!warp.waiting_at) first = own;
  warp.waiting_at |= lane;
  const bool agrees = operation == first.operation && line == first.line && members == first.members;
  if (agrees) warp.agreeing |= lane;
  if (!(members & warp.live & ~warp.waiting_at)) {
    if (!agrees) warp.agreeing = 0;
    try_to_complete(own);
  }
  yield();
}

void Waiters::wait(const char* reason, unsigned detail) {
  units[current].reason = reason;
  units[current].detail = detail;
  warps |= 1u << current_warp();
  lanes[current_warp()] |= 1u << current_lane();
  if (this == &cube_barrier.waiters) try_to_release_cube_barrier();
  yield();
}

void Waiters::wake_all() {
  for_each_bit(std::exchange(warps, 0), [&](unsigned warp) { make_ready(warp, std::exchange(lanes[warp], 0)); });
}

void synchronise_units(int line) {
  if (cube_barrier.arrived++ == 0) cube_barrier.line = line;
  if (line != cube_barrier.line) fault("it diverges, at __syncthreads at line %d against %d", line, cube_barrier.line);
  cube_barrier.waiters.wait("at __syncthreads at line", line);
}

unsigned unit_index() { return current; }
Index cube_index() { return cube; }
unsigned cube_size() { return running->units; }
Index grid_size() { return running->grid; }
const void* argument(unsigned nth) { return running->arguments[nth].data(); }

}  // namespace emulator
