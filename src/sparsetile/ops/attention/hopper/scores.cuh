// What happens to a step's scores S = Q K^T besides the softmax: softcap, a bias, ALiBi, the masks within a step, and dropout.
//
// Scores stay in the GEMM's unit (in that of tanh, under softcap), and `to_exponent` turns them into powers of two.
// A float bias may be near the end of fp32, so with one they become natural logarithms, as it is.
#pragma once
#include "bias.cuh"
#include "masks.cuh"

// Any cap below this bound makes all scores equal in fp32, as the bound does, but dividing by it could overflow.
DEV float softcap(const Params& p) { return fmaxf(p.softcap, 0x1p-60f); }
DEV float to_natural(const Params& p) { return SOFTCAP ? softcap(p) : p.scale; }
DEV float to_exponent(const Params& p) { return BIAS ? LOG2_E : to_natural(p) * LOG2_E; }
// The factor under which the softmax takes scores. With a bias they are already in their unit.
DEV float softmax_unit(const Params& p) { return BIAS ? 1.f : to_exponent(p); }

// A row's maximum is a power of two, or with a bias a natural logarithm. This raises the base to a difference of two.
DEV float exp_of(float difference) { return exp2f(BIAS ? difference * LOG2_E : difference); }

template <class Score> DEV Score hidden_score() {
  if constexpr (SAME<Score, int>) return 0x3fff00;  // Integer scores are negated, and stay below half of this.
  else return -INF;
}

// One more exponent in the denominator of each of a tile's rows, or -inf. For a bad tile it is NaN, which spoils them.
DEV float sink_of(const Params& p, const Step& step, int row = 0) {
  const float sink = p.sink_logits && step.in_sequence(p) ? __ldg(p.sink_logits + step.head_of(p, row)) * (BIAS ? 1.f : LOG2_E) : -INF;
  return step.flags & Step::BAD ? NOT_A_NUMBER : sink;
}

struct Row {
  float factor;  // normalises O
  float lse;     // natural
};
// A row's weights add up to `total` times `exp_of(exponent)`.
struct alignas(8) Weight {
  float total, exponent;
};
DEV Row finish_row(Weight weight, float sink) {
  const auto [total, exponent] = weight;
  const auto lse = [](float top, float sum) { return BIAS ? fmaf(__log2f(sum), LN_2, top) : (top + __log2f(sum)) * LN_2; };
  if (sink == -INF) return {total == 0.f ? 0.f : 1.f / total, lse(exponent, total)};
  const float top = fmaxf(exponent, sink), share = exp_of(exponent - top);
  const float whole = fmaf(total, share, exp_of(sink - top));
  return {share / whole, lse(top, whole)};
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

// A warp's 16 rows and COLS columns of one step's scores. With KEY_ROWS, rows are keys and columns are queries.
template <bool KEY_ROWS, int COLS> struct Patch {
  const Params& p;
  const Step& step;
  int warp;
  u32 bias_stage = 0;
  int skipped = 0;  // columns of the step before this patch

  DEV int first_row() const { return step.start + 16 * warp; }
  DEV int first_column() const { return step.position + skipped; }
  // Of this thread's first element.
  DEV int row() const { return first_row() + lane_index() / 4; }
  DEV int column() const { return first_column() + lane_index() % 4 * 2; }
  // Of this thread's upper or lower row: its place in the tile, and the column at which it meets the diagonal.
  DEV int tile_row(int half) const { return 16 * warp + lane_index() / 4 + 8 * half; }
  DEV int diagonal(int half) const {
    if (CACHE) return step.token_of(p, tile_row(half)) + step.keys - step.queries;
    return row() + (KEY_ROWS ? step.queries - step.keys : step.keys - step.queries) + 8 * half;
  }

  template <int N> DEV void cap(float (&s)[N]) const {
    if (!SOFTCAP) return;
    const float factor = p.scale / softcap(p);
    UNROLL for (int i = 0; i < N; i++) s[i] = fast_tanh(s[i] * factor);
  }

  DEV BiasPatch<KEY_ROWS, COLS> bias() const { return {p, step, first_row(), first_column(), bias_stage}; }

  using BiasPairs = typename BiasPatch<KEY_ROWS, COLS>::Pairs;

  // To COUNT pieces of 16 columns. If they are MASKED already, a hidden score stays hidden whatever its bias.
  template <int COUNT, bool MASKED> DEV void add_bias(float (&s)[COLS / 2], const BiasPairs& pairs, int first_piece) const {
    if (!BIAS) return;
    const float factor = to_natural(p);
    const auto add = [&](float score, float bias) { return MASKED && score == -INF ? score : fmaf(score, factor, bias); };
    bias().template add_to<COUNT>(s, pairs, first_piece, add);
  }

  // Only with a cache can a thread's two rows have different heads, or tokens that are not 8 apart.
  struct Alibi {
    float slope[1 + CACHE], distance[1 + CACHE];

    DEV float add_to(float score, int element) const {
      if (!ALIBI) return score;
      const int own = CACHE * row_half(element), below = CACHE ? 0 : 8 * row_half(element);
      return fmaf(-slope[own], fabsf(distance[own] + (column_offset(element) - below)), score);
    }
  };
  DEV Alibi alibi() const {
    Alibi found = {};
    UNROLL for (int half = 0; ALIBI && half <= CACHE; half++) {
      const float* slope = p.alibi_slopes + step.sequence * p.slopes_batch_stride + step.head_of(p, tile_row(half));
      found.slope[half] = (step.in_sequence(p) ? __ldg(slope) : 0.f) * LOG2_E / to_exponent(p);
      found.distance[half] = column() - diagonal(half);
    }
    return found;
  }

  // A bit for each of this thread's scores, which says whether the mask's ranges and bits and a bool bias keep it.
  struct Visible {
    u32 words[2];

    DEV bool has(int i) const {
      const int column = column_offset(i);
      if (KEY_ROWS) return words[column / 64] >> (column / 8 % 8 + 8 * row_half(i) + 16 * (i % 2)) & 1;
      return words[row_half(i)] >> (column % 32 + column / 32 * 2) & 1;
    }
  };

  // It is best called while the scores' GEMM runs. Bits lie along the keys, so with KEY_ROWS the lanes transpose them.
  DEV Visible look(int flags) const {
    Visible visible = {};
#if CUTS
    if (!(flags & Step::CUT_PAIRS)) return visible;
    const int lane = lane_index();
    if constexpr (KEY_ROWS) {
      UNROLL for (int part = 0; part < COLS / 64; part++) {
        KeyBits<32> two[2];
        find_visible<true>(two, p, step, flags, first_column() + 64 * part + 2 * lane, 1, first_row() & -32);
        const u32 own = __byte_perm(two[0].words[0], two[1].words[0], warp % 2 ? 0x7632 : 0x5410);
        UNROLL for (int k = 0; k < 8; k++)
          visible.words[part] |= (__shfl_sync(ALL_LANES, own, 4 * k + lane % 4) >> lane / 4 & 0x01010101) << k;
      }
    } else {
      KeyBits<COLS> two[2];
      find_visible<false>(two, p, step, flags, row(), 8, first_column());
      UNROLL for (int i = 0; i < COLS / 16; i++) visible.words[i % 2] |= (two[i % 2].words[i / 2] >> lane % 4 * 2 & 0x03030303) << i / 2 * 2;
    }
#endif
    return visible;
  }

  template <class Score, int N> DEV void mask(Score (&s)[N], int flags, const Visible& visible) const {
    if (flags & Step::CUT_PAIRS) {
      UNROLL for (int i = 0; i < COLS / 2; i++)
        if (!visible.has(i)) s[i] = hidden_score<Score>();
    }
    if (flags & Step::CUT_RIGHT) {
      UNROLL for (int half = 0; half < 2; half++) {
        const int center = diagonal(half);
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
        const int center = diagonal(half);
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
