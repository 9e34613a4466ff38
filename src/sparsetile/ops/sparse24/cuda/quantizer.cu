// Quantises each token with a scale of its own. A block reads one token twice, the second time from the cache.
// With WIDENED, the fp8 values are stored as widener.cu would store them.
#include "element.cuh"
#include "types.cuh"
#include "widening.cuh"

struct Params {
  const char* x;
  uint2* q;
  float* scales;
  i64 x_stride;  // in bytes
  int octets;    // of values in a token
};

constexpr float LARGEST = TARGET == S8 ? 127.f : 448.f;

DEV void load_octet(float (&values)[8], const uint4* token, int octet) {
  if (SOURCE == F32) {
    UNROLL for (int half = 0; half < 2; half++) {
      const uint4 four = __ldg(token + 2ll * octet + half);
      const u32 words[4] = {four.x, four.y, four.z, four.w};
      UNROLL for (int i = 0; i < 4; i++) values[4 * half + i] = __uint_as_float(words[i]);
    }
    return;
  }
  const uint4 eight = __ldg(token + octet);
  const u32 words[4] = {eight.x, eight.y, eight.z, eight.w};
  UNROLL for (int i = 0; i < 8; i++) {
    const unsigned short bits = words[i / 2] >> 16 * (i % 2);
    if (SOURCE == B16) values[i] = __uint_as_float((u32)bits << 16);
    else values[i] = to_float(f16{bits});
  }
}

// Two bytes, each rounded to the nearest even and saturated.
DEV u32 round_pair(float low, float high) {
#if TARGET == S8
  const auto byte = [](float value) { return min(max(__float2int_rn(value), -127), 127) & 0xff; };
  return byte(low) | byte(high) << 8;
#else
  return pack<e4m3>(low, high);
#endif
}

extern "C" __global__ __launch_bounds__(THREADS) void sparsetile_quantize_rows(const __grid_constant__ Params p) {
  __shared__ u32 peaks[THREADS / 32];
  const uint4* token = (const uint4*)(p.x + blockIdx.x * p.x_stride);
  float values[8];
  u32 peak = 0;  // Magnitudes are compared as integers, where a NaN is the largest and so reaches the scale.
  _Pragma("unroll 4") for (int octet = threadIdx.x; octet < p.octets; octet += THREADS) {
    load_octet(values, token, octet);
    UNROLL for (int i = 0; i < 8; i++) peak = max(peak, __float_as_uint(values[i]) & 0x7fffffff);
  }
  peak = __reduce_max_sync(ALL_LANES, peak);
  if (lane_index() == 0) peaks[threadIdx.x / 32] = peak;
  __syncthreads();
  UNROLL for (int warp = 0; warp < THREADS / 32; warp++) peak = max(peak, peaks[warp]);

  const float scale = __fdiv_rn(__uint_as_float(peak), LARGEST), factor = scale == 0.f ? 1.f : __frcp_rn(scale);
  if (threadIdx.x == 0) p.scales[blockIdx.x] = scale;
  _Pragma("unroll 4") for (int octet = threadIdx.x; octet < p.octets; octet += THREADS) {
    load_octet(values, token, octet);
    u32 pairs[4];
    UNROLL for (int i = 0; i < 4; i++) {
      float rounded[2];
      UNROLL for (int j = 0; j < 2; j++) {  // One step of refinement makes the product with the reciprocal a quotient.
        const float value = values[2 * i + j], rough = value * factor;
        rounded[j] = scale == 0.f ? 0.f : fmaf(fmaf(-rough, scale, value), factor, rough);
      }
      pairs[i] = round_pair(rounded[0], rounded[1]);
    }
    const i64 at = (i64)blockIdx.x * p.octets + octet;
    const uint2 eight = {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
    if constexpr (WIDENED) store_widened(p.q, at, eight);
    else p.q[at] = eight;
  }
}
