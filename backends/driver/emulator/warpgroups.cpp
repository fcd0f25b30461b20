// Instructions of four warps together: `wgmma` and `setmaxnreg`.
//
// Each warp computes its own 16 rows of a `wgmma`, when it waits for it. Until then the sums' registers hold garbage, and
// nothing may change them, the registers of A, or the operands in shared memory.
#include <algorithm>
#include <deque>
#include <list>

#include "shared.h"
#include "tensor_core.h"

namespace emulator {
namespace {

constexpr unsigned GROUP_WARPS = 4;
constexpr unsigned MAX_COLUMNS = 256;
constexpr unsigned CORE_BYTES = 8 * PIECE_BYTES;
// A NaN, and a huge integer.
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

// An operand in shared memory, which is made of unswizzled cores.
struct Descriptor {
  uint64_t bits;

  unsigned field(unsigned shift) const { return (bits >> shift & 0x3fff) * 16; }

  unsigned core(unsigned summed, unsigned other) const {
    if (bits & ~0x3fff'3fff'3fff) fault("the emulator has only unswizzled descriptors, with no base offset");
    return offset_of(field(0) + summed * field(16) + other * field(32), CORE_BYTES, PIECE_BYTES);
  }
};

struct Form {
  Element element;
  unsigned columns;
  const unsigned* a_registers;
  uint64_t a, b;
  bool keeps_sums, is_b_transposed;
};

struct Instruction {
  Form form;
  Accumulator* accumulator;
  bool takes_registers;
  LeftOperand left;
  const unsigned* left_registers[LANES];

  // Calls `visit` with each core that the current warp reads.
  void for_each_core(void (*visit)(unsigned offset, unsigned bytes)) const {
    for (unsigned summed = 0; summed < 2; summed++) {
      for (unsigned other = 0; other < form.columns / 8; other++) visit(Descriptor{form.b}.core(summed, other), CORE_BYTES);
      for (unsigned half = 0; half < 2 && !form.a_registers; half++) visit(left_core(summed, half), CORE_BYTES);
    }
  }

  unsigned left_core(unsigned summed, unsigned half) const {
    return Descriptor{form.a}.core(summed, current_warp() % GROUP_WARPS * 2 + half);
  }

  void read_left_operand() {
    if (form.a_registers) {
      bool is_unchanged = true;
      for (unsigned lane = 0; lane < LANES; lane++) {
        for (unsigned nth = 0; nth < 4; nth++) is_unchanged &= left.of(lane, nth) == left_registers[lane][nth];
      }
      if (!is_unchanged) fault("it changes the registers of A before it has waited for their wgmma");
      return;
    }
    for (unsigned nth = 0; nth < 4; nth++) {
      const auto* words = reinterpret_cast<const uint32_t*>(dynamic_shared_mem + left_core(nth / 2, nth % 2));
      for (unsigned lane = 0; lane < LANES; lane++) left.of(lane, nth) = words[lane];
    }
  }

  template <Element element, bool TRANSPOSED = false>
  void multiply() const {
    const TensorCore<element> tensor_core(left);
    for (unsigned other = 0; other < form.columns / 8; other++) {
      const auto core = [&](unsigned summed) { return dynamic_shared_mem + Descriptor{form.b}.core(summed, other); };
      Column* const sums = accumulator->sums + 8 * other;
      const uint32_t kept = element == Element::e4m3 ? FP8_SUM_BITS : sound_sum_bits(true);
      tensor_core.template multiply<TRANSPOSED>({core(0), core(1)}, sums, kept);
    }
  }

  void execute() {
    read_left_operand();
    if (!form.keeps_sums) memset(accumulator->sums, 0, form.columns * sizeof(Column));
    switch (form.element) {
      case Element::f16: form.is_b_transposed ? multiply<Element::f16, true>() : multiply<Element::f16>(); break;
      case Element::bf16: form.is_b_transposed ? multiply<Element::bf16, true>() : multiply<Element::bf16>(); break;
      case Element::s8: multiply<Element::s8>(); break;
      case Element::e4m3: multiply<Element::e4m3>(); break;
    }
    for_each_core(end_async_read);
  }
};

// Lanes issue an instruction one after another, and the first adds it to the queue.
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
  // A hash of what it has issued, on which the warps of a warpgroup must agree.
  uint64_t history;

  void record(uint64_t value) { history = (history + value + 1) * 0x9e3779b97f4a7c15; }
};

Warp warps[MAX_WARPS];
unsigned active_warps;
std::list<Accumulator> spare_accumulators;

// Registers for each lane of a warp that `setmaxnreg` has given back.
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

void enqueue(Warp& warp, const Form& form, const void* sums) {
  if (form.columns % 8 != 0 || form.columns - 1 >= MAX_COLUMNS) fault("no wgmma has %u columns", form.columns);
  Accumulator& accumulator = accumulator_at(warp, sums, form.columns);
  const bool takes_registers = accumulator.instructions++ == 0;
  if (!warp.is_fenced && (takes_registers || form.a_registers)) fault("no wgmma.fence precedes its wgmma");
  Instruction& instruction = warp.queue.emplace_back();
  instruction.form = form;
  instruction.accumulator = &accumulator;
  instruction.takes_registers = takes_registers;
  instruction.for_each_core(begin_async_read);
  for (const uint64_t value : {form.a, form.b, uint64_t(form.columns), uint64_t(form.keeps_sums)}) warp.record(value);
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
    if (!has_issued_all || lane.operand != warp.lanes[0].operand) fault("its warp diverges over a warpgroup instruction");
  }
}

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

void fence_products() {
  meet([](unsigned) { own_warp().is_fenced = true; }, 0);
}

void start_product(Element element, unsigned columns, void* sums, const unsigned* a_registers, unsigned long long a,
                   unsigned long long b, bool keeps_sums, bool is_b_transposed) {
  const Form form = {element, columns, a_registers, a, b, keeps_sums, is_b_transposed};
  Warp& warp = own_warp();
  const unsigned lane = current_lane();
  const size_t nth = warp.lanes[lane].instructions++;
  if (nth == warp.queue.size()) enqueue(warp, form, sums);
  Instruction& instruction = warp.queue[nth];
  Accumulator& accumulator = *instruction.accumulator;
  const Form& first = instruction.form;
  uint32_t* const registers = accumulator.registers(current);
  if (form.a != first.a || form.b != first.b || form.keeps_sums != first.keeps_sums || sums != registers) {
    fault("its warp diverges over the operands of a wgmma");
  }
  if (form.a_registers) {
    instruction.left_registers[lane] = form.a_registers;
    for (unsigned at = 0; at < 4; at++) instruction.left.of(lane, at) = form.a_registers[at];
  }
  if (!instruction.takes_registers) return;
  for (unsigned at = 0; at < form.columns / 2 && form.keeps_sums; at++) sum_of(accumulator.sums, lane, at) = registers[at];
  std::fill_n(registers, form.columns / 2, GARBAGE);
}

void commit_products() {
  Warp& warp = own_warp();
  auto& lane = warp.lanes[current_lane()];
  if (lane.groups++ == warp.group_ends.size()) warp.group_ends.push_back(lane.instructions);
}

void await_products(unsigned pending_groups) {
  own_warp().lanes[current_lane()].operand = pending_groups;
  meet(retire_groups, 0);
}

void set_registers(unsigned count, bool increases) {
  meet([](unsigned) {}, count);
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
  meet(nullptr, 0);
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
    const unsigned first = warp / GROUP_WARPS * GROUP_WARPS;
    for (unsigned other = first; other < first + GROUP_WARPS; other++) {
      if (warps[other].history == warps[warp].history) continue;
      fault("its warp diverges from warp %u of its warpgroup, over wgmma or setmaxnreg", other);
    }
  });
}

}  // namespace emulator
