// The element types of tensors, and conversions between them and fp32. Registers hold elements packed, the first lowest.
#pragma once
#include "base.cuh"

struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct e4m3 { u8 bits; };
using s8 = signed char;

// The 16-bit type that a kernel's macro selects.
template <bool IS_BF16> using Half = Conditional<IS_BF16, bf16, f16>;

// Rounds two values to the nearest even. An e4m3 pair fills the low 16 bits, and saturates.
template <class T> DEV u32 pack(float low, float high) {
  if constexpr (SAME<T, e4m3>) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
  } else {
    static_assert(sizeof(T) == 2, "pack rounds to f16, bf16 or e4m3");
    u32 pair;
    if constexpr (SAME<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
}

// Like `pack`, but negative values become zero. NaN stays NaN.
template <class T> DEV u32 pack_relu(float low, float high) {
  static_assert(sizeof(T) == 2, "pack_relu rounds to f16 or bf16");
  u32 pair;
  if constexpr (SAME<T, bf16>) asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEV float to_float(f16 element) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(element.bits));
  return value;
}

template <class T> DEV float2 unpack(u32 pair) {
  static_assert(sizeof(T) == 2, "unpack widens f16 or bf16");
  if (SAME<T, bf16>) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  float2 values;
  asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(values.x), "=f"(values.y) : "r"(pair));
  return values;
}

// Four e4m3 values, or eight, exactly.
DEV uint2 widen_to_f16(u32 four) {
  uint2 pairs;
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b;}"
      : "=r"(pairs.x), "=r"(pairs.y) : "r"(four));
  return pairs;
}
DEV uint4 widen_to_f16(u32 low, u32 high) {
  const uint2 first = widen_to_f16(low), second = widen_to_f16(high);
  return {first.x, first.y, second.x, second.y};
}

// Returns `sum` plus the dot product of two pairs.
template <class T> DEV float dot_pairs(u32 a, u32 b, float sum) {
  const float2 x = unpack<T>(a), y = unpack<T>(b);
  return fmaf(x.y, y.y, fmaf(x.x, y.x, sum));
}
