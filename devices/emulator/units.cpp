// Runs the units of a cube as fibers. A warp runs all the way to the next barrier before another starts.
#include <ucontext.h>

#include <cstdarg>
#include <cstdio>

#include "machine.h"

namespace emulator {
namespace {

// `setcontext` makes a system call, so it only reaches each stack once, and GCC's own jumps do the rest.
using Place = void* [5];
[[noreturn, gnu::noipa]] void jump(Place to) { __builtin_longjmp(to, 1); }

enum class State { fresh, at_warp_operation, at_barrier, finished };

struct Unit {
  Place start, paused;
  State state;
  int line;
  WarpOperation operation;
  void* operands;
};

// Not a power of two, so that the tops of the stacks fall in different sets of the cache.
constexpr size_t STACK_BYTES = (256 << 10) + 832;
alignas(64) std::byte stacks[MOST_UNITS][STACK_BYTES];

Unit units[MOST_UNITS];
unsigned current;
Index cube;
const Launch* running;
Place scheduler, abandon;
char message[256];

void pause_at(State state, int line) {
  Unit& unit = units[current];
  unit.state = state, unit.line = line;
  if (!__builtin_setjmp(unit.paused)) jump(scheduler);
}

void resume(unsigned index) {
  current = index;
  if (!__builtin_setjmp(scheduler)) jump(units[index].state == State::fresh ? units[index].start : units[index].paused);
}

void fiber() {
  if (!__builtin_setjmp(units[current].start)) jump(scheduler);
  running->entry.call();
  pause_at(State::finished, 0);
}

void make_fiber(unsigned index) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stacks[index], .ss_flags = 0, .ss_size = STACK_BYTES};
  makecontext(&context, fiber, 0);
  current = index;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void require_together(unsigned first, unsigned count) {
  const Unit& leader = units[first];
  for (current = first + 1; current < first + count; current++) {
    const Unit& unit = units[current];
    const bool same_operation = leader.state != State::at_warp_operation || unit.operation == leader.operation;
    if (unit.state != leader.state || unit.line != leader.line || !same_operation) {
      fault("it diverges from unit %u, at line %d against %d (0 is the end)", first, unit.line, leader.line);
    }
  }
  current = first;
}

void run_warp(unsigned first, bool backwards) {
  while (true) {
    for (unsigned lane = 0; lane < LANES; lane++) resume(first + (backwards ? LANES - 1 - lane : lane));
    require_together(first, LANES);
    if (units[first].state != State::at_warp_operation) return;
    void* operands[LANES];
    for (unsigned lane = 0; lane < LANES; lane++) operands[lane] = units[first + lane].operands;
    units[first].operation(operands);
  }
}

void run_cube(unsigned count, bool backwards) {
  for (unsigned unit = 0; unit < count; unit++) units[unit].state = State::fresh;
  do {
    note_barrier();
    for (unsigned done = 0; done < count; done += LANES) run_warp(backwards ? count - LANES - done : done, backwards);
    require_together(0, count);
  } while (units[0].state != State::finished);
}

}  // namespace

const char* run(const Launch& launch, std::span<const Bytes> allocations, bool backwards) {
  static unsigned fibers = 0;
  while (fibers < launch.units) make_fiber(fibers++);
  running = &launch;
  if (__builtin_setjmp(abandon)) return message;

  begin_overlap(launch.starts_early);
  const auto [x, y, z] = launch.grid;
  const size_t cubes = size_t(x) * y * z;
  for (size_t done = 0; done < cubes; done++) {
    const size_t at = backwards ? cubes - 1 - done : done;
    cube = {unsigned(at % x), unsigned(at / x % y), unsigned(at / x / y)};
    watch_cube(allocations, {&stacks[0][0], sizeof stacks}, launch.shared_bytes);
    reset_waits();
    run_cube(launch.units, backwards);
  }
  end_overlap();
  return nullptr;
}

void fault(const char* format, ...) {
  const int used = snprintf(message, sizeof message, "unit %u of cube (%u, %u, %u): ", current, cube.x, cube.y, cube.z);
  va_list values;
  va_start(values, format);
  vsnprintf(message + used, sizeof message - used, format, values);
  va_end(values);
  jump(abandon);
}

void meet(WarpOperation operation, void* operands, int line) {
  units[current].operation = operation, units[current].operands = operands;
  pause_at(State::at_warp_operation, line);
}

void barrier(int line) { pause_at(State::at_barrier, line); }

unsigned unit_index() { return current; }
Index cube_index() { return cube; }
unsigned cube_size() { return running->units; }
Index grid_size() { return running->grid; }
void* argument(unsigned nth) { return running->arguments[nth]; }

}  // namespace emulator
