// The vector clocks of order.h.
#include "order.h"

#include <algorithm>

#include "shared.h"

namespace emulator {

Time now = 1, cube_began, cube_synchronised, warp_synchronised[MAX_WARPS];

namespace {

// The clock that each unit has acquired through barriers, if any.
SharedClock acquired[MAX_UNITS];
// Two sets of warps: those with any such clock, and those whose lanes may have different ones.
unsigned warps_with_clocks, uneven_warps;
// The lanes of each warp that follow a wait for earlier launches.
unsigned waited_lanes[MAX_WARPS];

// Which events one unit sees at one moment.
struct Viewpoint {
  unsigned unit;
  Time cube_horizon, warp_horizon;
  const Clock* clock;

  Time horizon(Agent agent) const { return clock ? clock->horizon(agent) : 0; }

  Time horizon_of(unsigned warp) const {
    return warp == unit / LANES ? warp_horizon : std::max(cube_horizon, horizon(warp_agent(warp)));
  }

  bool sees_unit(unsigned other, Time time) const { return other == unit || time < horizon(unit_agent(other)); }

  bool sees(Event event) const {
    const auto [agent, time] = event;
    if (agent >= barrier_agent(0)) return time < std::max(cube_horizon, horizon(agent));
    if (agent >= unit_agent(0)) {
      const unsigned other = agent - unit_agent(0);
      return time < horizon_of(other / LANES) || sees_unit(other, time);
    }
    if (time < horizon_of(agent)) return true;
    for (unsigned lane = 0; lane < LANES; lane++) {
      if (!sees_unit(agent * LANES + lane, time)) return false;
    }
    return true;
  }
};

Viewpoint own_viewpoint() {
  return {current, cube_synchronised, warp_synchronised[current_warp()], acquired[current].get()};
}

// A `fence.proxy.async`, with what its unit saw when it ran.
struct Fence {
  Time time;
  Viewpoint viewpoint;
  SharedClock keeps_clock;
};
std::vector<Fence> fences;

// The join of two clocks. The lanes of a warp usually ask for the same one in turn, so the last is remembered.
SharedClock joined(const SharedClock& first, const SharedClock& second) {
  if (!first || first == second) return second;
  if (!second) return first;
  static SharedClock last_first, last_second, last_result;
  if (first != last_first || second != last_second) {
    const auto result = std::make_shared<Clock>(*first);
    result->join(*second);
    last_first = first;
    last_second = second;
    last_result = result;
  }
  return last_result;
}

void release_unit(unsigned unit, Clock& clock) {
  const unsigned warp = unit / LANES;
  if (acquired[unit]) clock.join(*acquired[unit]);
  clock.advance(warp_agent(warp), warp_synchronised[warp]);
  clock.advance(unit_agent(unit), tick());
  clock.follows_wait |= waited_lanes[warp] >> unit % LANES & 1;
}

void acquire_for(unsigned unit, const SharedClock& clock) {
  acquired[unit] = joined(acquired[unit], clock);
  warps_with_clocks |= 1u << unit / LANES;
  uneven_warps |= 1u << unit / LANES;
  if (clock->follows_wait) waited_lanes[unit / LANES] |= 1u << unit % LANES;
}

}  // namespace

void Clock::advance(Agent agent, Time horizon) {
  if (agent >= horizons.size()) horizons.resize(agent + 1);
  horizons[agent] = std::max(horizons[agent], horizon);
}

void Clock::join(const Clock& other) {
  const size_t count = other.horizons.size();
  if (count > horizons.size()) horizons.resize(count);
  for (size_t agent = 0; agent < count; agent++) horizons[agent] = std::max(horizons[agent], other.horizons[agent]);
  follows_wait |= other.follows_wait;
}

Time tick() {
  if (++now >> TIME_BITS) fault("the cube synchronises more often than the emulator can count; does it ever end?");
  return now;
}

bool precedes(Event event) { return event.time < cube_synchronised || own_viewpoint().sees(event); }
Time horizon_of_warp(unsigned warp) { return own_viewpoint().horizon_of(warp); }

bool precedes_through_fence(Event event) {
  const auto lies_between = [&](const Fence& fence) {
    const bool is_of_that_warp = event.agent == warp_agent(fence.viewpoint.unit / LANES);
    return fence.time >= event.time && (is_of_that_warp || fence.viewpoint.sees(event)) &&
           precedes({unit_agent(fence.viewpoint.unit), fence.time});
  };
  static size_t last_found;
  if (last_found < fences.size() && lies_between(fences[last_found])) return true;
  const auto later = std::ranges::lower_bound(fences, event.time, {}, &Fence::time);
  last_found = std::find_if(later, fences.end(), lies_between) - fences.begin();
  return last_found < fences.size();
}

void fence_async_proxy() {
  fences.push_back({now, own_viewpoint(), acquired[current]});
  tick();
}

void release_into(Clock& clock) { release_unit(current, clock); }
void acquire(const SharedClock& clock) { acquire_for(current, clock); }

void synchronise_lanes(unsigned lanes) {
  const unsigned first = current - current_lane();
  const auto clock = std::make_shared<Clock>();
  for_each_bit(lanes, [&](unsigned lane) { release_unit(first + lane, *clock); });
  for_each_bit(lanes, [&](unsigned lane) { acquire_for(first + lane, clock); });
}

void synchronise_warp() {
  const unsigned warp = current_warp();
  warp_synchronised[warp] = tick();
  if (waited_lanes[warp]) waited_lanes[warp] = ALL_LANES;
  if (!(uneven_warps >> warp & 1)) return;
  uneven_warps &= ~(1u << warp);
  const std::span clocks(acquired + warp * LANES, LANES);
  SharedClock all = clocks[0];
  for (unsigned lane = 1; lane < LANES; lane++) {
    if (clocks[lane] != clocks[lane - 1]) all = joined(all, clocks[lane]);
  }
  std::ranges::fill(clocks, all);
}

void synchronise_cube() {
  cube_synchronised = tick();
  std::ranges::fill(warp_synchronised, now);
  if (std::ranges::any_of(waited_lanes, std::identity())) std::ranges::fill(waited_lanes, ALL_LANES);
}

bool follows_wait() { return waited_lanes[current_warp()] >> current_lane() & 1; }
void note_wait() { waited_lanes[current_warp()] |= 1u << current_lane(); }

void reset_order() {
  for_each_bit(warps_with_clocks, [](unsigned warp) { std::fill_n(acquired + warp * LANES, LANES, nullptr); });
  warps_with_clocks = uneven_warps = 0;
  std::ranges::fill(waited_lanes, 0);
  fences.clear();
  if (now >> (TIME_BITS - 1)) {
    forget_accesses();
    now = 1;
  }
  synchronise_cube();
  cube_began = now;
}

}  // namespace emulator
