// The 2:4 GEMM on wgmma.sp. One producer thread fills a pipeline of STAGES steps, and each of GROUPS warpgroups
// multiplies BANDS bands of the weight by TILE_TOKENS tokens.
//
// With split-K, the SPLITS blocks of a cluster take the same tile and a part of the steps each, and the first adds the
// parts in a fixed order.
//
// With HOLDS, a tile's results stay in registers, and are stored during the first steps of the block's next tile.
#include "cluster.cuh"
#include "epilogue.cuh"
#include "fold.cuh"
#include "wgmma.cuh"
#if HOLDS
#include "held.cuh"
#endif

static_assert(!X_MN_MAJOR || (TILE_TOKENS % 64 == 0 && !EIGHT_BIT));

using Input = Conditional<EIGHT_BIT, Conditional<INPUT == S8, s8, e4m3>, Half<INPUT == B16>>;

constexpr int TILE_BANDS = GROUPS * BANDS, ACC_SIZE = TILE_TOKENS / 2;
constexpr int X_BYTES = TILE_TOKENS * STEP_BYTES, CONSUMERS = 128 * GROUPS;
// A whole warpgroup of producers is there only to hand its registers to the consumers.
constexpr bool MOVES_REGISTERS = THREADS - CONSUMERS == 128;
constexpr bool CROWDED = BANDS * ACC_SIZE == 192 || HOLDS;
constexpr int PRODUCER_REGISTERS = CROWDED ? 24 : GROUPS == 3 && FOLD_STEPS ? 32 : 40;
constexpr int CONSUMER_REGISTERS = GROUPS == 3 ? (FOLD_STEPS ? 160 : 152) : CROWDED ? 240 : 232;
constexpr int STRIPE_TILES = TILE_BANDS == 3 ? 16 : 32 / TILE_BANDS;
// A single column of tiles is a short GEMM, in which the way to the first load counts. Taller tiles lack the registers.
constexpr bool STARTS_EARLY = TILE_BANDS <= 2 && !HOLDS;

struct Shared {
  char x[STAGES][X_BYTES];
  char weight[STAGES][TILE_BANDS][FRAGMENT_BYTES];
  char staging[GROUPS][STORE == DIRECT ? 16 : STAGING_BYTES];
  PipelineBarriers<STAGES> barriers;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// This block's tiles and steps. With SPLITS the grid has a cluster for every tile.
struct TileScheduler {
  int rank, tiles_m, tiles_n, first_step, end_step;

  DEV explicit TileScheduler(const Params& p)
      : rank(blockIdx.x % SPLITS), tiles_m(ceil_div(p.rows, TILE_BANDS * BAND_ROWS)), tiles_n(ceil_div(p.tokens, TILE_TOKENS)),
        first_step(p.steps / 2 * rank / SPLITS * 2), end_step(p.steps / 2 * (rank + 1) / SPLITS * 2) {}

  // Calls visit(first band, first token).
  template <typename Visit> DEV void for_each_tile(Visit visit) const {
    NO_UNROLL for (int index = blockIdx.x / SPLITS; index < tiles_m * tiles_n; index += gridDim.x) {
      const int2 tile = STARTS_EARLY && tiles_n == 1 ? int2{index, 0} : tile_at<STRIPE_TILES>(index, tiles_m, tiles_n);
      visit(tile.x * TILE_BANDS, tile.y * TILE_TOKENS);
      if (SPLITS > 1) break;
    }
  }
};

// The map counts in 16-bit units. x is lines of one token, or with X_MN_MAJOR panels of 64 tokens in lines of one column.
DEV void load_x(const Params& p, u32 x, int step, int token, u32 barrier) {
  if constexpr (X_MN_MAJOR) {
    UNROLL for (int first = 0; first < TILE_TOKENS; first += 64)
      tma_load(x + first * 128, p.x_map, token + first, 64 * step, barrier);
  } else {
    tma_load(x, p.x_map, 64 * step, token, barrier);
  }
}

// Starts the weight on its way to L2 while the barriers are being made.
DEV void prefetch_first_steps(const Params& p) {
  const TileScheduler scheduler(p);
  if (scheduler.tiles_n != 1) return;
  const u32 bytes = min(scheduler.end_step - scheduler.first_step, 2) * FRAGMENT_BYTES;
  UNROLL for (int i = 0; i < TILE_BANDS; i++)
    tma_prefetch(first_fragment(p, blockIdx.x / SPLITS * TILE_BANDS + i) + (i64)scheduler.first_step * FRAGMENT_BYTES, bytes);
}

DEV void produce(const Params& p, Shared& shared, const TileScheduler& scheduler) {
  Pipeline<STAGES> pipeline(shared.barriers);
  const CacheHint hint = scheduler.tiles_n <= 1 ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
  scheduler.for_each_tile([&](int band, int token) {
    NO_UNROLL for (int step = scheduler.first_step; step < scheduler.end_step; step++) {
      const u32 slot = pipeline.acquire(), full = pipeline.full(slot);
      barrier_expect(full, TILE_BANDS * FRAGMENT_BYTES + X_BYTES);
      UNROLL for (int i = 0; i < TILE_BANDS; i++) {
        const char* fragment = first_fragment(p, band + i) + (i64)step * FRAGMENT_BYTES;
        bulk_load(shared_address(shared.weight[slot][i]), fragment, FRAGMENT_BYTES, full, hint);
      }
      load_x(p, shared_address(shared.x[slot]), step, token, full);
    }
  });
}

DEV void pin_bands(Acc (&acc)[BANDS][ACC_SIZE]) {
  UNROLL for (int band = 0; band < BANDS; band++) pin(acc[band]);
}

// Starts one band's step, and returns when the MMA before it has finished.
DEV void start_mma(Acc (&acc)[ACC_SIZE], const Fragment& a, const char* x) {
  const Tile<Input, X_MN_MAJOR ? 64 : TILE_TOKENS, X_MN_MAJOR ? TILE_TOKENS : STEP_BYTES / sizeof(Input)> tile{within_block(x)};
  wgmma_fence();
  Wgmma<TILE_TOKENS>::sparse<Input, X_MN_MAJOR, 0>(acc, a.values[0], a.positions[0],
                                                   X_MN_MAJOR ? tile.mn_major(0) : tile.k_major(0));
  Wgmma<TILE_TOKENS>::sparse<Input, X_MN_MAJOR, SECOND_SELECTOR>(acc, a.values[1], a.positions[1],
                                                                 X_MN_MAJOR ? tile.mn_major(2) : tile.k_major(2));
  wgmma_commit();
  wgmma_wait<1>();
}

// `steps` is even. Two are unrolled so that the running MMA keeps its registers while the next one's are loaded.
DEV void multiply(Acc (&acc)[BANDS][ACC_SIZE], Shared& shared, Pipeline<STAGES>& pipeline, int group, int steps) {
  UNROLL for (int band = 0; band < BANDS; band++) clear(acc[band]);
  pin_bands(acc);
  u32 held = 0;
  NO_UNROLL for (int pair = 0; pair < steps; pair += 2) {
    UNROLL for (int odd = 0; odd < 2; odd++) {
      const u32 slot = pipeline.wait();
      UNROLL for (int band = 0; band < BANDS; band++) {
        start_mma(acc[band], Fragment(shared.weight[slot][group * BANDS + band]), shared.x[slot]);
        if (band == 0 && pair + odd > 0) pipeline.release(held);
      }
      held = slot;
    }
  }
  wgmma_wait<0>();
  pin_bands(acc);
  if (steps) pipeline.release(held);
}

#if FOLD_STEPS
// Three warpgroups have no registers for a second fragment, so each lets its MMA finish before it reads the next.
constexpr bool READS_AHEAD = GROUPS < 3;

// One step of `multiply_and_fold`. While one warpgroup is in `fold`, another's MMA keeps the tensor cores busy.
template <class Fold>
DEV void take_step(Acc (&acc)[ACC_SIZE], Shared& shared, Pipeline<STAGES>& pipeline, int group, u32& held, bool is_first, Fold fold) {
  if constexpr (READS_AHEAD) {
    const u32 slot = pipeline.wait();
    const Fragment a(shared.weight[slot][group]);
    fold();
    start_mma(acc, a, shared.x[slot]);
    if (!is_first) pipeline.release(held);
    held = slot;
  } else {
    fold();
    const u32 slot = pipeline.wait();
    start_mma(acc, Fragment(shared.weight[slot][group]), shared.x[slot]);
    wgmma_wait<0>(acc);
    pipeline.release(slot);
  }
}

// `multiply` for fp8. With HOLDS there are more than FOLD_STEPS steps. The first of them call `store(box)` for the last
// tile's results, and each box frees its registers just before the totals need them.
template <class StoreBox>
DEV void multiply_and_fold(Acc (&acc)[ACC_SIZE], Shared& shared, Pipeline<STAGES>& pipeline, int group, int steps, StoreBox store) {
  static_assert(BANDS == 1 && FOLD_STEPS % 2 == 0, "the loop is unrolled over whole pairs of steps");
  Totals<ACC_SIZE, FOLD_STEPS, FOLD_PARTS, PACKED_TOTALS ? 2 : 0> totals;
  clear(acc), pin(acc);
  u32 held = 0;
#if HOLDS
  constexpr int STEPS_A_BOX = FOLD_STEPS / HeldResults::BOXES;
  static_assert(FOLD_PARTS == FOLD_STEPS && FOLD_STEPS % HeldResults::BOXES == 0);
  UNROLL for (int step = 0; step < FOLD_STEPS; step++) {
    take_step(acc, shared, pipeline, group, held, step == 0, [&] {
      if (step == 0) return;
      wgmma_wait<0>(acc);
      // This always holds. Without a branch, ptxas serialises the MMAs.
      if (opaque(steps) > step) totals.start(acc, 0, step), pin(acc);
    });
    if (step % STEPS_A_BOX == 0) store(step / STEPS_A_BOX);
  }
#endif
  NO_UNROLL for (int first = HOLDS ? FOLD_STEPS : 0; first < steps; first += FOLD_STEPS) {
    UNROLL for (int step = 0; step < FOLD_STEPS; step++) {
      if (step > 0 && step % 2 == 0 && first + step == steps) goto summed;
      take_step(acc, shared, pipeline, group, held, first + step <= 0, [&] {
        if (step % totals.STEPS_A_PART) return;
        if (READS_AHEAD) wgmma_wait<0>(acc);
        totals.fold(acc, first, step), pin(acc);
      });
    }
  }
summed:
  wgmma_wait<0>(acc);
  if (READS_AHEAD && steps) pipeline.release(held);
  totals.add_to(acc, steps);
}
#endif

union FourElements {
  uint4 bits;
  Acc acc[4];
};

// Leaves the whole accumulator in the cluster's first block. The others pass theirs through their own idle stages.
DEV void add_splits(Acc (&acc)[ACC_SIZE], Shared& shared, int rank) {
  static_assert(SPLITS == 1 || (BANDS == 1 && 4 * ACC_SIZE * CONSUMERS <= sizeof(shared.x) + sizeof(shared.weight)));
  uint4* mine = (uint4*)&shared + threadIdx.x;
  named_barrier_sync<CONSUMERS>(CONSUMERS_BARRIER);  // No warpgroup reads the pipeline any more.
  UNROLL for (int i = 0; i < ACC_SIZE; i += 4) {
    FourElements part;
    UNROLL for (int j = 0; j < 4; j++) part.acc[j] = acc[i + j];
    mine[i / 4 * CONSUMERS] = part.bits;
  }
  cluster_sync();
  if (rank > 0) return;
  UNROLL for (int other = 1; other < SPLITS; other++)
    UNROLL for (int i = 0; i < ACC_SIZE; i += 4) {
      const FourElements part{load_from(other, mine + i / 4 * CONSUMERS)};
      UNROLL for (int j = 0; j < 4; j++) acc[i + j] += part.acc[j];
    }
}

#if HOLDS
DEV void consume(const Params& p, Shared& shared, const TileScheduler& scheduler, int group) {
  static_assert(SPLITS == 1 && GROUPS == 2 && (sizeof(shared.x) + sizeof(shared.weight)) % 1024 == 0, "TMA's swizzle");
  Pipeline<STAGES> pipeline(shared.barriers);
  HeldResults results(p.out_map);
  scheduler.for_each_tile([&](int first_band, int token) {
    Acc acc[ACC_SIZE];
    multiply_and_fold(acc, shared, pipeline, group, scheduler.end_step, [&](int box) { results.store(box, shared.staging[group]); });
    results.take(p, acc, first_band + group, token);
    __syncwarp();
  });
  named_barrier_sync<CONSUMERS>(CONSUMERS_BARRIER);  // No warpgroup reads the pipeline any more.
  results.store_all(shared.x[group]);
}
#else
DEV void consume(const Params& p, Shared& shared, const TileScheduler& scheduler, int group) {
  Pipeline<STAGES> pipeline(shared.barriers);
  scheduler.for_each_tile([&](int first_band, int token) {
    Acc acc[BANDS][ACC_SIZE];
#if FOLD_STEPS
    multiply_and_fold(acc[0], shared, pipeline, group, scheduler.end_step - scheduler.first_step, nullptr);
#else
    multiply(acc, shared, pipeline, group, scheduler.end_step - scheduler.first_step);
#endif
    if (SPLITS > 1) add_splits(acc[0], shared, scheduler.rank);
    if (scheduler.rank == 0) {
      UNROLL for (int band = 0; band < BANDS; band++)
        store_band(p, acc[band], first_band + group * BANDS + band, token, shared.staging[group]);
    }
    __syncwarp();
  });
}
#endif

#if SPLITS > 1
#define CLUSTERED __cluster_dims__(SPLITS, 1, 1)
#else
#define CLUSTERED
#endif

extern "C" __global__ __launch_bounds__(THREADS, MOVES_REGISTERS ? 1 : 2) CLUSTERED void sparsetile_sparse24_gemm(
    const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  if (threadIdx.x == 0) {
    shared.barriers.init(1, 4 * GROUPS);
    fence_barrier_init();
    fence_async_proxy();
  }
  if (STARTS_EARLY && threadIdx.x == CONSUMERS) prefetch_first_steps(p);
  __syncthreads();  // The barriers exist before anything signals them.

  const TileScheduler scheduler(p);
  const int warp = uniform(threadIdx.x / 32);
  if (warp >= 4 * GROUPS) {
    if constexpr (MOVES_REGISTERS) give_up_registers<PRODUCER_REGISTERS>();
    if (warp == 4 * GROUPS && elect_one()) produce(p, shared, scheduler);
    __syncwarp();
    if (SPLITS > 1) cluster_sync();  // the one in add_splits
  } else {
    if constexpr (MOVES_REGISTERS) claim_registers<CONSUMER_REGISTERS>();
    consume(p, shared, scheduler, warp / 4);
  }
  if (SPLITS > 1) cluster_sync();  // No block leaves while another may reach its shared memory.
}
