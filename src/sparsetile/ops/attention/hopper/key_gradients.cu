// dK and dV. A team keeps a tile of keys, and steps through the queries of every head that reads it, so both repeat.
// With the macro FUSED it also adds each step's part of dQ to fp32 sums. docs/hopper-kernels.md derives the schedule.
//
// Scores are computed transposed, so that P and dS feed the products for dV and dK straight from registers.
#include "gradients.cuh"
#include "team.cuh"

static_assert(!FUSED || (TILE == 128 && QUERY_STEP * HEAD_DIM == 2 * 64 * 64));
constexpr int STAGING_COLUMNS = FUSED ? 128 : TEAMS == 2 ? 64 : HEAD_DIM;

struct KeyTile {
  Buffer<TILE> keys, values;
};
struct QueryStep {
  Buffer<QUERY_STEP> queries, grad_out;
};
struct alignas(16) StepTerms {
  float lse[QUERY_STEP], minus_delta[QUERY_STEP];
};
using ScoreGradients = Buffer<TILE, QUERY_STEP>;

constexpr int SPARE_BYTES = TEAM_SHARED_BYTES - 1024 - sizeof(KeyTile) - 2 * FUSED * sizeof(ScoreGradients)
                            - TEAM_WARPS * sizeof(Buffer<16, STAGING_COLUMNS>);
constexpr int FITTING = SPARE_BYTES / (sizeof(QueryStep) + sizeof(StepTerms)), STAGES = FITTING < 4 ? FITTING : 4;

struct Shared {
  KeyTile tile;
  QueryStep steps[STAGES];
#if FUSED
  ScoreGradients ds[2];
#endif
  Buffer<16, STAGING_COLUMNS> staging[TEAM_WARPS];
  StepTerms terms[STAGES];
  Plan plan;
  RingBarriers<1> tile_barriers;
  RingBarriers<STAGES> step_barriers;
  RingBarriers<2> ds_barriers;

  DEV void init() {
    tile_barriers.init(1, TEAM_WARPS);
    step_barriers.init(2, TEAM_WARPS);  // one arrival for the copies, one for the terms
    ds_barriers.init(TEAM_WARPS, TEAM_WARPS);
  }
};

class Loader {
 public:
  DEV Loader(const Params& params, Shared& team)
      : p(params), shared(team), plan(team.plan), tiles(team.tile_barriers), steps(team.step_barriers) {}

  DEV void run() {
    for (;;) {
      const Step& step = plan.next();
      if (step.flags & Step::DONE) break;
      if (step.flags & Step::FIRST) prefetch_tile(step);
      load_step(step);
      if (step.flags & Step::FIRST) load_tile(step);
    }
    const u32 slot = steps.acquire();  // an empty stage makes the consumers look at the step that says DONE
    steps.publish(slot), steps.publish(slot);
  }

 private:
  const Params& p;
  Shared& shared;
  PlanReader plan;
  Ring<1> tiles;
  Ring<STAGES> steps;

  DEV Box tile_box(const Step& step) const { return step.key_box(p, step.flags & Step::EMPTY ? step.keys : step.start); }

  // The tile's buffer is free only when the last one ends. By then its data should be in L2.
  DEV void prefetch_tile(const Step& step) const {
    Box box = tile_box(step);
    if (!elect_one()) return;
    UNROLL for (int panel = 0; panel < PANELS; panel++, box.column += 64) tma_prefetch(p.k_map, box), tma_prefetch(p.v_map, box);
  }

  DEV void load_tile(const Step& step) {
    const u32 barrier = tiles.full(tiles.acquire());
    if (!elect_one()) return;
    barrier_expect(barrier, sizeof(KeyTile));
    shared.tile.keys.load(p.k_map, tile_box(step), barrier);
    shared.tile.values.load(p.v_map, tile_box(step), barrier);
  }

  DEV void load_step(const Step& step) {
    float lse[QUERY_STEP / 32], delta[QUERY_STEP / 32];
    UNROLL for (int i = 0; i < QUERY_STEP / 32; i++) {
      const int query = step.position + 32 * i + lane_index();
      const bool exists = query < step.queries;
      lse[i] = exists ? __ldg(p.lse + step.first_row(p) + query) : -INF;
      delta[i] = exists ? __ldg(p.delta + step.first_row(p) + query) : 0.f;
    }
    const u32 slot = steps.acquire(), barrier = steps.full(slot);
    if (elect_one()) {
      const Box box = step.query_box(p, step.position);
      barrier_expect(barrier, sizeof(QueryStep));
      shared.steps[slot].queries.load(p.q_map, box, barrier);
      shared.steps[slot].grad_out.load(p.grad_out_map, box, barrier);
    }
    UNROLL for (int i = 0; i < QUERY_STEP / 32; i++) {
      const RowTerms row = RowTerms::of(lse[i], delta[i]);
      shared.terms[slot].lse[32 * i + lane_index()] = row.lse;
      shared.terms[slot].minus_delta[32 * i + lane_index()] = -row.delta;
    }
    steps.publish(slot);
  }
};

class Consumer {
 public:
  DEV Consumer(const Params& params, Shared& team, int warp_in_team)
      : p(params), shared(team), warp(warp_in_team), tiles(team.tile_barriers), steps(team.step_barriers),
        ds_writer(team.ds_barriers), ds_reader(team.ds_barriers), turns(warp / 4), dropout(params) {}

  DEV void run() {
    for (;;) {
      const u32 slot = steps.take();
      if (uniform(shared.plan[count].flags) & Step::DONE) return;
      tiles.take();
      discard(dk), discard(dv);
      for (int flags = run_step<true>(slot); !(flags & Step::LAST);) flags = run_step<false>(steps.take());
      end_tile();
    }
  }

 private:
  const Params& p;
  Shared& shared;
  const int warp;
  Ring<1> tiles;
  Ring<STAGES> steps;
  Ring<2> ds_writer, ds_reader;
  const Turns<TEAMS == 1 && HEAD_DIM == (FUSED ? 64 : 128)> turns;  // where it was measured to help
  const Dropout dropout;

  u32 count = 0;  // numbers the current step in the plan
  Accumulator<HEAD_DIM> dk, dv;

  // Returns the step's flags.
  template <bool FIRST> DEV int run_step(u32 slot) {
    const Tile<QUERY_STEP> queries = shared.steps[slot].queries.tile(), grad_out = shared.steps[slot].grad_out.tile();
    Accumulator<QUERY_STEP> scores, dp;
    const auto term = [](const float* terms, int i) {
      const float2 pair = ((const float2*)terms)[i / 4 * 4 + lane_index() % 4];
      return i % 2 ? pair.y : pair.x;
    };
    // A sum that starts at -delta saves the subtraction, and the registers that it would take.
    constexpr bool FROM_DELTA = FUSED && HEAD_DIM == 128 && !DROPOUT;
    if (FROM_DELTA) {
      UNROLL for (int i = 0; i < QUERY_STEP / 2; i++) dp[i] = term(shared.terms[slot].minus_delta, i);
      pin(dp);
    }
    start_product_nt<HEAD_DIM, false>(scores, shared.tile.keys.tile().from_row(warp / 4 * 64), queries);
    start_product_nt<HEAD_DIM, FROM_DELTA>(dp, shared.tile.values.tile().from_row(warp / 4 * 64), grad_out);

    const Patch<true> patch{p, shared.plan[count], warp};
    const int flags = uniform(patch.step.flags);
    const auto gradients = step_gradients(patch, dropout, scores, [&](int i) { return term(shared.terms[slot].lse, i); },
                                          [&](int i, float x) { return FROM_DELTA ? x : less_delta(p, x, -term(shared.terms[slot].minus_delta, i)); });
    Operand<QUERY_STEP> probabilities, ds;
    constexpr bool DV_FIRST = QUERY_STEP == 64 && !SOFTCAP;  // while there are registers for it
    wgmma_wait<1>(scores);
    turns.wait();
    gradients.begin(flags);
    if (DV_FIRST) {
      UNROLL for (int k = 0; k < QUERY_STEP / 16; k++) gradients.pack_probabilities(probabilities, k);
      start_product_nn(dv, probabilities, grad_out, !FIRST);
    }
    if (!DV_FIRST) steps.keep_order();
    wgmma_wait<DV_FIRST>(dp);
    gradients.finish(dp, ds, DV_FIRST ? nullptr : probabilities);
    if (!DV_FIRST) start_product_nn(dv, probabilities, grad_out, !FIRST);
    turns.pass();

#if FUSED
    // dQ needs the other warpgroup's dS too. Working on the step before means that neither waits for the other.
    Accumulator<64> dq;
    u32 ds_slot;
    if (!FIRST) ds_slot = start_dq(dq);
    start_product_nn(dk, ds, queries, !FIRST);
    share(ds);
    if (!FIRST) {
      wgmma_wait<1>(dq);
      ds_reader.release(ds_slot);
      add_dq(dq);
    }
#else
    start_product_nn(dk, ds, queries, !FIRST);
#endif
    wgmma_wait<0>(dk, dv);
    steps.release(slot);
    count++;
    return flags;
  }

  DEV void end_tile() {
#if FUSED
    Accumulator<64> dq;
    const u32 ds_slot = start_dq(dq);
    wgmma_wait<0>(dq);
    ds_reader.release(ds_slot);
    tiles.release(0);
    add_dq(dq);
#else
    tiles.release(0);
#endif
    const Step& step = shared.plan[count - 1];
    const Box box = step.key_box(p, step.start + 16 * warp);
    const float kept = DROPOUT ? p.dropout_scale : 1.f;
    store_rows(p.dv_map, box, dv, {kept, kept}, shared.staging[warp]);
    store_rows(p.dk_map, box, dk, {p.scale, p.scale}, shared.staging[warp]);
  }

#if FUSED
  DEV void share(const Operand<QUERY_STEP>& ds) {
    const u32 slot = ds_writer.acquire();
    store_operand(shared.ds[slot].tile().from_row(16 * warp), ds);
    fence_async_proxy();
    ds_writer.publish(slot);
  }

  // A step's dQ is two squares of 64: halves of the head dim at 128, and of the queries at 64. Each warpgroup takes one.
  DEV u32 start_dq(Accumulator<64>& dq) {
    const u32 slot = ds_reader.take();
    start_product_tn(dq, shared.ds[slot].tile().from_panel(HEAD_DIM == 64 ? warp / 4 : 0),
                     shared.tile.keys.tile().from_panel(HEAD_DIM == 64 ? 0 : warp / 4));
    return slot;
  }

  // For the step before.
  DEV void add_dq(const Accumulator<64>& dq) {
    const Step& step = shared.plan[count - 1];
    if (uniform(step.flags) & Step::EMPTY) return;
    float* sums = dq_sums_of(p, step, step.position) + warp * 1024;
    await_own_stores();
    float4* staging = (float4*)shared.staging[warp].bytes;
    UNROLL for (int i = 0; i < 8; i++) staging[32 * i + lane_index()] = {dq[4 * i], dq[4 * i + 1], dq[4 * i + 2], dq[4 * i + 3]};
    fence_async_proxy();
    __syncwarp();
    if (elect_one()) tma_add(sums, shared_address(staging), 4096), tma_commit();
    __syncwarp();
  }
#endif
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void sparsetile_attention_key_gradients(
    const __grid_constant__ Params p) {
  if (uniform(stands_down(p, FUSED))) return;
  run_roles<Shared, Planner<true, QUERY_STEP>, Loader, Consumer>(p);
}
