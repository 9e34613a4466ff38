// Which part of which row a thread holds, and sums over a row.
//
// A team of LANES threads in each of CLUSTER blocks holds a row in registers. Rows of an odd width start anywhere in a
// 16-byte vector, so a row is cut into a body of whole aligned vectors, dealt out to the team in turn, and its edges:
// the few elements before and after the body, which are read one by one. No access leaves the row.
#pragma once
#include "pieces.cuh"

constexpr int MEMBERS = LANES * CLUSTER, WARPS = MEMBERS / 32, WARP_LANES = LANES < 32 ? LANES : 32;
static_assert(LANES == THREADS || (LANES <= 32 && CLUSTER == 1), "a team of several warps needs whole blocks");

#include "exchange.cuh"

struct Params {
  char* out;  // may be x
  const char* x;  // in the backward pass, the gradient
  const char *probs, *mask;
  i64 inner_stride, middle_stride, outer_stride;  // of the mask, over up to three leading dimensions
  u64 per_inner, per_middle, per_query;
  u32 inner, middle, queries, rows;
  int width, causal_offset;
  float scale;
};

// n / d, given 2^63 / d rounded up. Exact for n and d below 2^31.
DEV u32 divide(u32 n, u64 per_d) { return __umul64hi(2 * n, per_d); }

// How many elements lie between element `first` of the array and the next whole vector.
DEV int to_alignment(i64 first) { return ALIGNED ? 0 : (int)(-first & (VECTOR - 1)); }

struct Row {
  u32 index;
  int member;  // this thread's place in the team
  int width;   // 0 for a row past the last, whose threads must still take part in shuffles
  int head, body;  // the columns before the body, and in it
  i64 offset;      // in bytes

  DEV explicit Row(const Params& p) {
    index = blockIdx.x / CLUSTER * (THREADS / LANES) + threadIdx.x / LANES;
    member = blockIdx.x % CLUSTER * LANES + threadIdx.x % LANES;
    width = index < p.rows ? p.width : 0;
    const i64 first = (i64)index * p.width;
    head = ALIGNED ? 0 : min(to_alignment(first), width);
    body = (width - head) & -VECTOR;
    offset = first * BYTES;
  }
};

// The pieces of a row that one thread holds. Each kind says where its piece `i` starts, and whether the row has it.
struct Body {
  static constexpr int PIECES = VECTORS, COUNT = VECTOR;
  static DEV int column(const Row& row, int i) { return row.head + (row.member + i * MEMBERS) * VECTOR; }
  static DEV int limit(const Row& row) { return row.head + row.body; }
};
struct Edges {
  static constexpr int PIECES = (2 * VECTOR + MEMBERS - 1) / MEMBERS, COUNT = 1;
  static DEV int column(const Row& row, int i) {
    const int slot = row.member + i * MEMBERS;
    return slot < row.head ? slot : slot + row.body;
  }
  static DEV int limit(const Row& row) { return row.width; }
};

// Left alone, ptxas saves registers by working on the first loads before it starts the last, and so waits for memory
// several times over.
DEV void finish_starting_loads(const Params& p) { scheduling_fence(p.width); }

template <int AMONG> DEV float lanes_max(float value) {
  UNROLL for (int step = AMONG / 2; step; step /= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}
template <int AMONG> DEV float lanes_sum(float value) {
  UNROLL for (int step = AMONG / 2; step; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

// After an exchange, each group of READERS lanes reads the results of all the team's warps, READS to a lane.
constexpr int READERS = WARPS < 1 ? 1 : WARPS < 32 ? WARPS : 32, READS = WARPS / READERS;
DEV int entry_read(int i) { return lane_index() % READERS + i * READERS; }
