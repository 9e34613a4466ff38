// Shared memory of key_gradients.cu, and the warps that move data for it: the loader and, with FUSED, the adders.
#pragma once
#include "step_terms.cuh"
#include "team.cuh"

static_assert(!FUSED || (TILE == 128 && QUERY_STEP * HEAD_DIM == 2 * 64 * 64));
constexpr int STAGING_COLUMNS = FUSED ? 128 : TEAMS == 2 ? 64 : HEAD_DIM;

struct KeyTile {
  Buffer<TILE> keys, values;
};
struct QueryStep {
  Buffer<QUERY_STEP> queries, grad_out;
};
using ScoreGradients = Buffer<TILE, QUERY_STEP>;

constexpr int SMALL_BYTES = TERMS_IN_PRODUCTS ? 2048 : 1024;  // for all that follows `terms` in Shared
constexpr int SPARE_BYTES = TEAM_SHARED_BYTES - SMALL_BYTES - sizeof(KeyTile) - 2 * FUSED * sizeof(ScoreGradients)
                            - TEAM_WARPS * sizeof(Buffer<16, STAGING_COLUMNS>);
constexpr int FITTING = SPARE_BYTES / (sizeof(QueryStep) + sizeof(StepTerms)), STAGES = FITTING < 4 ? FITTING : 4;
static_assert(STAGES >= 2);

struct Shared {
  KeyTile tile;
  QueryStep steps[STAGES];
#if FUSED
  ScoreGradients ds[2];
#endif
  Buffer<16, STAGING_COLUMNS> staging[TEAM_WARPS];
  StepTerms terms[STAGES];
  Halves halves;
  Plan plan;
  RingBarriers<1> tile_barriers;
  RingBarriers<STAGES> step_barriers;
  RingBarriers<1> staging_barriers[2];  // between each warpgroup and its adder
  u64 ds_full[2];

  DEV void init() {
    halves.init();
    tile_barriers.init(1, TEAM_WARPS);
    step_barriers.init(2, TEAM_WARPS);  // one arrival for the copies, one for the terms
    for (int i = 0; i < 2; i++) staging_barriers[i].init(4, 1), barrier_init(ds_barrier(i), 2);
  }

  // It opens when both adders have passed on the dS of the step with this number. A warpgroup hands that over only after
  // it has read the dS of the step before, so the next step may overwrite that one without a barrier of its own.
  DEV u32 ds_barrier(u32 count) const { return shared_address(ds_full + count % 2); }
  DEV void await_ds(u32 count) const { barrier_wait(ds_barrier(count), count / 2 % 2); }
};

class Loader {
 public:
  DEV Loader(const Params& params, Shared& team)
      : p(params), shared(team), plan(team.plan), tiles(team.tile_barriers), steps(team.step_barriers) {}

  DEV void run() {
    for (;;) {
      const Step& step = plan.next();
      const int flags = step.flags;
      if (flags & Step::DONE) break;
      if (flags & Step::FIRST) prefetch_tile(step);
      load_step(step);
      if (flags & Step::FIRST) load_tile(step);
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
    const Box box = tile_box(step);
    const u32 barrier = tiles.full(tiles.acquire());
    if (!elect_one()) return;
    barrier_expect(barrier, sizeof(KeyTile));
    shared.tile.keys.load(p.k_map, box, barrier);
    shared.tile.values.load(p.v_map, box, barrier);
  }

  // The products keep shared memory so busy that each wait for it is long. So `step` is read once, before any branch.
  DEV void load_step(const Step& step) {
    Box box = step.query_box(p, step.position);
    // Without the shuffles ptxas works the box out only after the wait for a stage, and at head dim 64 it spills.
    box.row = uniform(box.row), box.z = uniform(box.z), box.w = uniform(box.w);
    const i64 row = step.first_row(p) + step.position + lane_index();
    const int remaining = step.queries - step.position - lane_index();
    const float *lses = opaque(p.lse + row), *deltas = opaque(p.delta + row);
    float lse[QUERY_STEP / 32], delta[QUERY_STEP / 32];
    UNROLL for (int i = 0; i < QUERY_STEP / 32; i++) {
      lse[i] = 32 * i < remaining ? __ldg(lses + 32 * i) : -INF;
      delta[i] = 32 * i < remaining ? __ldg(deltas + 32 * i) : 0.f;
    }
    const u32 slot = steps.acquire(), barrier = steps.full(slot);
    if (elect_one()) {
      barrier_expect(barrier, sizeof(QueryStep));
      shared.steps[slot].queries.load(p.q_map, box, barrier);
      shared.steps[slot].grad_out.load(p.grad_out_map, box, barrier);
    }
    UNROLL for (int i = 0; i < QUERY_STEP / 32; i++) shared.terms[slot].set(p, 32 * i + lane_index(), lse[i], delta[i]);
    if (TERMS_IN_PRODUCTS) fence_async_proxy();
    steps.publish(slot);
  }
};

// Takes the fences and the copies off one warpgroup, which would spend a fifth of its time on them.
//
// The warpgroup hands over once in each step, with that step's dS and the dQ of the step before; once more after a
// tile's last step, with its dQ; and once when it is done.
class Adder {
 public:
  DEV Adder(const Params& params, Shared& team, int warpgroup)
      : p(params), shared(team), group(warpgroup), staging(team.staging_barriers[warpgroup]) {}

  DEV void run() {
    if (!FUSED) return;
    float* sums = nullptr;
    for (u32 count = 0;; count++) {
      receive();
      warp_arrive(shared.ds_barrier(count));
      add_to(sums);
      const Step& step = shared.plan[count];
      const int flags = step.flags;
      if (flags & Step::DONE) return;
      sums = flags & Step::EMPTY ? nullptr : dq_sums_of(p, step, step.position) + group * 64 * 64;
      if (flags & Step::LAST) receive(), add_to(sums), sums = nullptr;
    }
  }

 private:
  const Params& p;
  Shared& shared;
  const int group;
  Ring<1> staging;

  DEV void receive() {
    staging.take();
    fence_async_proxy();  // It also covers the warpgroup's writes, which the barrier has put before it.
  }

  DEV void add_to(float* sums) {
    if (sums && elect_one()) {
      tma_add(sums, shared_address(shared.staging + 4 * group), 64 * 64 * sizeof(float));
      tma_commit(), tma_wait_read();
    }
    staging.release(0);
  }
};
