// What the kernels that keep a tile of keys need of each query of a step: its lse and delta, which are its terms.
//
// Queries are columns there, so a thread would read half as many terms from shared memory as it has scores. Instead, one
// more instruction at the end of a GEMM can add them on the tensor cores. Softcap, dropout and a bias act on a GEMM's
// result before its term is subtracted, and so keep the plain form.
#pragma once
#include "gradients.cuh"

#define TERMS_IN_GEMMS (!SOFTCAP && !DROPOUT && !BIAS)

#if TERMS_IN_GEMMS

// The left operand of that instruction. Its right one repeats its 8 values to fill 16, so every entry here is a half.
struct alignas(16) Halves {
  u32 pairs[32];

  DEV void init() {
    for (u32& pair : pairs) pair = 0x3f003f00;
  }
};

// A value for each query, as three bf16 whose sum is exact, and five zeros.
struct Term {
  uint4 parts[QUERY_STEP];

  DEV void set(int query, float value) {
    const auto below_top = [](float x) { return x - __uint_as_float(__float_as_uint(x) & 0xffff0000); };
    const float rest = fabsf(value) < INF ? below_top(value) : 0.f;
    parts[query] = {__byte_perm(__float_as_uint(value), __float_as_uint(rest), 0x7632), __float_as_uint(below_top(rest)) >> 16, 0, 0};
  }

  // Both operands are unswizzled, and their descriptors repeat one block of 8 x 8 wherever a stride is zero.
  template <int N> DEV void add_to(float (&d)[N], const Halves& halves) const {
    const u64 left = shared_address(&halves) >> 4, right = shared_address(parts) >> 4 | (u64)(128 >> 4) << 32;
    Wgmma<2 * N>::template ss<bf16, false>(d, left, right, true);
  }
};

struct StepTerms {
  Term lse, delta;  // both negated

  DEV void set(const Params& p, int query, float own_lse, float own_delta, float) {
    const bool has_keys = own_lse != -INF;
    lse.set(query, has_keys ? -with_margin(own_lse) * p.inverse_scale : -INF);
    delta.set(query, has_keys ? -own_delta : 0.f);
  }
  // What is left for `StepGradients` to subtract.
  DEV RowTerms operator[](int) const { return {0.f, 0.f, 0.f}; }
};

#else

struct Halves {
  DEV void init() {}
};

struct alignas(16) Term {
  float values[QUERY_STEP];

  // For this thread's element i of an accumulator.
  DEV float operator[](int i) const {
    const float2 pair = ((const float2*)values)[i / 4 * 4 + lane_index() % 4];
    return i % 2 ? pair.y : pair.x;
  }
  template <int N> DEV void add_to(float (&)[N], const Halves&) const {}
};

struct StepTerms {
  Term lse, delta;
#if BIAS
  Term gain;
#endif

  DEV void set(const Params&, int query, float own_lse, float own_delta, float own_gain) {
    const RowTerms row = RowTerms::of(own_lse, own_delta, own_gain);
    lse.values[query] = row.lse, delta.values[query] = row.delta;
#if BIAS
    gain.values[query] = row.gain;
#endif
  }
  DEV RowTerms operator[](int i) const {
#if BIAS
    return {lse[i], delta[i], gain[i]};
#else
    return {lse[i], delta[i], 0.f};
#endif
  }
};

#endif

// A producer's lanes read a step's terms before it waits for a stage, and write them after.
struct TermLoad {
  float lse[QUERY_STEP / 32], delta[QUERY_STEP / 32], gain[QUERY_STEP / 32];

  DEV TermLoad(const Params& p, const Step& step) {
    const i64 row = step.first_row(p) + step.position + lane_index();
    const int remaining = step.queries - step.position - lane_index();
    const float *lses = opaque(p.lse + row), *deltas = opaque(p.delta + row);
    UNROLL for (int i = 0; i < QUERY_STEP / 32; i++) {
      lse[i] = 32 * i < remaining ? __ldg(lses + 32 * i) : -INF;
      delta[i] = 32 * i < remaining ? __ldg(deltas + 32 * i) : 0.f;
      gain[i] = BIAS && 32 * i < remaining ? __ldg(p.gains + row + 32 * i) : 0.f;
    }
  }

  DEV void write(const Params& p, StepTerms& terms) const {
    UNROLL for (int i = 0; i < QUERY_STEP / 32; i++) terms.set(p, 32 * i + lane_index(), lse[i], delta[i], gain[i]);
    if (TERMS_IN_GEMMS) fence_async_proxy();
  }
};
