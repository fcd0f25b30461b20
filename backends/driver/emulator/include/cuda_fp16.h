// Halves, and `wmma` on 8 × 8 × 8 fragments. No NVIDIA card has that shape, but Apple's GPUs do, so the kernel that
// cubecl prints for Metal's simdgroup matrices can be printed as CUDA and run here.
#pragma once

using __half = _Float16;

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

template <class Use, int m, int n, int k, class Element, class Layout = void>
struct fragment {
  static_assert(m == 8 && n == 8 && k == 8);
  emulator::Pair own;
};

template <class Element, class Layout>
using Left = fragment<matrix_a, 8, 8, 8, Element, Layout>;
template <class Element, class Layout>
using Right = fragment<matrix_b, 8, 8, 8, Element, Layout>;
using Sums = fragment<accumulator, 8, 8, 8, float>;

// Where this lane's first or second element lies in memory.
BUILTIN unsigned place(unsigned nth, unsigned stride, bool by_rows) {
  const unsigned row = threadIdx.x % warpSize / 4, column = threadIdx.x % 4 * 2 + nth;
  return by_rows ? row * stride + column : column * stride + row;
}

BUILTIN void fill_fragment(Sums& to, float value) { to.own = {value, value}; }

template <class Use, class Element, class Layout>
BUILTIN void load_matrix_sync(fragment<Use, 8, 8, 8, Element, Layout>& to, const Element* from, unsigned stride,
                              int line = __builtin_LINE()) {
  constexpr bool by_rows = __is_same(Layout, row_major);
  static_assert(by_rows || __is_same(Layout, col_major));
  emulator::require_same_tile(from, stride, line);
  to.own = {float(from[place(0, stride, by_rows)]), float(from[place(1, stride, by_rows)])};
}

BUILTIN void store_matrix_sync(float* to, const Sums& from, unsigned stride, layout_t layout,
                               int line = __builtin_LINE()) {
  emulator::require_same_tile(to, stride, line);
  to[place(0, stride, layout == mem_row_major)] = from.own.first;
  to[place(1, stride, layout == mem_row_major)] = from.own.second;
}

template <class Element, class LayoutA, class LayoutB>
BUILTIN void mma_sync(Sums& d, const Left<Element, LayoutA>& a, const Right<Element, LayoutB>& b, const Sums& c,
                      int line = __builtin_LINE()) {
  d.own = emulator::multiply_floats(a.own, b.own, c.own, line);
}

}  // namespace nvcuda::wmma
