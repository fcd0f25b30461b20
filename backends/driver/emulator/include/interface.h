// The interface between compiled kernels and the emulated driver. It includes no system header, since those would slow
// the compilation of every kernel.
#pragma once

// The linker puts these at the two ends of a module.
extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start[], _end[];

namespace emulator {

struct Index {
  unsigned x, y, z;
};

constexpr unsigned MAX_NAME_BYTES = 128;
#define UNNAMED_KERNEL "(the name is written here after compilation)"

// A module has one kernel, and exports this as `emulated_entry`.
struct Entry {
  char name[MAX_NAME_BYTES];
  void (*call)();
  // The size of each parameter, and then a zero.
  const unsigned* parameter_bytes;
  int capability;
  // The module's own memory, which holds its constants.
  const char *module_start, *module_end;
};

// The built-in variables and the kernel's arguments, which never change while a unit runs.
[[gnu::const]] unsigned unit_index();
[[gnu::const]] Index cube_index();
[[gnu::const]] unsigned cube_size();
[[gnu::const]] Index grid_size();
[[gnu::const]] const void* argument(unsigned nth);
[[gnu::const]] unsigned shared_address(const void* pointer);

// The memory of the `__shared__` variable that has this key.
void* shared_variable(unsigned key, unsigned bytes);

// `__syncthreads`: every unit of the cube that has not ended must wait at the same line.
void synchronise_units(int line);
void synchronise_members(unsigned members);
void arrive_at_named_barrier(unsigned id, unsigned units, bool waits);
void await_earlier_launches();
void fence_async_proxy();

// The mbarrier instructions. Each takes the barrier's shared address.
void init_barrier(unsigned barrier, unsigned arrivals);
void expect_bytes(unsigned barrier, unsigned bytes);
void arrive_at_barrier(unsigned barrier);
void arrive_after_copies(unsigned barrier);
void await_phase(unsigned barrier, unsigned parity);

// Asynchronous copies to a shared address.
void start_bulk_copy(unsigned to, const void* from, unsigned bytes, unsigned barrier);
void start_copy(unsigned to, const void* from, unsigned bytes, unsigned source_bytes);
void commit_copies();
void await_copies(unsigned pending_groups);

// An atomic operation, which returns the old value of the word.
enum class Atomic { exchange, add, increment, max, signed_max, bitwise_or };
unsigned update_atomically(void* word, unsigned value, Atomic operation);

// Warp shuffles and reductions. The lanes in `members` must make each of these calls together.
enum class Reduction { add, max, bitwise_or };
unsigned shuffle(unsigned members, unsigned value, unsigned from_lane, int line);
unsigned reduce(unsigned members, unsigned value, Reduction reduction, int line);

// `mma.sync` and `ldmatrix`. All 32 lanes must make each of these calls together. Sums are integers for s8, and
// otherwise the bits of floats.
enum class Element { f16, bf16, s8, e4m3 };
using FourWords = unsigned __attribute__((vector_size(16)));
FourWords multiply_matrices(Element element, FourWords a, unsigned b0, unsigned b1, FourWords c);
FourWords load_matrices(unsigned address, unsigned count, bool transposed);

// A lane's part of an 8 × 8 matrix: the elements `2 * lane` and `2 * lane + 1`, counted row by row.
struct Pair {
  float first, second;
};
Pair multiply_floats(Pair a, Pair b, Pair c, int line);
void require_same_tile(const void* address, unsigned stride, int line);

// `wgmma` and `setmaxnreg`. All four warps of a warpgroup must make each of these calls.
void wgmma_fence();
// A is in four registers or, if `a_registers` is null, has a descriptor as B does.
void start_wgmma(Element element, unsigned columns, void* sums, const unsigned* a_registers, unsigned long long a,
                 unsigned long long b, bool keeps_sums, bool is_b_transposed);
void commit_wgmma();
void await_wgmma(unsigned pending_groups);
void set_registers(unsigned count, bool increases);

// Scalar instructions that are not inlined, which keeps kernels quick to compile.
[[gnu::const]] unsigned dot_bytes(unsigned a, unsigned b, unsigned sum);
[[gnu::const]] unsigned permute_bytes(unsigned low, unsigned high, unsigned selector);
[[gnu::const]] unsigned look_up_bits(unsigned a, unsigned b, unsigned c, unsigned table);
[[gnu::const]] unsigned multiply_add_halves(unsigned a, unsigned b, unsigned c);
[[gnu::const]] unsigned nearest_e4m3(float value);
[[gnu::const]] unsigned e4m3_as_half(unsigned byte);
[[gnu::const]] float power_of_two(float exponent);

}  // namespace emulator
