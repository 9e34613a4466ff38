// MoE smooth-quant for as few experts as let the whole of `smooth` stay in a cluster's shared memory.
//
// Each block keeps one slice of the columns, and each of its warps takes that slice of a token through all the token's
// experts. So L2 sees x and q once. The warps that share a token, one in each block, tell one another their peaks.
#include "cluster.cuh"
#include "rounding.cuh"

// A thread holds RUNS words of the output, each of 4 neighbouring columns.
constexpr int SLICE = 128 * RUNS, BLOCKS = (HIDDEN - 1) / SLICE + 1, LAST_SLICE = HIDDEN - (BLOCKS - 1) * SLICE;
constexpr int WARPS = THREADS / 32;

// Rows take turns between the two halves. A warp cannot be two rows ahead, since each row needs every warp's peak.
struct Mailbox {
  u64 full[2];
  u32 peaks[2][BLOCKS];
};

extern __shared__ __align__(16) float table[];  // (experts, SLICE), with zeros past the last column

DEV int own_rank() { return blockIdx.x % BLOCKS; }
DEV int own_columns() { return own_rank() == BLOCKS - 1 ? LAST_SLICE : SLICE; }
DEV int column_of(int run) { return 128 * run + 4 * lane_index(); }
DEV bool exists(int run, int i = 0) { return 128 * (run + 1) <= LAST_SLICE || column_of(run) + i < own_columns(); }

DEV void load_table(const Params& p) {
  constexpr int FLOATS = ALIGNED ? 4 : 1;
  for (u32 at = FLOATS * threadIdx.x; at < p.experts * SLICE; at += FLOATS * THREADS) {
    const bool present = at % SLICE < own_columns();
    const float* from = p.smooth + at / SLICE * HIDDEN + own_rank() * SLICE + (present ? at % SLICE : 0);
    copy_async<4 * FLOATS>(shared_address(table + at), from, present);
  }
  await_copies();
}

DEV const u8* slice_of(const Params& p, int token) { return p.x + token * p.x_stride + own_rank() * SLICE * VALUE_BYTES; }

DEV void prefetch_token(const Params& p, int token) {
  const int first = 128 * lane_index();
  if (token < p.tokens && first < own_columns() * VALUE_BYTES) prefetch(slice_of(p, token) + first);
}

// The first COUNT runs of a 16-bit slice that starts anywhere, with as many of its values as possible read in pairs.
template <int COUNT> DEV void read_pairs(float (&x)[RUNS][4], const u8* slice) {
  u32 words[RUNS][3];
  const bool odd = (u64)slice % 4;
  UNROLL for (int run = 0; run < COUNT; run++) {
    const u16* from = (const u16*)slice + column_of(run);
    if (odd) words[run][0] = __ldg(from), words[run][1] = __ldg((const u32*)(from + 1)), words[run][2] = __ldg(from + 3);
    else words[run][0] = __ldg((const u32*)from), words[run][1] = __ldg((const u32*)(from + 2));
  }
  UNROLL for (int run = 0; run < COUNT; run++)
    UNROLL for (int i = 0; i < 4; i++)
      x[run][i] = odd ? from_16_bits(words[run][(i + 1) / 2], i == 2) : from_16_bits(words[run][i / 2], i % 2);
}

DEV void read_token(float (&x)[RUNS][4], const u8* slice) {
  constexpr int PAIRED = ALIGNED || INPUT == FP32 ? 0 : LAST_SLICE / 128;  // runs that are whole in every block
  read_pairs<PAIRED>(x, slice);
  UNROLL for (int run = PAIRED; run < RUNS; run++) {
    const u8* from = slice + column_of(run) * VALUE_BYTES;
    if constexpr (!ALIGNED) {
      UNROLL for (int i = 0; i < 4; i++) {
        if (INPUT == FP32) x[run][i] = exists(run, i) ? __ldg((const float*)from + i) : 0.f;
        else x[run][i] = from_16_bits(exists(run, i) ? __ldg((const u16*)from + i) : 0, 0);
      }
    } else if constexpr (INPUT == FP32) {
      const float4 four = exists(run) ? __ldg((const float4*)from) : float4{};
      x[run][0] = four.x, x[run][1] = four.y, x[run][2] = four.z, x[run][3] = four.w;
    } else {
      const uint2 pairs = exists(run) ? __ldg((const uint2*)from) : uint2{};
      UNROLL for (int i = 0; i < 4; i++) x[run][i] = from_16_bits(i < 2 ? pairs.x : pairs.y, i % 2);
    }
  }
}

// The peak of the warp's `turn`-th row, over all slices.
DEV Peak row_peak(u32 own, Mailbox& mailbox, u32 turn) {
  const u32 peak = __reduce_max_sync(ALL_LANES, own), half = turn % 2, full = shared_address(mailbox.full + half);
  if constexpr (BLOCKS == 1) return {peak};
  if (lane_index() == 0) barrier_expect(full, sizeof mailbox.peaks[0]);
  if (lane_index() < BLOCKS) send(lane_index(), mailbox.peaks[half] + own_rank(), peak, mailbox.full + half);
  __syncwarp();
  barrier_wait(full, turn / 2 % 2);
  return {__reduce_max_sync(ALL_LANES, mailbox.peaks[half][min(lane_index(), BLOCKS - 1)])};
}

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

DEV void write_row(const Params& p, int row, const u32 (&words)[RUNS], Peak peak) {
  u8* to = p.q + row * p.q_stride + own_rank() * SLICE;
  if constexpr (ALIGNED) {
    UNROLL for (int run = 0; run < RUNS; run++)
      if (exists(run)) store((u32*)(to + column_of(run)), words[run]);
  } else {
    write_ragged(to, words);
  }
  if (own_rank() == 0 && lane_index() == 0) p.scales[row] = peak.scale();
  __syncwarp();
}

DEV void quantize_token(const Params& p, int token, Mailbox& mailbox, u32& turn) {
  const u32 experts = min(id_of(p, token * p.topk + min(lane_index(), p.topk - 1)), (u64)p.experts);
  float x[RUNS][4];
  read_token(x, slice_of(p, token));
  NO_UNROLL for (int k = 0; k < p.topk; k++) {
    const u32 expert = __shfl_sync(ALL_LANES, experts, k);
    Peak peak{0};
    u32 words[RUNS] = {};
    if (expert < p.experts) {
      float y[RUNS][4];
      UNROLL for (int run = 0; run < RUNS; run++) {
        const float4 four = *(const float4*)(table + expert * SLICE + column_of(run));
        const float smooth[4] = {four.x, four.y, four.z, four.w};
        UNROLL for (int i = 0; i < 4; i++) y[run][i] = multiply(x[run][i], smooth[i]);
      }
      peak = row_peak(peak_of(y), mailbox, turn++);
      if (!peak.gives_zeros()) {
        const float inverse = peak.inverse();
        UNROLL for (int run = 0; run < RUNS; run++) words[run] = quantize_four(y[run], inverse);
      }
    }
    write_row(p, k * p.tokens + token, words, peak);
  }
}

#if HIDDEN > 128 * RUNS
#define CLUSTERED __cluster_dims__(BLOCKS, 1, 1)
#else
#define CLUSTERED
#endif

extern "C" __global__ __launch_bounds__(THREADS, 1) CLUSTERED void sparsetile_smoothquant(const __grid_constant__ Params p) {
  __shared__ Mailbox mailboxes[WARPS];
  const int warp = uniform(threadIdx.x / 32), clusters = gridDim.x / BLOCKS;
  const int first = warp * clusters + blockIdx.x / BLOCKS, stride = WARPS * clusters;
  prefetch_token(p, first);
  if (lane_index() < 2) {
    barrier_init(shared_address(mailboxes[warp].full + lane_index()), 1);
    fence_barrier_init();
  }
  load_table(p);
  BLOCKS > 1 ? cluster_sync() : __syncthreads();  // The table is whole, and every block can take deliveries.
  u32 turn = 0;
  NO_UNROLL for (int token = first; token < p.tokens; token += stride) {
    prefetch_token(p, token + stride);
    quantize_token(p, token, mailboxes[warp], turn);
  }
  if (BLOCKS > 1) cluster_sync();  // No block leaves while its peaks are on their way.
}
