// Launches that start early. They run in turn all the same, and fault on whatever a real overlap could spoil.
#include <algorithm>
#include <bitset>
#include <unordered_map>

#include "machine.h"

namespace emulator {
namespace {

// A set of words of device memory.
class Words {
  static constexpr size_t PAGE = 1024;
  std::unordered_map<uintptr_t, std::bitset<PAGE>> pages;

 public:
  void add(uintptr_t word) { pages[word / PAGE].set(word % PAGE); }

  bool has(uintptr_t word) const {
    const auto page = pages.find(word / PAGE);
    return page != pages.end() && page->second[word % PAGE];
  }

  void add_all(const Words& others) {
    for (const auto& [page, bits] : others.pages) pages[page] |= bits;
  }
};

// Written by this launch, and by the earlier ones that could still be running.
Words written, unsettled;
bool is_early, any_has_waited;
bool has_waited[MOST_UNITS];

}  // namespace

void begin_overlap(bool starts_early) {
  starts_early ? unsettled.add_all(written) : void(unsettled = {});
  written = {}, is_early = starts_early, any_has_waited = false;
}

void reset_waits() { std::ranges::fill(has_waited, false); }

void await_earlier_launches() { has_waited[unit_index()] = any_has_waited = true; }

void check_overlap(const std::byte* address, size_t bytes, bool writing) {
  const bool is_ahead = is_early && !has_waited[unit_index()];
  if (is_ahead && writing) fault("it writes before it has waited for earlier launches");
  if (!is_ahead && !writing) return;
  for (uintptr_t word = uintptr_t(address) / 4; 4 * word < uintptr_t(address) + bytes; word++) {
    if (writing) {
      written.add(word);
    } else if (unsettled.has(word)) {
      fault("it reads what an earlier launch writes, before it has waited");
    }
  }
}

void end_overlap() {
  if (is_early && !any_has_waited) fault("no unit has waited, so later launches could overtake the earlier ones");
}

}  // namespace emulator
