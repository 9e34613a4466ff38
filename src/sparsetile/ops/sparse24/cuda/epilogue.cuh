// From sums to results: scales, bias, c and the activation.
//
// Lane l of warp w holds sum i of a band at row 16 w + l / 4 + 8 (i / 2 % 2) and token 8 (i / 4) + 2 (l % 4) + i % 2.
#pragma once
#include "element.cuh"
#include "problem.cuh"

using Output = Half<OUTPUT == B16>;  // where results have 16 bits

enum Activation { IDENTITY, RELU, GELU, GELU_TANH, SILU };

#if OUTPUT == S32
using Result = int;
#else
using Result = float;
#endif

#if OUTPUT == F16 || OUTPUT == B16
using Stored = unsigned short;
#else
using Stored = Result;
#endif

DEV float times_sigmoid(float x, float gate) { return __fdividef(x, 1.f + __expf(-gate)); }

DEV float activate(float x) {
  if (ACTIVATION == RELU) return x < 0.f ? 0.f : x;  // fmaxf would hide a NaN.
  if (ACTIVATION == GELU) return 0.5f * x * (1.f + erff(0.7071067812f * x));
  if (ACTIVATION == GELU_TANH) return times_sigmoid(x, x * fmaf(0.0713548163f * x, x, 1.5957691216f));
  if (ACTIVATION == SILU) return times_sigmoid(x, x);
  return x;
}

DEV Result load_as(int type, const void* array, i64 index) {
  if (OUTPUT == S32 || type == S32) return ((const int*)array)[index];
  if (type == F32) return ((const float*)array)[index];
  const unsigned short half = ((const unsigned short*)array)[index];
  const float value = to_float(f16{half});
  return type == B16 ? __uint_as_float((u32)half << 16) : value;
}

// Finishes this thread's sums for one band. Reads are clamped into the arrays, so any sum may be finished.
struct Epilogue {
  const Params& p;
  int first_row, first_token;
  Result scale[2], bias[2];

  DEV Epilogue(const Params& p, int band, int token)
      : p(p), first_row(band * BAND_ROWS + threadIdx.x % 128 / 32 * 16 + lane_index() / 4),
        first_token(token + lane_index() % 4 * 2) {
    UNROLL for (int half = 0; half < 2; half++) {
      const int at = min(row(2 * half), p.rows - 1);
      scale[half] = p.weight_scale ? p.alpha * p.weight_scale[at * p.weight_scale_stride] : p.alpha;
      bias[half] = p.bias ? load_as(p.bias_type, p.bias, at * p.bias_stride) : 0;
    }
  }
  DEV int row(int i) const { return first_row + i / 2 % 2 * 8; }
  DEV int token(int i) const { return first_token + i / 4 * 8 + i % 2; }

  DEV Result finish(Sum sum, int i) const {
    const int at_row = min(row(i), p.rows - 1), at_token = min(token(i), p.tokens - 1);
    Result result = sum;
    if (X_SCALE) result *= __ldg(p.x_scale + at_token * p.x_scale_stride);
    result = result * scale[i / 2 % 2] + bias[i / 2 % 2];
    if (ADD_C) result += (Result)p.beta * load_as(C_TYPE, p.c, at_row * p.c_row_stride + at_token * p.c_token_stride);
    if constexpr (OUTPUT == S32) return result;
    else return activate(result);
  }

  // Each thread stores its own results. This takes any type, strides and alignment.
  template <int N> DEV void store(const Sum (&sums)[N]) const {
    UNROLL for (int i = 0; i < N; i++) {
      if (row(i) >= p.rows || token(i) >= p.tokens) continue;
      const i64 at = row(i) * p.out_row_stride + token(i) * p.out_token_stride;
      const Result result = finish(sums[i], i);
      if constexpr (sizeof(Stored) == 2) ((Stored*)p.out)[at] = pack<Output>(result, 0.f);
      else ((Stored*)p.out)[at] = result;
    }
  }
};
