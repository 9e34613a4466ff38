// MoE smooth-quant for as few experts as let the whole of `smooth` stay in a cluster's shared memory.
//
// Each block keeps one slice of the columns, and each of its warps takes that slice of a token through all the token's
// experts. So L2 sees x and q once. The warps that share a token, one in each block, tell one another their peaks.
#include "cluster.cuh"
#include "rounding.cuh"

// A thread holds RUNS words of the output, each of 4 neighbouring columns.
constexpr int SLICE = 128 * RUNS, BLOCKS = (HIDDEN - 1) / SLICE + 1, LAST_SLICE = HIDDEN - (BLOCKS - 1) * SLICE;
constexpr int WARPS = THREADS / 32;

// How a warp and those that share its tokens tell one another their peaks. Rows take turns between two boxes. A warp cannot
// be two rows ahead, since each row needs every warp's peak. A peak has no sign, so that bit tells the rounds apart.
struct Mailbox {
  using Boxes = u32[2][8];
  static constexpr u32 STALE = 0x80000000;

  u32* remote;  // A lane writes to one block, and reads that block's peak at `own`.
  u32 own, rows = 0;

  DEV explicit Mailbox(Boxes& boxes) {
    const int rank = min(lane_index(), BLOCKS - 1);
    if (lane_index() < 16) boxes[lane_index() / 8][lane_index() % 8] = STALE;
    own = opaque(shared_address(boxes[0] + rank));
    if (BLOCKS > 1) remote = opaque(in_block(rank, boxes[0] + blockIdx.x % BLOCKS));
  }

  // The next row's peak over all slices, from this thread's.
  DEV Peak share(u32 peak) {
    peak = __reduce_max_sync(ALL_LANES, peak);
    if (BLOCKS > 1) {
      const u32 box = rows % 2 * 8, round = rows / 2 << 31;
      if (lane_index() < BLOCKS) store_relaxed(remote + box, peak | round);
      do peak = __reduce_max_sync(ALL_LANES, load_relaxed(own + 4 * box) ^ round);
      while (peak & STALE);
      rows++;
    }
    return {peak};
  }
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
}

DEV const u8* slice_of(const Params& p, int token) { return p.x + token * p.x_stride + own_rank() * SLICE * VALUE_BYTES; }

DEV void prefetch_token(const Params& p, int token) {
  const int first = 128 * lane_index();
  if (token >= p.tokens) return;
  if (first < own_columns() * VALUE_BYTES) prefetch_to_l2(slice_of(p, token) + first);
  if (lane_index() == 0) prefetch_to_l2((const u8*)p.ids + (i64)token * TOPK * (WIDE_IDS ? 8 : 4));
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

// Aligned 16-bit values stay in pairs until `widen`, so that nothing waits for them yet.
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
      const float2 pairs = exists(run) ? __ldg((const float2*)from) : float2{};
      x[run][0] = pairs.x, x[run][1] = pairs.y;
    }
  }
}

DEV void widen(float (&x)[RUNS][4]) {
  UNROLL for (int run = 0; run < RUNS; run++)
    UNROLL for (int i = 3; i >= 0; i--)
      if (ALIGNED && INPUT != FP32) x[run][i] = from_16_bits(__float_as_uint(x[run][i / 2]), i % 2);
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

// A warp's slice of a token. Lane k has the id of its kth slot.
struct Token {
  float x[RUNS][4];
  u64 id;

  DEV static int own_slot(int number) { return number * TOPK + min(lane_index(), TOPK - 1); }

  DEV void read(const Params& p, int number) {
    number = min(number, p.tokens - 1);
    id = id_of(p, own_slot(number));
    read_token(x, slice_of(p, number));
  }
};

DEV void write_row(u8* to, const float (&y)[RUNS][4], Peak peak) {
  if (peak.gives_zeros()) {
    NO_UNROLL for (int column = lane_index(); column < own_columns(); column += 32) to[column] = 0;
    return;
  }
  const float inverse = peak.inverse();
  u32 words[RUNS];
  UNROLL for (int run = 0; run < RUNS; run++) words[run] = quantize_four(y[run], inverse);
  if (!ALIGNED) write_ragged(to, words);
  UNROLL for (int run = 0; run < RUNS; run++)
    if (ALIGNED && exists(run)) store((u32*)to + lane_index() + 32 * run, words[run]);
}

// The `next` token is read into `token` as soon as its registers are free.
DEV void quantize_token(const Params& p, Token& token, int number, int next, Mailbox& mailbox) {
  const u32 valid = __ballot_sync(ALL_LANES, token.id < p.experts), offset = token.id < p.experts ? (u32)token.id * SLICE : 0;
  const int place = SORTED ? p.places[Token::own_slot(number)] : min(lane_index(), TOPK - 1) * p.tokens + number;
  Peak own_peak{0};
  widen(token.x);
  UNROLL for (int k = 0; k < TOPK; k++) {
    const float* smooth = table + __shfl_sync(ALL_LANES, offset, k);
    float y[RUNS][4];
    UNROLL for (int run = 0; run < RUNS; run++) {
      const float4 four = *(const float4*)(smooth + column_of(run));
      const float factors[4] = {four.x, four.y, four.z, four.w};
      UNROLL for (int i = 0; i < 4; i++) y[run][i] = multiply(token.x[run][i], factors[i]);
    }
    const u32 own = peak_of(y);
    if (k == TOPK - 1) token.read(p, next);
    const i64 row = SORTED ? __shfl_sync(ALL_LANES, place, k) : k * p.tokens + number;
    const Peak peak = mailbox.share(valid >> k & 1 ? own : 0);
    if (lane_index() == k) own_peak = peak;
    if (!SORTED || row >= 0) write_row(p.q + own_rank() * SLICE + row * p.q_stride, y, peak);
    __syncwarp();
  }
  if (own_rank() == 0 && lane_index() < TOPK && place >= 0) p.scales[place] = own_peak.scale();
  __syncwarp();
}

#if HIDDEN > 128 * RUNS
#define CLUSTERED __cluster_dims__(BLOCKS, 1, 1)
#else
#define CLUSTERED
#endif

extern "C" __global__ __launch_bounds__(THREADS, 1) CLUSTERED void sparsetile_smoothquant(const __grid_constant__ Params p) {
  __shared__ Mailbox::Boxes boxes[WARPS];
  const int warp = uniform(threadIdx.x / 32), clusters = gridDim.x / BLOCKS;
  const int first = warp * clusters + blockIdx.x / BLOCKS, stride = WARPS * clusters;
  Mailbox mailbox(boxes[warp]);
  if (BLOCKS > 1) cluster_arrive();
  Token token;
  token.read(p, first);
  load_table(p);
  await_copies();
  __syncthreads();  // The table is whole.
  if (BLOCKS > 1) cluster_wait();  // Every block can take deliveries. None leaves before it has had them all.
  if (SORTED) wait_for_earlier_kernel(), allow_next_kernel();
  NO_UNROLL for (int number = first; number < p.tokens; number += stride) {
    prefetch_token(p, number + stride);
    quantize_token(p, token, number, number + stride, mailbox);
  }
}
