// What the tile schedulers of persistent kernels share: a counter, a queue, and the numbering of a ragged batch's tiles.
#pragma once
#include "pipeline.cuh"

// Draws the next tile for a whole warp. The first `dealt` tiles were dealt out by block index. Each of the launch's
// `tiles` is followed by one draw, so the counter wraps to zero with the last one, and needs no clearing.
DEV int draw_tile(u32* counter, int tiles, int dealt) {
  u32 drawn = 0;
  if (lane_index() == 0) drawn = atomicInc(counter, tiles - 1);
  return uniform(drawn) + dealt;
}

// Carries items of work from the scheduler's warp to the producer's, and on to the consumers.
//
// The scheduler leads the producer by at most LEAD items, and the producer must lead the oldest item that any other warp
// still reads by fewer than SIZE - LEAD. Those warps then need no barrier: an item is theirs once its first load arrives.
template <class Item> struct WorkQueue {
  static constexpr int SIZE = 16, LEAD = 4;
  Item items[SIZE];
  PipelineBarriers<LEAD> barriers;

  DEV void init() { barriers.init(1, 1); }
  DEV Item& operator[](u32 count) { return items[count % SIZE]; }

  // The producer's end of the queue.
  struct Reader {
    WorkQueue& queue;
    Pipeline<LEAD> pipeline;
    u32 count = 0;

    DEV explicit Reader(WorkQueue& shared) : queue(shared), pipeline(shared.barriers) {}
    DEV const Item& next() {
      pipeline.release(pipeline.wait());
      return queue[count++];
    }
  };
};

// Numbers the tiles of a batch without a pass over its offsets.
//
// A packed tensor is cut into segments: the tokens before the first sequence, each sequence, and those after the last.
// Segment g, starting at token t, starts at slot (t + (ROWS - 1) g) / ROWS. That leaves it enough slots for its tiles of
// ROWS tokens, and wastes at most one.
struct Sequences {
  const int* offsets;  // batch + 1 of them; if null, each sequence has `tokens` tokens
  int tokens, batch;

  DEV int segment_start(int segment) const {
    if (segment == 0) return 0;
    return segment == batch + 2 ? tokens : min(max(__ldg(offsets + segment - 1), 0), tokens);
  }
  template <int ROWS> DEV static int slot(int token, int segment) { return (token + (u64)segment * (ROWS - 1)) / ROWS; }
  template <int ROWS> DEV int first_slot(int segment) const { return slot<ROWS>(segment_start(segment), segment); }
  template <int ROWS> DEV int slots() const {
    return offsets ? slot<ROWS>(tokens, batch + 2) : batch * ceil_div(tokens, ROWS);
  }

  // Returns the segment that owns a slot. The whole warp searches, 32 ways at a time.
  template <int ROWS> DEV int find_segment(int wanted) const {
    int first = 0;
    for (int count = batch + 2; count > 1;) {
      const int stride = ceil_div(count, 32), ahead = lane_index() * stride;
      const u32 reached = __ballot_sync(ALL_LANES, ahead < count && first_slot<ROWS>(first + ahead) <= wanted);
      const int skipped = (31 - __clz(reached)) * stride;
      first += skipped, count = min(stride, count - skipped);
    }
    return first;
  }

  // `outer` is the batch index, or when packed the index of the token after the sequence.
  DEV void measure(int sequence, int& length, int& outer) const {
    outer = offsets ? segment_start(sequence + 2) : sequence;
    length = offsets ? max(outer - segment_start(sequence + 1), 0) : tokens;
  }
};
