// What happens to a step's scores S = Q K^T besides the softmax: softcap, ALiBi, the masks within a step, and dropout.
//
// Scores stay in the GEMM's unit (in that of tanh, under softcap), and `to_exponent` turns them into powers of two.
#pragma once
#include "problem.cuh"
#include "tile.cuh"

// Any cap below this bound makes all scores equal in fp32, as the bound does, but dividing by it could overflow.
DEV float softcap(const Params& p) { return fmaxf(p.softcap, 0x1p-60f); }
DEV float to_exponent(const Params& p) { return (SOFTCAP ? softcap(p) : p.scale) * LOG2_E; }

template <class Score> DEV Score hidden_score() {
  if constexpr (SAME<Score, int>) return 0x3fff00;  // Integer scores are negated, and stay below half of this.
  else return -INF;
}

// One more exponent in the denominator of each of a tile's rows, or -inf. For a bad tile it is NaN, which spoils them.
DEV float sink_of(const Params& p, const Step& step) {
  const float sink = p.sink_logits && step.in_sequence(p) ? __ldg(p.sink_logits + step.head) * LOG2_E : -INF;
  return step.flags & Step::BAD ? NOT_A_NUMBER : sink;
}

struct Row {
  float factor;  // normalises O
  float lse;     // natural
};
// Of a row whose weights add up to `total` times 2^exponent.
DEV Row finish_row(float total, float exponent, float sink) {
  if (sink == -INF) return {total == 0.f ? 0.f : 1.f / total, (exponent + __log2f(total)) * LN_2};
  const float top = fmaxf(exponent, sink), share = exp2f(exponent - top);
  const float whole = fmaf(total, share, exp2f(sink - top));
  return {share / whole, (top + __log2f(whole)) * LN_2};
}

DEV float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Dropout's mask is the one that dropout.py defines.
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

  // For the piece that starts at this query and key. With KEY_ROWS, its rows are keys and its columns queries.
  template <bool KEY_ROWS> DEV Draw draw(const Params& p, int sequence, int head, u32 query, u32 first_key) const {
    const u32 lane = lane_index(), threshold = p.dropout_threshold << 16;
    const uint4 w = philox({first_key / 4 + lane % 4, query / 2 + lane / 4, (u32)sequence, (u32)head}, key);
    if (!KEY_ROWS) return {{w.x, w.y, w.z, w.w}, threshold};
    return {{transpose_pairs(w.x), transpose_pairs(w.z), transpose_pairs(w.y), transpose_pairs(w.w)}, threshold};
  }
};

// A warp's 16 rows of one step's scores. With KEY_ROWS, rows are keys and columns are queries, in place of the reverse.
template <bool KEY_ROWS> struct Patch {
  const Params& p;
  const Step& step;
  int warp;
  int skipped = 0;  // columns of the step before this patch

  DEV int first_row() const { return step.start + 16 * warp; }
  DEV int first_column() const { return step.position + skipped; }
  // Of this thread's first element.
  DEV int row() const { return first_row() + lane_index() / 4; }
  DEV int column() const { return first_column() + lane_index() % 4 * 2; }
  // The column at which that row meets the diagonal.
  DEV int diagonal() const { return row() + (KEY_ROWS ? step.queries - step.keys : step.keys - step.queries); }

  template <int N> DEV void cap(float (&s)[N]) const {
    if (!SOFTCAP) return;
    const float factor = p.scale / softcap(p);
    UNROLL for (int i = 0; i < N; i++) s[i] = fast_tanh(s[i] * factor);
  }

  struct Alibi {
    float slope, distance;

    DEV float add_to(float score, int element) const {
      if (!ALIBI) return score;
      return fmaf(-slope, fabsf(distance + (column_offset(element) - 8 * row_half(element))), score);
    }
  };
  DEV Alibi alibi() const {
    if (!ALIBI) return {};
    const float slope = step.in_sequence(p) ? __ldg(p.alibi_slopes + step.sequence * p.slopes_batch_stride + step.head) : 0.f;
    return {slope * LOG2_E / to_exponent(p), (float)(column() - diagonal())};
  }

  template <class Score, int N> DEV void mask(Score (&s)[N], int flags) const {
    if (flags & Step::CUT_RIGHT) {
      UNROLL for (int half = 0; half < 2; half++) {
        const int center = diagonal() + 8 * half;
        if (KEY_ROWS) {
          const int first = row() + 8 * half < step.keys ? max(center - p.right, 0) - column() : NO_BOUND;
          hide(s, half, [&](int offset) { return offset < first; });
        } else {
          const int last = min(center + p.right, step.keys - 1) - column();
          hide(s, half, [&](int offset) { return offset > last; });
        }
      }
    }
    if (flags & Step::CUT_LEFT) {
      UNROLL for (int half = 0; half < 2; half++) {
        const int center = diagonal() + 8 * half;
        if (KEY_ROWS) {
          const int last = row() + 8 * half < step.sink_tokens ? NO_BOUND : center + step.left - column();
          hide(s, half, [&](int offset) { return offset > last; });
        } else {
          const int first = center - step.left - column(), sinks = step.sink_tokens - column();
          hide(s, half, [&](int offset) { return offset < first && offset >= sinks; });
        }
      }
    }
  }

  // The random bits of the patch's k-th 16 columns.
  DEV Draw draw(const Dropout& dropout, int k) const {
    const int columns = first_column() + 16 * k;
    return dropout.draw<KEY_ROWS>(p, step.sequence, step.head, KEY_ROWS ? columns : first_row(),
                                  KEY_ROWS ? first_row() : columns);
  }

 private:
  template <class Score, int N, typename Test> DEV static void hide(Score (&s)[N], int half, Test hidden) {
    UNROLL for (int i = 0; i < N; i++)
      if (row_half(i) == half && hidden(column_offset(i))) s[i] = hidden_score<Score>();
  }
};
