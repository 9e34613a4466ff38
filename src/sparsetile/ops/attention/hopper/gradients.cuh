// From a step's scores and dP = dO V^T to its probabilities P and the scores' gradient dS = P (dP - delta).
#pragma once
#include "scores.cuh"

// What backward subtracts in one query's row. A row without keys, or past the end, gets probabilities of zero.
struct RowTerms {
  float lse, delta;  // the first as a power of two

  DEV static RowTerms none() { return {INF, 0.f}; }
  DEV static RowTerms of(float lse, float delta) { return lse == -INF ? none() : RowTerms{lse * LOG2_E, delta}; }
};

// `lse(i)` and `delta(i)` give the RowTerms of element i's query. A dropped probability is marked by a minus sign.
template <bool KEY_ROWS, int N, typename Lse, typename Delta> struct StepGradients {
  const Patch<KEY_ROWS>& patch;
  const Dropout& dropout;
  float (&s)[N];
  Lse lse;
  Delta delta;

  // All that can be done while dP is still being computed. Softcap's derivative needs the scores, so they stay.
  DEV void begin(int flags) const {
    patch.cap(s);
    patch.mask(s, flags);
    if (SOFTCAP) return;
    const auto alibi = patch.alibi();
    UNROLL for (int k = 0; k < N / 8; k++) exponentiate(k, alibi);
    pin(s);
  }

  // Leaves out the factor `scale`, which the sums take at the end.
  DEV void finish(const float (&dp)[N], u32 (&ds)[N / 2]) const {
    UNROLL for (int k = 0; k < N / 8; k++) {
      float values[8];
      if (SOFTCAP) {
        UNROLL for (int i = 0; i < 8; i++) values[i] = __saturatef(fmaf(-s[8 * k + i], s[8 * k + i], 1.f));
        exponentiate(k, patch.alibi());
      }
      UNROLL for (int i = 0; i < 8; i++) {
        const int at = 8 * k + i;
        float difference = dp[at] - delta(at);
        if (DROPOUT) difference = s[at] > 0.f ? fmaf(dp[at], patch.p.dropout_scale, -delta(at)) : -delta(at);
        values[i] = (SOFTCAP ? values[i] : 1.f) * (fabsf(s[at]) * difference);
      }
      UNROLL for (int i = 0; i < 4; i++) ds[4 * k + i] = pack(values[2 * i], values[2 * i + 1]);
    }
  }

  // After `begin`, or under softcap after `finish`.
  DEV void pack_probabilities(u32 (&kept)[N / 2]) const {
    UNROLL for (int i = 0; i < N / 2; i++) kept[i] = pack_positive(s[2 * i], s[2 * i + 1]);
  }

 private:
  DEV void exponentiate(int k, typename Patch<KEY_ROWS>::Alibi alibi) const {
    const float factor = to_exponent(patch.p);
    UNROLL for (int i = 8 * k; i < 8 * k + 8; i++) s[i] = exp2f(fmaf(alibi.add_to(s[i], i), factor, -lse(i)));
    if (DROPOUT) {
      const Draw draw = patch.draw(dropout, k);
      UNROLL for (int i = 0; i < 8; i++) s[8 * k + i] = draw.keeps(i) ? s[8 * k + i] : -s[8 * k + i];
    }
  }
};

template <bool KEY_ROWS, int N, typename Lse, typename Delta>
DEV StepGradients<KEY_ROWS, N, Lse, Delta> step_gradients(const Patch<KEY_ROWS>& patch, const Dropout& dropout,
                                                          float (&s)[N], Lse lse, Delta delta) {
  return {patch, dropout, s, lse, delta};
}
