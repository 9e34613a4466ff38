// The activations of the GEMMs' epilogues.
#pragma once
#include "base.cuh"

// In the order of `ACTIVATION_CODES` in numerics.py.
enum Activation { IDENTITY, RELU, GELU, GELU_TANH, SILU };

DEV float times_sigmoid(float x, float gate) { return __fdividef(x, 1.f + __expf(-gate)); }

template <int KIND> DEV float activate(float x) {
  if (KIND == RELU) return x < 0.f ? 0.f : x;  // fmaxf would hide a NaN.
  if (KIND == GELU) return 0.5f * x * (1.f + erff(0.7071067812f * x));
  if (KIND == GELU_TANH) return times_sigmoid(x, x * fmaf(0.0713548163f * x, x, 1.5957691216f));
  if (KIND == SILU) return times_sigmoid(x, x);
  return x;
}
