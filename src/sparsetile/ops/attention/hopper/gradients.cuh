// From a step's scores and dP = dO V^T to its probabilities P and the scores' gradient dS = P (dP - delta).
#pragma once
#include "scores.cuh"
#include "wgmma.cuh"

// Backward recomputes P = exp(score - lse), and the roundings on the way move that exponent by less than 2^-20 |lse|. For
// huge scores that would make P overflow. So beyond 2^19, lse gains a margin that outgrows the error and keeps P below 2.
DEV float with_margin(float lse) { return fmaf(fmaxf(fabsf(lse) - 0x1p19f, 0.f), 0x1p-19f, lse); }

// What backward subtracts in one query's row. A row without keys, or past the end, gets probabilities of zero.
struct RowTerms {
  float lse, delta;  // the first as a power of two

  DEV static RowTerms none() { return {INF, 0.f}; }
  DEV static RowTerms of(float lse, float delta) { return lse == -INF ? none() : RowTerms{with_margin(lse) * LOG2_E, delta}; }
};

// dP as dropout scales it, less delta.
DEV float less_delta(const Params& p, float dp, float delta) { return DROPOUT ? fmaf(dp, p.dropout_scale, -delta) : dp - delta; }

// For element i, `lse(i)` is that of its query and `difference(i, dp)` is `less_delta`, unless the GEMMs have
// subtracted those already. A minus sign marks a dropped probability.
template <bool KEY_ROWS, int N, typename Lse, typename Difference> struct StepGradients {
  const Patch<KEY_ROWS>& patch;
  const Dropout& dropout;
  float (&s)[N];
  Lse lse;
  Difference difference;

  // All that can be done while dP is still being computed. Softcap's derivative needs the scores, so they stay.
  DEV void begin(int flags) const {
    patch.cap(s);
    patch.mask(s, flags);
    if (SOFTCAP) return;
    const auto alibi = patch.alibi();
    UNROLL for (int k = 0; k < N / 8; k++) exponentiate(k, alibi);
    pin(s);
  }

  // Leaves out the factor `scale`, which the accumulators take at the end.
  DEV void finish(const float (&dp)[N], u32 (&ds)[N / 2], u32* kept = nullptr) const {
    const auto alibi = patch.alibi();
    UNROLL for (int k = 0; k < N / 8; k++) {
      float values[8];
      if (SOFTCAP) {
        UNROLL for (int i = 0; i < 8; i++) values[i] = __saturatef(fmaf(-s[8 * k + i], s[8 * k + i], 1.f));
        exponentiate(k, alibi);
      }
      UNROLL for (int i = 0; i < 8; i++) {
        const int at = 8 * k + i;
        const float value = fabsf(s[at]) * difference(at, DROPOUT && !(s[at] > 0.f) ? 0.f : dp[at]);
        values[i] = SOFTCAP ? values[i] * value : value;
      }
      UNROLL for (int i = 0; i < 4; i++) ds[4 * k + i] = pack<Element>(values[2 * i], values[2 * i + 1]);
      if (kept) pack_probabilities(kept, k);
    }
  }

  // After `begin`, or under softcap after `finish`.
  DEV void pack_probabilities(u32* kept, int k) const {
    UNROLL for (int i = 4 * k; i < 4 * k + 4; i++) kept[i] = pack_relu<Element>(s[2 * i], s[2 * i + 1]);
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

template <bool KEY_ROWS, int N, typename Lse, typename Difference>
DEV StepGradients<KEY_ROWS, N, Lse, Difference> step_gradients(const Patch<KEY_ROWS>& patch, const Dropout& dropout,
                                                               float (&s)[N], Lse lse, Difference difference) {
  return {patch, dropout, s, lse, difference};
}
