// One row, spread over a cluster: each block has a slice of the columns, and one warp of each holds its slice in registers.
#pragma once
#include "cluster.cuh"
#include "rounding.cuh"
#include "tile.cuh"

// A thread holds RUNS words of the output, each of 4 neighbouring columns.
constexpr int SLICE = 128 * RUNS, BLOCKS = (HIDDEN - 1) / SLICE + 1, LAST_SLICE = HIDDEN - (BLOCKS - 1) * SLICE;
constexpr int WARPS = THREADS / 32;

#if HIDDEN > 128 * RUNS
#define CLUSTERED __cluster_dims__(BLOCKS, 1, 1)
#else
#define CLUSTERED
#endif

using Slice = float[RUNS][4];

DEV int own_rank() { return blockIdx.x % BLOCKS; }
DEV int own_columns() { return own_rank() == BLOCKS - 1 ? LAST_SLICE : SLICE; }
DEV int column_of(int run) { return 128 * run + 4 * lane_index(); }
DEV bool exists(int run, int i = 0) { return 128 * (run + 1) <= LAST_SLICE || column_of(run) + i < own_columns(); }

DEV const u8* slice_of(const Params& p, int token) { return p.x + token * p.x_stride + own_rank() * SLICE * VALUE_BYTES; }

// How the warps that share a row tell one another their peaks. Rows take turns between two boxes. A warp cannot be two rows
// ahead, since each row needs every warp's peak. No block leaves before it has had all its deliveries.
struct Mailbox {
  struct alignas(64) Box {
    u32 peaks[8];
    u64 full;
  };
  struct alignas(2 * sizeof(Box)) Boxes { Box at[2]; };
  static constexpr u32 FULL = sizeof(Box::peaks);

  u32 own, remote, remote_full, rows = 0;  // Each of the first BLOCKS lanes writes to one block.

  // The cluster must meet before the first row.
  DEV explicit Mailbox(Boxes& boxes) {
    if (BLOCKS == 1) return;
    const u32 there = address_in(min(lane_index(), BLOCKS - 1), &boxes);
    own = opaque(shared_address(&boxes)), remote = opaque(there + 4 * own_rank()), remote_full = opaque(there + FULL);
    if (elect_one()) barrier_init(own + FULL, 1), barrier_init(own + sizeof(Box) + FULL, 1);
    fence_barrier_init();
  }

  // The next row's peak over all slices, from this thread's.
  DEV Peak share(u32 peak) {
    peak = __reduce_max_sync(ALL_LANES, peak);
    if (BLOCKS == 1) return {peak};
    send_if(lane_index() < BLOCKS, remote, peak, remote_full);
    if (elect_one()) barrier_expect(own + FULL, 4 * BLOCKS);
    barrier_wait(own + FULL, rows++ / 2 % 2);
    const uint4 low = load_shared_chunk(own), high = BLOCKS > 4 ? load_shared_chunk(own + 16) : low;
    const u32 peaks[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    peak = peaks[0];
    UNROLL for (int rank = 1; rank < BLOCKS; rank++) peak = max(peak, peaks[rank]);
    own ^= sizeof(Box), remote ^= sizeof(Box), remote_full ^= sizeof(Box);
    return {peak};
  }
};

// Each aligned word takes its low bytes from the lane before. Up to three bytes at either end are in no whole word.
DEV void write_ragged(u8* to, const u32 (&words)[RUNS]) {
  const int lane = lane_index(), shift = (u64)to % 4, head = -shift & 3, tail = (own_columns() + shift) / 4 * 4 - shift;
  u32* aligned = (u32*)(to - shift) + lane;
  UNROLL for (int run = 0; run < RUNS; run++) {
    const u32 before = __shfl_sync(ALL_LANES, lane == 31 ? words[max(run - 1, 0)] : words[run], lane + 31);
    const bool inner = run > 0 && 128 * (run + 1) <= LAST_SLICE;
    if (inner || (column_of(run) >= shift && column_of(run) - shift < tail))
      store(aligned + 32 * run, __funnelshift_l(before, words[run], 8 * shift));
  }
  const u32 last_word = own_rank() < BLOCKS - 1 ? words[RUNS - 1]
                        : lane == 31            ? words[(LAST_SLICE - 3) / 128]
                                                : words[(LAST_SLICE - 1) / 128];
  const int column = lane < head ? lane : max(tail, head) + lane - head;
  const u32 first = __shfl_sync(ALL_LANES, words[0], 0), last = __shfl_sync(ALL_LANES, last_word, column / 4);
  if (column < own_columns()) to[column] = (lane < head ? first : last) >> 8 * (column % 4);
}

// Where this thread's part of row 0 of q begins, or the warp's if rows are ragged.
DEV u8* own_output(const Params& p) { return opaque(p.q + own_rank() * SLICE + (ALIGNED ? column_of(0) : 0)); }

DEV void write_zeros(u8* to) {
  if (ALIGNED) NO_UNROLL for (int run = 0; column_of(run) < own_columns(); run++) store((u32*)to + 32 * run, 0u);
  else NO_UNROLL for (int column = lane_index(); column < own_columns(); column += 32) to[column] = 0;
}

DEV void write_row(u8* to, const Slice& y, Peak peak) {
  if (peak.gives_zeros()) return write_zeros(to);
  const float inverse = peak.inverse();
  u32 words[RUNS];
  UNROLL for (int run = 0; run < RUNS; run++) words[run] = quantize_four(y[run], inverse);
  if (!ALIGNED) write_ragged(to, words);
  UNROLL for (int run = 0; run < RUNS; run++)
    if (ALIGNED && exists(run)) store((u32*)to + 32 * run, words[run]);
}
