// The tile scheduler, which draws the tiles of a call without a KV cache, and walks each.
#pragma once
#include "roles.cuh"
#include "step_walker.cuh"

struct Place {
  int sequence, head;
  int rank, slots;  // the tile's turn among those of its head, and their number
};

// Tiles are numbered head by head, so that those running together share their loads in L2. The last heads are
// interleaved instead: their long tiles then start early, and the short ones fill the gaps at the end.
template <int ROWS> DEV Place locate(const Params& p, Sequences side, int heads, int tile) {
  int first_sequence = 0, units = side.batch * heads, slots = ceil_div(side.tokens, ROWS);
  if (side.offsets) {
    const int segment = side.find_segment<ROWS>((u32)tile / heads), first = side.first_slot<ROWS>(segment);
    first_sequence = segment - 1, units = heads, slots = side.first_slot<ROWS>(segment + 1) - first;
    tile -= first * heads;
  }
  const bool has_tail = !side.offsets || first_sequence == side.batch - 1;
  const int tail = has_tail ? min(units, ceil_div(p.tail_tiles, slots)) : 0;
  int first_unit = units - tail, together = tail;
  if (tile < first_unit * slots) first_unit = (u32)tile / slots, together = 1;
  tile -= first_unit * slots;
  const u32 unit = first_unit + (u32)tile % together;
  return {first_sequence + (int)(unit / heads), (int)(unit % heads), (int)((u32)tile / together), slots};
}

// A launch leaves its counter at zero, and launches on one stream never overlap, so these need no clearing.
__device__ u32 stream_counters[STREAMS];

template <bool KEY_TILES, int STEP, class Rules = EveryStep> class TileScheduler {
 public:
  template <class Shared> DEV TileScheduler(const Params& params, Shared* teams, int own)
      : p(params), suspects(teams[0].suspects), team(own), walker(params, teams[own].queue) {}

  DEV void run() {
    const Sequences side = KEY_TILES ? key_sequences(p, suspects) : query_sequences(p, suspects);
    const int heads = KEY_TILES ? p.kv_heads : p.heads;
    const int tiles = side.slots<TILE_ROWS>() * heads;
    for (int tile = blockIdx.x + team * gridDim.x; tile < tiles; tile = draw(tiles))
      schedule_tile(locate<TILE_ROWS>(p, side, heads, tile));
    walker.signal(Step::DONE);
  }

 private:
  const Params& p;
  const Suspects& suspects;
  const int team;
  StepWalker<KEY_TILES, STEP, Rules> walker;

  DEV int draw(int tiles) const {
    return draw_tile(p.tile_counter ? p.tile_counter : stream_counters + p.stream_index, tiles, TEAMS * gridDim.x);
  }

  DEV void schedule_tile(Place place) {
    Step& step = walker.step;
    step.sequence = place.sequence;
    query_sequences(p, suspects).measure(place.sequence, step.queries, step.outer_q);
    key_sequences(p, suspects).measure(place.sequence, step.keys, step.outer_k);
    // Under a causal mask, the last queries and the first keys have the most steps.
    step.start = (KEY_TILES ? place.rank : place.slots - 1 - place.rank) * TILE_ROWS;
    if (step.start >= (KEY_TILES ? step.keys : step.queries)) return;

    const int group = (u32)p.heads / p.kv_heads;
    step.kv_head = KEY_TILES ? place.head : (u32)place.head / group;
    const bool bad = step.sequence == suspects.last || (step.in_sequence(p) && step.too_long(p));
    walker.walk_tile(KEY_TILES ? place.head * group : place.head, KEY_TILES ? group : 1, bad);
  }
};
