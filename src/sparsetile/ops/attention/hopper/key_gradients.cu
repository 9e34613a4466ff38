// dK and dV. A team keeps a tile of keys, and steps through the queries of every head that reads it, so both results repeat.
// With the macro FUSED it also adds each step's part of dQ to fp32 accumulators in global memory.
// docs/design/hopper-kernels.md derives the schedule.
//
// Scores are computed transposed, so that P^T and dS^T feed the GEMMs for dV and dK straight from registers.
#include "step_terms.cuh"
#include "tile_scheduler.cuh"

enum NamedBarrier { PING_PONG_BARRIER = 1 };  // and the next

// d = a b^T, with TERMS_IN_GEMMS plus each column's term.
template <typename A, typename B>
DEV void start_gemm_with_term(Accumulator<QUERY_STEP>& d, A a, B b, const Term& term, const Halves& halves) {
  issue_gemm_nt(d, a, b);
  term.add_to(d, halves);
  wgmma_commit();
}

static_assert(!FUSED || (TILE_ROWS == 128 && QK_DIM == V_DIM && QUERY_STEP * QK_DIM == 2 * 64 * 64),
              "each of the fused kernel's two warpgroups takes a 64 x 64 square of a step's dQ");
static_assert(!FUSED || STAGING_COLS == 128, "a warpgroup's staging buffers hold its square of dQ in fp32");
static_assert(STAGES >= 2, "the next step must load while this one runs");
static_assert(StepQueue::LEAD + STAGES + 2 < StepQueue::SIZE, "the scheduler would overwrite steps that are in use");

// At head dim 192, GEMMs have no registers for S and dP at once. P then moves to ordinary ones, and dP takes the place of S.
constexpr bool LATE_DP = QK_DIM > 128;

struct KeyTile {
  Buffer<Element, TILE_ROWS, QK_DIM> keys;
  Buffer<Element, TILE_ROWS, V_DIM> values;
};
struct QueryStep {
  Buffer<Element, QUERY_STEP, QK_DIM> queries;
  Buffer<Element, QUERY_STEP, V_DIM> grad_out;
};

struct Shared {
  KeyTile tile;
  QueryStep steps[STAGES];
#if FUSED
  Buffer<Element, TILE_ROWS, QUERY_STEP> ds[2];
#endif
  Buffer<Element, 16, STAGING_COLS> staging[TEAM_WARPS];
  BiasStage<QUERY_STEP> bias[TEAM_WARPS];
  StepTerms terms[STAGES];
  Halves halves;
  StepQueue queue;
  PipelineBarriers<1> tile_barriers;
  PipelineBarriers<STAGES> step_barriers;
  PipelineBarriers<1> staging_barriers[2];  // between each warpgroup and its reducer
  u64 ds_full[2];
  Suspects suspects;

  DEV void init() {
    halves.init();
    tile_barriers.init(1, TEAM_WARPS);
    step_barriers.init(2, TEAM_WARPS);  // one arrival for the copies, one for the terms
    for (int i = 0; i < 2; i++) staging_barriers[i].init(4, 1), barrier_init(ds_barrier(i), 2);
  }

  // It opens when both reducers have passed on the dS of the step with this number. A warpgroup hands that over only after
  // it has read the dS of the step before, so the next step may overwrite that one without a barrier of its own.
  DEV u32 ds_barrier(u32 count) const { return shared_address(ds_full + count % 2); }
  DEV void wait_for_ds(u32 count) const { barrier_wait(ds_barrier(count), count / 2 % 2); }
};

class Producer {
 public:
  DEV Producer(const Params& params, Shared& team)
      : p(params), shared(team), queue(team.queue), tiles(team.tile_barriers), steps(team.step_barriers) {}

  DEV void run() {
    for (;;) {
      const Step& step = queue.next();
      const int flags = step.flags;
      if (flags & Step::DONE) break;
      prefetch_bias<QUERY_STEP, TILE_ROWS>(p, step, step.position, step.start);
      if (flags & Step::FIRST) prefetch_tile(step);
      load_step(step);
      if (flags & Step::FIRST) load_tile(step);
    }
    const u32 stage = steps.acquire();  // An empty stage makes the consumers look at the step that says DONE.
    steps.commit(stage), steps.commit(stage);
  }

 private:
  const Params& p;
  Shared& shared;
  StepQueue::Reader queue;
  Pipeline<1> tiles;
  Pipeline<STAGES> steps;

  DEV Box tile_box(const Step& step) const { return step.key_box(p, step.flags & Step::EMPTY ? step.keys : step.start); }

  // The tile's buffer is free only when the last one ends. By then its data should be in L2.
  DEV void prefetch_tile(const Step& step) const {
    Box box = tile_box(step);
    if (!elect_one()) return;
    UNROLL for (; box.column < QK_DIM || box.column < V_DIM; box.column += 64) {
      if (box.column < QK_DIM) tma_prefetch(p.k_map, box);
      if (box.column < V_DIM) tma_prefetch(p.v_map, box);
    }
  }

  DEV void load_tile(const Step& step) {
    const Box box = tile_box(step);
    const u32 barrier = tiles.full(tiles.acquire());
    if (!elect_one()) return;
    barrier_expect(barrier, sizeof(KeyTile));
    shared.tile.keys.tile().load(p.k_map, box, barrier);
    shared.tile.values.tile().load(p.v_map, box, barrier);
  }

  // The GEMMs keep shared memory so busy that each wait for it is long. So `step` is read once, before any branch.
  DEV void load_step(const Step& step) {
    Box box = step.query_box(p, step.position);
    // Without the shuffles ptxas works the box out only after the wait for a stage, and at head dim 64 it spills.
    box.row = uniform(box.row), box.z = uniform(box.z), box.w = uniform(box.w);
    const TermLoad terms(p, step);
    const u32 stage = steps.acquire(), barrier = steps.full(stage);
    if (elect_one()) {
      barrier_expect(barrier, sizeof(QueryStep));
      shared.steps[stage].queries.tile().load(p.q_map, box, barrier);
      shared.steps[stage].grad_out.tile().load(p.grad_out_map, box, barrier);
    }
    terms.write(p, shared.terms[stage]);
    steps.commit(stage);
  }
};

// Takes the fences and the copies off one warpgroup, which would spend a fifth of its time on them.
//
// The warpgroup hands over once in each step, with that step's dS and the dQ of the step before; once more after a
// tile's last step, with its dQ; and once when it is done.
class DqReducer {
 public:
  DEV DqReducer(const Params& params, Shared& team, int warpgroup)
      : p(params), shared(team), group(warpgroup), staging(team.staging_barriers[warpgroup]) {}

  DEV void run() {
    if (!FUSED) return;
    float* sums = nullptr;
    for (u32 count = 0;; count++) {
      receive();
      warp_arrive(shared.ds_barrier(count));
      add_to(sums);
      const Step& step = shared.queue[count];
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
  Pipeline<1> staging;

  DEV void receive() {
    staging.wait();
    fence_async_proxy();  // It also covers the warpgroup's writes, which the barrier has put before it.
  }

  DEV void add_to(float* sums) {
    if (sums && elect_one()) {
      tma_reduce_add(sums, shared_address(shared.staging + 4 * group), 64 * 64 * sizeof(float));
      tma_commit(), tma_wait_read();
    }
    staging.release(0);
  }
};

class Consumer {
 public:
  DEV Consumer(const Params& params, Shared& team, int warp_in_team)
      : p(params), shared(team), warp(warp_in_team), tiles(team.tile_barriers), steps(team.step_barriers),
        staging(team.staging_barriers[warp / 4]), ping_pong(warp / 4), dropout(params) {}

  DEV void run() {
    for (;;) {
      const u32 stage = steps.wait();
      if (uniform(shared.queue[count].flags) & Step::DONE) break;
      tiles.wait();
      discard(dk), discard(dv);
      for (int flags = run_step<true>(stage); !(flags & Step::LAST);) flags = run_step<false>(steps.wait());
      end_tile();
    }
    if (FUSED) staging.commit(staging.acquire());  // The reducer looks at the step that says DONE.
  }

 private:
  const Params& p;
  Shared& shared;
  const int warp;
  Pipeline<1> tiles;
  Pipeline<STAGES> steps;
  Pipeline<1> staging;
  const PingPong<FUSED && TERMS_IN_GEMMS, PING_PONG_BARRIER> ping_pong;  // where it was measured to help
  const Dropout dropout;

  u32 count = 0;  // numbers the current step in the queue
  Accumulator<QK_DIM> dk;
  Accumulator<V_DIM> dv;

  // Returns the step's flags.
  template <bool FIRST> DEV int run_step(u32 stage) {
    const auto queries = shared.steps[stage].queries.tile();
    const auto grad_out = shared.steps[stage].grad_out.tile();
    const StepTerms& terms = shared.terms[stage];
    const Patch<true, QUERY_STEP> patch{p, shared.queue[count], warp, shared_address(shared.bias + warp)};
    int flags = patch.step.flags;  // read before the GEMMs, which would hold it up
    patch.bias().request();
    Accumulator<QUERY_STEP> scores, dp;
    // S^T = K Q^T, and dP^T = V dO^T
    start_gemm_with_term(scores, shared.tile.keys.tile().rows<64>(warp / 4 * 64), queries, terms.lse, shared.halves);
    const auto start_dp = [&] { start_gemm_with_term(dp, shared.tile.values.tile().rows<64>(warp / 4 * 64), grad_out, terms.delta, shared.halves); };
    if (!LATE_DP) start_dp();

    flags = uniform(flags);
    StepGradients gradients{patch, dropout, scores, terms};
    gradients.prepare(flags);
    Operand<Element, QUERY_STEP> probabilities, ds;
    constexpr bool DV_FIRST = !LATE_DP && (TERMS_IN_GEMMS || (QUERY_STEP == 64 && !SOFTCAP));  // while there are registers for it
    wgmma_wait<!LATE_DP>(scores);  // S^T = K Q^T
    ping_pong.wait();
    gradients.begin(flags);
    // Without the fences ptxas puts off the arithmetic before them, and runs out of registers.
    if (TERMS_IN_GEMMS && (FUSED || QUERY_STEP == 128)) scheduling_fence(p.heads);
    ping_pong.pass();
    if (DV_FIRST) {
      UNROLL for (int k = 0; k < QUERY_STEP / 16; k++) gradients.pack_probabilities(probabilities, k);
      start_gemm_nn(dv, probabilities, grad_out, !FIRST);  // dV += P^T dO
    }
    if (LATE_DP) scheduling_fence(flags), start_dp();
    else if (!DV_FIRST) steps.keep_order();
    wgmma_wait<DV_FIRST>(dp);  // dP^T = V dO^T
    gradients.finish(dp, ds, DV_FIRST ? nullptr : probabilities);
    if (TERMS_IN_GEMMS && QUERY_STEP == 128) pin(ds), scheduling_fence(p.kv_heads);
    if (!DV_FIRST) start_gemm_nn(dv, probabilities, grad_out, !FIRST);  // dV += P^T dO

#if FUSED
    // dQ needs the other warpgroup's dS too. Working on the step before means that neither waits for the other.
    Accumulator<64> dq;
    if (!FIRST) start_dq(dq);  // dQ = dS K
    start_gemm_nn(dk, ds, queries, !FIRST);  // dK += dS^T Q
    staging.acquire();  // before the stores, or it would wait behind them
    store_operand(shared.ds[count % 2].tile().rows<16>(16 * warp), ds);
    if (!FIRST) wgmma_wait<1>(dq), hand_over(dq);  // dQ = dS K
    staging.commit(0);
#else
    start_gemm_nn(dk, ds, queries, !FIRST);  // dK += dS^T Q
#endif
    wgmma_wait<0>(dk, dv);  // dV += P^T dO, and dK += dS^T Q
    steps.release(stage);
    count++;
    return flags;
  }

  DEV void end_tile() {
#if FUSED
    Accumulator<64> dq;
    start_dq(dq);  // dQ = dS K
    wgmma_wait<0>(dq);  // dQ = dS K
    tiles.release(0);
    staging.acquire(), hand_over(dq), staging.commit(0);
    staging.wait_until_empty();  // dV and dK pass through the same buffer.
#else
    tiles.release(0);
#endif
    const Step& step = shared.queue[count - 1];
    const Box box = step.key_box(p, step.start + 16 * warp);
    if (uniform(step.flags) & Step::BAD) fill(dk, NOT_A_NUMBER), fill(dv, NOT_A_NUMBER);
    const float kept = DROPOUT ? p.dropout_scale : 1.f;
    store_rows(p.dv_map, box, dv, {kept, kept}, shared.staging[warp]);
    store_rows(p.dk_map, box, dk, {p.scale, p.scale}, shared.staging[warp]);
  }

#if FUSED
  // Starts the dQ of the step before. That is two squares of 64: halves of the head dim at 128, and of the queries at 64.
  // Each warpgroup takes one.
  DEV void start_dq(Accumulator<64>& dq) {
    shared.wait_for_ds(count - 1);
    start_gemm_tn(dq, shared.ds[(count - 1) % 2].tile().panel(QK_DIM == 64 ? warp / 4 : 0),
                  shared.tile.keys.tile().panel(QK_DIM == 64 ? 0 : warp / 4));
  }

  DEV void hand_over(const Accumulator<64>& dq) {
    wait_for_own_stores();  // of the last tile's dK
    float4* own = (float4*)shared.staging[warp].bytes;
    UNROLL for (int i = 0; i < 8; i++) own[32 * i + lane_index()] = {dq[4 * i], dq[4 * i + 1], dq[4 * i + 2], dq[4 * i + 3]};
  }
#endif
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void sparsetile_attention_key_gradients(
    const __grid_constant__ Params p) {
  if (uniform(other_backward_chosen(p, FUSED))) return;
  run_roles<Shared, TileScheduler<true, QUERY_STEP>, Producer, Consumer, DqReducer>(p);
}
