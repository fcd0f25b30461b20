// Checks launches that start early (programmatic dependent launch). They run one after another all the same, and fault
// on whatever a real overlap could spoil.
#include <bitset>
#include <unordered_map>

#include "order.h"

namespace emulator {
namespace {

// A set of words of device memory.
class WordSet {
  static constexpr size_t PAGE = 1024;
  using Page = std::bitset<PAGE>;
  std::unordered_map<uintptr_t, Page> pages;
  // The page that was last asked for. The pointer is null if that page is empty.
  uintptr_t last_number = 0;
  Page* last_page = nullptr;

  Page* find(uintptr_t number) {
    if (number != last_number) {
      const auto page = pages.find(number);
      last_number = number;
      last_page = page == pages.end() ? nullptr : &page->second;
    }
    return last_page;
  }

 public:
  void add(uintptr_t word) {
    if (!find(word / PAGE)) last_page = &pages[word / PAGE];
    last_page->set(word % PAGE);
  }

  bool has(uintptr_t word) { return find(word / PAGE) && last_page->test(word % PAGE); }

  void add_all(const WordSet& others) {
    for (const auto& [page, bits] : others.pages) pages[page] |= bits;
    last_number = 0;
  }
};

// The words written by this launch, and by the earlier ones that could still be running.
WordSet written, in_flight_writes;
bool is_early, any_has_waited;

[[gnu::noinline]] void check_words(uintptr_t address, size_t bytes, bool writing) {
  for (uintptr_t word = address / 4; 4 * word < address + bytes; word++) {
    if (writing) {
      written.add(word);
    } else if (in_flight_writes.has(word)) {
      fault("it reads what an earlier launch writes, before it has waited");
    }
  }
}

}  // namespace

void begin_overlap(bool starts_early) {
  if (starts_early) {
    in_flight_writes.add_all(written);
  } else {
    in_flight_writes = {};
  }
  written = {};
  is_early = starts_early;
  any_has_waited = false;
}

void await_earlier_launches() {
  any_has_waited = true;
  note_wait();
}

void check_overlap(const std::byte* address, size_t bytes, bool writing) {
  const bool is_ahead = is_early && !follows_wait();
  if (is_ahead && writing) fault("it writes before it has waited for earlier launches");
  if (is_ahead || writing) check_words(uintptr_t(address), bytes, writing);
}

void end_overlap() {
  if (is_early && !any_has_waited) fault("no unit has waited, so later launches could overtake the earlier ones");
}

}  // namespace emulator
