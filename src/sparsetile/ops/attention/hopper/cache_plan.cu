// One thread block, which checks a batch's lengths, cuts its tiles into pieces, and numbers those in two queues.
#include "cache_workspace.cuh"

constexpr int WARPS = 8;

// The running sums of N values over the block's threads, and over the calls of `add`.
template <class T, int N> class Scan {
 public:
  T total[N] = {};

  // Replaces each value by the sum of those before it.
  DEV void add(T (&values)[N], T (&of_warps)[WARPS][N]) {
    T sums[N];
    UNROLL for (int i = 0; i < N; i++) {
      sums[i] = values[i];
      UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const T below = __shfl_up_sync(ALL_LANES, sums[i], distance);
        if (lane_index() >= distance) sums[i] += below;
      }
      if (lane_index() == 31) of_warps[threadIdx.x / 32][i] = sums[i];
    }
    __syncthreads();
    UNROLL for (int i = 0; i < N; i++) {
      UNROLL for (int warp = 0; warp < WARPS; warp++) {
        if (warp == threadIdx.x / 32) values[i] = total[i] + (sums[i] - values[i]);
        total[i] += of_warps[warp][i];
      }
    }
    __syncthreads();
  }
};

// How much there is to do for a request. Its steps are an estimate, which only steers the balance.
struct Load {
  int tiles, rows, steps, queue;

  DEV Load(const Params& p, const Request& request) {
    const int along = ceil_div(request.queries, p.tile_tokens);
    tiles = along * (p.heads / p.pack), rows = min(request.queries, p.tile_tokens) * p.pack;
    const int keys = request.keys - (p.right < NO_BOUND && along > 1 ? min(request.queries, request.keys) / 2 : 0);
    steps = max(ceil_div(min(keys, p.most_keys), KEY_STEP), 1);
    queue = along == 1 && rows <= 64 ? SHORT : LONG;
  }
  DEV float work() const { return (float)tiles * steps; }

  // A piece should end before the work `after` this request does, and take half of a block's share of its own,
  // unless no other request staggers the blocks. The lower bound on its size keeps all parts within PART_ROWS rows for each block,
  // but for those that keep a sum within `most_summed` keys.
  DEV int pieces(const Params& p, float after, float total) const {
    const float spread = fmaxf(0.75f * after + work() / (work() == total ? 1 : 2), total * max(rows, FEWEST_ROWS) / PART_ROWS);
    const int shortest = queue == LONG ? 8 : min(ceilf(total / p.blocks), 4.f);
    const int fewest = ceil_div(steps, p.most_summed / KEY_STEP);
    return p.spare_rows ? max(min((int)((float)steps * p.blocks / spread), steps / shortest), fewest) : 1;
  }
};

// The first blocks take short tiles, which are bound by memory, while the others take long ones. Half of the SMs can
// use all of the memory's bandwidth, and short tiles should end last, since they fill the gaps better.
DEV int count_short_blocks(const Params& p, const int (&items)[2], const float (&work)[2]) {
  const int share = ceilf(p.blocks * fminf(0.9f * work[SHORT] / fmaxf(work[LONG] + work[SHORT], 1.f), 0.5f));
  return min(max(share, p.blocks - items[LONG]), items[SHORT]);
}

extern "C" __global__ __launch_bounds__(32 * WARPS) void sparsetile_attention_cache_plan(const __grid_constant__ Params p) {
  __shared__ Suspects suspects;
  __shared__ float work_of_warps[WARPS][2];
  __shared__ int counts_of_warps[WARPS][4];
  allow_next_kernel();
  if (threadIdx.x < p.batch) prefetch_to_l1(index_address(p.cache_seqlens, threadIdx.x, p.wide_seqlens));
  check_values(p, suspects);
  const Workspace workspace{p};
  const int segments = p.batch + 2;

  // If a thread has several requests, the first pass leaves the work before each in the place of its first item.
  Scan<float, 2> work;
  Request request;
  float before;
  for (int first = 0; first < segments; first += blockDim.x) {
    const int segment = first + threadIdx.x;
    request = read_request(p, suspects, segment - 1);
    for (int line = 0; p.page_size && request.keys && line < 4; line++)  // The first steps take the last pages.
      prefetch_page(p, segment - 1, max(request.keys - 1 - 32 * line * p.box_keys, 0));
    const Load load(p, request);
    float own[2] = {load.queue == LONG ? load.work() : 0.f, load.queue == SHORT ? load.work() : 0.f};
    work.add(own, work_of_warps);
    before = load.queue == LONG ? own[LONG] : own[SHORT];
    if (segment < segments && segments > blockDim.x)
      workspace.requests()[segment] = request, workspace.first_items(0)[segment] = __float_as_int(before);
  }

  Scan<int, 4> counts;  // the items of the two queues, the merges, and the parts
  for (int first = 0; first < segments; first += blockDim.x) {
    const int segment = first + threadIdx.x;
    if (segment >= segments) request = {};
    else if (segments > blockDim.x) request = workspace.requests()[segment], before = __int_as_float(workspace.first_items(0)[segment]);
    const Load load(p, request);
    const float after = fmaxf((load.queue == LONG ? work.total[LONG] : work.total[SHORT]) - before - load.work(), 0.f);
    request.pieces = request.keys ? load.pieces(p, after, work.total[LONG] + work.total[SHORT]) : 1;
    const int items = load.tiles * request.pieces, merges = request.pieces > 1 ? request.queries * p.heads : 0;
    int own[4] = {load.queue == LONG ? items : 0, load.queue == SHORT ? items : 0, merges, merges * request.pieces};
    counts.add(own, counts_of_warps);
    request.first_merge = own[2], request.first_part = own[3];
    if (segment >= segments) continue;
    workspace.requests()[segment] = request;
    workspace.first_items(LONG)[segment] = own[LONG], workspace.first_items(SHORT)[segment] = own[SHORT];
  }

  if (threadIdx.x == 0) {
    const int items[2] = {counts.total[LONG], counts.total[SHORT]}, short_blocks = count_short_blocks(p, items, work.total);
    workspace.overview() = {{(u32)(p.blocks - short_blocks), (u32)short_blocks}, {items[LONG], items[SHORT]}, short_blocks, counts.total[2]};
  }
  for (int head = threadIdx.x; FP8 && head < p.kv_heads; head += blockDim.x) note_bad_scales(p, head);
}
