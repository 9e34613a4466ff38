// The grouped GEMM: out[slot] is that slot's row of q times its expert's weight, with both scales.
//
// A tile is 128 slots of one expert by 256 rows of its weight. If GATED, those are 128 rows of the gate and the same of up.
// The producer warpgroup finds each tile from the experts' counts, gathers its rows of q, and has TMA load the weight.
// Each of the two consumer warpgroups multiplies 64 slots.
#include "activation.cuh"
#include "cluster.cuh"
#include "fold.cuh"
#include "instructions.cuh"
#include "scheduler.cuh"
#include "wgmma.cuh"

struct Params {
  TensorMap weight_map;  // every expert's rows as one matrix, in boxes of 128 rows and 128 bytes
  const char* q;         // in smooth-quant's order, as are its scales
  const float *q_scales, *weight_scales;
  const int *order, *counts;  // each expert's slots in turn, and how many it has
  void* out;
  int tokens, topk, experts, inputs, outputs;  // Rows of q and of out are multiples of 16 bytes.
};

using Input = Conditional<FP8, e4m3, s8>;
using Acc = SumOf<Input>;

constexpr bool GATED = ACTIVATION != IDENTITY, FLOAT_OUTPUT = OUTPUT == 2;
constexpr int ROWS = 128, CHANNELS = 256, DEPTH = 128, ACC_SIZE = CHANNELS / 2;
constexpr int WIDTH = GATED ? CHANNELS / 2 : CHANNELS;  // of a tile's results
constexpr int STAGES = 4, TILES_AHEAD = 2, CONSUMER_WARPS = 8;
constexpr int BAND = 8;  // Tiles of rows that run together, so that they share the weight in L2.

// What the consumers need to know of a tile.
struct alignas(16) Work {
  float channel_scales[CHANNELS], row_scales[ROWS];
  int slots[ROWS];
  int rows, first_output;  // There are no rows after the last tile.
};

struct Shared {
  Buffer<Input, ROWS, DEPTH> q[STAGES];
  Buffer<Input, CHANNELS, DEPTH> weight[STAGES];
  Buffer<u16, 16, 64> staging[CONSUMER_WARPS];
  Work work[TILES_AHEAD];
  PipelineBarriers<STAGES> stages;
  PipelineBarriers<TILES_AHEAD> tiles;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Place {
  int expert, first_in_order, rows, first_output;
};

// Tiles are numbered expert by expert. A whole warp searches 32 experts at a time, from where it found the last tile.
struct TileScheduler {
  int first_expert = 0, tiles_before = 0, slots_before = 0;

  DEV Place find(const Params& p, int index) {
    const int tiles_n = ceil_div(p.outputs, WIDTH), lane = lane_index();
    NO_UNROLL for (; first_expert < p.experts; first_expert += 32) {
      const int count = first_expert + lane < p.experts ? p.counts[first_expert + lane] : 0;
      const int tiles = ceil_div(count, ROWS) * tiles_n;
      int end = tiles;
      UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const int earlier = __shfl_up_sync(ALL_LANES, end, distance);
        if (lane >= distance) end += earlier;
      }
      const bool passed = tiles_before + end <= index;
      const int owner = __popc(__ballot_sync(ALL_LANES, passed));
      const int first_tile = tiles_before + __reduce_add_sync(ALL_LANES, passed ? tiles : 0);
      const int first_slot = slots_before + __reduce_add_sync(ALL_LANES, passed ? count : 0);
      if (owner < 32) {
        const int length = __shfl_sync(ALL_LANES, count, owner);
        const int2 tile = tile_at<BAND>(index - first_tile, ceil_div(length, ROWS), tiles_n);
        return {first_expert + owner, first_slot + tile.x * ROWS, min(length - tile.x * ROWS, ROWS), tile.y * WIDTH};
      }
      tiles_before = first_tile, slots_before = first_slot;
    }
    return {};
  }
};

// The row of all experts' weights at which a half of the tile starts.
DEV int first_channel(const Params& p, const Place& place, int half) {
  return GATED ? (2 * place.expert + half) * p.outputs + place.first_output
               : place.expert * p.outputs + place.first_output + half * CHANNELS / 2;
}

// Each thread describes one row and two channels. Returns that row's place in q, or -1 if the tile has no such row.
DEV int describe(const Params& p, const Place& place, Work& work, int thread) {
  if (thread == 0) work.rows = place.rows, work.first_output = place.first_output;
  if (!place.rows) return -1;
  const int slot = p.order[place.first_in_order + min(thread, place.rows - 1)];
  float scales[2];
  UNROLL for (int half = 0; half < 2; half++) {
    const bool inside = place.first_output + (GATED ? 0 : half * CHANNELS / 2) + thread < p.outputs;
    scales[half] = inside ? p.weight_scales[first_channel(p, place, half) + thread] : 0.f;
  }
  const int row = (u32)slot % p.topk * p.tokens + (u32)slot / p.topk;
  work.slots[thread] = slot, work.row_scales[thread] = p.q_scales[row];
  UNROLL for (int half = 0; half < 2; half++) work.channel_scales[half * CHANNELS / 2 + thread] = scales[half];
  return thread < place.rows ? row : -1;
}

// A warp gathers 32 rows, eight lanes to a row. Rows that the tile lacks keep their old bytes, and are never stored.
DEV void load_tile(const Params& p, Shared& shared, Pipeline<STAGES>& pipeline, const Place& place, int own_row, int warp) {
  const int chunk = lane_index() % 8, line = lane_index() / 8;
  int rows[8];
  UNROLL for (int i = 0; i < 8; i++) rows[i] = __shfl_sync(ALL_LANES, own_row, 4 * i + line);
  const u32 offset = (32 * warp + line) * DEPTH + ((chunk ^ line) << 4);
  NO_UNROLL for (int first = 0; first < p.inputs; first += DEPTH) {
    const u32 stage = pipeline.acquire(), full = pipeline.full(stage);
    if (warp == 0 && elect_one()) {
      const auto weight = shared.weight[stage].tile();
      barrier_expect(full, weight.BYTES);
      UNROLL for (int half = 0; half < 2; half++)
        tma_load(weight.address + half * weight.BYTES / 2, p.weight_map, first, first_channel(p, place, half), full);
    }
    __syncwarp();
    const bool inside = first + 16 * chunk < p.inputs;
    const char* from = opaque(p.q + (inside ? first + 16 * chunk : 0));
    UNROLL for (int i = 0; i < 8; i++) {
      const u32 to = shared.q[stage].tile().address + (offset ^ i % 2 << 6) + 4 * i * DEPTH;
      if (rows[i] >= 0) copy_async<16>(to, from + (u64)(u32)opaque(rows[i]) * (u32)p.inputs, inside);
    }
    arrive_after_copies(full);
  }
}

DEV void produce(const Params& p, Shared& shared, int warp) {
  Pipeline<STAGES> pipeline(shared.stages);
  TileScheduler scheduler;
  NO_UNROLL for (u32 done = 0;; done++) {
    const Place place = scheduler.find(p, blockIdx.x + done * gridDim.x);
    Pipeline<TILES_AHEAD> tiles(shared.tiles, done);
    const u32 entry = tiles.acquire();
    const int row = describe(p, place, shared.work[entry], threadIdx.x % 128);
    tiles.commit(entry);
    if (!place.rows) break;
    load_tile(p, shared, pipeline, place, row, warp);
  }
  await_copies();
}

DEV void multiply_step(Acc (&acc)[ACC_SIZE], Shared& shared, Pipeline<STAGES>& pipeline, int group) {
  const u32 stage = pipeline.wait();
  fence_async_proxy();  // The rows of q were written by ordinary copies, and the tensor cores read them.
  const auto q = shared.q[stage].tile().rows<64>(64 * group);
  pin(acc), wgmma_fence();
  UNROLL for (int k = 0; k < DEPTH / 32; k++)
    Wgmma<CHANNELS>::ss<Input, false>(acc, q.k_major(k), shared.weight[stage].tile().k_major(k), 1);
  wgmma_commit();
  wgmma_wait<0>(acc);
  pipeline.release(stage);
}

// While one warpgroup waits or folds, the other's MMAs keep the tensor cores busy.
DEV void multiply(Acc (&acc)[ACC_SIZE], Shared& shared, Pipeline<STAGES>& pipeline, int group, int steps) {
#if FP8
  Totals<ACC_SIZE, FOLD_STEPS, FOLD_STEPS, 1> totals;
  NO_UNROLL for (int first = 0;; first += FOLD_STEPS) {
    UNROLL for (int step = 0; step < FOLD_STEPS; step++) {
      totals.fold(acc, first, step), pin(acc);
      multiply_step(acc, shared, pipeline, group);
      if (first + step + 1 == steps) goto summed;
    }
  }
summed:
  totals.add_to(acc, steps);
#else
  NO_UNROLL for (int step = 0; step < steps; step++) multiply_step(acc, shared, pipeline, group);
#endif
}

// The results of elements i and i + 1, which are neighbours in a row.
DEV float2 finish(const Acc (&acc)[ACC_SIZE], const Work& work, float row_scale, int i) {
  const auto scaled = [&](int at) {
    const float2 scales = *(const float2*)(work.channel_scales + column_offset(at) + lane_index() % 4 * 2);
    return float2{acc[at] * row_scale * scales.x, acc[at + 1] * row_scale * scales.y};
  };
  if constexpr (!GATED) return scaled(i);
  const float2 gate = scaled(i), up = scaled(i % (ACC_SIZE / 2) + ACC_SIZE / 2);
  return {activate<ACTIVATION>(gate.x) * up.x, activate<ACTIVATION>(gate.y) * up.y};
}

// A quad's fp32 results fill a sector, so each thread stores its own.
DEV void store_floats(const Params& p, const Acc (&acc)[ACC_SIZE], const Work& work, int warp) {
  UNROLL for (int half = 0; half < 2; half++) {
    const int row = 16 * warp + 8 * half + lane_index() / 4, first = work.first_output + lane_index() % 4 * 2;
    const int room = row < work.rows ? p.outputs - first : 0;
    const float scale = work.row_scales[row];
    float* out = (float*)p.out + (i64)work.slots[row] * p.outputs + first;
    UNROLL for (int i = 2 * half; i < WIDTH / 2; i += 4)
      if (column_offset(i) < room) *(float2*)(out + column_offset(i)) = finish(acc, work, scale, i);
  }
}

// A warp's 16 rows pass through its own buffer, 64 results at a time, and leave as lines of 128 bytes.
DEV void store_halves(const Params& p, const Acc (&acc)[ACC_SIZE], const Work& work, int warp, Buffer<u16, 16, 64>& staging) {
  const int lane = lane_index(), chunk = lane % 8, first = work.first_output + 8 * chunk;
  const float scales[2] = {work.row_scales[16 * warp + lane / 4], work.row_scales[16 * warp + lane / 4 + 8]};
  u16* lines[4];
  int room[4];
  UNROLL for (int i = 0; i < 4; i++) {
    const int row = 16 * warp + 4 * i + lane / 8;
    lines[i] = (u16*)p.out + (i64)work.slots[row] * p.outputs + first;
    room[i] = row < work.rows ? p.outputs - first : 0;
  }
  UNROLL for (int column = 0; column < WIDTH; column += 64) {
    u32 pairs[16];
    UNROLL for (int i = 0; i < 16; i++) {
      const float2 pair = finish(acc, work, scales[i % 2], column / 2 + 2 * i);
      pairs[i] = pack<Half<OUTPUT == 1>>(pair.x, pair.y);
    }
    __syncwarp();  // The lines staged before have been read.
    store_operand(staging.tile(), pairs);
    __syncwarp();
    UNROLL for (int i = 0; i < 4; i++) {
      const int line = 4 * i + lane / 8;
      const uint4 results = *(const uint4*)(staging.bytes + line * 128 + ((chunk ^ line % 8) << 4));
      if (column < room[i]) *(uint4*)(lines[i] + column) = results;
    }
  }
}

DEV void consume(const Params& p, Shared& shared, int warp) {
  Pipeline<STAGES> pipeline(shared.stages);
  Pipeline<TILES_AHEAD> tiles(shared.tiles);
  const int steps = ceil_div(p.inputs, DEPTH);
  NO_UNROLL for (;;) {
    const u32 entry = tiles.wait();
    const Work& work = shared.work[entry];
    const int rows = uniform(work.rows);
    if (!rows) return;
    if (rows > warp / 4 * 64) {
      Acc acc[ACC_SIZE];
      fill(acc, Acc{});
      multiply(acc, shared, pipeline, warp / 4, steps);
      if (FLOAT_OUTPUT) store_floats(p, acc, work, warp);
      else store_halves(p, acc, work, warp, shared.staging[warp]);
    } else {
      NO_UNROLL for (int step = 0; step < steps; step++) pipeline.release(pipeline.wait()), __syncwarp();
    }
    tiles.release(entry);
    __syncwarp();
  }
}

extern "C" __global__ __launch_bounds__(384, 1) void sparsetile_grouped_gemm(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  if (threadIdx.x == 0) {
    shared.stages.init(128 + 1, CONSUMER_WARPS);  // each producer thread's copies, and TMA's
    shared.tiles.init(4, CONSUMER_WARPS);
    fence_barrier_init();
    fence_async_proxy();
  }
  __syncthreads();  // The barriers exist before anything signals them.

  const int warp = uniform(threadIdx.x / 32);
  if (warp >= CONSUMER_WARPS) {
    give_up_registers<40>();
    produce(p, shared, warp - CONSUMER_WARPS);
  } else {
    claim_registers<232>();
    consume(p, shared, warp);
  }
}
