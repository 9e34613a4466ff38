// What the tile schedulers of persistent kernels share: a warp, a counter, a queue, and the numbering of a ragged batch's tiles.
#pragma once
#include "pipeline.cuh"

// Gives each of a GEMM's 12 warps its role. Two warpgroups consume, and take the registers that the third does not need.
template <class Produce, class Schedule, class Consume> DEV void run_gemm_roles(Produce produce, Schedule schedule, Consume consume) {
  const int warp = uniform(threadIdx.x / 32);
  if (warp >= 8) {
    give_up_registers<40>();
    if (warp == 8) produce();
    else if (warp == 9) schedule();
  } else {
    claim_registers<232>();
    consume(warp);
  }
}

// Draws the next tile for a whole warp. The first `dealt` tiles were dealt out by block index. Each of the launch's
// `tiles` is followed by one draw, so the counter wraps to zero with the last one, and needs no clearing.
DEV int draw_tile(u32* counter, int tiles, int dealt) {
  u32 drawn = 0;
  if (lane_index() == 0) drawn = atomicInc(counter, tiles - 1);
  return uniform(drawn) + dealt;
}

// The last index below `count` that passes a test, as all up to it do, and index 0 at least. The whole warp searches, 32 ways
// at a time.
template <class Test> DEV int find_last(int count, Test passes) {
  int first = 0;
  while (count > 1) {
    const int stride = ceil_div(count, 32), ahead = lane_index() * stride;
    const int skipped = (31 - __clz(__ballot_sync(ALL_LANES, ahead < count && passes(first + ahead)))) * stride;
    first += skipped, count = min(stride, count - skipped);
  }
  return first;
}

// Numbers tiles down stripes of STRIPE rows of tiles, so that those running together share both operands in L2.
template <int STRIPE> DEV int2 tile_at(int index, int tiles_m, int tiles_n) {
  const int top = index / (STRIPE * tiles_n) * STRIPE, height = min(STRIPE, tiles_m - top), within = index - top * tiles_n;
  return {top + within % height, within / height};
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
    u32 count = 0;

    DEV explicit Reader(WorkQueue& shared) : queue(shared) {}
    DEV const Item& next() {
      Pipeline<LEAD> pipeline(queue.barriers, count);  // A producer has too few registers to keep it.
      pipeline.release(pipeline.wait());
      return queue[count++];
    }
  };
};

// The first and the last offset of a packed batch that cannot be trusted. An offset is suspect if it lies outside the
// tensor, or belongs to a decreasing pair of neighbours.
struct Suspects {
  int first, last;

  DEV static Suspects none() { return {0x7fffffff, -2}; }
  DEV bool any() const { return last >= 0; }
};

// Numbers the tiles of a batch without a prefix sum.
//
// A packed tensor is cut into segments: the tokens before the first sequence, each sequence, and those after the last.
// Segment g, starting at token t, starts at slot (t + (ROWS - 1) g) / ROWS. That leaves it enough slots for its tiles of
// ROWS tokens, and wastes at most one.
//
// All offsets from the first suspect one to the last read as the offset before them. So the sequence `suspects.last` takes
// all the tokens that are in doubt, the other sequences in doubt are empty, and no index can leave the tensor.
struct Sequences {
  const int* offsets;  // batch + 1 of them; if null, each sequence has `tokens` tokens
  int tokens, batch;
  const Suspects& suspects;

  // Says whether the offsets on both sides of the suspect ones are out of order too.
  DEV bool crosses_suspects() const { return segment_start(suspects.first) > segment_start(suspects.last + 2); }

  DEV int segment_start(int segment) const {
    if (segment > suspects.first && segment <= suspects.last + 1) segment = suspects.first;
    const int offset = __ldg(offsets + min(max(segment - 1, 0), batch));  // Without a branch, several reads overlap.
    return segment == 0 ? 0 : segment == batch + 2 ? tokens : offset;
  }
  template <int ROWS> DEV static int slot(int token, int segment) { return (token + (u64)segment * (ROWS - 1)) / ROWS; }
  template <int ROWS> DEV int first_slot(int segment) const { return slot<ROWS>(segment_start(segment), segment); }
  template <int ROWS> DEV int slots() const {
    return offsets ? slot<ROWS>(tokens, batch + 2) : batch * ceil_div(tokens, ROWS);
  }

  // Returns the segment that owns a slot. The whole warp searches.
  template <int ROWS> DEV int find_segment(int wanted) const {
    return find_last(batch + 2, [&](int segment) { return first_slot<ROWS>(segment) <= wanted; });
  }

  // `outer` is the batch index, or when packed the index of the token after the sequence.
  DEV void measure(int sequence, int& length, int& outer) const {
    outer = offsets ? segment_start(sequence + 2) : sequence;
    length = offsets ? outer - segment_start(sequence + 1) : tokens;
  }
};
