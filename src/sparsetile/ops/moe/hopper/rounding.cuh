// What the smooth-quant kernels are given, and how they turn values into bytes.
#pragma once
#include "instructions.cuh"

struct Params {
  const u8* x;
  const float* smooth;
  const void* ids;    // by_group.cu has the groups of sorted.cuh here
  const int* places;  // If SORTED, each slot's row of q. Slots with invalid ids then have none.
  u8* q;
  float* scales;
  i64 x_stride, q_stride;  // in bytes
  int tokens, experts;
  int chunk;  // of by_expert.cu: slots, at most MAX_CHUNK
};

constexpr int VALUE_BYTES = INPUT == FP32 ? 4 : 2;
constexpr float LARGEST = FP8 ? 448 : 127;

DEV u64 id_of(const Params& p, int slot) { return id_at<WIDE_IDS>(p.ids, slot); }

DEV float from_16_bits(u32 pair, int half) {
  return INPUT == FP16 ? to_float(f16{u16(half ? pair >> 16 : pair)}) : __uint_as_float(half ? pair & 0xffff0000 : pair << 16);
}

// A row's largest magnitude. As integers these bits order like the floats, with NaN on top.
struct Peak {
  u32 bits;

  DEV bool tiny() const { return bits < __float_as_uint(LARGEST * 0x1p-126f); }  // The scale would be subnormal.
  DEV bool gives_zeros() const { return tiny() || bits >= 0x7f800000; }
  DEV float scale() const { return tiny() ? 0 : divide(__uint_as_float(bits), LARGEST); }

  // LARGEST over the peak, rounded to the nearest. Without its exponent the peak needs none of a division's special cases.
  DEV float inverse() const {
    const float peak = __uint_as_float(bits & 0x7fffff | 0x3f800000), rough = __fdividef(1.f, peak);
    const float reciprocal = fmaf(fmaf(-peak, rough, 1.f), rough, rough), quotient = multiply(LARGEST, reciprocal);
    const float rounded = fmaf(fmaf(-peak, quotient, LARGEST), reciprocal, quotient);
    return __uint_as_float(__float_as_uint(rounded) + 0x3f800000 - (bits & 0x7f800000));
  }
};

// The bits of the largest of a thread's magnitudes.
template <int M, int N> DEV u32 peak_of(const float (&y)[M][N]) {
  float peaks[2] = {};  // Two chains halve the latency.
  UNROLL for (int i = 0; i < M * N; i++) peaks[i % 2] = raise_peak(peaks[i % 2], y[i / N][i % N]);
  return max(__float_as_uint(peaks[0]), __float_as_uint(peaks[1]));
}

// Adding 2^23 + 256 rounds to an integer, ties to even, and leaves its two's complement in the low byte and zero in the third.
// A conversion instruction would run at an eighth of the rate.
DEV u32 to_int8(float y, float inverse) { return __float_as_uint(multiply_add(y, inverse, 0x1p23f + 256)); }

DEV u32 quantize_four(const float* y, float inverse) {
  if (FP8) return pack_four(multiply(y[0], inverse), multiply(y[1], inverse), multiply(y[2], inverse), multiply(y[3], inverse));
  const u32 words[] = {to_int8(y[0], inverse), to_int8(y[1], inverse), to_int8(y[2], inverse), to_int8(y[3], inverse)};
  // Multiplications join the pairs, because the unit that permutes bytes is busy with the maxima.
  return __byte_perm(words[0] + words[1] * 65536, words[2] + words[3] * 65536, 0x6420);
}

template <class T> DEV void store(T* to, T value) {
  if (STREAMING) __stcs(to, value);
  else *to = value;
}
