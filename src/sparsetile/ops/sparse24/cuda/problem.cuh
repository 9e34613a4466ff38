// One GEMM, acc[row, token] = weight[row, :] . x[token, :], and the packed weight of layout.py.
#pragma once
#include "scheduler.cuh"
#include "tma.cuh"
#include "types.cuh"

#define EIGHT_BIT (INPUT == S8 || INPUT == E4M3)

#if INPUT == S8
using Acc = int;
#define ACC(value) "+r"(value)
#else
using Acc = float;
#define ACC(value) "+f"(value)
#endif

struct Params {
  TensorMap x_map;    // Hopper reads x through this, and other GPUs through `x`.
  TensorMap out_map;  // only for held.cuh
  const char* x;
  const char* packed;
  const float *x_scale, *weight_scale;
  const void *bias, *c;
  void* out;
  i64 x_stride;  // in bytes, from a token to the next or with X_MN_MAJOR from a column; the others are in elements
  i64 x_scale_stride, weight_scale_stride, bias_stride;
  i64 c_row_stride, c_token_stride, out_row_stride, out_token_stride;
  int rows, tokens, columns, steps, x_chunks;  // A token is x_chunks times 16 bytes.
  int bias_type;
  float alpha, beta;
};

constexpr int BAND_ROWS = 64, STEP_BYTES = 128, VALUE_BYTES = 4096;
constexpr int FRAGMENT_BYTES = VALUE_BYTES + (EIGHT_BIT ? 1024 : 512);

// A band past the last one reads the last one. Its results are never stored.
DEV const char* first_fragment(const Params& p, int band) {
  return p.packed + (i64)min(band, (p.rows - 1) / BAND_ROWS) * p.steps * FRAGMENT_BYTES;
}

// One thread's operands for the two instructions of a step. 16-bit instructions share a register of positions.
struct Fragment {
  uint4 values[2];
  u32 positions[2];

  DEV explicit Fragment(const char* fragment) {
    const int thread = threadIdx.x % 128;
    UNROLL for (int i = 0; i < 2; i++) {
      values[i] = ((const uint4*)fragment)[128 * i + thread];
      positions[i] = ((const u32*)(fragment + VALUE_BYTES))[(EIGHT_BIT ? 128 * i : 0) + thread];
    }
  }
};
constexpr int SECOND_SELECTOR = EIGHT_BIT ? 0 : 1;

template <int N> DEV void clear(Acc (&acc)[N]) {
  UNROLL for (int i = 0; i < N; i++) acc[i] = 0;
}
