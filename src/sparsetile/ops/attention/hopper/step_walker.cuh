// Turns a tile's masks, windows and lengths into a stream of steps.
//
// It reads a row of the mask for a tile of queries, and a column for a tile of keys. Its warp runs a few steps ahead of the
// producer, which hides the latency of all that it reads.
#pragma once
#include "masks.cuh"

using StepQueue = WorkQueue<Step>;

// What a kernel adds to the walk. These rules add nothing.
struct EveryStep {
  // Of the steps in each run of keys, or of the entries of a list, the walk takes every `stride`-th after skipping some.
  static constexpr int stride = 1, skipped = 0;
  static constexpr bool muted = false;  // If set, no step reaches the queue.

  // Each lane with a step that the mask keeps calls this, some steps ahead.
  DEV static void foresee(const Params&, const Step&, int position) {}
  DEV static bool wanted(const Params&, const Step&) { return true; }
  // Runs while the step waits for its place in the queue, and returns more flags.
  template <class Acquire> DEV int prepare(const Params&, const Step&, u32 count, Acquire acquire) { return acquire(), 0; }
};

// With KEY_TILES, tiles are keys and steps are queries, in place of the reverse. A step has STEP tokens.
template <bool KEY_TILES, int STEP, class Rules> class StepWalker {
 public:
  Step step;
  Rules rules;

  DEV StepWalker(const Params& params, StepQueue& shared) : p(params), queue(shared), pipeline(shared.barriers) {}

  // `step` names the tile. A tile of keys walks the queries of `heads` heads. A `spoiled` one gives NaN.
  DEV void walk_tile(int first_head, int heads, bool spoiled) {
    holding = false, bad = spoiled;
    const bool has_steps = step.in_sequence(p) && !bad;
    NO_UNROLL for (int member = 0; member < heads; member++) {
      select_head(first_head + member);
      if (!has_steps) break;
      if (step.sink_tokens < 0) bad = true;  // A tile of keys goes on with its other heads, whose dQ it adds to.
      else if (KEY_TILES) walk_queries();
      else walk_keys();
      if (!KEY_TILES && !holding && p.keep) read_mask<1>(0, 0);  // The mask's row may be bad even if none of it is in sight.
    }
    if (!holding) write(Step::FIRST | Step::EMPTY | Step::CUT_RIGHT, KEY_TILES ? step.queries : step.keys);
    send(bad ? Step::LAST | Step::BAD : Step::LAST);
  }

  // Sends `step` as it stands, with these flags.
  DEV void signal(int flags) {
    step.flags = flags;
    pipeline.acquire();
    if (lane_index() == 0) queue[count] = step;
    send(0);
  }

 private:
  const Params& p;
  StepQueue& queue;
  Pipeline<StepQueue::LEAD> pipeline;
  u32 count = 0;
  bool holding;  // the newest step is written but not sent, since it may turn out to be the tile's last
  bool bad;      // a bad value affects the tile; only lane 0, which writes the steps, needs to know

  DEV void select_head(int head) {
    constexpr int SINKS_ONLY = -2147483647 - 1;
    const int left = p.lefts ? __ldg(p.lefts + head) : p.left;
    step.head = head;
    step.left = left == SINKS_ONLY ? -1 : left < 0 ? NO_BOUND : min(left, NO_BOUND);
    step.sink_tokens = min(p.sinks ? __ldg(p.sinks + head) : p.sink_tokens, NO_BOUND);
  }

  DEV int diagonal(int query) const { return query + step.keys - step.queries; }

  // The window, and then the sink tokens that lie before it.
  DEV void walk_keys() {
    int first = max(diagonal(step.start) - step.left, 0) & -STEP;
    int last = min(diagonal(min(step.start + tile_tokens(p), step.queries) - 1) + p.right, step.keys - 1);
    NO_UNROLL for (int part = 0; part < 2; part++) {
      walk(first, last);
      last = min(last, min(first, step.sink_tokens) - 1), first = 0;
    }
  }

  DEV void walk_queries() {
    const int reach = min(step.start + TILE_ROWS, step.keys) - 1 - diagonal(0) + step.left;
    const int last = step.start < step.sink_tokens ? step.queries - 1 : min(reach, step.queries - 1);
    walk(max(step.start - diagonal(0) - p.right, 0), last);
  }

  DEV u32 tile_block() const { return (u32)step.start / (KEY_TILES ? p.block_k : p.block_q); }
  DEV u32 steps_in_block() const { return (u32)(KEY_TILES ? p.block_q : p.block_k) / STEP; }

  // Adds the steps that hold tokens `first` to `last` and that the mask keeps, from the last one down.
  DEV void walk(int first, int last) {
    if (p.lists) return walk_list(first, last);
    if (CUTS && p.ranges && !p.keep) narrow_to_ranges(first, last);
    if (last < first) return;
    constexpr int READS = 4;  // in flight for each lane
    const int lowest = (u32)first / STEP;
    NO_UNROLL for (int top = (u32)last / STEP - rules.skipped; top >= lowest; top -= 32 * READS * rules.stride) {
      const u32 kept = read_mask<READS>(top - lane_index() * rules.stride, lowest);
      NO_UNROLL for (int read = 0; read < READS; read++) offer<true>(top - 32 * read * rules.stride, kept >> 8 * read & 0xff);
    }
  }

  // Byte r is the mask's for step `index - 32 r stride`. Blocks beyond the mask are not kept.
  template <int READS> DEV u32 read_mask(int index, int lowest) {
    const MaskRows rows(p, step.sequence);
    const u32 own = tile_block(), per_block = steps_in_block();
    const int blocks = (int)own >= (KEY_TILES ? p.keep_columns : rows.count) ? 0 : KEY_TILES ? rows.count : p.keep_columns;
    const u8* line = p.keep + step.plane(p.keep_strides) + (KEY_TILES ? own : 0) + (u64)(rows.first + (KEY_TILES ? 0 : own)) * p.keep_columns;
    u32 kept = 0;
    UNROLL for (int read = 0; read < READS; read++, index -= 32 * rules.stride) {
      const int block = (u32)index / per_block;
      u32 flag = index >= lowest && !p.keep;
      if (index >= lowest && p.keep && block < blocks) flag = __ldg(line + (u64)(u32)block * (KEY_TILES ? p.keep_columns : 1));
      kept |= flag << 8 * read;
    }
    if (!KEY_TILES) bad |= (kept & 0xff) == BAD_ROW;  // A tile of keys learns of such rows through their lse, which is NaN.
    return kept;
  }

  // For a tile of queries, `keep_columns` is the length of a list.
  DEV void walk_list(int first, int last) {
    const MaskRows rows(p, step.sequence);
    const int own = tile_block(), per_block = steps_in_block(), base = KEY_TILES ? rows.first : 0;
    if (own >= (KEY_TILES ? p.keep_columns : rows.count)) return;
    const int* list = p.lists + step.plane(p.keep_strides);
    int count = p.keep_columns;
    if (KEY_TILES) {
      const int start = __ldg(list + own);
      count = __ldg(list + own + 1) - start, list += p.keep_columns + 1 + (i64)start;
      last = min((i64)last, (i64)rows.count * p.block_q - 1);
    } else {
      list += (i64)(rows.first + own) * p.keep_columns;
      bad |= __ldg(list) < 0;
    }
    if (last < first) return;
    const int lowest = (u32)first / STEP, highest = (u32)last / STEP, last_block = (u32)highest / per_block;
    // A search, 32 ways at a time, leaves fewer than 32 of the entries that lie above the last block.
    int below = 0;
    NO_UNROLL while (count > 32) {
      const int stride = ceil_div(count, 32), ahead = lane_index() * stride;
      const int reached = __popc(__ballot_sync(ALL_LANES, ahead < count && __ldg(list + below + ahead) - base <= last_block));
      const int skipped = max(reached - 1, 0) * stride;
      below += skipped, count = min(stride, count - skipped);
    }
    NO_UNROLL for (int top = (below + count) * per_block - 1 - rules.skipped; top >= 0; top -= 32 * rules.stride) {
      const int place = top - lane_index() * rules.stride, block = place < 0 ? -1 : __ldg(list + (u32)place / per_block) - base;
      const int index = block < 0 ? -1 : min(block, last_block + 1) * per_block + (int)((u32)place % per_block);
      if (__any_sync(ALL_LANES, index < lowest)) top = 0;
      offer<false>(index, index >= lowest && index <= highest);
    }
  }

  DEV void narrow_to_ranges(int& first, int& last) const {
    if (KEY_TILES && !p.spans) return;
    int2 reach = {NO_BOUND, 0};
    const auto include = [&](int2 own) {
      if (own.x < own.y) reach = {min(reach.x, own.x), max(reach.y, own.y)};
    };
    NO_UNROLL for (int range = 0; range < p.range_count; range++) {
      if constexpr (KEY_TILES) {
        include(__ldg(p.spans + step.plane(p.span_strides) + (i64)range * p.strips + (u32)step.start / STRIP));
      } else {
        const int4* bounds = p.range_bounds + step.plane(p.range_strides) + (i64)range * p.range_groups;
        NO_UNROLL for (u32 group = step.start / GROUP; group <= area(0).last_query / GROUP; group++) include(__ldg((const int2*)(bounds + group)));
      }
    }
    first = max(first, reach.x), last = min(last, reach.y - 1);
  }

  DEV Area area(int position) const {
    const int query = KEY_TILES ? position : step.start, key = KEY_TILES ? step.start : position;
    return {(u32)query, (u32)min(query + (KEY_TILES ? STEP : tile_tokens(p)), step.queries) - 1,
            (u32)key, (u32)min(key + (KEY_TILES ? TILE_ROWS : STEP), step.keys) - 1};
  }

  // Each lane brings a step and its block's byte. The lanes look at all their steps at once, and then add them in turn.
  // If they are EVENLY spaced, `index` is that of lane 0. This spares a shuffle, which would wait for the consumers' GEMMs.
  template <bool EVENLY> DEV void offer(int index, u32 kept) {
    const int position = (EVENLY ? index - lane_index() * rules.stride : index) * STEP;
    int flags = kept ? 0 : Area::HIDDEN, cut = -1;
    if (kept) Rules::foresee(p, step, position);
    if ((CUTS || BIAS) && kept) {
      const Area own = area(position);
      if (CUTS && p.cuts) {
        const int* row = p.cuts + step.plane(p.cut_strides) + (u64)(own.query / p.block_q) * p.cut_columns;
        cut = min(__ldg(row + own.key / p.block_k), p.last_cut);
      }
      if (CUTS && p.ranges && kept != WHOLE) flags |= own.in_ranges(p, step);
      if (p.bias_states) flags |= own.in_bias(p, step);
      if (cut >= 0) flags |= Step::CUT_BITS;
    }
    for (u32 lanes = __ballot_sync(ALL_LANES, flags != Area::HIDDEN); lanes; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      const auto from_lane = [&](int value) { return __shfl_sync(ALL_LANES, value, lane); };
      add((EVENLY ? index - lane * rules.stride : from_lane(index)) * STEP, CUTS ? from_lane(flags) : 0, CUTS ? from_lane(cut) : 0);
    }
  }

  DEV void add(int position, int flags, int cut) {
    step.position = position;
    if (!Rules::wanted(p, step)) return;
    const int query = KEY_TILES ? position : step.start, key = KEY_TILES ? step.start : position;
#if CUTS
    if (flags & Step::CUT_RANGES && !area(position).meets_ranges(p, step)) return;
    if (flags & Step::CUT_BITS) {
      const u32 row_words = (u32)p.block_k / 32;
      step.first_word = (cut * p.block_q + (u32)query % p.block_q) * row_words + (u32)key % p.block_k / 32;
      if (!some_bit_set<KEY_TILES ? TILE_ROWS : STEP>(p, step, KEY_TILES ? STEP : tile_tokens(p))) return;
    }
#endif
    const int last_query = query + (KEY_TILES ? STEP : tile_tokens(p)) - 1, last_key = key + (KEY_TILES ? TILE_ROWS : STEP) - 1;
    if (!holding) flags |= Step::FIRST;
    if (last_key > min(diagonal(query) + p.right, step.keys - 1)) flags |= Step::CUT_RIGHT;
    if (key < diagonal(last_query) - step.left && last_key >= step.sink_tokens) flags |= Step::CUT_LEFT;
    if (holding) send(0);
    write(flags, position);
    holding = true;
  }

  DEV void write(int flags, int position) {
    step.position = position;
    step.flags = flags | rules.prepare(p, step, count, [&] {
      if (!rules.muted) pipeline.acquire();
    });
    if (lane_index() == 0 && !rules.muted) queue[count] = step;
  }

  DEV void send(int more_flags) {
    if (rules.muted) return;
    if (more_flags && lane_index() == 0) queue[count].flags |= more_flags;
    pipeline.commit(count++ % StepQueue::LEAD);
  }
};
