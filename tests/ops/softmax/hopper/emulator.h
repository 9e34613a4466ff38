// Runs a softmax kernel on the CPU, one cluster at a time, with a coroutine for each thread. It stands in for the headers
// that hold PTX, which emulator.py lists. So it checks indexing and arithmetic, not barriers.
#pragma once
#include <math.h>
#include <stdlib.h>
#include <ucontext.h>

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
struct float2 { float x, y; };
struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };

#define DEV inline __attribute__((visibility("hidden")))
#define UNROLL
#define INF INFINITY
#define TEAM_KERNEL static
#define __grid_constant__
#define __uint_as_float(bits) __builtin_bit_cast(float, (u32)(bits))
#define __float_as_uint(value) __builtin_bit_cast(u32, value)
constexpr u32 ALL_LANES = ~0u;
constexpr float LOG2_E = 1.4426950408889634f;

static int min(int a, int b) { return a < b ? a : b; }
static int max(int a, int b) { return a > b ? a : b; }
static u64 __umul64hi(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }

static u32 narrow(float value) {
  if (!BF16) return __builtin_bit_cast(unsigned short, (_Float16)value);
  const u32 bits = __float_as_uint(value);
  return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
static float widen(unsigned short bits) {
  return BF16 ? __uint_as_float((u32)bits << 16) : (float)__builtin_bit_cast(_Float16, bits);
}
template <bool IS_BF16> using Half = void;
template <class T> static u32 pack(float low, float high) { return narrow(low) | narrow(high) << 16; }
template <class T> static float2 unpack(u32 pair) { return {widen(pair), widen(pair >> 16)}; }

constexpr int FIBERS = THREADS * CLUSTER, STACK = 1 << 16;
static struct { u32 x; } threadIdx, blockIdx;
static ucontext_t scheduler, fibers[FIBERS];
static int current, round_number;

// All threads pass the same meeting points, so one round of the scheduler takes each to the next.
static void meet() { swapcontext(fibers + current, &scheduler); }
static int lane_index() { return threadIdx.x % 32; }
static void join_team() {}
static void scheduling_fence(int not_negative) {
  if (not_negative < 0) abort();
}
static void tma_prefetch(const void* from, u32 bytes) {
  if (((u64)from | bytes) % 16) abort();
}

static float __shfl_xor_sync(u32, float value, int step) {
  static float offered[2][FIBERS];
  float* board = offered[round_number % 2];
  board[current] = value;
  meet();
  return board[current ^ step];
}

static const float2* exchange(float2 value, int warp) {
  static float2 values[FIBERS / 32];
  if (lane_index() == 0) values[warp] = value;
  meet();
  return values;
}

template <class Params> static void launch(void (*kernel)(Params), u32 blocks, const Params& params) {
  static auto function = kernel;
  static Params arguments;
  static int finished;
  static char* stacks = (char*)malloc((size_t)FIBERS * STACK);
  arguments = params;
  for (u32 first = 0; first < blocks; first += CLUSTER) {
    for (int i = 0; i < FIBERS; i++) {
      getcontext(fibers + i);
      fibers[i].uc_stack = {stacks + (size_t)i * STACK, 0, STACK};
      fibers[i].uc_link = &scheduler;
      makecontext(fibers + i, [] { function(arguments), finished++; }, 0);
    }
    for (finished = 0; !finished; round_number++) {
      for (current = 0; current < FIBERS; current++) {
        threadIdx.x = current % THREADS, blockIdx.x = first + current / THREADS;
        swapcontext(&scheduler, fibers + current);
      }
    }
    if (finished != FIBERS) abort();
  }
}
