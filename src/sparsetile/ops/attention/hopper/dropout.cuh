// Dropout's mask, as dropout.py defines it.
#pragma once
#include "problem.cuh"

DEV uint4 philox(uint4 counter, uint2 key) {
  UNROLL for (int round = 0; round < 7; round++) {
    const u64 a = (u64)counter.x * 0xD2511F53, b = (u64)counter.z * 0xCD9E8D57;
    counter = {(u32)(b >> 32) ^ counter.y ^ key.x, (u32)b, (u32)(a >> 32) ^ counter.w ^ key.y, (u32)a};
    key.x += 0x9E3779B9, key.y += 0xBB67AE85;
  }
  return counter;
}

// Transposes an 8 x 8 matrix of 16-bit values that a warp holds in pairs.
DEV u32 transpose_pairs(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// The random bits of this thread's 8 elements in a 16 x 16 piece of the scores.
struct Draw {
  u32 words[4], threshold;

  DEV bool keeps(int element) const { return (element % 2 ? words[element / 2] : words[element / 2] << 16) >= threshold; }
};

struct Dropout {
  uint2 key;

  DEV explicit Dropout(const Params& p) {
    if (!DROPOUT) return;
    const u64 seed = p.seed_offset[0], offset = p.seed_offset[1];
    const uint4 words = philox({(u32)offset, (u32)(offset >> 32), 0, 0}, {(u32)seed, (u32)(seed >> 32)});
    key = {(u32)uniform(words.x), (u32)uniform(words.y)};
  }

  // For the piece that starts at this query and key. KEY_ROWS: its rows are keys and its columns queries.
  template <bool KEY_ROWS> DEV Draw draw(const Params& p, int sequence, int head, u32 query, u32 first_key) const {
    const u32 lane = lane_index(), threshold = p.dropout_threshold << 16;
    const uint4 w = philox({first_key / 4 + lane % 4, query / 2 + lane / 4, (u32)sequence, (u32)head}, key);
    if (!KEY_ROWS) return {{w.x, w.y, w.z, w.w}, threshold};
    return {{transpose_pairs(w.x), transpose_pairs(w.z), transpose_pairs(w.y), transpose_pairs(w.w)}, threshold};
  }
};
