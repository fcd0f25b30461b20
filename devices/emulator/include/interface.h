// What compiled kernels and the emulated driver know of each other. System headers would slow compilation.
#pragma once

namespace emulator {

struct Index {
  unsigned x, y, z;
};

// A module exports one of these for each kernel, under the name `emulated_NAME`.
struct Entry {
  void (*call)();
  unsigned parameters;
  int capability;
};

// These never change while a unit runs.
[[gnu::const]] unsigned unit_index();
[[gnu::const]] Index cube_index();
[[gnu::const]] unsigned cube_size();
[[gnu::const]] Index grid_size();
[[gnu::const]] void* argument(unsigned nth);

// Every unit of the cube must wait at the same line.
void barrier(int line);

// Stores `value`, added to the old one if `adding`, and returns the old one.
unsigned update_atomically(unsigned* word, unsigned value, bool adding);

void await_earlier_launches();

// Copies 16 bytes to shared memory in the background.
void start_copy(unsigned shared_offset, const void* from);
void await_copies();
[[gnu::const]] unsigned shared_offset(const void* address);

// All 32 lanes of a warp must make each of these calls together.
unsigned shuffle(unsigned value, unsigned from_lane, int line);
void require_same_tile(const void* address, unsigned stride, int line);

struct FourSums {
  unsigned d0, d1, d2, d3;
};
FourSums multiply_bytes(unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1, FourSums c);
// The sums are the bits of floats.
FourSums multiply_halves(unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1, FourSums c);

// A lane's part of an 8 × 8 matrix: the elements `2 * lane` and `2 * lane + 1`, counted row by row.
struct Pair {
  float first, second;
};
Pair multiply_floats(Pair a, Pair b, Pair c, int line);

[[gnu::const]] unsigned dot_bytes(unsigned a, unsigned b, unsigned sum);

}  // namespace emulator
