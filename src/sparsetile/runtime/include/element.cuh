// The kernel's 16-bit type, bf16 if the macro BF16 is 1 and else fp16, held in pairs.
#pragma once
#include "base.cuh"

#if BF16
#define ELEMENT "bf16"
#else
#define ELEMENT "f16"
#endif

DEV u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Negative values become zero.
DEV u32 pack_positive(float low, float high) {
  u32 pair;
  asm("cvt.rn.relu." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEV float2 unpack(u32 pair) {
  if (BF16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  float2 values;
  asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(values.x), "=f"(values.y) : "r"(pair));
  return values;
}

// `sum` plus the dot product of two pairs.
DEV float dot_pairs(u32 a, u32 b, float sum) {
  const float2 x = unpack(a), y = unpack(b);
  return fmaf(x.y, y.y, fmaf(x.x, y.x, sum));
}
