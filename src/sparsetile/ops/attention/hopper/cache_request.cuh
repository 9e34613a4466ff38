// What every kernel with a KV cache needs to know of a sequence, and the sums that a row of the result is made of.
#pragma once
#include "scores.cuh"

// The type of q and of the result. Beside an fp8 cache, `Element` is f16 whatever this is.
using Result = Half<RESULT_BF16>;

// One for each sequence, and one each for the packed tokens before and after all of them.
struct alignas(16) Request {
  int queries, outer_q, keys;  // as in `Step`
  int start;                   // of the keys
  int pieces;                  // into which each tile's steps are dealt
  int first_part, first_merge;  // With several pieces, each query and head has a `Merge`, and a part for each piece.
  int bad;
};

DEV const char* index_address(const void* indices, i64 at, int wide) { return (const char*)indices + (at << (2 + wide)); }
DEV i64 read_index(const void* indices, i64 at, int wide) { return wide ? __ldg((const i64*)indices + at) : __ldg((const int*)indices + at); }

// The entry of a sequence's row of `pages` that holds a position.
DEV u32 entry_of(const Params& p, int position) { return p.page_size ? (u32)position / p.page_size : 0; }
DEV i64 read_page(const Params& p, int sequence, u32 entry) {
  return p.pages ? read_index(p.pages, sequence * p.pages_stride + entry, p.wide_pages) : sequence;
}
DEV void prefetch_page(const Params& p, int sequence, int position) {
  prefetch_to_l1(index_address(p.pages, sequence * p.pages_stride + entry_of(p, position), p.wide_pages));
}

// A scale of an fp8 cache, or NaN if it is bad.
DEV float read_scale(const float* scales, int at, float otherwise) {
  const float scale = scales ? __ldg(scales + at) : otherwise;
  return __float_as_uint(scale) - 1 < 0x7f7fffff ? scale : NOT_A_NUMBER;
}
DEV float k_scale_of(const Params& p, int kv_head) { return read_scale(p.k_scales, kv_head * p.k_scales_stride, p.k_scale); }
DEV float v_scale_of(const Params& p, int kv_head) { return read_scale(p.v_scales, kv_head * p.v_scales_stride, p.v_scale); }
DEV bool has_bad_scale(const Params& p, int kv_head) { return FP8 && isnan(k_scale_of(p, kv_head) + v_scale_of(p, kv_head)); }
DEV void note_bad_scales(const Params& p, int kv_head) {
  if (p.k_scales && isnan(k_scale_of(p, kv_head))) *p.bad_k_scales = 1;
  if (p.v_scales && isnan(v_scale_of(p, kv_head))) *p.bad_v_scales = 1;
}

// Notes a bad length or start. A request that is bad, or is padding, has no keys.
DEV Request read_request(const Params& p, const Suspects& suspects, int sequence) {
  Request request = {};
  const bool real = (u32)sequence < (u32)p.batch;
  if (sequence > p.batch || !(real || p.cu_seqlens_q)) return request;
  const i64 length = real ? read_index(p.cache_seqlens, sequence, p.wide_seqlens) : 0;
  const i64 start = real && p.cache_starts ? read_index(p.cache_starts, sequence, p.wide_starts) : 0;
  query_sequences(p, suspects).measure(sequence, request.queries, request.outer_q);
  request.bad = sequence == suspects.last || (real && request.queries > p.max_seqlen_q);
  const int appended = p.new_tokens < 0 ? request.queries : p.new_tokens;
  // Engines pad a batch with sequences whose new tokens go nowhere.
  if (!real || request.bad || !request.queries || length == -appended) return request;

  const bool bad_length = length < 0 || length > p.max_seqlen_k - appended, bad_start = start < 0 || start > length;
  if (bad_length || bad_start) *(bad_length ? p.bad_cache_seqlens : p.bad_cache_starts) = request.bad = 1;
  NO_UNROLL for (int tile = 0; tile < p.clash_tiles; tile++) request.bad |= __ldg(p.clashes + (i64)sequence * p.clash_tiles + tile);
  if (!request.bad) request.start = start, request.keys = length + appended - start;
  return request;
}

// Where a sequence's token and head lie in q or in the result, and in the log-sum-exp.
template <class Sequence> DEV i64 row_offset(const Params& p, const longlong3& strides, const Sequence& own, int token, int head) {
  return (p.cu_seqlens_q ? (own.outer_q - own.queries) * strides.y : own.outer_q * strides.x) + token * strides.y + head * strides.z;
}
template <class Sequence> DEV i64 lse_offset(const Params& p, const Sequence& own, int token, int head) {
  return row_offset(p, {(i64)p.heads * p.tokens_q, 1, p.tokens_q}, own, token, head);
}

// An fp8 cache is widened to f16, so bf16 queries become f16 too. A quad divides its row by a power of two, which brings it
// into range, and multiplies the scores by that again.
struct QueryRange {
  static constexpr bool NEEDED = FP8 && RESULT_BF16;

  u32 bits = 0;  // the largest exponents of the pairs, and then the power of two

  DEV void include(u32 pair) { bits = __vmaxu2(bits, pair & 0x7f807f80); }
  DEV float close() {
    const float top = quad_max(__uint_as_float(max(bits << 16, bits & 0xffff0000)));
    bits = __float_as_uint(fminf(fmaxf(top, 0x1p-112f), 0x1p127f) * 0x1p-14f);
    return __uint_as_float(bits);
  }
  DEV u32 narrow(u32 pair) const {
    const float2 values = unpack<bf16>(pair);
    const float inverse = __uint_as_float(0x7f000000 - bits);
    return pack<f16>(values.x * inverse, values.y * inverse);
  }
};

// Four columns of a row's weighted values, over some of its keys. They are not normalised.
struct Sum {
  Weight weight = {0.f, -INF};
  float4 values = {};

  DEV void add(const Sum& other) {
    const float top = fmaxf(weight.exponent, other.weight.exponent), shift = top == -INF ? 0.f : top;
    const float a = exp_of(weight.exponent - shift), b = exp_of(other.weight.exponent - shift);
    const float4 more = other.values;
    weight = {a * weight.total + b * other.weight.total, top};
    values = {a * values.x + b * more.x, a * values.y + b * more.y, a * values.z + b * more.z, a * values.w + b * more.w};
  }

  DEV void store(const Params& p, i64 result, i64 lse, int column, float sink, float v_scale) const {
    const Row row = finish_row(weight, sink);
    const float factor = row.factor * v_scale;
    const auto [x, y, z, w] = values;
    if (column == 0) p.lse[lse] = row.lse;
    if (column < p.value_dim)
      *(uint2*)((Result*)p.results + result + column) = {pack<Result>(x * factor, y * factor), pack<Result>(z * factor, w * factor)};
  }
};
