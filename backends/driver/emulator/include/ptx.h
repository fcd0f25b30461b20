// Emulates inline PTX. An instruction becomes a call of the function that is named after its opcode, less any `::cta`,
// with its operands in their written order. An instruction that a card lacks is not declared for it.
#pragma once

namespace ptx {

using emulator::Element;
using emulator::FourWords;

// Registers are untyped, so results are stored by their bits.
template <class T> BUILTIN void set(T& to, unsigned bits) { to = bits; }
BUILTIN void set(float& to, unsigned bits) { to = __uint_as_float(bits); }
BUILTIN unsigned bits(unsigned word) { return word; }
BUILTIN unsigned bits(int word) { return word; }
BUILTIN unsigned bits(float value) { return __float_as_uint(value); }

BUILTIN unsigned half_bits(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
// The identities of multiplication and of addition, as pairs of halves.
constexpr unsigned ONES = 0x3c003c00, MINUS_ZEROS = 0x80008000;

BUILTIN void mov_b32(auto& d, auto a) { set(d, bits(a)); }
BUILTIN void setp_ne_b32(unsigned& d, unsigned a, unsigned b) { d = a != b; }
BUILTIN void dp4a_s32_s32(auto& d, unsigned a, unsigned b, unsigned c) { d = emulator::dot_bytes(a, b, c); }
BUILTIN void prmt_b32(auto& d, unsigned a, unsigned b, unsigned c) { d = emulator::permute_bytes(a, b, c); }
BUILTIN void lop3_b32(auto& d, unsigned a, unsigned b, unsigned c, unsigned table) {
  // The tables that unpack codes are worth inlining.
  d = table == 0xea ? (a & b) | c : table == 0x6a ? (a & b) ^ c : emulator::look_up_bits(a, b, c, table);
}

BUILTIN void atom_acq_rel_gpu_global_add_u32(unsigned& d, unsigned* word, unsigned a) {
  d = emulator::update_atomically(word, a, emulator::Atomic::add);
}

BUILTIN void div_full_f32(float& d, float a, float b) { d = a / b; }
BUILTIN void rcp_approx_ftz_f32(float& d, float a) { d = 1 / a; }
BUILTIN void ex2_approx_ftz_f32(float& d, float a) { d = emulator::power_of_two(a); }
BUILTIN void cvt_f32_f16(float& d, unsigned short a) { d = __builtin_bit_cast(_Float16, a); }
BUILTIN void cvt_rn_f16_f32(unsigned short& d, float a) { d = half_bits(a); }

BUILTIN void fma_rn_f16x2(unsigned& d, unsigned a, unsigned b, unsigned c) {
  d = emulator::multiply_add_halves(a, b, c);
}
BUILTIN void add_rn_f16x2(unsigned& d, unsigned a, unsigned b) { fma_rn_f16x2(d, a, ONES, b); }
BUILTIN void sub_rn_f16x2(unsigned& d, unsigned a, unsigned b) { fma_rn_f16x2(d, b, ONES | MINUS_ZEROS, a); }
BUILTIN void mul_rn_f16x2(unsigned& d, unsigned a, unsigned b) { fma_rn_f16x2(d, a, b, MINUS_ZEROS); }
#define add_f16x2 add_rn_f16x2
#define sub_f16x2 sub_rn_f16x2
#define mul_f16x2 mul_rn_f16x2

BUILTIN void bar_sync(unsigned id, unsigned units) { emulator::arrive_at_named_barrier(id, units, true); }
BUILTIN void bar_arrive(unsigned id, unsigned units) { emulator::arrive_at_named_barrier(id, units, false); }
BUILTIN void prefetch_global_L2(const void*) {}

#define MMA(name, element)                                                                                          \
  BUILTIN void mma_sync_aligned_##name(auto& d0, auto& d1, auto& d2, auto& d3, unsigned a0, unsigned a1, unsigned a2, \
                                       unsigned a3, unsigned b0, unsigned b1, auto c0, auto c1, auto c2, auto c3) {   \
    if (EMULATED_CAPABILITY < 80) __builtin_trap();                                                                 \
    const FourWords c = {bits(c0), bits(c1), bits(c2), bits(c3)};                                                   \
    const FourWords d = emulator::multiply_matrices(Element::element, FourWords{a0, a1, a2, a3}, b0, b1, c);        \
    set(d0, d[0]), set(d1, d[1]), set(d2, d[2]), set(d3, d[3]);                                                     \
  }

// Every kernel's prelude names this one, whatever the card.
MMA(m16n8k16_row_col_f32_f16_f16_f32, f16)

#if EMULATED_CAPABILITY >= 80
MMA(m16n8k16_row_col_f32_bf16_bf16_f32, bf16)
MMA(m16n8k32_row_col_s32_s8_s8_s32, s8)

#define LDMATRIX(form, transposed)                                                                                  \
  BUILTIN void ldmatrix_sync_aligned_m8n8_x1_##form(unsigned& d, unsigned address) {                                \
    d = emulator::load_matrices(address, 1, transposed)[0];                                                         \
  }                                                                                                                 \
  BUILTIN void ldmatrix_sync_aligned_m8n8_x2_##form(unsigned& d0, unsigned& d1, unsigned address) {                 \
    const FourWords d = emulator::load_matrices(address, 2, transposed);                                            \
    d0 = d[0], d1 = d[1];                                                                                           \
  }                                                                                                                 \
  BUILTIN void ldmatrix_sync_aligned_m8n8_x4_##form(unsigned& d0, unsigned& d1, unsigned& d2, unsigned& d3,         \
                                                    unsigned address) {                                             \
    const FourWords d = emulator::load_matrices(address, 4, transposed);                                            \
    d0 = d[0], d1 = d[1], d2 = d[2], d3 = d[3];                                                                     \
  }
LDMATRIX(shared_b16, false)
LDMATRIX(trans_shared_b16, true)

BUILTIN void cvt_rn_f16x2_f32(unsigned& d, float high, float low) { d = half_bits(high) << 16 | half_bits(low); }

BUILTIN void cp_async_cg_shared_global(unsigned to, const void* from, unsigned bytes, unsigned source_bytes = 16) {
  emulator::start_copy(to, from, bytes, source_bytes);
}
BUILTIN void cp_async_commit_group() { emulator::commit_copies(); }
BUILTIN void cp_async_wait_group(unsigned pending) { emulator::await_copies(pending); }
BUILTIN void cp_async_wait_all() { emulator::commit_copies(), emulator::await_copies(0); }
BUILTIN void cp_async_mbarrier_arrive_noinc_shared_b64(unsigned barrier) { emulator::arrive_after_copies(barrier); }

BUILTIN void mbarrier_init_shared_b64(unsigned barrier, unsigned arrivals) {
  emulator::init_barrier(barrier, arrivals);
}
BUILTIN void mbarrier_arrive_shared_b64(unsigned barrier) { emulator::arrive_at_barrier(barrier); }
// Kernels only ever test in a loop, so a test waits.
BUILTIN void mbarrier_test_wait_parity_shared_b64(unsigned& done, unsigned barrier, unsigned parity) {
  emulator::await_phase(barrier, parity);
  done = true;
}
#endif

#if EMULATED_CAPABILITY >= 89
MMA(m16n8k32_row_col_f32_e4m3_e4m3_f32, e4m3)

BUILTIN void cvt_rn_satfinite_e4m3x2_f32(unsigned short& d, float high, float low) {
  d = emulator::nearest_e4m3(high) << 8 | emulator::nearest_e4m3(low);
}
BUILTIN void cvt_rn_f16x2_e4m3x2(unsigned& d, unsigned short a) {
  d = emulator::e4m3_as_half(a >> 8) << 16 | emulator::e4m3_as_half(a);
}
#endif

#if EMULATED_CAPABILITY >= 90
BUILTIN void griddepcontrol_launch_dependents() {}
BUILTIN void griddepcontrol_wait() { emulator::await_earlier_launches(); }

BUILTIN void fence_proxy_async_shared() { emulator::fence_async_proxy(); }
BUILTIN void fence_proxy_async() { emulator::fence_async_proxy(); }

#define mbarrier_try_wait_parity_shared_b64 mbarrier_test_wait_parity_shared_b64
BUILTIN void mbarrier_expect_tx_shared_b64(unsigned barrier, unsigned bytes) { emulator::expect_bytes(barrier, bytes); }
BUILTIN void mbarrier_arrive_expect_tx_shared_b64(unsigned barrier, unsigned bytes) {
  emulator::expect_bytes(barrier, bytes), emulator::arrive_at_barrier(barrier);
}
BUILTIN void cp_async_bulk_shared_cluster_global_mbarrier_complete_tx_bytes(unsigned to, const void* from,
                                                                            unsigned bytes, unsigned barrier) {
  emulator::start_bulk_copy(to, from, bytes, barrier);
}
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
BUILTIN void setmaxnreg_dec_sync_aligned_u32(unsigned count) { emulator::set_registers(count, false); }
BUILTIN void setmaxnreg_inc_sync_aligned_u32(unsigned count) { emulator::set_registers(count, true); }

BUILTIN void wgmma_fence_sync_aligned() { emulator::wgmma_fence(); }
BUILTIN void wgmma_commit_group_sync_aligned() { emulator::commit_wgmma(); }
BUILTIN void wgmma_wait_group_sync_aligned(unsigned pending) { emulator::await_wgmma(pending); }

// The translator reads `wgmma.mma_async` itself, since its opcode holds a size and its registers are written late.
BUILTIN void wgmma_mma_async(Element element, unsigned columns, void* sums, const unsigned* a_registers,
                             unsigned long long a, unsigned long long b, bool keeps_sums, bool is_b_transposed) {
  emulator::start_wgmma(element, columns, sums, a_registers, a, b, keeps_sums, is_b_transposed);
}
#endif

#undef MMA
#undef LDMATRIX

}  // namespace ptx
