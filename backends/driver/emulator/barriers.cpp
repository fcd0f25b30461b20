// Emulates named barriers, mbarriers, and the asynchronous copies that they track.
//
// A copy counts toward its barrier's phase at once, so phases end as early as they can. Its bytes land as late as they
// can: when some unit has waited for that phase. That exposes kernels which rely on either timing.
#include <algorithm>
#include <cstring>
#include <deque>

#include "shared.h"

namespace emulator {
namespace {

// The phases of a barrier, with the vector clock that it passes from those that arrive to those that wait.
struct Phases {
  unsigned ended = 0;
  Clock gathered;
  std::shared_ptr<Clock> of_last_phase;
  Waiters waiters;

  void end() {
    ended++;
    of_last_phase = std::make_shared<Clock>(gathered);
    waiters.wake_all();
  }
};

struct NamedBarrier {
  unsigned expected = 0;
  unsigned arrived = 0;
  Phases phases;
};

constexpr unsigned NAMED_BARRIERS = 16;
NamedBarrier named_barriers[NAMED_BARRIERS];
bool uses_named_barriers;

struct NamedArrival {
  unsigned id, units, phase;
};
NamedArrival named_arrivals[MAX_UNITS];

// Counts the arrival of the warp whose first unit is `first` at a named barrier.
void count_warp(unsigned first) {
  const auto [id, units, _] = named_arrivals[first];
  if (id >= NAMED_BARRIERS || units % LANES != 0 || units - 1 >= running->units) {
    fault("barrier %u cannot wait for %u units", id, units);
  }
  NamedBarrier& barrier = named_barriers[id];
  for (NamedArrival& arrival : std::span(named_arrivals + first, LANES)) {
    if (arrival.id != id || arrival.units != units) fault("its warp diverges over the operands of barrier %u", id);
    arrival.phase = barrier.phases.ended;
  }
  if (barrier.arrived == 0) barrier.expected = units;
  if (barrier.expected != units) fault("it gives barrier %u %u units, and others %u", id, units, barrier.expected);
  uses_named_barriers = true;
  release_into(barrier.phases.gathered);
  barrier.arrived += LANES;
  if (barrier.arrived == units) {
    barrier.arrived = 0;
    barrier.phases.end();
  }
}

constexpr unsigned MBARRIER_BYTES = 8;
// The limit of an mbarrier's counts of arrivals and of bytes.
constexpr int MAX_COUNT = (1 << 20) - 1;

struct Mbarrier {
  unsigned offset;
  Agent agent;
  Event initialised;
  int expected_arrivals;
  int missing_arrivals;
  int missing_bytes = 0;
  bool is_fenced = false;
  Phases phases = {};
  // The copies of the current phase.
  std::vector<Copy> copies = {};
  // The copies of phases that have ended, which nobody has waited for yet.
  std::vector<Copy> finished_copies = {};

  // What the mbarrier's bytes of shared memory hold, unless something overwrites them.
  uint64_t signature() const { return 0x7ff8'ba77'0000'0000 | (agent - barrier_agent(0)); }

  void try_to_end_phase() {
    if (abs(missing_bytes) > MAX_COUNT) fault("the mbarrier at byte %u cannot count %d bytes", offset, missing_bytes);
    if (missing_arrivals > 0 || missing_bytes != 0) return;
    missing_arrivals = expected_arrivals;
    finished_copies.insert(finished_copies.end(), copies.begin(), copies.end());
    copies.clear();
    phases.end();
  }

  void arrive() {
    if (missing_arrivals-- == 0) fault("it is one arrival too many at the mbarrier at byte %u", offset);
    release_into(phases.gathered);
    try_to_end_phase();
  }

  void land_copies() {
    for (const Copy& copy : finished_copies) copy.land({agent, now});
    finished_copies.clear();
    phases.gathered.advance(agent, tick());
    phases.of_last_phase->advance(agent, now);
  }
};
std::deque<Mbarrier> mbarriers;

// The mbarrier at a shared address, which must be initialised and visible to the current unit.
Mbarrier& barrier_at(unsigned address) {
  const unsigned offset = offset_of(address, MBARRIER_BYTES, MBARRIER_BYTES);
  uint64_t signature;
  memcpy(&signature, dynamic_shared_mem + offset, MBARRIER_BYTES);
  const uint32_t nth = signature;
  Mbarrier* barrier = nth < mbarriers.size() ? &mbarriers[nth] : nullptr;
  if (!barrier || barrier->signature() != signature || barrier->offset != offset) {
    fault("byte %u of shared memory holds no mbarrier: it was never initialised, or was overwritten", offset);
  }
  if (!precedes(barrier->initialised)) fault("it races with the initialisation of the mbarrier at byte %u", offset);
  return *barrier;
}

// A unit's `cp.async` copies that it has neither waited for nor given to a barrier.
struct OwnCopies {
  std::vector<Copy> copies;
  // The number of copies that there were at each `cp.async.commit_group`.
  std::vector<size_t> group_ends;

  void land(size_t count) {
    for (const Copy& copy : std::span(copies).first(count)) copy.land(own_event());
    tick();
    copies.erase(copies.begin(), copies.begin() + count);
    for (size_t& end : group_ends) end -= std::min(end, count);
  }
};
OwnCopies own_copies[MAX_UNITS];
// The set of warps whose units have started any `cp.async`.
unsigned copying_warps;

OwnCopies& copies_of_unit() {
  copying_warps |= 1u << current_warp();
  return own_copies[current];
}

}  // namespace

void arrive_at_named_barrier(unsigned id, unsigned units, bool waits) {
  named_arrivals[current] = {id, units, 0};
  rendezvous(count_warp, 0);
  if (!waits) return;
  Phases& phases = named_barriers[id].phases;
  if (phases.ended == named_arrivals[current].phase) phases.waiters.wait("at named barrier", id);
  acquire(phases.of_last_phase);
}

void init_barrier(unsigned address, unsigned arrivals) {
  const unsigned offset = offset_of(address, MBARRIER_BYTES, MBARRIER_BYTES);
  if (arrivals - 1 >= MAX_COUNT) fault("an mbarrier cannot expect %u arrivals", arrivals);
  access_shared(offset, MBARRIER_BYTES, true);
  mbarriers.push_back({offset, barrier_agent(mbarriers.size()), own_event(), int(arrivals), int(arrivals)});
  const uint64_t signature = mbarriers.back().signature();
  memcpy(dynamic_shared_mem + offset, &signature, MBARRIER_BYTES);
}

void expect_bytes(unsigned address, unsigned bytes) {
  Mbarrier& barrier = barrier_at(address);
  barrier.missing_bytes += bytes;
  barrier.try_to_end_phase();
}

void arrive_at_barrier(unsigned address) { barrier_at(address).arrive(); }

void await_phase(unsigned address, unsigned parity) {
  Mbarrier& barrier = barrier_at(address);
  Phases& phases = barrier.phases;
  if (parity > 1) fault("it waits for a phase of parity %u", parity);
  while (phases.ended % 2 == parity) {
    const bool lacks_arrivals = barrier.missing_arrivals > 0;
    phases.waiters.wait(lacks_arrivals ? "for the mbarrier at byte" : "for the bytes of the mbarrier at byte",
                        barrier.offset);
  }
  if (!barrier.finished_copies.empty()) barrier.land_copies();
  if (phases.of_last_phase) acquire(phases.of_last_phase);
}

void start_bulk_copy(unsigned to, const void* from, unsigned bytes, unsigned address) {
  if (bytes == 0 || bytes % GRANULE_BYTES != 0)
    fault("a bulk copy of %u bytes is not a positive multiple of 16", bytes);
  Mbarrier& barrier = barrier_at(address);
  barrier.is_fenced = barrier.is_fenced || precedes_through_fence(barrier.initialised);
  if (!barrier.is_fenced)
    fault("no fence.proxy.async follows the initialisation of the mbarrier at byte %u", barrier.offset);
  const Copy copy = {offset_of(to, bytes, GRANULE_BYTES), bytes, from, bytes, true};
  copy.begin();
  barrier.copies.push_back(copy);
  barrier.phases.gathered.follows_wait |= follows_wait();
  barrier.missing_bytes -= bytes;
  barrier.try_to_end_phase();
}

void start_copy(unsigned to, const void* from, unsigned bytes, unsigned source_bytes) {
  if (bytes != GRANULE_BYTES || source_bytes > bytes) fault("the emulator has cp.async only for 16 bytes");
  const Copy copy = {offset_of(to, bytes, GRANULE_BYTES), bytes, from, source_bytes, false};
  copy.begin();
  copies_of_unit().copies.push_back(copy);
}

void arrive_after_copies(unsigned address) {
  Mbarrier& barrier = barrier_at(address);
  OwnCopies& own = copies_of_unit();
  barrier.copies.insert(barrier.copies.end(), own.copies.begin(), own.copies.end());
  own.copies.clear();
  own.group_ends.clear();
  barrier.arrive();
}

void commit_copies() {
  OwnCopies& own = copies_of_unit();
  own.group_ends.push_back(own.copies.size());
}

void await_copies(unsigned pending_groups) {
  OwnCopies& own = copies_of_unit();
  if (own.group_ends.size() <= pending_groups) return;
  const size_t groups = own.group_ends.size() - pending_groups;
  own.land(own.group_ends[groups - 1]);
  own.group_ends.erase(own.group_ends.begin(), own.group_ends.begin() + groups);
}

void reset_barriers() {
  mbarriers.clear();
  if (uses_named_barriers) std::ranges::fill(named_barriers, NamedBarrier());
  uses_named_barriers = false;
  for_each_bit(copying_warps, [](unsigned warp) {
    for (OwnCopies& own : std::span(own_copies + warp * LANES, LANES)) {
      own.copies.clear();
      own.group_ends.clear();
    }
  });
  copying_warps = 0;
}

// A cube must not end with a bulk copy in flight, since the next cube on that multiprocessor would get the bytes.
void require_copies_awaited() {
  for (const Mbarrier& barrier : mbarriers) {
    for (const auto* copies : {&barrier.copies, &barrier.finished_copies}) {
      const auto copy = std::ranges::find_if(*copies, &Copy::is_bulk);
      if (copy != copies->end()) fault("the cube ends with a bulk copy to byte %u in flight", copy->offset);
    }
  }
}

}  // namespace emulator
