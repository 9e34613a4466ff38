// The antidiagonal estimator's GEMM over whole groups. It fills the workspace that portable/scoring.py describes.
//
// A cluster of two blocks takes 256 query groups by 256 key groups. Each block loads half of the keys for both. A step is
// 64 channels of one token of every group.
#include "cluster.cuh"
#include "scheduler.cuh"
#include "wgmma.cuh"

struct Params {
  TensorMap q_map, k_map;  // (channel, token of a group, whole group, head, sequence), in boxes of 64 and of 128 groups
  float* space;            // (planes, band_groups, band_key_tiles * CELLS)
  int first_plane, planes, first_group, band_groups, band_key_tiles;
  int groups, key_tiles;  // the part of the band that is scored here
  int heads, sharing, queries, keys, causal, lag;
  float scale;
};

using Element = Half<BF16>;

constexpr int SIDE = 256, CELLS = SIDE / CELL, STAGES = 4, CONSUMER_WARPS = 8;
constexpr int STEPS = STRIDE * PIECES, HELD_STEPS = 3;
enum NamedBarrier { TURN = 1 };
static_assert(HELD_STEPS < STAGES, "the first warpgroup's last step needs a free stage");
static_assert(STEPS >= STAGES, "the first warpgroup must not pass two turns before the second takes one");
static_assert(CELL >= 4 && CELL <= 32, "a lane stores four cells at a time");

struct Place {
  int plane, group, key_tile;  // They count from the band's first. The plane is negative after the last tile.
};

struct Shared {
  Buffer<Element, 64, 64> q[STAGES][2];
  Buffer<Element, SIDE, 64> k[STAGES];
  PipelineBarriers<STAGES> barriers;
  WorkQueue<Place> queue;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEV int own_rank() { return blockIdx.x % 2; }

// The first of a warpgroup's 64 query groups. On the diagonal, this gives both blocks the same work.
DEV int first_row(const Place& place, int warpgroup) { return place.group + 64 * (warpgroup ? 3 - own_rank() : own_rank()); }

// How many of a tile's key groups are seen by the `count` query groups from `group` on. It may be negative, or above SIDE.
DEV int reach(const Params& p, int group, int count, int key_tile) {
  const int first = (p.first_group + group) * STRIDE - p.lag;
  const int end = min(first + min(count, p.groups - group) * STRIDE, p.queries);
  if (end <= max(first, 0)) return 0;
  const int seen = p.causal ? max(p.keys - (p.queries - end), 0) : p.keys;
  return (seen + (p.causal && p.lag ? 0 : STRIDE - 1)) / STRIDE - key_tile * SIDE;
}

// Gives each tile to the cluster that should be free first. Every block works out the same deal, so none has to tell another.
// Tiles on the diagonal take less time. Dealt in turn, the tiles that share an operand would drift apart, and read it again.
struct Dealer {
  static constexpr int MOST_CLUSTERS = 96;  // No Hopper GPU has more than 144 SMs.
  static constexpr u32 TICK = 128, WHOLE = 16 * TICK, CUT = 12 * TICK;
  u32 clocks[MOST_CLUSTERS / 32];  // TICK x the time + the cluster

  DEV Dealer() {
    UNROLL for (int i = 0; i < MOST_CLUSTERS / 32; i++) clocks[i] = 32 * i + lane_index() < gridDim.x / 2 ? 32 * i + lane_index() : ~0u;
  }

  // Says whether the tile is this cluster's.
  DEV bool deal(bool whole) {
    u32 earliest = ~0u;
    UNROLL for (const u32 clock : clocks) earliest = min(earliest, clock);
    earliest = __reduce_min_sync(ALL_LANES, earliest);
    UNROLL for (u32& clock : clocks) clock += clock != earliest ? 0 : whole ? WHOLE : CUT;
    return earliest % TICK == blockIdx.x / 2;
  }
};

// Only tiles that something sees are dealt out. Heads that share their keys lie side by side.
DEV void schedule(const Params& p, Shared& shared) {
  Pipeline<WorkQueue<Place>::LEAD> pipeline(shared.queue.barriers);
  const int rows = ceil_div(p.groups, SIDE), together = p.planes % p.sharing ? 1 : p.sharing;
  const int tiles = p.planes * rows * p.key_tiles;
  u32 count = 0;
  const auto send = [&](bool sends, const Place& place) {
    const u32 entry = pipeline.acquire();
    if (sends) shared.queue[count] = place;
    pipeline.commit(entry), count++;
  };
  Dealer dealer;
  NO_UNROLL for (int first = 0; first < tiles; first += 32) {
    const int2 at = tile_at<8>(min(first + lane_index(), tiles - 1), p.planes * rows, p.key_tiles);
    const Place place{at.x / together / rows * together + at.x % together, at.x / together % rows * SIDE, at.y};
    const u32 whole = __ballot_sync(ALL_LANES, reach(p, place.group, SIDE / 2, place.key_tile) >= SIDE);
    u32 visible = __ballot_sync(ALL_LANES, first + lane_index() < tiles && reach(p, place.group, SIDE, place.key_tile) > 0);
    NO_UNROLL for (; visible; visible &= visible - 1) {
      const u32 lane = visible & -visible;
      if (dealer.deal(whole & lane)) send(lane == 1u << lane_index(), place);
    }
  }
  send(lane_index() == 0, {-1});
}

DEV void produce(const Params& p, Shared& shared) {
  Pipeline<STAGES> pipeline(shared.barriers);
  WorkQueue<Place>::Reader places(shared.queue);
  for (;;) {
    const Place place = places.next();
    if (place.plane < 0) break;
    const int sequence = (p.first_plane + place.plane) / p.heads, head = (p.first_plane + place.plane) % p.heads;
    const int kv_head = head / p.sharing, key_group = place.key_tile * SIDE + own_rank() * SIDE / 2;
    NO_UNROLL for (int step = 0; step < STEPS; step++) {
      const int channel = step % PIECES * 64, key = step / PIECES, query = STRIDE - 1 - key - p.lag;
      const int token = query & (STRIDE - 1), shift = p.first_group + (query - token) / STRIDE;
      const u32 stage = pipeline.acquire(), full = pipeline.full(stage);
      if (elect_one()) {
        barrier_expect(full, sizeof(shared.q[0]) + sizeof(shared.k[0]));
        const u32 half = shared.k[stage].tile().rows<SIDE / 2>(own_rank() * SIDE / 2).address;
        tma_multicast(half, p.k_map, {channel, key, key_group, kv_head, sequence}, full, 0b11);
        UNROLL for (int warpgroup = 0; warpgroup < 2; warpgroup++)
          shared.q[stage][warpgroup].tile().load(p.q_map, {channel, token, shift + first_row(place, warpgroup), head, sequence}, full);
      }
      __syncwarp();
    }
  }
  pipeline.commit(pipeline.acquire());  // An empty stage makes the consumers look at the last place.
}

// Gives this lane the sum of its own and its neighbour's `second` if it has the bit, and else of their `first`.
DEV float fold_lanes(float first, float second, int bit) {
  const bool set = lane_index() & bit;
  return (set ? second : first) + __shfl_xor_sync(ALL_LANES, set ? first : second, bit);
}

struct Consumer {
  const Params& p;
  Shared& shared;
  int warp;
  Pipeline<STAGES> pipeline{shared.barriers};
  Accumulator<SIDE> scores;

  // Either block's producer writes to this stage.
  DEV void release(u32 stage) const {
    __syncwarp();
    if (lane_index() < 2) arrive_in(lane_index(), shared.barriers.empty + stage);
    __syncwarp();
  }

  // The second warpgroup holds back its last steps until the first has started all of its own. So each works out its
  // exponentials while the other multiplies.
  DEV void take_turn(int step) const {
    if (warp >= 4 && step == STEPS - HELD_STEPS) named_barrier_sync<32 * CONSUMER_WARPS>(TURN);
  }
  DEV void pass_turn() const {
    if (warp < 4) named_barrier_arrive<32 * CONSUMER_WARPS>(TURN);
  }

  // Keeps pace with the others in a tile of which it sees nothing.
  DEV void skip(u32 stage) {
    NO_UNROLL for (int step = 0; step < STEPS; step++) take_turn(step), release(step ? pipeline.wait() : stage);
    pass_turn();
  }

  // Scores the first COLS key groups. The tile's first stage has arrived.
  template <int COLS> DEV void multiply(u32 stage) {
    u32 held = 0;
    pin(scores);
    NO_UNROLL for (int step = 0; step < STEPS; step++) {
      take_turn(step);
      if (step) stage = pipeline.wait();
      const Tile<Element, 64, 64> q{within_block(shared.q[stage] + warp / 4)};
      const Tile<Element, SIDE, 64> k{within_block(shared.k + stage)};
      wgmma_fence();
      UNROLL for (int slice = 0; slice < 4; slice++)
        Wgmma<COLS>::template ss<Element, false>(scores, q.k_major(slice), k.k_major(slice), step || slice);
      wgmma_commit();
      wgmma_wait<1>();
      if (step) release(held);
      held = stage;
    }
    pass_turn();
    wgmma_wait<0>(scores);
    release(held);
  }

  // Even lanes store the cells of a quad's upper row, and odd ones those of its lower.
  DEV void store(const Place& place, int row) {
    const int seen[2] = {reach(p, row, 1, place.key_tile), reach(p, row + 8, 1, place.key_tile)};
    // A product that fused with the subtraction would not give 0 at the peak.
    UNROLL for (int i = 0; i < SIDE / 2; i++) scores[i] = __fmul_rn(scores[i], p.scale);
    if (__any_sync(ALL_LANES, min(seen[0], seen[1]) < SIDE)) {
      UNROLL for (int i = 0; i < SIDE / 2; i++)
        if (column_offset(i) >= seen[row_half(i)] - lane_index() % 4 * 2) scores[i] = -INF;
    }
    float peaks[2] = {-INF, -INF};
    UNROLL for (int i = 0; i < SIDE / 2; i++) peaks[row_half(i)] = fmaxf(peaks[row_half(i)], scores[i]);
    UNROLL for (int half = 0; half < 2; half++) {
      const float peak = quad_max(peaks[half]);
      peaks[half] = peak == -INF ? 0.f : peak;
    }

    constexpr int WIDTH = CELL < 8 ? 8 : CELL;  // the columns of a sum, which two lanes still share
    float sums[SIDE / WIDTH];
    UNROLL for (int j = 0; j < SIDE / WIDTH; j++) {
      float rows[2];
      UNROLL for (int i = 0; i < WIDTH / 2; i++) {
        const float weight = exp2f(scores[j * WIDTH / 2 + i] - peaks[row_half(i)]);
        rows[row_half(i)] = column_offset(i) ? rows[row_half(i)] + weight : weight;
      }
      sums[j] = fold_lanes(rows[0], rows[1], 1);
    }

    const int own_row = row + lane_index() % 2 * 8, second = lane_index() / 2 % 2;
    const float peak = lane_index() % 2 ? peaks[1] : peaks[0];
    float* cells = p.space + (((i64)place.plane * p.band_groups + own_row) * p.band_key_tiles + place.key_tile) * CELLS + 4 * second;
    UNROLL for (int first = 0; first < CELLS; first += 8) {
      float four[4];
      if constexpr (CELL == 4) {  // Each lane has every other cell.
        UNROLL for (int i = 0; i < 2; i++) {
          const float early = sums[first / 2 + i], late = sums[first / 2 + 2 + i];
          const float other = __shfl_xor_sync(ALL_LANES, second ? early : late, 2);
          four[2 * i] = second ? other : early, four[2 * i + 1] = second ? late : other;
        }
      } else {
        UNROLL for (int i = 0; i < 4; i++) four[i] = fold_lanes(sums[first + i], sums[first + 4 + i], 2);
      }
      UNROLL for (int i = 0; i < 4; i++) four[i] = peak + __log2f(four[i]);
      if (own_row < p.groups) *(float4*)(cells + first) = {four[0], four[1], four[2], four[3]};
    }
    __syncwarp();
  }

  DEV void run() {
    fill(scores, 0.f);
    NO_UNROLL for (u32 count = 0;; count++) {
      const u32 stage = pipeline.wait();
      const Place place = shared.queue[count];
      if (uniform(place.plane) < 0) return;
      const int row = first_row(place, warp / 4), columns = uniform(reach(p, row, 64, place.key_tile));
      if (columns > 192) multiply<256>(stage);
      else if (columns > 128) multiply<192>(stage);
      else if (columns > 64) multiply<128>(stage);
      else if (columns > 0) multiply<64>(stage);
      else skip(stage);
      if (columns > 0) store(place, row + warp % 4 * 16 + lane_index() / 4);
    }
  }
};

extern "C" __global__ __launch_bounds__(384, 1) __cluster_dims__(2, 1, 1) void sparsetile_score_whole_groups(
    const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  if (threadIdx.x == 0) {
    prefetch_map(p.q_map), prefetch_map(p.k_map);
    shared.barriers.init(1, 2 * CONSUMER_WARPS);
    shared.queue.init();
    fence_barrier_init();
    fence_async_proxy();
  }
  cluster_sync();  // Both blocks' barriers exist before anything signals them.

  run_gemm_roles([&] { produce(p, shared); }, [&] { schedule(p, shared); }, [&](int warp) { Consumer{p, shared, warp}.run(); });
  __syncwarp();
  cluster_sync();  // No block leaves while the other may reach its shared memory.
}
