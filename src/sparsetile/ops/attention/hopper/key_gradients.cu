// dK and dV. A team keeps a tile of keys, and steps through the queries of every head that reads it, so both repeat.
// With the macro FUSED it also adds each step's part of dQ to fp32 sums. docs/design/hopper-kernels.md derives the schedule.
//
// Scores are computed transposed, so that P and dS feed the products for dV and dK straight from registers.
#include "key_tiles.cuh"

class Consumer {
 public:
  DEV Consumer(const Params& params, Shared& team, int warp_in_team)
      : p(params), shared(team), warp(warp_in_team), tiles(team.tile_barriers), steps(team.step_barriers),
        staging(team.staging_barriers[warp / 4]), turns(warp / 4), dropout(params) {}

  DEV void run() {
    for (;;) {
      const u32 slot = steps.take();
      if (uniform(shared.plan[count].flags) & Step::DONE) break;
      tiles.take();
      discard(dk), discard(dv);
      for (int flags = run_step<true>(slot); !(flags & Step::LAST);) flags = run_step<false>(steps.take());
      end_tile();
    }
    if (FUSED) staging.publish(staging.acquire());  // The adder looks at the step that says DONE.
  }

 private:
  const Params& p;
  Shared& shared;
  const int warp;
  Ring<1> tiles;
  Ring<STAGES> steps;
  Ring<1> staging;
  const Turns<FUSED && TERMS_IN_PRODUCTS> turns;  // where it was measured to help
  const Dropout dropout;

  u32 count = 0;  // numbers the current step in the plan
  Accumulator<HEAD_DIM> dk, dv;

  // Returns the step's flags.
  template <bool FIRST> DEV int run_step(u32 slot) {
    const Tile<QUERY_STEP> queries = shared.steps[slot].queries.tile(), grad_out = shared.steps[slot].grad_out.tile();
    const StepTerms& terms = shared.terms[slot];
    const Patch<true> patch{p, shared.plan[count], warp};
    int flags = patch.step.flags;  // read before the products, which would hold it up
    Accumulator<QUERY_STEP> scores, dp;
    start_product_nt(scores, shared.tile.keys.tile().from_row(warp / 4 * 64), queries, terms.minus_lse, shared.halves);
    start_product_nt(dp, shared.tile.values.tile().from_row(warp / 4 * 64), grad_out, terms.minus_delta, shared.halves);

    flags = uniform(flags);
    const auto gradients = step_gradients(patch, dropout, scores, [&](int i) { return terms.lse_of(i); },
                                          [&](int i, float x) { return terms.difference(p, i, x); });
    Operand<QUERY_STEP> probabilities, ds;
    constexpr bool DV_FIRST = TERMS_IN_PRODUCTS || (QUERY_STEP == 64 && !SOFTCAP);  // while there are registers for it
    wgmma_wait<1>(scores);
    turns.wait();
    gradients.begin(flags);
    // Without the fences ptxas puts off the arithmetic before them, and runs out of registers.
    if (TERMS_IN_PRODUCTS && (FUSED || QUERY_STEP == 128)) scheduling_fence(p.heads);
    turns.pass();
    if (DV_FIRST) {
      UNROLL for (int k = 0; k < QUERY_STEP / 16; k++) gradients.pack_probabilities(probabilities, k);
      start_product_nn(dv, probabilities, grad_out, !FIRST);
    }
    if (!DV_FIRST) steps.keep_order();
    wgmma_wait<DV_FIRST>(dp);
    gradients.finish(dp, ds, DV_FIRST ? nullptr : probabilities);
    if (TERMS_IN_PRODUCTS && QUERY_STEP == 128) pin(ds), scheduling_fence(p.kv_heads);
    if (!DV_FIRST) start_product_nn(dv, probabilities, grad_out, !FIRST);

#if FUSED
    // dQ needs the other warpgroup's dS too. Working on the step before means that neither waits for the other.
    Accumulator<64> dq;
    if (!FIRST) start_dq(dq);
    start_product_nn(dk, ds, queries, !FIRST);
    staging.acquire();  // before the stores, or it would wait behind them
    store_operand(shared.ds[count % 2].tile().from_row(16 * warp), ds);
    if (!FIRST) wgmma_wait<1>(dq), stage(dq);
    staging.publish(0);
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
    start_dq(dq);
    wgmma_wait<0>(dq);
    tiles.release(0);
    staging.acquire(), stage(dq), staging.publish(0);
    staging.await_free();  // dV and dK pass through the same buffer.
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
  // For the step before. Its dQ is two squares of 64: halves of the head dim at 128, and of the queries at 64. Each
  // warpgroup takes one.
  DEV void start_dq(Accumulator<64>& dq) {
    shared.await_ds(count - 1);
    start_product_tn(dq, shared.ds[(count - 1) % 2].tile().from_panel(HEAD_DIM == 64 ? warp / 4 : 0),
                     shared.tile.keys.tile().from_panel(HEAD_DIM == 64 ? 0 : warp / 4));
  }

  DEV void stage(const Accumulator<64>& dq) {
    await_own_stores();  // of the last tile's dK
    float4* own = (float4*)shared.staging[warp].bytes;
    UNROLL for (int i = 0; i < 8; i++) own[32 * i + lane_index()] = {dq[4 * i], dq[4 * i + 1], dq[4 * i + 2], dq[4 * i + 3]};
  }
#endif
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void sparsetile_attention_key_gradients(
    const __grid_constant__ Params p) {
  if (uniform(stands_down(p, FUSED))) return;
  run_roles<Shared, Planner<true, QUERY_STEP>, Loader, Consumer, Adder>(p);
}
