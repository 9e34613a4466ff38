// Numbers the tiles of a batch without a pass over cu_seqlens, and finds the tile that has a given number.
//
// A packed tensor is cut into segments: the tokens before the first sequence, each sequence, and those after the last.
// Segment g, starting at token t, starts at slot (t + (ROWS - 1) g) / ROWS. That leaves it enough slots and wastes at
// most one, whatever max_seqlen says. Lengths are clamped here, so no later index can leave a tensor.
#pragma once
#include "problem.cuh"

// One side of the problem: the queries or the keys.
struct Side {
  const int* cu_seqlens;
  int tokens, batch;

  DEV static Side queries(const Params& p) { return {p.cu_seqlens_q, p.tokens_q, p.batch}; }
  DEV static Side keys(const Params& p) { return {p.cu_seqlens_k, p.tokens_k, p.batch}; }

  DEV int segment_start(int segment) const {
    if (segment == 0) return 0;
    return segment == batch + 2 ? tokens : min(max(__ldg(cu_seqlens + segment - 1), 0), tokens);
  }
  template <int ROWS> DEV static int slot(int token, int segment) { return (token + (u64)segment * (ROWS - 1)) / ROWS; }
  template <int ROWS> DEV int first_slot(int segment) const { return slot<ROWS>(segment_start(segment), segment); }
  template <int ROWS> DEV int slots() const {
    return cu_seqlens ? slot<ROWS>(tokens, batch + 2) : batch * ceil_div(tokens, ROWS);
  }

  // The segment that owns a slot. The whole warp searches, 32 ways at a time.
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

  DEV void measure(int sequence, int& length, int& outer) const {
    outer = cu_seqlens ? segment_start(sequence + 2) : sequence;
    length = cu_seqlens ? max(outer - segment_start(sequence + 1), 0) : tokens;
  }
};

struct Place {
  int sequence, head;
  int rank, slots;  // the tile's turn among those of its head, and their number
};

// Tiles are numbered head by head, so that those running together share their loads in L2. The last heads are
// interleaved instead: their long tiles then start early, and the short ones fill the gaps at the end.
template <int ROWS> DEV Place locate(const Params& p, Side side, int heads, int tile) {
  int first_sequence = 0, units = side.batch * heads, slots = ceil_div(side.tokens, ROWS);
  if (side.cu_seqlens) {
    const int segment = side.find_segment<ROWS>((u32)tile / heads), first = side.first_slot<ROWS>(segment);
    first_sequence = segment - 1, units = heads, slots = side.first_slot<ROWS>(segment + 1) - first;
    tile -= first * heads;
  }
  const bool has_tail = !side.cu_seqlens || first_sequence == side.batch - 1;
  const int tail = has_tail ? min(units, ceil_div(p.tail_tiles, slots)) : 0;
  int first_unit = units - tail, together = tail;
  if (tile < first_unit * slots) first_unit = (u32)tile / slots, together = 1;
  tile -= first_unit * slots;
  const u32 unit = first_unit + (u32)tile % together;
  return {first_sequence + (int)(unit / heads), (int)(unit % heads), (int)((u32)tile / together), slots};
}

// The fp32 sums of dQ for the QUERY_STEP queries at `token`, in the order of the threads that add to them.
DEV float* dq_sums_of(const Params& p, const Step& step, int token) {
  const int first = p.cu_seqlens_q ? Side::slot<QUERY_STEP>(step.outer_q - step.queries, step.sequence + 1)
                                   : step.sequence * ceil_div(p.tokens_q, QUERY_STEP);
  return p.dq_sums + ((i64)(first + (u32)token / QUERY_STEP) * p.heads + step.head) * (QUERY_STEP * HEAD_DIM);
}
