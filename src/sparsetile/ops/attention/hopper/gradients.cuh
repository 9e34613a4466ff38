// From a step's scores and dP = dO V^T to its probabilities P and the scores' gradient dS = P (dP - delta).
#pragma once
#include "scores.cuh"
#include "wgmma.cuh"

// Backward recomputes P = exp(score - lse), and the roundings on the way move that exponent by less than 2^-20 |lse|. For
// huge scores that would make P overflow. So beyond 2^19, lse gains a margin that outgrows the error and keeps P below 2.
DEV float with_margin(float lse) { return fmaf(fmaxf(fabsf(lse) - 0x1p19f, 0.f), 0x1p-19f, lse); }

DEV float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// What backward needs of one query. A row without keys, or past the end, gets probabilities of zero.
struct RowTerms {
  float lse, delta, gain;  // `lse` is a power of two, or with a bias a natural logarithm; only then is there a gain

  DEV static RowTerms of(float lse, float delta, float gain) {
    return lse == -INF ? RowTerms{INF, 0.f, 0.f} : RowTerms{BIAS ? lse : with_margin(lse) * LOG2_E, delta, gain};
  }

  // A bias such as -1e9 makes lse huge in rows that matter, so there P is capped at 1, and takes no margin.
  DEV float probability(const Params& p, float score) const {
    return exp2f(BIAS ? fmaf(min_or_nan(score - lse, 0.f), LOG2_E, gain) : fmaf(score, to_exponent(p), -lse));
  }
  // dP as dropout scales it, less delta.
  DEV float difference(const Params& p, float dp) const { return DROPOUT ? fmaf(dp, p.dropout_scale, -delta) : dp - delta; }
};

// `terms[i]` gives the RowTerms of element i. A minus sign marks a dropped probability.
template <bool KEY_ROWS, int COLS, class Terms> struct StepGradients {
  using Scores = Patch<KEY_ROWS, COLS>;

  const Scores& patch;
  const Dropout& dropout;
  float (&s)[COLS / 2];
  const Terms& terms;
  typename Scores::Visible visible;
  typename Scores::BiasPairs bias;

  DEV StepGradients(const Patch<KEY_ROWS, COLS>& own, const Dropout& random, float (&scores)[COLS / 2], const Terms& rows)
      : patch(own), dropout(random), s(scores), terms(rows) {}

  // All that can be done while S is still being computed.
  DEV void prepare(int flags) { visible = patch.look(flags), bias = patch.bias().read(); }

  // All that can be done while dP is still being computed. Softcap's derivative needs the scores, so they stay.
  DEV void begin(int flags) const {
    patch.cap(s);
    if (!SOFTCAP) patch.template add_bias<COLS / 16, false>(s, bias, 0);
    patch.mask(s, flags, visible);
    if (SOFTCAP) return;
    const auto alibi = patch.alibi();
    UNROLL for (int k = 0; k < COLS / 16; k++) exponentiate(k, alibi);
    pin(s);
  }

  // What `begin` left undone in the k-th 16 columns. Only softcap sets the derivatives.
  DEV void finish_probabilities(int k, float (&derivatives)[8]) const {
    if constexpr (SOFTCAP) {
      UNROLL for (int i = 0; i < 8; i++) derivatives[i] = __saturatef(fmaf(-s[8 * k + i], s[8 * k + i], 1.f));
      patch.template add_bias<1, true>(s, bias, k);
      exponentiate(k, patch.alibi());
    }
  }

  // Leaves out the factor `scale`, which the accumulators take at the end. Unless CAPPED, `s` holds P and any derivative.
  template <bool CAPPED = SOFTCAP> DEV void finish(const float (&dp)[COLS / 2], u32 (&ds)[COLS / 4], u32* kept = nullptr) const {
    UNROLL for (int k = 0; k < COLS / 16; k++) {
      float derivatives[8], values[8];
      if (CAPPED) finish_probabilities(k, derivatives);
      UNROLL for (int i = 0; i < 8; i++) {
        const int at = 8 * k + i;
        values[i] = fabsf(s[at]) * terms[at].difference(patch.p, DROPOUT && !(s[at] > 0.f) ? 0.f : dp[at]);
      }
      if (BIAS_GRADIENT) patch.bias().add_gradients(values, k);
      UNROLL for (int i = 0; i < 8; i++)
        if (CAPPED) values[i] *= derivatives[i];
      UNROLL for (int i = 0; i < 4; i++) ds[4 * k + i] = pack<Element>(values[2 * i], values[2 * i + 1]);
      if (kept) pack_probabilities(kept, k);
    }
  }

  // After `begin`, or under softcap after `finish_probabilities`.
  DEV void pack_probabilities(u32* kept, int k) const {
    UNROLL for (int i = 4 * k; i < 4 * k + 4; i++) kept[i] = pack_relu<Element>(s[2 * i], s[2 * i + 1]);
  }

 private:
  DEV void exponentiate(int k, typename Scores::Alibi alibi) const {
    UNROLL for (int i = 8 * k; i < 8 * k + 8; i++) s[i] = terms[i].probability(patch.p, alibi.add_to(s[i], i));
    if (DROPOUT) {
      const Draw draw = patch.draw(dropout, k);
      UNROLL for (int i = 0; i < 8; i++) s[8 * k + i] = draw.keeps(i) ? s[8 * k + i] : -s[8 * k + i];
    }
  }
};
