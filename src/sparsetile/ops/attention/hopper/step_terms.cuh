// Each query's lse and delta for one step of key_gradients.cu, and the products that they are subtracted from.
//
// Queries are columns there, so a thread would read half as many terms from shared memory as it has scores. Instead one
// more instruction at the end of each product adds them on the tensor cores. Softcap and dropout act on a product before
// its term is subtracted, and so keep the plain form.
#pragma once
#include "gradients.cuh"

#define TERMS_IN_PRODUCTS (!SOFTCAP && !DROPOUT)

#if TERMS_IN_PRODUCTS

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
    wgmma_add_bf16(d, shared_address(&halves) >> 4, shared_address(parts) >> 4 | (u64)(128 >> 4) << 32);
  }
};

struct StepTerms {
  Term minus_lse, minus_delta;

  DEV void set(const Params& p, int query, float lse, float delta) {
    const bool has_keys = lse != -INF;
    minus_lse.set(query, has_keys ? -lse * p.inverse_scale : -INF);
    minus_delta.set(query, has_keys ? -delta : 0.f);
  }
  // What is left for `StepGradients` to subtract.
  DEV float lse_of(int) const { return 0.f; }
  DEV float difference(const Params&, int, float dp) const { return dp; }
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
  Term minus_lse, minus_delta;

  DEV void set(const Params&, int query, float lse, float delta) {
    const RowTerms row = RowTerms::of(lse, delta);
    minus_lse.values[query] = -row.lse, minus_delta.values[query] = -row.delta;
  }
  DEV float lse_of(int i) const { return -minus_lse[i]; }
  DEV float difference(const Params& p, int i, float dp) const { return less_delta(p, dp, -minus_delta[i]); }
};

#endif

// d = a b^T, with TERMS_IN_PRODUCTS plus each column's term.
template <int N> DEV void start_product_nt(float (&d)[N], Tile<TILE> a, Tile<QUERY_STEP> b, const Term& term, const Halves& halves) {
  issue_product_nt<HEAD_DIM>(d, a, b);
  term.add_to(d, halves);
  wgmma_commit();
}
