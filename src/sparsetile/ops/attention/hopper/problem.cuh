// What all the attention kernels are given, and how they divide the work.
//
// Macros: BF16; HEAD_DIM, 64 or 128 (the copy engine pads smaller ones with zeros); TILE, 64, 128 or (forward
// only) 192 tokens; and the options SOFTCAP, ALIBI and DROPOUT.
#pragma once
#include "tma.cuh"

struct Params {
  // Each map is (head dim, token, head, outer, wrap). See `Step::query_box`.
  TensorMap q_map, k_map, v_map, out_map, grad_out_map, dq_map, dk_map, dv_map;
  const int *cu_seqlens_q, *cu_seqlens_k;  // null unless packed
  const unsigned char* keep;               // the block mask, or null
  const int *lefts, *sinks;                // for each head; if null, `left` and `sink_tokens` hold
  const float *alibi_slopes, *sink_logits, *grad_lse;
  const u64* seed_offset;
  const char *out, *grad_out;
  float *lse, *delta, *dq_sums;
  int* fuse;          // which backward kernels run, if both kinds are launched; else null
  u32* tile_counter;  // zero at the start; if null, the stream's own counter is used
  i64 keep_batch_stride, keep_head_stride, grad_batch_stride, grad_token_stride, grad_head_stride;
  int keep_rows, keep_columns, block_q, block_k;
  int batch, heads, kv_heads, value_dim;
  int tokens_q, tokens_k;  // of each sequence, or of all together when packed
  int left, right, sink_tokens, slopes_batch_stride;
  int stream_index, fusing_keys, tail_tiles;
  int wrap;  // 2^30 when packed, else 0
  float scale, inverse_scale, softcap, dropout_scale;  // scale is positive
  u32 dropout_threshold;
};

// A thread block has one warpgroup of planners and loaders, and two or three that compute, each on 64 rows. These form
// one team and share all that is loaded. With tiles of 64 each is a team instead, with its own planner and loader.
constexpr int TEAMS = TILE == 64 ? 2 : 1, TEAM_WARPS = TILE / 16, THREADS = 128 + 32 * TEAMS * TEAM_WARPS;
constexpr int PRODUCER_REGISTERS = TILE == 192 ? 32 : 24, CONSUMER_REGISTERS = TILE == 192 ? 160 : 240;
constexpr int TEAM_SHARED_BYTES = 227 * 1024 / TEAMS;
constexpr int PANELS = HEAD_DIM / 64;

// The columns of scores that backward holds at once, and so the queries in a step of the key gradients' kernel.
// Registers suffice for 128 only at head dim 64, and without softcap, which needs some of its own.
constexpr int QUERY_STEP = HEAD_DIM == 64 && !SOFTCAP ? TILE : 64;

constexpr int NO_BOUND = 1 << 30;

// Whether the other kind of backward pass was chosen. choose_backward.cu makes the choice.
DEV bool stands_down(const Params& p, bool fused) { return p.fuse && __ldg(p.fuse) != fused; }

// A team keeps a tile of one side (queries, or keys) and steps through the visible tiles of the other.
struct alignas(16) Step {
  static constexpr int FIRST = 1, LAST = 2;      // of its tile
  static constexpr int CUT_RIGHT = 4;            // `right`, or the end of the keys, hides some of its pairs
  static constexpr int CUT_LEFT = 8;             // `left` does
  static constexpr int EMPTY = 16;               // the only step of a tile that sees nothing; it reads zeros
  static constexpr int DONE = 32;                // no work is left

  int flags;
  int position;  // the step's first token, and
  int start;     // the tile's, both counted from their sequence's start
  int sequence;  // -1 or `batch` for packed tokens outside every sequence
  int head, kv_head;
  int queries, keys;
  int outer_q, outer_k;  // the batch index, or when packed the index of the token after the sequence
  int left, sink_tokens;

  // A packed tensor's map has 2^30 tokens, an outer stride of one token, and a wrap stride that takes 2^30 tokens off
  // the address again. So a sequence ends where the token dimension does, and the copy engine stops there. (Moving the
  // map's address back would save a dimension, but loads then fault whenever that address is not mapped.)
  DEV Box query_box(const Params& p, int token) const { return {0, max(p.wrap - queries, 0) + token, head, outer_q, p.wrap}; }
  DEV Box key_box(const Params& p, int token) const { return {0, max(p.wrap - keys, 0) + token, kv_head, outer_k, p.wrap}; }

  // Where the sequence's first query lies in lse, delta and grad_lse.
  DEV i64 first_row(const Params& p) const {
    const i64 before = p.cu_seqlens_q ? outer_q - queries : (i64)outer_q * p.heads * p.tokens_q;
    return before + (i64)head * p.tokens_q;
  }
  DEV bool in_sequence(const Params& p) const { return (u32)sequence < (u32)p.batch; }
};
