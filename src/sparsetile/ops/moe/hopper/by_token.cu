// MoE smooth-quant for as few experts as let the whole of `smooth` stay in a cluster's shared memory.
//
// Each block keeps one slice of the columns, and each of its warps takes that slice of a token through all the token's
// experts. So L2 sees x and q once. The experts arrive in order, and a token takes its own in that order, so that the
// first rows are written while the table still loads.
#include "slices.cuh"

constexpr bool READS_EARLY = ALIGNED && INPUT != FP32;  // whether registers have room for a second token

extern __shared__ __align__(128) float table[];  // (experts, SLICE), with zeros past the last column

// Each warp starts the copies of some experts, which complete their barriers in `loaded`.
DEV void fetch_table(const Params& p, u64* loaded, int warp) {
  if (elect_one()) {
    NO_UNROLL for (int expert = warp; expert < p.experts; expert += WARPS) {
      const u32 barrier = shared_address(loaded + expert), bytes = 4 * own_columns();
      barrier_init(barrier, 1);
      fence_barrier_init(), fence_async_proxy();
      barrier_expect(barrier, bytes);
      bulk_load(shared_address(table + expert * SLICE), p.smooth + expert * HIDDEN + own_rank() * SLICE, bytes, barrier);
    }
  }
  __syncwarp();
  NO_UNROLL for (int expert = warp; LAST_SLICE < SLICE && expert < p.experts; expert += WARPS)
    NO_UNROLL for (int at = own_columns() + column_of(0); at < SLICE; at += 128) *(float4*)(table + expert * SLICE + at) = {};
}

DEV void load_ragged_table(const Params& p) {
  for (u32 at = threadIdx.x; at < p.experts * SLICE; at += THREADS) {
    const bool present = at % SLICE < own_columns();
    const float* from = p.smooth + at / SLICE * HIDDEN + own_rank() * SLICE + (present ? at % SLICE : 0);
    copy_word_async(shared_address(table + at), from, present);
  }
  await_copies();
}

DEV void prefetch_token(const Params& p, int token) {
  const int first = 128 * lane_index();
  if (token >= p.tokens) return;
  if (first < own_columns() * VALUE_BYTES) prefetch_to_l2(slice_of(p, token) + first);
  if (lane_index() == 0) prefetch_to_l2((const u8*)p.ids + (i64)token * TOPK * (WIDE_IDS ? 8 : 4));
}

// The first COUNT runs of a 16-bit slice that starts anywhere, with as many of its values as possible read in pairs.
template <int COUNT> DEV void read_pairs(Slice& x, const u8* slice) {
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
DEV void read_token(Slice& x, const u8* slice) {
  constexpr int PAIRED = ALIGNED || INPUT == FP32 ? 0 : LAST_SLICE / 128;  // runs that are whole in every block
  read_pairs<PAIRED>(x, slice);
  const u8* own = opaque(slice + column_of(0) * VALUE_BYTES);
  UNROLL for (int run = PAIRED; run < RUNS; run++) {
    const u8* from = own + 128 * run * VALUE_BYTES;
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

DEV void widen(Slice& x) {
  UNROLL for (int run = 0; run < RUNS; run++)
    UNROLL for (int i = 3; i >= 0; i--)
      if (ALIGNED && INPUT != FP32) x[run][i] = from_16_bits(__float_as_uint(x[run][i / 2]), i % 2);
}

// A warp's slice of a token. Lane k has the id of its kth slot.
struct Token {
  Slice x;
  Conditional<WIDE_IDS, u64, u32> id;  // Widening it would wait for it.

  DEV static int own_k() { return min(lane_index(), TOPK - 1); }

  DEV void read(const Params& p, int number) {
    if (number >= p.tokens) return;
    id = id_of(p, number * TOPK + own_k());
    read_token(x, slice_of(p, number));
  }
};

// The `next` token is read into `ahead` as soon as there are registers for it.
DEV void quantize_token(const Params& p, Token& ahead, int number, int next, Mailbox& mailbox, u8* output, u32 loaded) {
  constexpr u32 INVALID = 32, EXPERT = 64, DONE = ~0u;  // A key's low bits are its k, which a shuffle takes for a lane.
  Token token = ahead;
  u32 key = (token.id < p.experts ? token.id * EXPERT : INVALID) + Token::own_k();
  const int place = SORTED ? p.places[number * TOPK + Token::own_k()] : Token::own_k() * p.tokens + number;
  Peak own_peak{0};
  widen(token.x);
  if (READS_EARLY) ahead.read(p, next);
  UNROLL for (int i = 0; i < TOPK; i++) {
    const u32 least = __reduce_min_sync(ALL_LANES, key), expert = least / EXPERT;
    const bool own_slot = key == least;
    if (own_slot) key = DONE;
    if (ALIGNED) barrier_wait(loaded + 8 * expert, 0);
    Slice y;
    UNROLL for (int run = 0; run < RUNS; run++) {
      const float4 four = *(const float4*)(table + expert * SLICE + column_of(run));
      const float factors[4] = {four.x, four.y, four.z, four.w};
      UNROLL for (int j = 0; j < 4; j++) y[run][j] = multiply(token.x[run][j], factors[j]);
    }
    const u32 own = peak_of(y);
    if (!READS_EARLY && i == TOPK - 1) ahead.read(p, next);
    const int row = __shfl_sync(ALL_LANES, place, least);
    const Peak peak = mailbox.share(least & INVALID ? 0 : own);
    if (own_slot) own_peak = peak;
    if (!SORTED || row >= 0) write_row(output + (u32)row * p.q_stride, y, peak);
    __syncwarp();
  }
  if (own_rank() == 0 && lane_index() < TOPK && place >= 0) p.scales[place] = own_peak.scale();
  __syncwarp();
}

extern "C" __global__ __launch_bounds__(THREADS, 1) CLUSTERED void sparsetile_smoothquant(const __grid_constant__ Params p) {
  __shared__ Mailbox::Boxes boxes[WARPS];
  __shared__ u64 loaded[MAX_EXPERTS];
  const int warp = uniform(threadIdx.x / 32), clusters = gridDim.x / BLOCKS;
  const int first = warp * clusters + blockIdx.x / BLOCKS, stride = WARPS * clusters;
  if (ALIGNED) fetch_table(p, loaded, warp);
  Token token = {};
  token.read(p, first);
  Mailbox mailbox(boxes[warp]);
  if (!ALIGNED) load_ragged_table(p);
  __syncthreads();  // The table's barriers are ready, and all of it that TMA does not bring.
  if (BLOCKS > 1) cluster_meet();
  if (SORTED) wait_for_earlier_kernel(), allow_next_kernel();
  u8* output = own_output(p);
  const u32 barriers = opaque(shared_address(loaded));
  NO_UNROLL for (int number = first; number < p.tokens; number += stride) {
    if (!READS_EARLY) prefetch_token(p, number + stride);
    quantize_token(p, token, number, number + stride, mailbox, output, barriers);
  }
  if (ALIGNED && threadIdx.x < p.experts) barrier_wait(barriers + 8 * threadIdx.x, 0);  // No copy may outlive the block.
}
