// Online softmax over the two rows that a thread shares with its quad, in powers of two.
#pragma once
#include "wgmma.cuh"

// Weights are 2^(score - base). Any base gives the same result as long as the weights stay in range, so a step first
// tries the one it has, without looking for the scores' maximum. Only if the weights come out too large does it move the
// base up to that maximum, rescale, and weigh again.
struct OnlineSoftmax {
  static constexpr float LARGEST_SUM = 2048;  // of a thread's weights in one step; far below fp16's limit

  float base[2];        // -inf until the row has seen a key
  float sum[2];         // this thread's part
  float correction[2];  // for what was summed before the base last moved

  // Moves the bases up to these scores' maxima.
  template <bool FIRST, int N> DEV void rebase(const float (&s)[N], float to_exponent) {
    UNROLL for (int r = 0; r < 2; r++) {
      float even = s[2 * r], odd = s[2 * r + 1];
      UNROLL for (int i = 4 + 2 * r; i < N; i += 4) even = fmaxf(even, s[i]), odd = fmaxf(odd, s[i + 1]);
      const float old = FIRST ? -INF : base[r];
      base[r] = fmaxf(old, quad_max(fmaxf(even, odd)) * to_exponent);
      if (!FIRST) correction[r] = exp2f(old - finite_base(r));
      sum[r] = FIRST ? 0.f : sum[r] * correction[r];
    }
  }

  // Returns false, and adds nothing, if the warp must rebase. A base of -inf gives inf or NaN here, and so does too.
  template <bool REBASED, int N> DEV bool try_weights(const float (&s)[N], float to_exponent, u32 (&weights)[N / 2]) {
    const float shift[2] = {REBASED ? finite_base(0) : base[0], REBASED ? finite_base(1) : base[1]};
    float added[2];
    UNROLL for (int i = 0; i < N / 2; i++) {
      const int r = i % 2;
      const float even = exp2f(fmaf(s[2 * i], to_exponent, -shift[r])), odd = exp2f(fmaf(s[2 * i + 1], to_exponent, -shift[r]));
      added[r] = (i < 2 ? even : added[r] + even) + odd;
      weights[i] = pack(even, odd);
    }
    pin(weights);
    if (!REBASED && !__all_sync(ALL_LANES, added[0] + added[1] <= LARGEST_SUM)) return false;
    sum[0] += added[0], sum[1] += added[1];
    return true;
  }

  template <int N> DEV void rescale(float (&sums)[N]) const {
    UNROLL for (int i = 0; i < N; i++) sums[i] *= correction[row_half(i)];
  }

  struct Row {
    float factor;  // normalises the weighted sum
    float lse;     // natural
  };
  // `sink` is one more exponent in the denominator, or -inf.
  DEV Row finish(int r, float sink) const {
    const float total = quad_sum(sum[r]);
    if (sink == -INF) return {total == 0.f ? 0.f : 1.f / total, (base[r] + __log2f(total)) * LN_2};
    const float top = fmaxf(base[r], sink), share = exp2f(base[r] - top);
    const float whole = fmaf(total, share, exp2f(sink - top));
    return {share / whole, (top + __log2f(whole)) * LN_2};
  }

 private:
  DEV float finite_base(int r) const { return base[r] == -INF ? 0.f : base[r]; }
};
