// The planner warp: draws tiles, and turns masks, windows and lengths into a stream of steps.
//
// It reads the block mask itself, a row of it for a tile of queries and a column for a tile of keys, so there are no
// block lists to build. It runs a few steps ahead of the loader, which hides the latency of all that it reads.
#pragma once
#include "pipeline.cuh"
#include "sequences.cuh"

// The planner leads the loader by at most LEAD steps, and the loader leads the oldest step that any other warp still
// reads by fewer than SIZE - LEAD. So those need no barrier of their own: a step is theirs once its first load arrives.
struct Plan {
  static constexpr int SIZE = 16, LEAD = 4;
  Step steps[SIZE];
  RingBarriers<LEAD> barriers;

  DEV const Step& operator[](u32 count) const { return steps[count % SIZE]; }
};

// The loader's view of the plan.
struct PlanReader {
  const Plan& plan;
  Ring<Plan::LEAD> ring;
  u32 count = 0;

  DEV explicit PlanReader(Plan& shared) : plan(shared), ring(shared.barriers) {}
  DEV const Step& next() {
    ring.release(ring.take());
    return plan[count++];
  }
};

// A launch leaves its counter at zero, and launches on one stream never overlap, so these need no clearing.
constexpr int STREAMS = 1024;
__device__ u32 stream_counters[STREAMS];

// KEY_TILES: tiles are keys and steps are queries, in place of the reverse. A step has STEP tokens.
template <bool KEY_TILES, int STEP> class Planner {
 public:
  DEV Planner(const Params& params, Plan& shared) : p(params), plan(shared), ring(shared.barriers) {}

  DEV void run(int team) {
    const Side side = KEY_TILES ? Side::keys(p) : Side::queries(p);
    const int heads = KEY_TILES ? p.kv_heads : p.heads;
    const int tiles = side.slots<TILE>() * heads;
    for (int tile = blockIdx.x + team * gridDim.x; tile < tiles; tile = draw(tiles))
      plan_tile(locate<TILE>(p, side, heads, tile));
    write(Step::DONE, 0);
    send(0);
  }

 private:
  const Params& p;
  Plan& plan;
  Ring<Plan::LEAD> ring;
  u32 count = 0;
  bool holding;  // the newest step is written but not sent, since it may turn out to be the tile's last
  Step step;

  // Each tile is followed by one draw, so the counter wraps to zero with the launch's last one.
  DEV int draw(int tiles) const {
    u32 drawn = 0;
    if (lane_index() == 0) drawn = atomicInc(p.tile_counter ? p.tile_counter : stream_counters + p.stream_index, tiles - 1);
    return uniform(drawn) + TEAMS * gridDim.x;
  }

  DEV void plan_tile(Place place) {
    step.sequence = place.sequence;
    Side::queries(p).measure(place.sequence, step.queries, step.outer_q);
    Side::keys(p).measure(place.sequence, step.keys, step.outer_k);
    // Under a causal mask, the last queries and the first keys have the most steps.
    step.start = (KEY_TILES ? place.rank : place.slots - 1 - place.rank) * TILE;
    if (step.start >= (KEY_TILES ? step.keys : step.queries)) return;

    const int group = (u32)p.heads / p.kv_heads;
    step.kv_head = KEY_TILES ? place.head : (u32)place.head / group;
    holding = false;
    NO_UNROLL for (int member = 0; member < (KEY_TILES ? group : 1); member++) {
      select_head(KEY_TILES ? place.head * group + member : place.head);
      if (!step.in_sequence(p)) break;
      if (KEY_TILES) walk_queries();
      else walk_keys();
    }
    if (!holding) write(Step::FIRST | Step::EMPTY | Step::CUT_RIGHT, KEY_TILES ? step.queries : step.keys);
    send(Step::LAST);
  }

  DEV void select_head(int head) {
    constexpr int SINKS_ONLY = -2147483647 - 1;
    const int left = p.lefts ? __ldg(p.lefts + head) : p.left;
    step.head = head;
    step.left = left == SINKS_ONLY ? -1 : left < 0 ? NO_BOUND : min(left, NO_BOUND);
    step.sink_tokens = min(max(p.sinks ? __ldg(p.sinks + head) : p.sink_tokens, 0), NO_BOUND);
  }

  DEV int diagonal(int query) const { return query + step.keys - step.queries; }

  // The window, and then the sink tokens that lie before it.
  DEV void walk_keys() {
    int first = max(diagonal(step.start) - step.left, 0) & -STEP;
    int last = min(diagonal(min(step.start + TILE, step.queries) - 1) + p.right, step.keys - 1);
    NO_UNROLL for (int part = 0; part < 2; part++) {
      walk(first, last);
      last = min(last, min(first, step.sink_tokens) - 1), first = 0;
    }
  }

  DEV void walk_queries() {
    const int reach = min(step.start + TILE, step.keys) - 1 - diagonal(0) + step.left;
    const int last = step.start < step.sink_tokens ? step.queries - 1 : min(reach, step.queries - 1);
    walk(max(step.start - diagonal(0) - p.right, 0), last);
  }

  // Adds the steps that hold tokens `first` to `last` and that the block mask keeps, from the last one down.
  DEV void walk(int first, int last) {
    if (last < first) return;
    constexpr int READS = 4;  // in flight for each lane
    const int lowest = (u32)first / STEP;
    NO_UNROLL for (int top = (u32)last / STEP; top >= lowest; top -= 32 * READS) {
      const u32 kept = read_mask<READS>(top - lane_index(), lowest);
      NO_UNROLL for (int read = 0; read < READS; read++)
        for (u32 lanes = __ballot_sync(ALL_LANES, kept >> read & 1); lanes; lanes &= lanes - 1)
          add((top - 32 * read - (__ffs(lanes) - 1)) * STEP);
    }
  }

  // Bit r says whether step `index - 32 r` is kept. Blocks beyond the mask, which a too small max_seqlen leaves, are not.
  template <int READS> DEV u32 read_mask(int index, int lowest) const {
    const u32 tile_block = (u32)step.start / (KEY_TILES ? p.block_k : p.block_q);
    const u32 steps_in_block = (u32)(KEY_TILES ? p.block_q : p.block_k) / STEP;
    const bool inside = tile_block < (KEY_TILES ? p.keep_columns : p.keep_rows);
    const unsigned char* line = p.keep + step.sequence * p.keep_batch_stride + step.head * p.keep_head_stride
                                + (u64)tile_block * (KEY_TILES ? 1 : p.keep_columns);
    u32 kept = 0;
    UNROLL for (int read = 0; read < READS; read++, index -= 32) {
      const u32 block = (u32)index / steps_in_block;
      u32 flag = index >= lowest && !p.keep;
      if (index >= lowest && p.keep && inside && block < (KEY_TILES ? p.keep_rows : p.keep_columns))
        flag = __ldg(line + (u64)block * (KEY_TILES ? p.keep_columns : 1));
      kept |= min(flag, 1u) << read;
    }
    return kept;
  }

  DEV void add(int position) {
    const int query = KEY_TILES ? position : step.start, key = KEY_TILES ? step.start : position;
    const int last_query = query + (KEY_TILES ? STEP : TILE) - 1, last_key = key + (KEY_TILES ? TILE : STEP) - 1;
    int flags = holding ? 0 : Step::FIRST;
    if (last_key > min(diagonal(query) + p.right, step.keys - 1)) flags |= Step::CUT_RIGHT;
    if (key < diagonal(last_query) - step.left && last_key >= step.sink_tokens) flags |= Step::CUT_LEFT;
    if (holding) send(0);
    write(flags, position);
    holding = true;
  }

  DEV void write(int flags, int position) {
    step.flags = flags, step.position = position;
    ring.acquire();
    if (lane_index() == 0) plan.steps[count % Plan::SIZE] = step;
  }

  DEV void send(int more_flags) {
    if (more_flags && lane_index() == 0) plan.steps[count % Plan::SIZE].flags |= more_flags;
    ring.publish(count++ % Plan::LEAD);
  }
};
