// The 2:4 product on wgmma.sp. One thread feeds a ring of STAGES steps, and each of GROUPS warpgroups multiplies BANDS
// bands of the weight by TILE_TOKENS tokens.
//
// With SPLITS, the blocks of a cluster take the same tile and a part of the steps each, and the first adds the parts in
// a fixed order.
#include "cluster.cuh"
#include "staged_store.cuh"
#include "wgmma.cuh"

static_assert(!X_DOWN || (TILE_TOKENS % 64 == 0 && !EIGHT_BIT));

using Input = Conditional<EIGHT_BIT, Conditional<INPUT == S8, s8, e4m3>, Half<INPUT == B16>>;

constexpr int TILE_BANDS = GROUPS * BANDS, SUMS = TILE_TOKENS / 2;
constexpr int X_BYTES = TILE_TOKENS * STEP_BYTES, CONSUMERS = 128 * GROUPS;
// A whole warpgroup of producers is there only to hand its registers to the consumers.
constexpr bool MOVES_REGISTERS = THREADS - CONSUMERS == 128;
constexpr int PRODUCER_REGISTERS = BANDS * SUMS == 192 ? 24 : 40;
constexpr int CONSUMER_REGISTERS = GROUPS == 3 ? 152 : BANDS * SUMS == 192 ? 240 : 232;

struct Shared {
  char x[STAGES][X_BYTES];
  char weight[STAGES][TILE_BANDS][FRAGMENT_BYTES];
  char staging[GROUPS][STORE == DIRECT ? 16 : STAGING_BYTES];
  PipelineBarriers<STAGES> barriers;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// This block's tiles and steps. With SPLITS the grid has a cluster for every tile.
struct Schedule {
  int rank, down, across, first_step, end_step;

  DEV explicit Schedule(const Params& p)
      : rank(blockIdx.x % SPLITS), down(ceil_div(p.rows, TILE_BANDS * BAND_ROWS)), across(ceil_div(p.tokens, TILE_TOKENS)),
        first_step(p.steps / 2 * rank / SPLITS * 2), end_step(p.steps / 2 * (rank + 1) / SPLITS * 2) {}

  // Calls visit(first band, first token).
  template <typename Visit> DEV void for_each_tile(Visit visit) const {
    NO_UNROLL for (int index = blockIdx.x / SPLITS; index < down * across; index += gridDim.x) {
      const int2 tile = tile_at<32 / TILE_BANDS>(index, down, across);
      visit(tile.x * TILE_BANDS, tile.y * TILE_TOKENS);
      if (SPLITS > 1) break;
    }
  }
};

// The map counts in 16-bit units. x is lines of one token, or with X_DOWN panels of 64 tokens in lines of one column.
DEV void load_x(const Params& p, u32 x, int step, int token, u32 barrier) {
  if constexpr (X_DOWN) {
    UNROLL for (int first = 0; first < TILE_TOKENS; first += 64)
      tma_load(x + first * 128, p.x_map, token + first, 64 * step, barrier);
  } else {
    tma_load(x, p.x_map, 64 * step, token, barrier);
  }
}

DEV void produce(const Params& p, Shared& shared, const Schedule& schedule) {
  Pipeline<STAGES> pipeline(shared.barriers);
  const CacheHint hint = schedule.across == 1 ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
  schedule.for_each_tile([&](int band, int token) {
    NO_UNROLL for (int step = schedule.first_step; step < schedule.end_step; step++) {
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

DEV void pin_sums(Sum (&sums)[BANDS][SUMS]) {
  UNROLL for (int band = 0; band < BANDS; band++) pin(sums[band]);
}

// Starts one band's step, and returns when the product before it has finished.
DEV void start_product(Sum (&sums)[SUMS], const Fragment& a, const char* x) {
  // In a cluster an address has the block's rank in its high bits, where a descriptor keeps the panels' distance.
  const Tile<Input, X_DOWN ? 64 : TILE_TOKENS, X_DOWN ? TILE_TOKENS : STEP_BYTES / sizeof(Input)> tile{shared_address(x) & 0x3ffff};
  wgmma_fence();
  Wgmma<TILE_TOKENS>::sparse<Input, X_DOWN, 0>(sums, a.values[0], a.positions[0], X_DOWN ? tile.mn_major(0) : tile.k_major(0));
  Wgmma<TILE_TOKENS>::sparse<Input, X_DOWN, SECOND_SELECTOR>(sums, a.values[1], a.positions[1],
                                                             X_DOWN ? tile.mn_major(2) : tile.k_major(2));
  wgmma_commit();
  wgmma_wait<1>();
}

// `steps` is even. Two are unrolled so that the running product keeps its registers while the next one's are loaded.
DEV void multiply(Sum (&sums)[BANDS][SUMS], Shared& shared, Pipeline<STAGES>& pipeline, int group, int steps) {
  UNROLL for (int band = 0; band < BANDS; band++) clear(sums[band]);
  pin_sums(sums);
  u32 held = 0;
  NO_UNROLL for (int pair = 0; pair < steps; pair += 2) {
    UNROLL for (int odd = 0; odd < 2; odd++) {
      const u32 slot = pipeline.wait();
      UNROLL for (int band = 0; band < BANDS; band++) {
        start_product(sums[band], Fragment(shared.weight[slot][group * BANDS + band]), shared.x[slot]);
        if (band == 0 && pair + odd > 0) pipeline.release(held);
      }
      held = slot;
    }
  }
  wgmma_wait<0>();
  pin_sums(sums);
  if (steps) pipeline.release(held);
}

// The tensor core's fp8 sums drop low bits, so these are short, and are added up in ordinary registers.
DEV void multiply_precisely(Sum (&sums)[BANDS][SUMS], Shared& shared, Pipeline<STAGES>& pipeline, int group, int steps) {
  UNROLL for (int band = 0; band < BANDS; band++) clear(sums[band]);
  NO_UNROLL for (int pair = 0; pair < steps; pair += 2) {
    Sum part[BANDS][SUMS];
    multiply(part, shared, pipeline, group, 2);
    UNROLL for (int i = 0; i < BANDS * SUMS; i++) sums[i / SUMS][i % SUMS] += part[i / SUMS][i % SUMS];
  }
}

union FourSums {
  uint4 bits;
  Sum sums[4];
};

// Leaves the whole sums in the cluster's first block. The others pass theirs through their own idle stages.
DEV void add_splits(Sum (&sums)[SUMS], Shared& shared, int rank) {
  static_assert(SPLITS == 1 || (BANDS == 1 && 4 * SUMS * CONSUMERS <= sizeof(shared.x) + sizeof(shared.weight)));
  uint4* mine = (uint4*)&shared + threadIdx.x;
  named_barrier_sync<CONSUMERS>(CONSUMERS_BARRIER);  // No warpgroup reads the ring any more.
  UNROLL for (int i = 0; i < SUMS; i += 4) {
    FourSums part;
    UNROLL for (int j = 0; j < 4; j++) part.sums[j] = sums[i + j];
    mine[i / 4 * CONSUMERS] = part.bits;
  }
  cluster_sync();
  if (rank > 0) return;
  UNROLL for (int other = 1; other < SPLITS; other++)
    UNROLL for (int i = 0; i < SUMS; i += 4) {
      const FourSums part{load_from(other, mine + i / 4 * CONSUMERS)};
      UNROLL for (int j = 0; j < 4; j++) sums[i + j] += part.sums[j];
    }
}

DEV void consume(const Params& p, Shared& shared, const Schedule& schedule, int group) {
  Pipeline<STAGES> pipeline(shared.barriers);
  schedule.for_each_tile([&](int first_band, int token) {
    Sum sums[BANDS][SUMS];
    if (PRECISE) multiply_precisely(sums, shared, pipeline, group, schedule.end_step - schedule.first_step);
    else multiply(sums, shared, pipeline, group, schedule.end_step - schedule.first_step);
    if (SPLITS > 1) add_splits(sums[0], shared, schedule.rank);
    if (schedule.rank == 0) {
      UNROLL for (int band = 0; band < BANDS; band++)
        store_band(p, sums[band], first_band + group * BANDS + band, token, shared.staging[group]);
    }
    __syncwarp();
  });
}

#if SPLITS > 1
#define CLUSTERED __cluster_dims__(SPLITS, 1, 1)
#else
#define CLUSTERED
#endif

extern "C" __global__ __launch_bounds__(THREADS, MOVES_REGISTERS || PRECISE ? 1 : 2) CLUSTERED void sparsetile_sparse24_gemm(
    const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  if (threadIdx.x == 0) {
    shared.barriers.init(1, 4 * GROUPS);
    fence_barrier_init();
    fence_async_proxy();
  }
  __syncthreads();  // The barriers exist before anything signals them.

  const Schedule schedule(p);
  const int warp = uniform(threadIdx.x / 32);
  if (warp >= 4 * GROUPS) {
    if constexpr (MOVES_REGISTERS) give_up_registers<PRODUCER_REGISTERS>();
    if (warp == 4 * GROUPS && elect_one()) produce(p, shared, schedule);
    __syncwarp();
    if (SPLITS > 1) cluster_sync();  // the one in add_splits
  } else {
    if constexpr (MOVES_REGISTERS) claim_registers<CONSUMER_REGISTERS>();
    consume(p, shared, schedule, warp / 4);
  }
  if (SPLITS > 1) cluster_sync();  // No block leaves while another may reach its shared memory.
}
