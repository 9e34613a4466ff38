// Reads the parts of a mask, which mask_parts.py defines, and what survey_bias.cu made of a bias.
#pragma once
#include "problem.cuh"

constexpr u32 BAD_ROW = 2, WHOLE = 3;  // bytes of `keep`
constexpr u32 GROUP = 64;              // the tokens along a side of one entry of `range_bounds` or `bias_states`
constexpr u32 STRIP = 128;             // the keys of one entry of `spans`
constexpr u32 SOME_VISIBLE = 1, SOME_HIDDEN = 2;  // bits of `bias_states`

// The rows of a plane of `keep` or `lists` that a sequence owns.
struct MaskRows {
  int first, count;

  DEV MaskRows(const Params& p, int sequence) : first(0), count(p.keep_rows) {
    if (!p.row_starts) return;
    const int* starts = p.row_starts + sequence * p.row_starts_stride;
    first = min(max(__ldg(starts), 0), p.keep_rows), count = min(max(__ldg(starts + 1), first), p.keep_rows) - first;
  }
};

// Some pairs of a step's sequence and head. All four tokens exist.
struct Area {
  u32 query, last_query, key, last_key;

  static constexpr int HIDDEN = -1;

  // By the bounds of the ranges: HIDDEN, Step::CUT_RANGES, or 0 if one range holds all the pairs.
  DEV int in_ranges(const Params& p, const Step& step) const {
    bool some = false, all = false;
    const int4* bounds = p.range_bounds + step.plane(p.range_strides);
    NO_UNROLL for (int range = 0; range < p.range_count; range++, bounds += p.range_groups) {
      bool every = true;
      NO_UNROLL for (u32 group = query / GROUP; group <= last_query / GROUP; group++) {
        const int4 b = __ldg(bounds + group);
        some |= b.x <= last_key && key < b.y, every &= b.z <= key && last_key < b.w;
      }
      all |= every;
    }
    return all ? 0 : some ? Step::CUT_RANGES : HIDDEN;
  }

  // Whether any query's range really holds a key, since bounds also span the gaps. The whole warp calls this.
  DEV bool meets_ranges(const Params& p, const Step& step) const {
    bool some = false;
    const int2* ranges = p.ranges + step.plane(p.range_strides) * GROUP;
    NO_UNROLL for (int range = 0; range < p.range_count; range++, ranges += p.range_groups * GROUP) {
      NO_UNROLL for (u32 first = query; first <= last_query; first += 64) {
        const int4 two = __ldg((const int4*)(ranges + first) + lane_index());
        some |= (two.x <= last_key && key < two.y) || (two.z <= last_key && key < two.w);
      }
    }
    return __any_sync(ALL_LANES, some);
  }

  // HIDDEN, Step::CUT_BIAS, or 0 if no pair's bit has to be read.
  DEV int in_bias(const Params& p, const Step& step) const {
    u32 state = 0;
    const u8* states = p.bias_states + step.plane(p.survey_strides);
    NO_UNROLL for (u32 row = query / GROUP; row <= last_query / GROUP; row++)
      NO_UNROLL for (u32 column = key / GROUP; column <= last_key / GROUP; column++)
        state |= __ldg(states + (u64)row * p.survey_row_stride + column * p.survey_column_stride);
    return !(state & SOME_VISIBLE) ? HIDDEN : state & SOME_HIDDEN && !BIAS ? Step::CUT_BIAS : 0;
  }
};

#if CUTS
// A bit for each of one query's KEYS keys.
template <int KEYS> struct alignas(KEYS / 8) KeyBits {
  static constexpr int WORDS = KEYS / 32;
  u32 words[WORDS];
};

// From the mask's bits. `row` and `column` count from the step's first query and key.
template <int KEYS> DEV KeyBits<KEYS> read_bits(const Params& p, const Step& step, u32 row, u32 column) {
  return *(const KeyBits<KEYS>*)(p.bits + (step.first_word + row * ((u32)p.block_k / 32) + column / 32));
}

// Whether the mask's bits keep any pair of a step. The whole warp calls this. It also brings them into L1, where the
// consumers then find them.
template <int KEYS> DEV bool some_bit_set(const Params& p, const Step& step, int queries) {
  u32 set = 0;
  NO_UNROLL for (int first = 0; first < queries; first += 64) {
    UNROLL for (int half = 0; half < 2; half++)
      UNROLL for (u32 word : read_bits<KEYS>(p, step, first + 32 * half + lane_index(), 0).words) set |= word;
  }
  return __any_sync(ALL_LANES, set);
}

// Which of the KEYS keys from `key` on the step's cuts leave visible, for two queries of one group. `key` is a multiple of
// KEYS. Tokens past a sequence's end get any bits.
template <bool KEY_TILES, int KEYS>
DEV void find_visible(KeyBits<KEYS> (&visible)[2], const Params& p, const Step& step, int flags, int query, int apart, int key) {
  constexpr int WORDS = KeyBits<KEYS>::WORDS;
  const u32 queries[2] = {(u32)min(query, step.queries - 1), (u32)min(query + apart, step.queries - 1)};
  UNROLL for (int i = 0; i < 2 * WORDS; i++) visible[i % 2].words[i / 2] = flags & Step::CUT_RANGES ? 0 : ~0u;
  if (flags & Step::CUT_RANGES) {
    const int2* ranges = p.ranges + step.plane(p.range_strides) * GROUP;
    NO_UNROLL for (int range = 0; range < p.range_count; range++, ranges += p.range_groups * GROUP) {
      const int2 own[2] = {__ldg(ranges + queries[0]), __ldg(ranges + queries[1])};
      UNROLL for (int i = 0; i < 2 * WORDS; i++) {
        const auto from = [&](int start) { return __funnelshift_lc(0, ~0u, max(start - key - i / 2 * 32, 0)); };
        visible[i % 2].words[i / 2] |= from(own[i % 2].x) & ~from(own[i % 2].y);
      }
    }
  }
  if (flags & Step::CUT_BITS) {
    const int row = query - (KEY_TILES ? step.position : step.start), column = key - (KEY_TILES ? step.start : step.position);
    const KeyBits<KEYS> own[2] = {read_bits<KEYS>(p, step, row, column), read_bits<KEYS>(p, step, row + apart, column)};
    UNROLL for (int i = 0; i < 2 * WORDS; i++) visible[i % 2].words[i / 2] &= own[i % 2].words[i / 2];
  }
  if (flags & Step::CUT_BIAS) {
    const u32* line = p.bias_bits + (step.plane(p.survey_strides) + (u64)(queries[0] / GROUP) * p.survey_row_stride) * (2 * GROUP);
    UNROLL for (int i = 0; i < 2 * WORDS; i++) {
      const u32 own = min(key + i / 2 * 32, step.keys - 1);
      visible[i % 2].words[i / 2] &= __ldg(line + (own / GROUP * p.survey_column_stride * (2 * GROUP) + queries[i % 2] % GROUP * 2 + own / 32 % 2));
    }
  }
}
#endif
