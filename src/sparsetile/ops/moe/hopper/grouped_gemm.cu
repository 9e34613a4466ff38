// The grouped GEMM: each sorted row of q times its expert's weight, with both scales.
//
// A tile is 128 rows of one expert by 256 rows of its weight. If GATED, those are 128 rows of the gate and the same of up.
// One warp claims tiles and finds them from the experts' counts, and another has TMA load them. Each of the two consumer
// warpgroups multiplies 64 rows.
//
// A step is 128 bytes of each row. STEPS is their number, less as many periods as the main loop can add.
#include "activation.cuh"
#include "cluster.cuh"
#include "fold.cuh"
#include "instructions.cuh"
#include "scheduler.cuh"
#include "sorted.cuh"
#include "wgmma.cuh"

struct Params {
  TensorMap q_map;       // in boxes of 64 rows and 128 bytes
  TensorMap weight_map;  // every expert's rows as one matrix, in boxes of 128 rows and 128 bytes
  TensorMap out_map;     // in boxes of a group's rows and 128 bytes
  const float *q_scales, *weight_scales;
  int* counts;  // as sort_slots.cu leaves them
  float* out;   // if it is fp32
  int experts, outputs, steps;
};

using Input = Conditional<FP8, e4m3, s8>;
using Acc = SumOf<Input>;

constexpr bool GATED = ACTIVATION != IDENTITY;
constexpr int ROWS = 128, CHANNELS = 256, DEPTH = 128, ACC_SIZE = CHANNELS / 2;
constexpr int WIDTH = GATED ? CHANNELS / 2 : CHANNELS;  // of a tile's results
constexpr int STAGES = 4, TILES_AHEAD = 2, CONSUMER_WARPS = 8;
constexpr int BAND = 8;      // Tiles of rows that run together, so that they share the weight in L2.
constexpr int STAGED = 128;  // results of each row that a warp stores at once
constexpr int TURN = 2;      // steps that a warpgroup multiplies before the other does
// An fp8 sum is folded once a period, a part after each turn. The first run starts from zero, so a sum that consists of
// little else needs shorter runs. docs/design/gemm-kernels.md derives their length.
constexpr int PERIOD = STEPS > 4 ? 4 : 2;
constexpr int HEAD = PERIOD + TURN;  // steps before the main loop
static_assert(STEPS <= HEAD + PERIOD);
enum NamedBarrier { FIRST_TURN = 1 };

struct Place {
  int expert, first_row, rows, first_output;  // There are no rows after the last tile.
  bool alone;                                 // whether no other tile reads this part of the weight
};

struct alignas(16) Work {
  float channel_scales[CHANNELS];  // in the order of `scale_index`
  Place place;
};

using Staging = Buffer<u16, GROUP, STAGED>;

struct Shared {
  Buffer<Input, ROWS, DEPTH> q[STAGES];
  Buffer<Input, CHANNELS, DEPTH> weight[STAGES];
  Staging staging[CONSUMER_WARPS];
  Work work[TILES_AHEAD];
  PipelineBarriers<STAGES> stages;
  PipelineBarriers<TILES_AHEAD> tiles;
  u64 wanted;  // The producer will soon need another tile.
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Tiles are numbered expert by expert. A whole warp searches 32 experts at a time, from where it found the last tile.
struct TileFinder {
  int first_expert = 0, tiles_before = 0, rows_before = 0;

  DEV Place find(const Params& p, int index) {
    const int tiles_n = ceil_div(p.outputs, WIDTH), lane = lane_index();
    NO_UNROLL for (; first_expert < p.experts; first_expert += 32) {
      const int count = first_expert + lane < p.experts ? p.counts[first_expert + lane] : 0;
      const int tiles = ceil_div(count, ROWS) * tiles_n;
      const bool passed = tiles_before + running_sum(tiles) <= index;
      const int owner = __popc(__ballot_sync(ALL_LANES, passed));
      const int first_tile = tiles_before + __reduce_add_sync(ALL_LANES, passed ? tiles : 0);
      const int first_row = rows_before + __reduce_add_sync(ALL_LANES, passed ? padded(count) : 0);
      if (owner < 32) {
        const int length = __shfl_sync(ALL_LANES, count, owner);
        const int2 tile = tile_at<BAND>(index - first_tile, ceil_div(length, ROWS), tiles_n);
        return {first_expert + owner, first_row + tile.x * ROWS, min(length - tile.x * ROWS, ROWS), tile.y * WIDTH, length <= ROWS};
      }
      tiles_before = first_tile, rows_before = first_row;
    }
    return {};
  }
};

// The row of all experts' weights at which a half of the tile starts.
DEV int first_channel(const Params& p, const Place& place, int half) {
  return GATED ? (2 * place.expert + half) * p.outputs + place.first_output
               : place.expert * p.outputs + place.first_output + half * CHANNELS / 2;
}

// The four scales that a consumer thread needs of 16 channels lie together.
DEV int scale_index(int channel) { return channel / 16 * 16 + channel % 8 / 2 * 4 + channel / 8 % 2 * 2 + channel % 2; }

// A block claims its next tile only when it is about to need one, so the blocks end together.
DEV void schedule(const Params& p, Shared& shared) {
  Pipeline<TILES_AHEAD> tiles(shared.tiles);
  TileFinder finder;
  int index = blockIdx.x;
  NO_UNROLL for (u32 done = 0;; done++) {
    const Place place = finder.find(p, index);
    float scales[CHANNELS / 32];
    UNROLL for (int i = 0; i < CHANNELS / 32; i++) {
      const int channel = 32 * i + lane_index();
      const bool inside = place.rows && place.first_output + channel % WIDTH < p.outputs;
      scales[i] = inside ? p.weight_scales[first_channel(p, place, i / 4) + channel % (CHANNELS / 2)] : 0.f;
    }
    const u32 entry = tiles.acquire();
    UNROLL for (int i = 0; i < CHANNELS / 32; i++) shared.work[entry].channel_scales[32 * i + scale_index(lane_index())] = scales[i];
    if (lane_index() == 0) shared.work[entry].place = place;
    tiles.commit(entry);
    if (!place.rows) return;
    barrier_wait(shared_address(&shared.wanted), done % 2);
    index = uniform(lane_index() ? 0 : gridDim.x + atomicAdd(p.counts + p.experts + GATED, 1));
  }
}

DEV void produce(const Params& p, Shared& shared) {
  Pipeline<STAGES> pipeline(shared.stages);
  Pipeline<TILES_AHEAD> tiles(shared.tiles);
  NO_UNROLL for (bool started = false;; started = true) {
    const u32 entry = tiles.wait();
    const Place place = shared.work[entry].place;
    tiles.release(entry);
    if (!place.rows) return;
    const int channels[2] = {first_channel(p, place, 0), first_channel(p, place, 1)}, boxes = ceil_div(place.rows, 64);
    if (!started) {  // The weight can be on its way while smooth-quant ends.
      const int step = lane_index() / 2;
      if (step < min(p.steps, STAGES)) tma_prefetch(p.weight_map, step * DEPTH, first_channel(p, place, lane_index() % 2));
      wait_for_earlier_kernel();
    }
    const CacheHint hint = place.alone ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
    NO_UNROLL for (int step = 0; step < p.steps; step++) {
      const u32 stage = pipeline.acquire(), full = pipeline.full(stage);
      if (elect_one()) {
        const auto q = shared.q[stage].tile();
        const auto weight = shared.weight[stage].tile();
        barrier_expect(full, weight.BYTES + boxes * q.BYTES / 2);
        UNROLL for (int half = 0; half < 2; half++) {
          tma_load(weight.address + half * weight.BYTES / 2, p.weight_map, step * DEPTH, channels[half], full, hint);
          if (half < boxes) tma_load(q.address + half * q.BYTES / 2, p.q_map, step * DEPTH, place.first_row + 64 * half, full);
        }
        if (step == max(p.steps - STAGES, 0)) barrier_arrive(shared_address(&shared.wanted));
      }
      __syncwarp();
    }
  }
}

DEV float gated(float gate, float up) { return activate<ACTIVATION>(gate) * up; }
DEV u32 pair_of(float low, float high) { return pack<Half<OUTPUT == BF16>>(low, high); }

// A warp's 16-bit results of its last tile. They wait in registers, and leave in two turns of the next tile.
struct Results {
  static constexpr int PARTS = WIDTH / STAGED;
  // A thread's first LATE results wait as their two factors, so that their activation runs beside MMAs.
  // More would spill, and so would any beside the exact GELU or beside an fp8 sum of another length.
  static constexpr int LATE = 24;
  static constexpr bool DEFERS = GATED && ACTIVATION != GELU && (!FP8 || STEPS == HEAD + TURN);

  u32 pairs[PARTS][STAGED / 4];
  float gates[LATE], ups[LATE];
  int row = -1, column;  // The row is negative if there are none.

  DEV void leave(const Params& p, Staging& staging, int turn) {
    if (OUTPUT == FP32) return;
    if (DEFERS && turn == 0) activate_late();
    else if (turn - DEFERS < PARTS) store(p, staging, turn - DEFERS);
  }

  DEV void activate_late() {
    if (row >= 0) {
      UNROLL for (int i = 0; i < LATE; i += 2) pairs[0][i / 2] = pair_of(gated(gates[i], ups[i]), gated(gates[i + 1], ups[i + 1]));
    } else {
      discard(pairs[0]);
    }
    discard(gates), discard(ups);
  }

  DEV void store(const Params& p, Staging& staging, int part) {
    if (row >= 0) {
      wait_for_own_stores();
      const u32 address = opaque(staging.tile().fragment(0));
      UNROLL for (int k = 0; k < STAGED / 16; k++)
        stmatrix((address ^ k % 4 << 5) + k / 4 * staging.tile().PANEL_BYTES, pairs[part] + 4 * k);
      fence_async_proxy();
      __syncwarp();
      if (elect_one()) {
        UNROLL for (int panel = 0; panel < STAGED / 64; panel++)
          tma_store(p.out_map, column + part * STAGED + 64 * panel, row, staging.tile().panel(panel).address);
        tma_commit();
      }
      __syncwarp();
    }
    if (part == PARTS - 1) row = -1;
    discard(pairs[part]);
  }
};

using FoldedTotals = Totals<ACC_SIZE, PERIOD, PERIOD / TURN, 1>;

struct Consumer {
  const Params& p;
  Shared& shared;
  int warp;
  Pipeline<STAGES, true> pipeline{shared.stages};
  PingPong<true, FIRST_TURN> turns{warp / 4};
  Results results;

  // The warpgroups take turns of COUNT steps. While one folds or stores, the other's MMAs keep the tensor cores busy.
  // `both` is false in a tile of up to 64 rows. `meanwhile` runs beside the turn's last MMAs.
  template <int COUNT, bool FIRST, class Meanwhile> DEV void take_turn(Acc (&acc)[ACC_SIZE], bool both, Meanwhile meanwhile) {
    u32 stage = pipeline.wait();
    if (both) turns.wait();
    pin(acc);
    UNROLL for (int step = 0; step < COUNT; step++) {
      const u32 before = stage;
      if (step) stage = pipeline.wait();
      const auto q = shared.q[stage].tile().rows<64>(warp / 4 * 64);
      wgmma_fence();
      UNROLL for (int k = 0; k < DEPTH / 32; k++) {
        Wgmma<CHANNELS>::ss<Input, false>(acc, q.k_major(k), shared.weight[stage].tile().k_major(k), !FIRST || step || k);
        if (step && !k) wgmma_commit(), wgmma_wait<1>(), pipeline.release(before);
      }
      wgmma_commit();
    }
    if (both) turns.pass();
    meanwhile();
    __syncwarp();
    wgmma_wait<0>(acc);
    pipeline.release(stage);
  }

  // Steps FROM to TO, counted from `first`.
  template <int FROM, int TO> DEV void run(Acc (&acc)[ACC_SIZE], FoldedTotals& totals, int first, bool both) {
    constexpr int END = TO < FROM / TURN * TURN + TURN ? TO : FROM / TURN * TURN + TURN;
#if FP8
    if constexpr (STEPS > PERIOD && FROM > 0 && FROM % TURN == 0) {
      // This always holds. Without a branch, ptxas moves the fold into the turn, or serialises the MMAs.
      if (p.steps > FROM) {
        if (FROM < HEAD) totals.start(acc, FROM / PERIOD * PERIOD, FROM % PERIOD);
        else totals.fold(acc, first + FROM / PERIOD * PERIOD, FROM % PERIOD);
        pin(acc);
      }
    }
#endif
    take_turn<END - FROM, FROM == 0>(acc, both, [&] {
      if (FROM == 0) results.leave(p, shared.staging[warp], 0);
      if (FROM == (PERIOD > TURN ? TURN : 0)) results.leave(p, shared.staging[warp], 1);  // The totals need their registers.
    });
    if constexpr (END < TO) run<END, TO>(acc, totals, first, both);
  }

  DEV void multiply(Acc (&acc)[ACC_SIZE], bool both) {
    FoldedTotals totals;
    discard(acc);
    run<0, (STEPS < HEAD ? STEPS : HEAD)>(acc, totals, 0, both);
    if constexpr (STEPS > HEAD) {
      NO_UNROLL for (int first = opaque(0);; first += PERIOD) {
        run<HEAD, STEPS>(acc, totals, first, both);
        if (first + STEPS == p.steps) break;
        if constexpr (STEPS < HEAD + PERIOD) run<STEPS, HEAD + PERIOD>(acc, totals, first, both);
      }
    }
#if FP8
    if (STEPS > PERIOD) totals.add_to(acc, STEPS > HEAD ? p.steps : STEPS);
#endif
  }

  DEV static float scaled(const Acc (&acc)[ACC_SIZE], const Work& work, const float (&row_scales)[2], int i) {
    const float4 four = ((const float4*)work.channel_scales)[i / 8 * 4 + lane_index() % 4];
    const float scales[4] = {four.x, four.y, four.z, four.w};
    return acc[i] * row_scales[row_half(i)] * scales[i / 4 % 2 * 2 + i % 2];
  }

  // The result of element i.
  DEV static float finish(const Acc (&acc)[ACC_SIZE], const Work& work, const float (&row_scales)[2], int i) {
    const float own = scaled(acc, work, row_scales, i);
    if constexpr (GATED) return gated(own, scaled(acc, work, row_scales, i + ACC_SIZE / 2));
    else return own;
  }

  // A quad's fp32 results fill a sector, so each thread stores its own.
  DEV void store_floats(const Acc (&acc)[ACC_SIZE], const Work& work, const float (&row_scales)[2], int row, int column) {
    const int first = column + lane_index() % 4 * 2;
    float* out = p.out + (i64)(row + lane_index() / 4) * p.outputs + first;
    UNROLL for (int i = 0; i < WIDTH / 2; i += 2) {
      const float2 pair = {finish(acc, work, row_scales, i), finish(acc, work, row_scales, i + 1)};
      if (first + column_offset(i) < p.outputs) *(float2*)(out + 8 * row_half(i) * p.outputs + column_offset(i)) = pair;
    }
  }

  DEV void keep_halves(const Acc (&acc)[ACC_SIZE], const Work& work, const float (&row_scales)[2]) {
    UNROLL for (int part = 0; part < Results::PARTS; part++) {
      discard(results.pairs[part]);
      UNROLL for (int i = Results::DEFERS ? Results::LATE / 2 : 0; i < STAGED / 4; i++) {
        const int at = part * STAGED / 2 + 2 * i;
        results.pairs[part][i] = pair_of(finish(acc, work, row_scales, at), finish(acc, work, row_scales, at + 1));
      }
      pin(results.pairs[part]);
    }
    if constexpr (Results::DEFERS) {
      UNROLL for (int i = 0; i < Results::LATE; i++)
        results.gates[i] = scaled(acc, work, row_scales, i), results.ups[i] = scaled(acc, work, row_scales, i + ACC_SIZE / 2);
      pin(results.gates), pin(results.ups);
    }
  }

  DEV void consume() {
    Pipeline<TILES_AHEAD, true> tiles(shared.tiles);
    wait_for_earlier_kernel();
    allow_next_kernel();
    NO_UNROLL for (;;) {
      const u32 entry = tiles.wait();
      const Work& work = shared.work[entry];
      const int rows = uniform(work.place.rows), row = work.place.first_row + GROUP * warp, column = work.place.first_output;
      if (rows > warp / 4 * 64) {
        float row_scales[2];
        UNROLL for (int half = 0; half < 2; half++) {
          const int line = 8 * half + lane_index() / 4;
          row_scales[half] = GROUP * warp + line < rows ? p.q_scales[row + line] : 0.f;
        }
        Acc acc[ACC_SIZE];
        multiply(acc, rows > 64);
        if (OUTPUT != FP32) keep_halves(acc, work, row_scales);
        else if (GROUP * warp < rows) store_floats(acc, work, row_scales, row, column);
        results.row = GROUP * warp < rows ? row : -1, results.column = column;
      } else {
        UNROLL for (int turn = 0; turn < 2; turn++) results.leave(p, shared.staging[warp], turn);
        if (!rows) break;
        NO_UNROLL for (int step = 0; step < p.steps; step++) pipeline.release(pipeline.wait()), __syncwarp();
      }
      tiles.release(entry);
      __syncwarp();
    }
    wait_for_own_stores();
  }
};

extern "C" __global__ __launch_bounds__(384, 1) void sparsetile_grouped_gemm(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  if (threadIdx.x == 0) {
    shared.stages.init(1, CONSUMER_WARPS);
    shared.tiles.init(1, CONSUMER_WARPS + 1);
    barrier_init(shared_address(&shared.wanted), 1);
    fence_barrier_init();
    fence_async_proxy();
  }
  __syncthreads();  // The barriers exist before anything signals them.

  run_gemm_roles([&] { produce(p, shared); }, [&] { schedule(p, shared); }, [&](int warp) { Consumer{p, shared, warp}.consume(); });
}
