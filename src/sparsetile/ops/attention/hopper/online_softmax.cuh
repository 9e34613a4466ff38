#pragma once
#include "scores.cuh"
#include "tile.cuh"

// The online softmax of the two rows that a thread shares with its quad, in powers of two.
//
// P is 2^(c S - maximum), where c is `to_exponent` and the maximum may be stale. Any value gives the same result as long as
// P stays in range, so a step first tries the one that it has, without looking for its scores' maximum. Only if P comes
// out too large does it raise the maximum, rescale O, and take the exponentials again.
//
// The multiply-add is exact, so the maximum's own rounding error stays in the exponent. Beyond HUGE that would take P out
// of range. Such a row uses the next power of two above c instead, which makes its maximum exact. This only shrinks
// weights that are below 2^-8 anyway, since neighbouring fp32 scores lie that far apart there.
//
// With a bias, the maximum is a score itself, and c is 1. The difference is then exact at any size.
class OnlineSoftmax {
 public:
  // Returns false, and adds nothing to the row sums, if the warp must raise its maxima first.
  // After three quarters of the exponentials it calls `near_end` with a sum of some of them.
  template <bool RAISED, class... Call>
  DEV bool try_exponentials(const Accumulator<KEY_STEP>& s, float c, Operand<Element, KEY_STEP>& p, Call... near_end) {
    float factor[2], shift[2], added[2];
    UNROLL for (int r = 0; r < 2; r++) {
      factor[r] = RAISED ? factor_for(maximum[r], c) : c;
      shift[r] = RAISED ? finite_maximum(r) : maximum[r];
    }
    UNROLL for (int i = 0; i < KEY_STEP / 4; i++) {
      const int r = i % 2;
      const float even = exp_of(fmaf(s[2 * i], factor[r], -shift[r])), odd = exp_of(fmaf(s[2 * i + 1], factor[r], -shift[r]));
      added[r] = (i < 2 ? even : added[r] + even) + odd;
      p[i] = pack<Element>(even, odd);
      if (i == 3 * KEY_STEP / 16) (near_end(added[r]), ...);
    }
    pin(p);
    const bool ordinary = fmaxf(fabsf(maximum[0]), fabsf(maximum[1])) <= HUGE;
    if (!RAISED && !__all_sync(ALL_LANES, ordinary & (added[0] + added[1] <= LARGEST_SUM))) return false;
    sum[0] += added[0], sum[1] += added[1];
    return true;
  }

  // Raises the maxima to those of these scores, and rescales what was summed before.
  template <bool FIRST> DEV void raise_maxima(const Accumulator<KEY_STEP>& s, float c, Accumulator<V_DIM>& out) {
    float correction[2];
    UNROLL for (int r = 0; r < 2; r++) {
      float even = s[2 * r], odd = s[2 * r + 1];
      UNROLL for (int i = 4 + 2 * r; i < KEY_STEP / 2; i += 4) even = fmaxf(even, s[i]), odd = fmaxf(odd, s[i + 1]);
      const float old = FIRST ? -INF : maximum[r], largest = quad_max(fmaxf(even, odd));
      maximum[r] = fmaxf(old, largest * factor_for(largest * c, c));
      if (!FIRST) correction[r] = exp_of(old - finite_maximum(r));
      sum[r] = FIRST ? 0.f : sum[r] * correction[r];
    }
    if (!FIRST) {
      UNROLL for (int i = 0; i < V_DIM / 2; i++) out[i] *= correction[row_half(i)];
    }
  }

  DEV Weight weight(int r, float c) const {
    const float total = quad_sum(sum[r]);
    return {total, BIAS || fabsf(maximum[r]) <= HUGE ? maximum[r] : __fmul_rn(maximum[r], c / power_of_two_above(c))};
  }

 private:
  static constexpr float LARGEST_SUM = 2048;  // of a thread's P in one step; far below fp16's limit
  static constexpr float HUGE = BIAS ? 0x1.fffffep127f : 0x1p27f;  // Up to here, rounding the maximum scales P by at most 2^4.

  float maximum[2];  // -inf until the row has seen a key
  float sum[2];      // this thread's part of the row sums

  DEV static float power_of_two_above(float c) { return __uint_as_float((__float_as_uint(c) | 0x7fffff) + 1); }
  DEV static float factor_for(float exponent, float c) { return BIAS || fabsf(exponent) <= HUGE ? c : power_of_two_above(c); }
  DEV float finite_maximum(int r) const { return maximum[r] == -INF ? 0.f : maximum[r]; }
};
