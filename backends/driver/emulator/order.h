// The happens-before order among the events of a cube, by vector clocks. The race checks are built on it.
//
// One counter stamps all events. A *horizon* for an agent says that its events before that time are visible.
#pragma once

#include <memory>

#include "machine.h"

#pragma GCC visibility push(hidden)
namespace emulator {

using Time = uint32_t;
// The bits of a time. Shadow memory keeps a lane in the other bits of a word.
constexpr unsigned TIME_BITS = 26;

// Whoever causes an event: a whole warp, one unit, or a barrier on behalf of its copies.
using Agent = unsigned;
inline Agent warp_agent(unsigned warp) { return warp; }
inline Agent unit_agent(unsigned unit) { return MAX_WARPS + unit; }
inline Agent barrier_agent(unsigned nth) { return MAX_WARPS + running->units + nth; }

struct Event {
  Agent agent;
  Time time;
};

// A vector clock: a horizon for each agent.
struct Clock {
  std::vector<Time> horizons;
  // Whether its holder comes after some unit's wait for earlier launches.
  bool follows_wait = false;

  Time horizon(Agent agent) const { return agent < horizons.size() ? horizons[agent] : 0; }
  void advance(Agent agent, Time horizon);
  void join(const Clock& other);
};

// Lanes that have acquired the same things share one clock.
using SharedClock = std::shared_ptr<const Clock>;

extern Time now;
// When the cube began, and when all of it, or all of a warp, last synchronised.
extern Time cube_began, cube_synchronised, warp_synchronised[MAX_WARPS];

// Ends the present moment, and returns a horizon that covers it.
Time tick();

inline Event own_event() { return {unit_agent(current), now}; }

// Whether an event happens before whatever the current unit does next.
bool precedes(Event event);
// A time before which all events of a warp's lanes precede the current unit.
Time horizon_of_warp(unsigned warp);
// Whether a `fence.proxy.async` lies between an event and whatever the current unit does next.
bool precedes_through_fence(Event event);

// Adds all that precedes the current unit to a clock.
void release_into(Clock& clock);
void acquire(const SharedClock& clock);

void synchronise_lanes(unsigned lanes);
void synchronise_warp();
void synchronise_cube();

// Whether the current unit, or one that it follows, has waited for earlier launches.
bool follows_wait();
void note_wait();

void reset_order();

}  // namespace emulator
#pragma GCC visibility pop
