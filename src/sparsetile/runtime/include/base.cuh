// Types and small helpers for every kernel. NVRTC compiles these without any system header.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define DEV __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define INF __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fffffff)

constexpr u32 ALL_LANES = ~0u;
constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

template <bool FIRST, class A, class B> struct Choice { using Type = A; };
template <class A, class B> struct Choice<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using Conditional = typename Choice<FIRST, A, B>::Type;

template <bool FIRST, class A, class B> DEV Conditional<FIRST, A, B>& pick(A& a, B& b) {
  if constexpr (FIRST) return a;
  else return b;
}

DEV u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }
DEV int lane_index() { return threadIdx.x % 32; }
DEV int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Tells the compiler that a value is the same in all lanes, so that what depends on it can use uniform registers.
DEV int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// Hides how a value came about. The compiler then keeps it, and reaches its neighbours by constant offsets.
template <class T> DEV T opaque(T value) {
  if constexpr (sizeof(T) == 8) asm volatile("" : "+l"(value));
  else asm volatile("" : "+r"(value));
  return value;
}

// A branch that is never taken, but that ptxas cannot see through, so it moves no arithmetic from one side to the other.
DEV void scheduling_fence(int not_negative) {
  if (not_negative < 0) __trap();
}

DEV void prefetch_to_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
DEV void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Waits for all of this thread's cp.async copies.
DEV void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// True in one lane of a converged warp, and always the same one.
DEV bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// A quad, four neighbouring lanes, holds one row of a tensor-core accumulator.
DEV float quad_sum(float x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}
DEV float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}
