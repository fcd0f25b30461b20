// Runs the checks of the trial programs, which pass on an H100, on small shapes. Each case prints its error against
// float64, and how many results differ in their bits from those of the one-row or split-KV kernel.
#include "runtime.h"

namespace trial {

// Their own `main`s time large shapes, and are never called.
#define FORMAT Halves
#define main static time_products
#include "products.cu"
#undef main
#define main static time_attention
#include "attention.cu"
#undef main

// Checks the GEMM for the weight format F. A ring of a few stages wraps many times. 144 outputs end in a part of an
// output tile, and 20 K blocks in a shorter split.
template <class F>
void check_products() {
  constexpr int SPANS = F::BLOCK < 2000 ? 2 : 1;
  constexpr int ROOM_KB = F::BLOCK < 1000 ? 28 : 80;
  Case<F> side_by_side(144, 20 * 128, 2);
  side_by_side.template run_as<Gemm<F, 8, 2, SPANS, 1, false, ROOM_KB>>(8);
  // Two warpgroups of 128 rows trade registers.
  Case<F> in_turn(128, 8 * 128, 2);
  in_turn.template run_as<Gemm<F, 128, 2, 1, 1, true>>(100);
}

}  // namespace trial

int main() {
  using namespace trial;
  check_products<TernaryBytes>();
  check_products<NibbleHalves>();
  check_products<Halves>();
  run<128, 2>(1, 2, 3, 264, 2);
}
