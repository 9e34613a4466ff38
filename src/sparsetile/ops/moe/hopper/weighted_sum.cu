// Adds each token's slots in order, times their weights. A thread has 16 bytes of a token's result.
#include "instructions.cuh"

struct Params {
  const uint4* parts;  // in the sorted order
  const int* places;
  const void* weights;
  uint4* out;
  int tokens;
};

constexpr int VALUES = OUTPUT == FP32 ? 4 : 8, UNITS = HIDDEN / VALUES, IN_FLIGHT = TOPK < 8 ? TOPK : 8;

DEV float weight_of(const Params& p, int slot) {
  if (WEIGHTS == FP32) return __ldg((const float*)p.weights + slot);
  return unpack<Half<WEIGHTS == BF16>>(__ldg((const u16*)p.weights + slot)).x;
}

DEV void add(float (&total)[VALUES], uint4 part, float weight) {
  const u32 words[4] = {part.x, part.y, part.z, part.w};
  UNROLL for (int i = 0; i < VALUES; i++) {
    const float2 pair = unpack<Half<OUTPUT == BF16>>(words[i / 2]);
    total[i] = multiply_add(OUTPUT == FP32 ? __uint_as_float(words[i % 4]) : i % 2 ? pair.y : pair.x, weight, total[i]);
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void sparsetile_weighted_sum(const __grid_constant__ Params p) {
  const u64 unit = (u64)blockIdx.x * THREADS + threadIdx.x;
  const int token = unit / UNITS, column = unit % UNITS;
  if (token >= p.tokens) return;
  float total[VALUES] = {};
  NO_UNROLL for (int first = 0; first < TOPK; first += IN_FLIGHT) {
    int rows[IN_FLIGHT];
    float weights[IN_FLIGHT];
    UNROLL for (int k = 0; k < IN_FLIGHT; k++) {
      const int slot = token * TOPK + min(first + k, TOPK - 1);
      rows[k] = first + k < TOPK ? p.places[slot] : -1, weights[k] = weight_of(p, slot);
    }
    wait_for_earlier_kernel();
    uint4 parts[IN_FLIGHT];
    UNROLL for (int k = 0; k < IN_FLIGHT; k++)
      parts[k] = rows[k] < 0 ? uint4{} : __ldcs(p.parts + (i64)rows[k] * UNITS + column);
    UNROLL for (int k = 0; k < IN_FLIGHT; k++) add(total, parts[k], rows[k] < 0 ? 0.f : weights[k]);
  }
  u32 words[4];
  UNROLL for (int i = 0; i < 4; i++)
    words[i] = OUTPUT == FP32 ? __float_as_uint(total[i]) : pack<Half<OUTPUT == BF16>>(total[2 * i % VALUES], total[2 * i % VALUES + 1]);
  p.out[unit] = {words[0], words[1], words[2], words[3]};
}
