// What the kernels that build a mask share. They run on any architecture, and so include nothing else.
#pragma once

using i64 = long long;
using u64 = unsigned long long;
using u8 = unsigned char;

constexpr int THREADS = 256;
constexpr unsigned ALL_LANES = ~0u;
constexpr u8 BAD_ROW = 2;

// An entry of an array of int32, or of int64 if it is `wide`.
__device__ inline i64 integer(const void* array, int wide, i64 at) {
  return wide ? static_cast<const i64*>(array)[at] : static_cast<const int*>(array)[at];
}

// In the kernels where each warp builds one row.
__device__ inline i64 warp_row() { return (i64)blockIdx.x * (THREADS / 32) + threadIdx.x / 32; }

// The whole warp calls this. It is ordered with the warp's other stores to the row.
__device__ inline void fill_row(u8* row, int cols, u8 value) {
  __syncwarp();
  for (int col = threadIdx.x % 32; col < cols; col += 32) row[col] = value;
  __syncwarp();
}
