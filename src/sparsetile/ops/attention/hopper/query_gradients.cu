// dQ and delta, for the backward pass in two kernels. Each tile of queries sums its own dQ, so the result repeats.
#include "gradients.cuh"
#include "query_tiles.cuh"

class Consumer {
 public:
  DEV Consumer(const Params& params, Shared& team, int warp_in_team)
      : p(params), shared(team), warp(warp_in_team), ring(team.barriers), turns(warp / 4), dropout(params) {}

  DEV void run() {
    while (begin_tile()) {
      has_sums = false;
      while (!(next_step() & Step::LAST)) {}
      const Step& step = shared.plan[count - 1];
      store_rows(p.dq_map, step.query_box(p, step.start + 16 * warp), sums, {p.scale, p.scale}, shared.staging[warp]);
    }
  }

 private:
  const Params& p;
  Shared& shared;
  const int warp;
  Ring<SLOTS> ring;
  const Turns<HEAD_DIM == 128 && TEAMS == 1> turns;
  const Dropout dropout;

  u32 count = 0;
  bool has_sums;
  Operand<HEAD_DIM> queries, grad_out;
  Accumulator<HEAD_DIM> sums;
  RowTerms rows[2];

  DEV void read(Operand<HEAD_DIM>& operand, u32 slot) {
    load_operand(operand, shared.slots[slot].tile().from_row(16 * warp));
    fence_async_proxy();  // these reads come before the copy engine's next write to the slot
    ring.release(slot);
  }

  DEV bool begin_tile() {
    const u32 slot = ring.take();
    const Step& step = shared.plan[count];
    if (uniform(step.flags) & Step::DONE) return false;
    const int query = step.start + 16 * warp + lane_index() / 4;
    const i64 row = step.first_row(p) + query;
    float lse[2], delta[2];
    UNROLL for (int r = 0; r < 2; r++) {
      const bool exists = query + 8 * r < step.queries;
      lse[r] = exists ? __ldg(p.lse + row + 8 * r) : -INF;
      delta[r] = exists && p.grad_lse ? -__ldg(p.grad_lse + row + 8 * r) : 0.f;
    }

    Operand<HEAD_DIM> out;
    read(grad_out, slot), read(out, ring.take());
    float dots[2] = {};
    UNROLL for (int i = 0; i < HEAD_DIM / 4; i++) dots[i % 2] = dot_pairs(grad_out[i], out[i], dots[i % 2]);
    read(queries, ring.take());
    UNROLL for (int r = 0; r < 2; r++) {
      delta[r] += quad_sum(dots[r]);
      if (lane_index() % 4 == 0 && query + 8 * r < step.queries) p.delta[row + 8 * r] = delta[r];
      rows[r] = RowTerms::of(lse[r], delta[r]);
    }
    return true;
  }

  // Returns the step's flags.
  DEV int next_step() {
    constexpr int WIDTH = DROPOUT ? 64 : QUERY_STEP;
    const u32 key_slot = ring.take(), value_slot = ring.take();
    const Step& step = shared.plan[count++];
    const int flags = uniform(step.flags);
    NO_UNROLL for (int skipped = 0; skipped < TILE; skipped += WIDTH) {
      const Tile<TILE> keys = shared.slots[key_slot].tile().from_row(skipped);
      Accumulator<WIDTH> scores, dp;
      Operand<WIDTH> ds;
      // ptxas before 13.3 can put dS in the registers of an operand of the same size that the loop never writes.
      // DONE is not set here, so this write changes nothing. The tests look for the fault in the machine code.
      if (WIDTH == HEAD_DIM) {
        UNROLL for (int i = 0; i < HEAD_DIM / 4; i++) queries[i] ^= flags & Step::DONE, grad_out[i] ^= flags & Step::DONE;
      }
      start_product_nt(scores, queries, keys);
      start_product_nt(dp, grad_out, shared.slots[value_slot].tile().from_row(skipped));
      const Patch<false> patch{p, step, warp, skipped};
      const auto gradients = step_gradients(patch, dropout, scores, [&](int i) { return rows[row_half(i)].lse; },
                                            [&](int i, float x) { return less_delta(p, x, rows[row_half(i)].delta); });
      wgmma_wait<1>(scores);
      turns.wait();
      gradients.begin(flags);
      ring.keep_order();
      wgmma_wait<0>(dp);
      gradients.finish(dp, ds);
      start_product_nn(sums, ds, keys, has_sums);
      turns.pass();
      wgmma_wait<0>(sums);
      has_sums = true;
    }
    ring.release(key_slot), ring.release(value_slot);
    return flags;
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void sparsetile_attention_query_gradients(
    const __grid_constant__ Params p) {
  if (uniform(stands_down(p, false))) return;
  run_roles<Shared, Planner<false, KEY_STEP>, Loader<true>, Consumer>(p);
}
