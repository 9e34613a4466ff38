// One row, spread over a block's registers: how it is read, rounded and written.
//
// A thread holds RUNS runs of RUN neighbouring columns. Aligned rows move in runs of 8. Other rows move value by value
// through shared memory, where each lies at the same offset from a 16-byte boundary as it does in global memory.
#pragma once
#include "instructions.cuh"

using u8 = unsigned char;
using u16 = unsigned short;

enum Input { FP16, BF16, FP32 };
constexpr int VALUE_BYTES = INPUT == FP32 ? 4 : 2;
constexpr int RUN = ALIGNED ? 8 : 1, RUNS = (HIDDEN + RUN * THREADS - 1) / (RUN * THREADS);
constexpr float LARGEST = FP8 ? 448 : 127;

struct Row { float at[RUNS][RUN]; };

template <class T> struct alignas(sizeof(T) * RUN < 16 ? sizeof(T) * RUN : 16) Run { T at[RUN]; };

DEV int column_of(int run) { return (run * THREADS + threadIdx.x) * RUN; }
// Only the last run can pass the row's end.
DEV bool exists(int run) { return (run + 1) * THREADS * RUN <= HIDDEN || column_of(run) < HIDDEN; }

template <class T> DEV void store(T* to, T value) {
  if (STREAMING) __stcs(to, value);
  else *to = value;
}

DEV Run<float> read_floats(const void* row, int run) {
  return *(const Run<float>*)((const float*)row + column_of(run));
}

DEV Run<float> read_input(const u8* row, int run) {
  if (INPUT == FP32) return read_floats(row, run);
  const u8* from = row + 2 * column_of(run);
  Run<float> values;
  if constexpr (ALIGNED) {
    const uint4 loaded = *(const uint4*)from;
    const u32 pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
    UNROLL for (int i = 0; i < RUN; i++) {
      const u32 pair = pairs[i / 2];
      values.at[i] = INPUT == FP16 ? from_half(i % 2 ? pair >> 16 : pair)
                                   : __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
    }
  } else {
    const u16 bits = *(const u16*)from;
    values.at[0] = INPUT == FP16 ? from_half(bits) : __uint_as_float((u32)bits << 16);
  }
  return values;
}

DEV Row read_smooth(const float* row) {
  Row smooth = {};
  UNROLL for (int run = 0; run < RUNS; run++) {
    if (!exists(run)) continue;
    const Run<float> values = read_floats(row, run);
    UNROLL for (int i = 0; i < RUN; i++) smooth.at[run][i] = values.at[i];
  }
  return smooth;
}

DEV Row smoothed(const u8* row, const Row& smooth) {
  Row y;
  UNROLL for (int run = 0; run < RUNS; run++) {
    const Run<float> x = exists(run) ? read_input(row, run) : Run<float>{};
    UNROLL for (int i = 0; i < RUN; i++) y.at[run][i] = multiply(x.at[i], smooth.at[run][i]);
  }
  return y;
}

// The bits of this thread's largest magnitude. As integers they order like the floats, with NaN on top.
DEV u32 peak_of(const Row& y) {
  float peaks[2] = {};  // Two chains halve the latency.
  UNROLL for (int i = 0; i < RUNS * RUN; i++) peaks[i % 2] = raise_peak(peaks[i % 2], y.at[i / RUN][i % RUN]);
  return max(__float_as_uint(peaks[0]), __float_as_uint(peaks[1]));
}

// Adding 1.5 x 2^23 rounds to an integer, ties to even, and leaves its two's complement in the low byte. A conversion
// instruction would run at an eighth of the rate.
DEV u32 to_int8(float y, float inverse) { return __float_as_uint(multiply_add(y, inverse, 12582912.0f)); }

// Two quantised values, in the low bytes.
DEV u32 quantize_pair(float low, float high, float inverse) {
  if (FP8) return to_fp8_pair(multiply(low, inverse), multiply(high, inverse));
  return __byte_perm(to_int8(low, inverse), to_int8(high, inverse), 0x40);
}

DEV u32 quantize_four(const float* y, float inverse) {
  return __byte_perm(quantize_pair(y[0], y[1], inverse), quantize_pair(y[2], y[3], inverse), 0x5410);
}

DEV void write_aligned(u8* to, const Row& y, float inverse) {
  UNROLL for (int run = 0; run < RUNS; run++) {
    const uint2 bytes = {quantize_four(y.at[run], inverse), quantize_four(y.at[run] + 4, inverse)};
    if (exists(run)) store((uint2*)(to + column_of(run)), bytes);
  }
}

// The whole block calls this, and passes a barrier before it calls again.
DEV void write_ragged(u8* to, const Row& y, float inverse, u8* staging) {
  const int offset = (u64)to % 16;
  u8* row = staging + offset;
  UNROLL for (int run = 0; run < RUNS; run += 2) {
    const int next = min(run + 1, RUNS - 1);
    const u32 pair = FP8 ? quantize_pair(y.at[run][0], y.at[next][0], inverse) : 0;
    if (exists(run)) row[column_of(run)] = FP8 ? pair : to_int8(y.at[run][0], inverse);
    if (next > run && exists(next)) row[column_of(next)] = FP8 ? pair >> 8 : to_int8(y.at[next][0], inverse);
  }
  __syncthreads();  // The row is complete.
  const int head = min(-offset & 15, HIDDEN), tail = head + (HIDDEN - head) / 16 * 16;
  UNROLL for (int first = 0; first < HIDDEN; first += 16 * THREADS) {
    const int column = head + first + 16 * threadIdx.x;
    if (column < tail) store((uint4*)(to + column), *(const uint4*)(row + column));
  }
  const int edge = threadIdx.x < 16 ? threadIdx.x : tail + threadIdx.x - 16;
  if (edge < (threadIdx.x < 16 ? head : HIDDEN)) to[edge] = row[edge];
}

DEV void write_zeros(u8* to) {
  NO_UNROLL for (int column = column_of(0); column < HIDDEN; column += THREADS * RUN) {
    if (ALIGNED) store((uint2*)(to + column), uint2{0, 0});
    else to[column] = 0;
  }
}
