// Gives each slot its row in the sorted order. One cluster counts the experts' slots, and then deals the rows out.
//
// Which of its expert's rows a slot gets differs from run to run. No result depends on that.
#include "cluster.cuh"
#include "instructions.cuh"
#include "sorted.cuh"

struct Params {
  const void* ids;
  int* places;  // each slot's row, or -1 if its id is invalid
  int* counts;  // each expert's slots, and then a zero for each GEMM to count its tiles from
  Group* groups;
  int slots, experts, most_groups;  // There are at most THREADS experts.
};

constexpr int IDS_IN_FLIGHT = 8;

struct Shared {
  int counts[THREADS];  // of this block's slots
  int next[THREADS], ends[THREADS], warp_rows[32];
};

// Calls `visit` with each of this thread's slots and its expert, which is -1 for an invalid id.
template <class Visit> DEV void for_each_slot(const Params& p, Visit visit) {
  constexpr int STRIDE = BLOCKS * THREADS;
  NO_UNROLL for (int first = blockIdx.x * THREADS + threadIdx.x; first < p.slots; first += IDS_IN_FLIGHT * STRIDE) {
    u64 ids[IDS_IN_FLIGHT];
    UNROLL for (int i = 0; i < IDS_IN_FLIGHT; i++) ids[i] = id_at<WIDE_IDS>(p.ids, min(first + i * STRIDE, p.slots - 1));
    UNROLL for (int i = 0; i < IDS_IN_FLIGHT; i++)
      if (first + i * STRIDE < p.slots) visit(first + i * STRIDE, ids[i] < p.experts ? (int)ids[i] : -1);
  }
}

// A thread finds its expert's rows, and this block's share of them. Returns how many rows all experts take.
DEV int share_out(const Params& p, Shared& shared) {
  const int expert = threadIdx.x, warp = threadIdx.x / 32;
  int count = 0, before = 0;
  if (expert < p.experts) {
    UNROLL for (int rank = 0; rank < BLOCKS; rank++) {
      const int part = BLOCKS > 1 ? load_from(rank, shared.counts + expert) : shared.counts[expert];
      count += part, before += rank < blockIdx.x ? part : 0;
    }
    if (blockIdx.x == 0) p.counts[expert] = count;
  }
  const int end = running_sum(padded(count));
  if (lane_index() == 31) shared.warp_rows[warp] = end;
  __syncthreads();  // Every warp has told its rows.
  const int rows = shared.warp_rows[lane_index()];
  const int first = __reduce_add_sync(ALL_LANES, lane_index() < warp ? rows : 0) + end - padded(count);
  shared.next[expert] = first + before, shared.ends[expert] = first + count;
  return __reduce_add_sync(ALL_LANES, rows);
}

#if BLOCKS > 1
#define CLUSTERED __cluster_dims__(BLOCKS, 1, 1)
#else
#define CLUSTERED
#endif

extern "C" __global__ __launch_bounds__(THREADS, 1) CLUSTERED void sparsetile_sort_slots(const __grid_constant__ Params p) {
  static_assert(THREADS == 32 * 32);
  __shared__ Shared shared;
  allow_next_kernel();
  shared.counts[threadIdx.x] = 0;
  __syncthreads();  // The counts are zero.
  for_each_slot(p, [&](int, int expert) {
    if (expert >= 0) atomicAdd(shared.counts + expert, 1);
  });
  BLOCKS > 1 ? cluster_sync() : __syncthreads();  // Every block has counted.
  const int rows = share_out(p, shared), thread = blockIdx.x * THREADS + threadIdx.x;
  BLOCKS > 1 ? cluster_sync() : __syncthreads();  // The shares are known, and no block reads another's counts any more.
  for_each_slot(p, [&](int slot, int expert) {
    const int row = expert < 0 ? -1 : atomicAdd(shared.next + expert, 1);
    p.places[slot] = row;
    if (row % GROUP == 0) p.groups[row / GROUP] = {expert, min(shared.ends[expert] - row, GROUP)};
  });
  NO_UNROLL for (int group = rows / GROUP + thread; group < p.most_groups; group += BLOCKS * THREADS) p.groups[group] = {};
  if (thread < 2) p.counts[p.experts + thread] = 0;
}
