// The PTX that these kernels need. Smooth-quant's arithmetic is spelled out because fast math would flush subnormal values
// and approximate divisions.
#pragma once
#include "element.cuh"
#include "pipeline.cuh"
#include "tma.cuh"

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

// Starts a copy of BYTES, or without `present` writes zeros.
template <int BYTES> DEV void copy_async(u32 to, const void* from, bool present) {
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(present ? 4 : 0) : "memory");
}
// One of the barrier's arrivals, once all the copies that this thread has started are done.
DEV void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
DEV void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEV void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }
