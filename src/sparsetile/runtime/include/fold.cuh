// Long fp8 sums. docs/design/gemm-kernels.md derives the method.
#pragma once
#include "element.cuh"

// The tensor core cuts every fp8 product off 13 bits below the accumulator's leading one, so the accumulator must stay
// small. Every PERIOD steps it is folded into totals in other registers, in PARTS parts that take turns.
//
// A sum is its accumulator plus `weight` times its total. The weight is above 1, so a fold takes out more than is there,
// by half of what the next PERIOD steps will add if they are like those before. The accumulator thus passes through zero.
//
// If PARTNER is 1 or 2, elements i and i + PARTNER keep bf16 totals in one register, and what rounding takes from each
// stays in the accumulator. The upper total is read with the lower as its last bits, which saves a mask. The two should
// belong to one token, so that no token's result depends on another's.
template <int SIZE, int PERIOD, int PARTS, int PARTNER = 0> struct Totals {
  static_assert((PERIOD & PERIOD - 1) == 0 && PERIOD % PARTS == 0 && SIZE % 4 == 0);
  static constexpr int STEPS_A_PART = PERIOD / PARTS;

  // Folds the part whose turn it is after `first + step` steps. `first` is a multiple of PERIOD, and `step` a constant.
  DEV void fold(float (&acc)[SIZE], int first, int step) {
    const float before = weight(first - PERIOD, step), after = weight(first, step);
    UNROLL for (int i = 0; i < SIZE; i++) {
      if (turn_of(i) != step || i & PARTNER) continue;
      const float low = fmaf(before, total(i), acc[i]), high = fmaf(before, total(i + PARTNER), acc[i + PARTNER]);
      words[word_of(i)] = PARTNER ? pack<bf16>(low, high) : __float_as_uint(low);
      acc[i] = fmaf(-after, total(i), low);
      if (PARTNER) acc[i + PARTNER] = fmaf(-after, total(i + PARTNER), high);
    }
  }

  // `fold` for a part's first turn, which has no total to read and so takes half the instructions.
  DEV void start(float (&acc)[SIZE], int first, int step) {
    UNROLL for (int i = 0; i < SIZE; i++) {
      if (turn_of(i) != step || i & PARTNER) continue;
      words[word_of(i)] = PARTNER ? pack<bf16>(acc[i], acc[i + PARTNER]) : __float_as_uint(acc[i]);
      acc[i] = fmaf(-weight(first, step), total(i), acc[i]);
      if (PARTNER) acc[i + PARTNER] = fmaf(-weight(first, step), total(i + PARTNER), acc[i + PARTNER]);
      words[word_of(i)] = opaque(words[word_of(i)]);  // Or the compiler keeps both totals unpacked.
    }
  }

  // Leaves the whole sums of `steps` steps in the accumulator.
  DEV void add_to(float (&acc)[SIZE], int steps) const {
    const int last = (steps - 1) & -PERIOD;
    float weights[PERIOD];
    UNROLL for (int turn = 0; turn < PERIOD; turn++) {
      const float before = weight(last - PERIOD, turn), after = weight(last, turn);
      weights[turn] = last + turn < steps ? after : before;
    }
    UNROLL for (int i = 0; i < SIZE; i++) acc[i] = fmaf(weights[turn_of(i)], total(i), acc[i]);
  }

 private:
  u32 words[PARTNER ? SIZE / 2 : SIZE] = {};

  DEV static int turn_of(int i) { return i / 4 % PARTS * STEPS_A_PART; }
  DEV static int word_of(int i) { return PARTNER ? i / 4 * 2 + i % 4 / (3 - PARTNER) % 2 : i; }
  DEV float total(int i) const { return __uint_as_float(words[word_of(i)] << (PARTNER && !(i & PARTNER) ? 16 : 0)); }

  // 1 plus a power of two near PERIOD / (2 (first + step)), and at most 2. After the first period all parts share it.
  DEV static float weight(int first, int step) {
    const float later = __uint_as_float(0x3f800000 + (0x800000 >> (31 - __clz(3 * ((u32)first / PERIOD) + 1))));
    return first > 0 ? later : 3 * step < 2 * PERIOD ? 2.f : 1.5f;
  }
};
