// The PTX that these kernels need. Smooth-quant's arithmetic is spelled out because fast math would flush subnormal values
// and approximate divisions.
#pragma once
#include "element.cuh"
#include "pipeline.cuh"
#include "tma.cuh"

// In the order of `FLOAT_CODES`.
enum FloatType { FP16, BF16, FP32 };

// An id that is negative comes out larger than any expert's.
template <bool WIDE> DEV u64 id_at(const void* ids, int slot) {
  return WIDE ? __ldg((const i64*)ids + slot) : __ldg((const int*)ids + slot);
}

DEV float multiply(float a, float b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEV float multiply_add(float a, float b, float c) {
  asm("fma.rn.f32 %0, %0, %1, %2;" : "+f"(a) : "f"(b), "f"(c));
  return a;
}
DEV float divide(float a, float b) {
  asm("div.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
// The larger of `peak` and |value|, or NaN if either is.
DEV float raise_peak(float peak, float value) {
  asm("{.reg .f32 size; abs.f32 size, %1; max.NaN.f32 %0, %0, size;}" : "+f"(peak) : "f"(value));
  return peak;
}

// Rounds to e4m3. Written as one piece, this joins the two pairs without an instruction of its own.
DEV u32 pack_four(float a, float b, float c, float d) {
  u32 four;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high};}"
      : "=r"(four) : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

DEV void load_four(float* to, const float* from, CacheHint hint) {
  asm volatile("ld.global.nc.L2::cache_hint.v4.f32 {%0, %1, %2, %3}, [%4], %5;"
               : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3]) : "l"(from), "l"((u64)hint));
}

// Starts a copy of four bytes, or without `present` writes zeros.
DEV void copy_word_async(u32 to, const void* from, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(present ? 4 : 0) : "memory");
}
