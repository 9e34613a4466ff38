// The order in which the layer keeps its rows. Each expert's slots lie together, in no particular order, and are padded
// to whole groups. Padding may hold anything, and reaches no result.
#pragma once
#include "base.cuh"

constexpr int GROUP = 16;  // rows, which is what a warp of the GEMM stores

struct alignas(8) Group { int expert, rows; };

DEV int padded(int rows) { return (rows + GROUP - 1) & -GROUP; }

// The sum over this lane and those before it.
DEV int running_sum(int value) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}
