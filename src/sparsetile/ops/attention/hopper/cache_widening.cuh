// Widens an fp8 cache to f16, in place in its stage.
//
// Two spare warps do that. Those would set the pace of a SHORT tile, so there the idle warpgroup takes their place.
#pragma once
#include "cache_loads.cuh"

// One warp's share of a stage. Eight neighbouring lanes take the same 16 columns of eight rows, which the swizzle spreads
// over all banks. A lane keeps up to READS reads in flight.
template <int DIM, int WARPS, int READS> DEV void widen(const Shared& shared, u32 stage, int warp) {
  constexpr int GROUPS = KEY_STEP / WARPS / 8, HALVES = DIM / 64, AHEAD = READS / HALVES < GROUPS ? READS / HALVES : GROUPS;
  const auto tile = shared.tile<KEY_STEP, DIM>(stage);
  const int row = warp * 8 * GROUPS + lane_index() % 8, chunk = lane_index() / 8;
  const u32 from = tile.chunk(row, chunk), to = tile.chunk(row, 2 * chunk);
  const auto read = [&](int group, int half) {
    return load_shared_chunk((from ^ half % 2 * 64) + Stored<DIM>::place(half / 2) * tile.PANEL_BYTES + 1024 * group);
  };
  uint4 bytes[AHEAD][HALVES];
  UNROLL for (int i = 0; i < AHEAD * HALVES; i++) bytes[i / HALVES][i % HALVES] = read(i / HALVES, i % HALVES);
  UNROLL for (int group = 0; group < GROUPS; group++) {
    __syncwarp();  // All lanes have read the bytes that this group overwrites.
    UNROLL for (int half = 0; half < HALVES; half++) {
      uint4& own = bytes[group % AHEAD][half];
      const uint4 low = widen_to_f16(own.x, own.y), high = widen_to_f16(own.z, own.w);
      if (group + AHEAD < GROUPS) own = read(group + AHEAD, half);
      store_shared_chunk(to + half * tile.PANEL_BYTES + 1024 * group, low);
      store_shared_chunk((to ^ 16) + half * tile.PANEL_BYTES + 1024 * group, high);
    }
  }
  fence_async_proxy();
}

// A warp's arrival at a stage, which counts for `warps` of the WIDENING_WARPS.
DEV void pass_on(const Shared& shared, u32 stage, int warps) {
  __syncwarp();
  if (lane_index() == 0) barrier_arrive(shared_address(shared.barriers.full + stage), warps);
}

class Widener {
 public:
  DEV Widener(const Params&, Shared& team, int index) : shared(team), self(index), landed(team.landed) {}

  DEV void run() {
    for (u32 count = 0; FP8; count++) {
      u32 stage = landed.wait();
      const int flags = uniform(shared.queue[count].flags);
      if (flags & Step::DONE) return pass_on(shared, stage, ALONE);
      UNROLL for (int part = 0; flags & Step::FIRST && part < QK_DIM / PART_COLS; part++) pass_on(shared, stage, ALONE), stage = landed.wait();
      take<QK_DIM>(stage, flags);
      take<V_DIM>(landed.wait(), flags);
    }
  }

 private:
  static constexpr int ALONE = WIDENING_WARPS / WIDENERS;

  Shared& shared;
  const int self;
  Pipeline<STAGES> landed;

  template <int DIM> DEV void take(u32 stage, int flags) const {
    if (flags & Step::SHORT) return pass_on(shared, stage, 1);
    widen<DIM, WIDENERS, 8>(shared, stage, self);
    pass_on(shared, stage, ALONE);
  }
};
