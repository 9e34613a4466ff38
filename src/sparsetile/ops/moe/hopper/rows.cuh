// One row, spread over a block's registers: how it is read, rounded and written.
//
// A thread holds RUNS runs of RUN neighbouring columns. Aligned rows move in runs of 8. Other rows move value by value
// through shared memory, where each lies at the same offset from a 16-byte boundary as it does in global memory.
#pragma once
#include "rounding.cuh"

constexpr int WARPS = THREADS / 32, RUN = ALIGNED ? 8 : 1, RUNS = (HIDDEN + RUN * THREADS - 1) / (RUN * THREADS);

struct Row { float at[RUNS][RUN]; };

template <class T> struct alignas(sizeof(T) * RUN < 16 ? sizeof(T) * RUN : 16) Run { T at[RUN]; };

DEV int column_of(int run) { return (run * THREADS + threadIdx.x) * RUN; }
// Only the last run can pass the row's end.
DEV bool exists(int run) { return (run + 1) * THREADS * RUN <= HIDDEN || column_of(run) < HIDDEN; }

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
    UNROLL for (int i = 0; i < RUN; i++) values.at[i] = from_16_bits(pairs[i / 2], i % 2);
  } else {
    values.at[0] = from_16_bits(*(const u16*)from, 0);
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

DEV void write_aligned(u8* to, const Row& y, float inverse) {
  uint2* own = (uint2*)to + threadIdx.x;
  UNROLL for (int run = 0; run < RUNS; run++) {
    const uint2 bytes = {quantize_four(y.at[run], inverse), quantize_four(y.at[run] + 4, inverse)};
    if (exists(run)) store(own + run * THREADS, bytes);
  }
}

// The whole block calls this, and passes a barrier before it calls again.
DEV void write_ragged(u8* to, const Row& y, float inverse, u8* staging) {
  const int offset = (u64)to % 16;
  u8* row = staging + offset;
  UNROLL for (int run = 0; run < RUNS; run += 2) {
    const int next = min(run + 1, RUNS - 1);
    const u32 pair = FP8 ? pack<e4m3>(multiply(y.at[run][0], inverse), multiply(y.at[next][0], inverse)) : 0;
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

DEV u32 block_peak(u32 own, u32* peaks) {
  const u32 peak = __reduce_max_sync(ALL_LANES, own);
  if (WARPS == 1) return __syncwarp(), peak;
  if (lane_index() == 0) peaks[threadIdx.x / 32] = peak;
  __syncthreads();  // Every warp has read its part of the row, and has written its peak.
  return __reduce_max_sync(ALL_LANES, peaks[min(lane_index(), WARPS - 1)]);
}

DEV void write_row(u8* to, const Row& y, Peak peak, u8* staging) {
  if (peak.gives_zeros()) write_zeros(to);
  else if constexpr (ALIGNED) write_aligned(to, y, peak.inverse());
  else write_ragged(to, y, peak.inverse(), staging);
}
