#include <metal_stdlib>
using namespace metal;

// wgpu compiles with fast math, and only the source can turn that off.
#if __METAL_VERSION__ >= 320
#pragma METAL fp math_mode(safe)
#endif
#pragma METAL fp contract(off)

// The intrinsics of `intrinsics/mod.rs`. A call always passes three words, so floats travel as their bits.

inline uint dot_bytes(uint a, uint b, uint sum) {
  const int4 terms = int4(as_type<char4>(a)) * int4(as_type<char4>(b));
  return sum + uint(terms.x + terms.y + terms.z + terms.w);
}

inline uint unpack_half(uint word, uint which, uint) {
  return as_type<uint>(float(as_type<half>(ushort(word >> 16 * which))));
}

// These two divide as the kernels from WGSL do, whose bits they must match.
inline uint divide_floats(uint a, uint b, uint) {
  return as_type<uint>(fast::divide(as_type<float>(a), as_type<float>(b)));
}

inline uint reciprocal(uint bits, uint, uint) {
  return as_type<uint>(fast::divide(1.0f, as_type<float>(bits)));
}

inline uint nearest_half(uint bits) {
  return as_type<ushort>(half(clamp(as_type<float>(bits), -65504.0f, 65504.0f)));
}

inline uint pack_halves(uint low, uint high, uint) {
  return nearest_half(low) | nearest_half(high) << 16;
}
