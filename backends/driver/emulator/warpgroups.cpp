// Emulates the instructions that the four warps of a warpgroup issue together: `wgmma` and `setmaxnreg`.
//
// Each warp computes its own 16 rows of a `wgmma`, when it waits for it. Until then the accumulator's registers hold
// garbage, and nothing may change them, the registers of A, or the operands in shared memory.
#include <algorithm>
#include <deque>
#include <list>

#include "shared.h"
#include "tensor_core.h"

namespace emulator {
namespace {

constexpr unsigned WARPGROUP_WARPS = 4;
constexpr unsigned MAX_COLUMNS = 256;
constexpr unsigned CORE_BYTES = 8 * GRANULE_BYTES;
// What an accumulator's registers hold meanwhile: a NaN, and a huge integer.
constexpr uint32_t GARBAGE = 0x7fc0dead;

// The sums that instructions in flight are adding to.
struct Accumulator {
  // Where the registers are in each lane's stack.
  size_t stack_offset;
  unsigned columns;
  unsigned instructions;
  Column sums[MAX_COLUMNS];

  uint32_t* registers(unsigned unit) const { return reinterpret_cast<uint32_t*>(stacks[unit] + stack_offset); }
};

// A matrix descriptor: an operand in shared memory, which is made of unswizzled cores.
struct Descriptor {
  uint64_t bits;

  unsigned field(unsigned shift) const { return (bits >> shift & 0x3fff) * 16; }

  unsigned core(unsigned k_core, unsigned mn_core) const {
    if (bits & ~0x3fff'3fff'3fff) fault("the emulator has only unswizzled descriptors, with no base offset");
    return offset_of(field(0) + k_core * field(16) + mn_core * field(32), CORE_BYTES, GRANULE_BYTES);
  }
};

struct Operands {
  Element element;
  unsigned columns;
  const unsigned* a_registers;
  uint64_t a, b;
  bool keeps_sums, is_b_transposed;
};

// A `wgmma` in flight.
struct Instruction {
  Operands operands;
  Accumulator* accumulator;
  bool takes_registers;
  OperandA a_operand;
  const unsigned* a_registers_of_lane[LANES];

  // Calls `visit` with each core that the current warp reads.
  void for_each_core(void (*visit)(unsigned offset, unsigned bytes)) const {
    for (unsigned k_core = 0; k_core < 2; k_core++) {
      for (unsigned mn_core = 0; mn_core < operands.columns / 8; mn_core++)
        visit(Descriptor{operands.b}.core(k_core, mn_core), CORE_BYTES);
      for (unsigned half = 0; half < 2 && !operands.a_registers; half++) visit(a_core(k_core, half), CORE_BYTES);
    }
  }

  unsigned a_core(unsigned k_core, unsigned half) const {
    return Descriptor{operands.a}.core(k_core, current_warp() % WARPGROUP_WARPS * 2 + half);
  }

  void read_operand_a() {
    if (operands.a_registers) {
      bool is_unchanged = true;
      for (unsigned lane = 0; lane < LANES; lane++) {
        for (unsigned nth = 0; nth < 4; nth++)
          is_unchanged &= a_operand.of(lane, nth) == a_registers_of_lane[lane][nth];
      }
      if (!is_unchanged) fault("it changes the registers of A before it has waited for their wgmma");
      return;
    }
    for (unsigned nth = 0; nth < 4; nth++) {
      const auto* words = reinterpret_cast<const uint32_t*>(dynamic_shared_mem + a_core(nth / 2, nth % 2));
      for (unsigned lane = 0; lane < LANES; lane++) a_operand.of(lane, nth) = words[lane];
    }
  }

  template <Element element, bool TRANSPOSED = false>
  void multiply() const {
    const TensorCore<element> tensor_core(a_operand);
    for (unsigned mn_core = 0; mn_core < operands.columns / 8; mn_core++) {
      const auto core = [&](unsigned k_core) {
        return dynamic_shared_mem + Descriptor{operands.b}.core(k_core, mn_core);
      };
      Column* const sums = accumulator->sums + 8 * mn_core;
      const uint32_t kept = element == Element::e4m3 ? FP8_ACCUMULATOR_MASK : accumulator_mask(true);
      tensor_core.template multiply<TRANSPOSED>({core(0), core(1)}, sums, kept);
    }
  }

  void execute() {
    read_operand_a();
    if (!operands.keeps_sums) memset(accumulator->sums, 0, operands.columns * sizeof(Column));
    switch (operands.element) {
      case Element::f16: operands.is_b_transposed ? multiply<Element::f16, true>() : multiply<Element::f16>(); break;
      case Element::bf16: operands.is_b_transposed ? multiply<Element::bf16, true>() : multiply<Element::bf16>(); break;
      case Element::s8: multiply<Element::s8>(); break;
      case Element::e4m3: multiply<Element::e4m3>(); break;
    }
    for_each_core(end_async_read);
  }
};

// The `wgmma` state of a warp. Its lanes issue an instruction one after another, and the first adds it to the queue.
struct Warp {
  std::deque<Instruction> queue;
  std::list<Accumulator> accumulators;
  // The length of the queue at each commit.
  std::deque<size_t> group_ends;
  struct {
    size_t instructions, groups;
    unsigned operand;
  } lanes[LANES];
  bool is_fenced;
  unsigned registers;
  // A hash of what the warp has issued, on which the warps of a warpgroup must agree.
  uint64_t history;

  void record(uint64_t value) { history = (history + value + 1) * 0x9e3779b97f4a7c15; }
};

Warp warps[MAX_WARPS];
unsigned active_warps;
std::list<Accumulator> spare_accumulators;

// The registers, for each lane of a warp, that `setmaxnreg` has given back.
unsigned free_registers;
Waiters wanting_registers;

Warp& own_warp() {
  active_warps |= 1u << current_warp();
  return warps[current_warp()];
}

// The accumulator with these registers, which is new unless an instruction in flight has them.
Accumulator& accumulator_at(Warp& warp, const void* registers, unsigned columns) {
  const size_t offset = static_cast<const std::byte*>(registers) - stacks[current];
  if (offset >= STACK_BYTES) fault("the sums of a wgmma must be a local array");
  for (Accumulator& other : warp.accumulators) {
    if (other.stack_offset == offset && other.columns == columns) return other;
    if (offset < other.stack_offset + 2 * other.columns && other.stack_offset < offset + 2 * columns) {
      fault("it gives a wgmma some of the sums of another that is in flight");
    }
  }
  if (spare_accumulators.empty()) spare_accumulators.emplace_back();
  warp.accumulators.splice(warp.accumulators.end(), spare_accumulators, spare_accumulators.begin());
  Accumulator& accumulator = warp.accumulators.back();
  accumulator.stack_offset = offset;
  accumulator.columns = columns;
  accumulator.instructions = 0;
  return accumulator;
}

void enqueue(Warp& warp, const Operands& operands, const void* sums) {
  if (operands.columns % 8 != 0 || operands.columns - 1 >= MAX_COLUMNS)
    fault("no wgmma has %u columns", operands.columns);
  Accumulator& accumulator = accumulator_at(warp, sums, operands.columns);
  const bool takes_registers = accumulator.instructions++ == 0;
  if (!warp.is_fenced && (takes_registers || operands.a_registers)) fault("no wgmma.fence precedes its wgmma");
  Instruction& instruction = warp.queue.emplace_back();
  instruction.operands = operands;
  instruction.accumulator = &accumulator;
  instruction.takes_registers = takes_registers;
  instruction.for_each_core(begin_async_read);
  for (const uint64_t value : {operands.a, operands.b, uint64_t(operands.columns), uint64_t(operands.keeps_sums)})
    warp.record(value);
}

void return_sums(Warp& warp, Accumulator& accumulator, unsigned first) {
  bool is_unchanged = true;
  for (unsigned lane = 0; lane < LANES; lane++) {
    uint32_t* const registers = accumulator.registers(first + lane);
    for (unsigned at = 0; at < accumulator.columns / 2; at += 4) {
      for (unsigned nth = 0; nth < 4; nth++) {
        is_unchanged &= registers[at + nth] == GARBAGE;
        registers[at + nth] = sum_of(accumulator.sums + 2 * at, lane, nth);
      }
    }
  }
  if (!is_unchanged) fault("it changes the sums of a wgmma before it has waited for it");
  const auto own = std::ranges::find_if(warp.accumulators, [&](const auto& each) { return &each == &accumulator; });
  spare_accumulators.splice(spare_accumulators.begin(), warp.accumulators, own);
}

void require_lanes_agreed(const Warp& warp) {
  for (const auto& lane : warp.lanes) {
    const bool has_issued_all = lane.instructions == warp.queue.size() && lane.groups == warp.group_ends.size();
    if (!has_issued_all || lane.operand != warp.lanes[0].operand)
      fault("its warp diverges over a warpgroup instruction");
  }
}

// Executes the committed groups that a `wgmma.wait_group` waits for.
void retire_groups(unsigned first) {
  Warp& warp = own_warp();
  require_lanes_agreed(warp);
  warp.is_fenced = false;
  size_t retired = 0;
  for (; warp.group_ends.size() > warp.lanes[0].operand; warp.group_ends.pop_front()) {
    for (; retired < warp.group_ends.front(); retired++, warp.queue.pop_front()) {
      Instruction& instruction = warp.queue.front();
      instruction.execute();
      if (--instruction.accumulator->instructions == 0) return_sums(warp, *instruction.accumulator, first);
    }
  }
  for (size_t& end : warp.group_ends) end -= retired;
  for (auto& lane : warp.lanes) lane = {warp.queue.size(), warp.group_ends.size(), 0};
}

// ptxas gives a kernel that trades registers all that one cube on a multiprocessor can have.
unsigned registers_at_launch() { return std::min(65536 / running->units / 8 * 8, 256u); }

}  // namespace

void wgmma_fence() {
  rendezvous([](unsigned) { own_warp().is_fenced = true; }, 0);
}

void start_wgmma(Element element, unsigned columns, void* sums, const unsigned* a_registers, unsigned long long a,
                   unsigned long long b, bool keeps_sums, bool is_b_transposed) {
  const Operands operands = {element, columns, a_registers, a, b, keeps_sums, is_b_transposed};
  Warp& warp = own_warp();
  const unsigned lane = current_lane();
  const size_t nth = warp.lanes[lane].instructions++;
  if (nth == warp.queue.size()) enqueue(warp, operands, sums);
  Instruction& instruction = warp.queue[nth];
  Accumulator& accumulator = *instruction.accumulator;
  const Operands& first = instruction.operands;
  uint32_t* const registers = accumulator.registers(current);
  if (operands.a != first.a || operands.b != first.b || operands.keeps_sums != first.keeps_sums || sums != registers) {
    fault("its warp diverges over the operands of a wgmma");
  }
  if (operands.a_registers) {
    instruction.a_registers_of_lane[lane] = operands.a_registers;
    for (unsigned at = 0; at < 4; at++) instruction.a_operand.of(lane, at) = operands.a_registers[at];
  }
  if (!instruction.takes_registers) return;
  for (unsigned at = 0; at < operands.columns / 2 && operands.keeps_sums; at++)
    sum_of(accumulator.sums, lane, at) = registers[at];
  std::fill_n(registers, operands.columns / 2, GARBAGE);
}

void commit_wgmma() {
  Warp& warp = own_warp();
  auto& lane = warp.lanes[current_lane()];
  if (lane.groups++ == warp.group_ends.size()) warp.group_ends.push_back(lane.instructions);
}

void await_wgmma(unsigned pending_groups) {
  own_warp().lanes[current_lane()].operand = pending_groups;
  rendezvous(retire_groups, 0);
}

void set_registers(unsigned count, bool increases) {
  rendezvous([](unsigned) {}, count);
  Warp& warp = own_warp();
  if (current_lane() == 0) {
    const unsigned old = warp.registers ? warp.registers : registers_at_launch();
    if (count % 8 != 0 || count < 24 || count > 256 || (increases ? count < old : count > old)) {
      fault("setmaxnreg cannot %s %u registers to %u", increases ? "raise" : "lower", old, count);
    }
    while (free_registers + old < count) wanting_registers.wait("for other warps to give up registers, to have", count);
    free_registers += old - count;
    wanting_registers.wake_all();
    warp.registers = count;
    warp.record(count);
  }
  rendezvous(nullptr, 0);
}

void reset_warpgroups() {
  if (!active_warps) return;
  for_each_bit(active_warps, [](unsigned warp) { warps[warp] = {}; });
  active_warps = free_registers = 0;
  wanting_registers = {};
}

void require_warpgroups_agreed() {
  for_each_bit(active_warps, [](unsigned warp) {
    current = warp * LANES;
    if (!warps[warp].queue.empty()) fault("it ends with a wgmma in flight");
    const unsigned first = warp / WARPGROUP_WARPS * WARPGROUP_WARPS;
    for (unsigned other = first; other < first + WARPGROUP_WARPS; other++) {
      if (warps[other].history == warps[warp].history) continue;
      fault("its warp diverges from warp %u of its warpgroup, over wgmma or setmaxnreg", other);
    }
  });
}

}  // namespace emulator
