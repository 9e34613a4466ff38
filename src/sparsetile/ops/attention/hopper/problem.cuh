// What all the attention kernels are given, and the step, which is their unit of work.
//
// kernels.py sets the macros, and its `Configuration` says what each means.
#pragma once
#include "element.cuh"
#include "scheduler.cuh"
#include "tma.cuh"

struct Params {
  // Each map is (head dim, token, head, outer, wrap). See `Step::query_box`.
  TensorMap q_map, k_map, v_map, out_map, grad_out_map, dq_map, dk_map, dv_map;
  const int *cu_seqlens_q, *cu_seqlens_k;  // null unless packed
  const int *lefts, *sinks;                // for each head; if null, `left` and `sink_tokens` hold
  const float *alibi_slopes, *sink_logits, *grad_lse;
  const u64* seed_offset;
  const char *out, *grad_out;
  float *lse, *delta, *dq_sums;
  int* fuse;          // which backward kernels run, if both kinds are launched; else null
  u32* tile_counter;  // zero at the start; if null, the stream's own counter is used
  // Bytes of mapped host memory, or null. A kernel sets one to 1 if it finds a bad value in that argument.
  u8 *bad_cu_seqlens_q, *bad_cu_seqlens_k, *bad_max_seqlen_q, *bad_max_seqlen_k, *bad_sink_tokens;
  i64 grad_batch_stride, grad_token_stride, grad_head_stride;
  int batch, heads, kv_heads, value_dim;
  int tokens_q, tokens_k;  // of each sequence, or of all together when packed
  int max_seqlen_q, max_seqlen_k;  // of a sound sequence
  int left, right, sink_tokens, slopes_batch_stride;
  int stream_index, fusing_keys, tail_tiles;
  int wrap;  // 2^30 when packed, else 0
  float scale, inverse_scale, softcap, dropout_scale;  // scale is positive, and softcap is below 2^64
  u32 dropout_threshold;

  // The parts of the mask, each of which may be null. A `longlong3` holds the strides of the batch, the head and the KV head.
  const u8* keep;
  const int *lists, *row_starts, *cuts;  // For tiles of keys, `lists` is `lists_by_column`.
  const u32* bits;
  const int2 *ranges, *spans;  // The second is `spans_of_keys`, for tiles of keys.
  const int4* range_bounds;
  longlong3 keep_strides, cut_strides, range_strides, span_strides;  // The ranges' count groups.
  int keep_rows, keep_columns, cut_columns, last_cut, block_q, block_k, row_starts_stride, range_count, range_groups, strips;

  // A bias, and what survey_bias.cu writes of it. The survey's strides count groups.
  const char* bias;
  u8* bias_states;
  u32* bias_bits;
  float *gains, *grad_bias;  // A gain is the power of two that makes a row's probabilities add up to 1.
  longlong3 bias_strides, survey_strides, grad_bias_strides;
  i64 survey_groups;
  int bias_query_stride, bias_key_stride, grad_bias_query_stride, grad_bias_key_stride;
  int survey_row_stride, survey_column_stride, bias_aligned;

  // Only in 8 bits: the quantised keys and values, and the bias, which is one for each key, as bools or as floats.
  char* groups;
  const u8* key_mask;
  const float* key_bias;

  // Only with a KV cache. A tile's rows are `tile_tokens` tokens of `pack` heads each. See cache_request.cuh.
  const void *cache_seqlens, *cache_starts, *pages;  // `pages` is the page table or the rows, or null
  const u8* clashes;  // a byte for each tile of a sequence's appended tokens: it shares a slot with another
  const float *k_scales, *v_scales;
  char *workspace, *results;
  u8 *bad_cache_seqlens, *bad_cache_starts, *bad_pages, *bad_k_scales, *bad_v_scales;
  const char *q_data, *k_data, *v_data;  // only for cache_step.cu, whose strides count elements
  longlong3 q_strides, result_strides;   // of the batch, a token and a head
  i64 k_page_stride, k_token_stride, k_head_stride, v_page_stride, v_token_stride, v_head_stride;  // else in the maps' places
  i64 pages_stride;
  int wide_seqlens, wide_starts, wide_pages;  // whether those hold int64
  int page_count, page_size, box_keys;        // `page_size` is 0 for a contiguous cache
  int new_tokens, clash_tiles;                // `new_tokens` is -1 for one with each query
  int key_dim, pack, pack_inverse, tile_tokens, most_keys, most_summed, spare_rows, blocks;
  int k_scales_stride, v_scales_stride;
  float k_scale, v_scale;
};

using Element = Half<BF16>;

// A thread block has one warpgroup of tile schedulers and producers, and two or three consumer warpgroups of 64 rows
// each. The consumers of a team share a tile and all that is loaded for it.
constexpr int TEAM_WARPS = (THREADS - 128) / 32 / TEAMS;
static_assert(TILE_ROWS % 64 == 0 && QK_DIM % 64 == 0 && V_DIM % 64 == 0, "tiles are made of 64 x 64 squares");
static_assert(TEAMS == 1 || (TEAMS == 2 && TILE_ROWS == 64), "two teams have one consumer warpgroup each");

constexpr int NO_BOUND = 1 << 30;

DEV int tile_tokens(const Params& p) { return CACHE ? p.tile_tokens : TILE_ROWS; }

// Says whether this kind of backward pass must return at once, because choose_backward.cu chose the other.
DEV bool other_backward_chosen(const Params& p, bool fused) { return p.fuse && __ldg(p.fuse) != fused; }

DEV Sequences query_sequences(const Params& p, const Suspects& suspects) { return {p.cu_seqlens_q, p.tokens_q, p.batch, suspects}; }
DEV Sequences key_sequences(const Params& p, const Suspects& suspects) { return {p.cu_seqlens_k, p.tokens_k, p.batch, suspects}; }

// Checks the values that live on the GPU. Every block finds the suspect entries of cu_seqlens, over both sides, and the
// first block tells the host of all faults. The whole block calls this, and it acts as a __syncthreads.
DEV void check_values(const Params& p, Suspects& suspects) {
  constexpr u32 BAD_Q = 1, BAD_K = 2, LONG_Q = 4, LONG_K = 8, BAD_SINKS = 16;
  u32 faults = 0;
  Suspects own = Suspects::none();
  const auto inspect = [&](const int* offsets, int index, u32 tokens, int max_seqlen, u32 bad, u32 too_long) {
    const int offset = __ldg(offsets + index), next = __ldg(offsets + min(index + 1, p.batch));
    if ((u32)offset > tokens || next < offset) {
      faults |= bad, own = {min(own.first, index), max(own.last, index + (next < offset))};
    } else if (next - offset > max_seqlen) {
      faults |= too_long;
    }
  };
  if (threadIdx.x == 0) suspects = own;
  // All threads make every pass. A divergent loop here would cost the whole kernel its uniform registers, and it would spill.
  NO_UNROLL for (int first = 0; p.cu_seqlens_q && first <= p.batch; first += blockDim.x) {
    const int index = min(first + threadIdx.x, p.batch);
    inspect(p.cu_seqlens_q, index, p.tokens_q, p.max_seqlen_q, BAD_Q, LONG_Q);
    if (!CACHE) inspect(p.cu_seqlens_k, index, p.tokens_k, p.max_seqlen_k, BAD_K, LONG_K);
  }
  NO_UNROLL for (int first = 0; p.sinks && blockIdx.x == 0 && first < p.heads; first += blockDim.x)
    if (__ldg(p.sinks + min(first + threadIdx.x, p.heads - 1)) < 0) faults |= BAD_SINKS;
  if (!uniform(__syncthreads_or(faults))) return;

  atomicMin(&suspects.first, own.first), atomicMax(&suspects.last, own.last);
  __syncthreads();
  if (threadIdx.x == 0 && suspects.any()) {
    if (query_sequences(p, suspects).crosses_suspects() || (!CACHE && key_sequences(p, suspects).crosses_suspects()))
      suspects = {0, p.batch};
  }
  __syncthreads();
  if (suspects.any()) faults &= ~(LONG_Q | LONG_K);  // Lengths mean little then, and one error is enough.
  const auto note = [&](u32 fault, u8* byte) {
    if (faults & fault && byte && blockIdx.x == 0) *byte = 1;
  };
  note(BAD_Q, p.bad_cu_seqlens_q), note(BAD_K, p.bad_cu_seqlens_k);
  note(LONG_Q, p.bad_max_seqlen_q), note(LONG_K, p.bad_max_seqlen_k), note(BAD_SINKS, p.bad_sink_tokens);
}

// A team keeps a tile of one side (queries, or keys) and steps through the visible tiles of the other.
struct alignas(CUTS && !CACHE ? 4 : 16) Step {
  static constexpr int FIRST = 1, LAST = 2;      // of its tile
  static constexpr int CUT_RIGHT = 4;            // `right`, or the end of the keys, hides some of its pairs
  static constexpr int CUT_LEFT = 8;             // `left` does
  static constexpr int EMPTY = 16;               // the only step of a tile that sees nothing; it reads zeros
  static constexpr int DONE = 32;                // no work is left
  static constexpr int BAD = 64;                 // with LAST: a bad value affects the tile, so its results are NaN
  static constexpr int CUT_RANGES = 128, CUT_BITS = 256, CUT_BIAS = 512;  // these hide some of its pairs; the last is bool
  static constexpr int SHORT = 1024;             // its tile's rows all belong to the first warpgroup
  static constexpr int REHEARSAL = 2048;         // its tile has no rows, and only brings the kernel's code into the caches
  static constexpr int LOST_SHIFT = 16;          // from here on, a bit for each 16 keys whose page is missing
  static constexpr int CUT_PAIRS = CUTS ? CUT_RANGES | CUT_BITS | CUT_BIAS : 0;

  int flags;
  int position;  // the step's first token, and
  int start;     // the tile's, both counted from their sequence's start
  int sequence;  // -1 or `batch` for packed tokens outside every sequence
  int head, kv_head;
  int queries, keys;
  int outer_q, outer_k;  // the batch index, or when packed the index of the token after the sequence
  int left, sink_tokens;
#if CUTS
  u32 first_word;  // of `bits`
#endif
#if CACHE
  int pieces, first_part, first_merge;  // as in `Request`, but for this piece. Only the first has a `first_merge`
#endif

  // A packed tensor's map has 2^30 tokens, an outer stride of one token, and a wrap stride that takes 2^30 tokens off
  // the address again. So a sequence ends where the token dimension does, and TMA stops there. (Moving the map's
  // address back would save a dimension, but loads then fault whenever that address is not mapped.)
  DEV Box query_box(const Params& p, int token) const { return {0, max(p.wrap - queries, 0) + token, head, outer_q, p.wrap}; }
  DEV Box key_box(const Params& p, int token) const { return {0, max(p.wrap - keys, 0) + token, kv_head, outer_k, p.wrap}; }

  // The token and the head of one of a tile's rows of queries. With a cache, rows past the tile's end repeat its last token.
  DEV int token_of(const Params& p, int row) const {
    return CACHE ? min(start + (row * p.pack_inverse >> 16), min(start + p.tile_tokens, queries) - 1) : start + row;
  }
  DEV int head_of(const Params& p, int row) const { return CACHE ? head + row - (row * p.pack_inverse >> 16) * p.pack : head; }
  DEV int rows(const Params& p) const { return min(queries - start, p.tile_tokens) * p.pack; }

  // Where the sequence's first query lies in lse, delta and grad_lse.
  DEV i64 first_row(const Params& p) const {
    const i64 before = p.cu_seqlens_q ? outer_q - queries : (i64)outer_q * p.heads * p.tokens_q;
    return before + (i64)head * p.tokens_q;
  }
  DEV i64 plane(const longlong3& strides) const { return sequence * strides.x + head * strides.y + kv_head * strides.z; }
  DEV bool in_sequence(const Params& p) const { return (u32)sequence < (u32)p.batch; }
  DEV bool too_long(const Params& p) const { return p.cu_seqlens_q && (queries > p.max_seqlen_q || keys > p.max_seqlen_k); }
};

// The fp32 accumulator of dQ for the QUERY_STEP queries at `token`, in the order of the threads that add to it.
DEV float* dq_sums_of(const Params& p, const Step& step, int token) {
  const int first = p.cu_seqlens_q ? Sequences::slot<QUERY_STEP>(step.outer_q - step.queries, step.sequence + 1)
                                   : step.sequence * ceil_div(p.tokens_q, QUERY_STEP);
  return p.dq_sums + ((i64)(first + (u32)token / QUERY_STEP) * p.heads + step.head) * (QUERY_STEP * QK_DIM);
}
