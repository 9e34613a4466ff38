// What the two 8-bit kernels share: the quantised form of a group of keys, and the rotation. int8.py states the recipe.
#pragma once
#include "problem.cuh"
#include "tile.cuh"

static_assert(QK_DIM == V_DIM && (QK_DIM == 64 || QK_DIM == 128), "the rotation has 64 or 128 channels");

// A thread holds columns 2t, 2t + 1, 2t + 8 and 2t + 9 of each 16 of an accumulator, and those become bytes 4t to 4t + 3
// of an 8-bit operand. So the channels of Q and K, and the keys of P and V, all lie in that order.
//
// Eight copies of the group's mean follow K's rows, which gives every thread Q's product with it. Eight rows of ones
// follow V's in shared memory, which gives every thread the sum of P.
using KeyTile = Tile<s8, KEY_STEP + 8, QK_DIM>;
using ValueTile = Tile<e4m3, V_DIM + 8, KEY_STEP>;

struct alignas(16) Header {
  static constexpr u32 PADDED = 1, VISIBLE = 4;  // some key is hidden; some key is not
  static constexpr u32 FLOATS = 2;               // scores must become floats, as for a bias

  float key_scale, mean_scale, value_scale;
  u32 flags;
};

// KEY_STEP keys and values, as one bulk copy puts them into shared memory. The tiles are already swizzled.
struct Group {
  Header header;
  u32 hidden[28];  // a bit for each key; the rest fills a cache line
#if KEY_BIAS
  float bias[KEY_STEP];  // in powers of two
#endif
  char keys[KeyTile::BYTES], values[V_DIM * KEY_STEP];
};
static_assert(sizeof(Group) == GROUP_BYTES, "kernels.py sizes the workspace");

struct alignas(1024) Stage {
  char padding[1024 - (GROUP_BYTES - V_DIM * KEY_STEP) % 1024];  // aligns both tiles
  Group group;
  uint4 ones[8 * KEY_STEP / 16];

  DEV KeyTile keys() const { return {shared_address(group.keys)}; }
  DEV ValueTile values() const { return {shared_address(group.values)}; }
};

DEV Group* group_of(const Params& p, const Step& step) {
  const int first = p.cu_seqlens_k ? Sequences::slot<KEY_STEP>(step.outer_k - step.keys, step.sequence + 1)
                                   : step.sequence * ceil_div(p.tokens_k, KEY_STEP);
  return (Group*)p.groups + ((i64)(first + (u32)step.position / KEY_STEP) * p.kv_heads + step.kv_head);
}

constexpr float SMALLEST_PEAK = 1e-30f, LARGEST_E4M3 = 448;

// Unlike fmaxf, it keeps a NaN, so that a bad input spoils its scale and cannot pass for a number.
DEV float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEV float quad_max_or_nan(float x) {
  x = max_or_nan(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return max_or_nan(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

// Adding this rounds a small float to an integer, whose two's complement is then in the sum's low bits.
constexpr float ROUNDER = 0x1.8p23f;

DEV u32 low_bytes(float a, float b, float c, float d) {
  const u32 low = __byte_perm(__float_as_uint(a), __float_as_uint(b), 0x40);
  return __byte_perm(low, __byte_perm(__float_as_uint(c), __float_as_uint(d), 0x40), 0x5410);
}

// The accumulator's element that becomes byte `j` of an 8-bit operand's word `i`. That word is in row half `i % 2`.
DEV constexpr int element_of(int i, int j) { return i / 2 * 8 + i % 2 * 2 + j / 2 * 4 + j % 2; }

// Word `i` of the 8-bit operand whose bytes are the low bytes of `convert(element)`.
template <int N, class Convert> DEV u32 word_of(const float (&x)[N], int i, Convert convert) {
  const auto at = [&](int j) { return convert(x[element_of(i, j)]); };
  return low_bytes(at(0), at(1), at(2), at(3));
}

// Multiplies a warp's 16 rows by a Hadamard matrix with fixed signs on its rows. Tensor cores do each 16 channels, and
// butterflies between those do the rest.
DEV void rotate(const Operand<Element, QK_DIM>& rows, Accumulator<QK_DIM>& x) {
  constexpr u32 ONE = BF16 ? 0x3f80 : 0x3c00;
  const auto entry = [](u32 k, u32 n) { return ONE | (__popc(k & n) + __popc(k & k >> 1 & 5)) % 2 << 15; };
  const u32 k = lane_index() % 4 * 2;
  UNROLL for (int half = 0; half < 2; half++) {
    const u32 n = lane_index() / 4 + 8 * half;
    const u32 b[2] = {entry(k, n) | entry(k + 1, n) << 16, entry(k + 8, n) | entry(k + 9, n) << 16};
    UNROLL for (int part = 0; part < QK_DIM / 16; part++) {
      float* d = x + 8 * part + 4 * half;
      const u32* a = rows + 4 * part;
#define ROTATE(type)                                                                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"         \
      " {%10, %10, %10, %10};"                                                                                            \
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])                                                                    \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "f"(0.f))
      if constexpr (BF16) ROTATE("bf16");
      else ROTATE("f16");
#undef ROTATE
      UNROLL for (int i = 0; i < 4; i++) d[i] = part % 4 == 3 ? -d[i] : d[i];
    }
  }
  UNROLL for (int apart = 8; apart < QK_DIM / 2; apart *= 2) {
    UNROLL for (int i = 0; i < QK_DIM / 2; i++) {
      if (i & apart) continue;
      const float first = x[i], second = x[i + apart];
      x[i] = first + second, x[i + apart] = first - second;
    }
  }
}
