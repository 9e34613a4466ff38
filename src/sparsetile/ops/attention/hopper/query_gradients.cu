// dQ and delta, for the backward pass in two kernels. Each tile of queries sums its own dQ, so the result repeats.
#include "gradients.cuh"
#include "query_tiles.cuh"

enum NamedBarrier { PING_PONG_BARRIER = 1 };  // and the next

using Shared = QueryTileMemory<QK_DIM>;

class Consumer {
 public:
  DEV Consumer(const Params& params, Shared& team, int warp_in_team)
      : p(params), shared(team), warp(warp_in_team), pipeline(team.barriers), ping_pong(warp / 4), dropout(params) {}

  DEV void run() {
    fill(dq, 0.f);
    while (begin_tile()) {
      accumulate = false;
      while (!(next_step() & Step::LAST)) {}
      const Step& step = shared.queue[count - 1];
      store_rows(p.dq_map, step.query_box(p, step.start + 16 * warp), dq, {p.scale, p.scale}, shared.staging[warp]);
    }
  }

 private:
  const Params& p;
  Shared& shared;
  const int warp;
  Pipeline<STAGES> pipeline;
  const PingPong<QK_DIM >= 128 && TEAMS == 1, PING_PONG_BARRIER> ping_pong;
  const Dropout dropout;

  u32 count = 0;  // numbers the current step in the queue
  bool accumulate;  // whether `dq` holds a part of this tile yet
  Operand<Element, QK_DIM> queries;
  Operand<Element, V_DIM> grad_out;
  Accumulator<QK_DIM> dq;
  RowTerms rows[2];

  template <int DIM> DEV void read(Operand<Element, DIM>& operand, u32 stage) {
    load_operand(operand, shared.tile<16, DIM>(stage, 16 * warp));
    fence_async_proxy();  // These reads come before TMA's next write to the stage.
    pipeline.release(stage);
  }

  DEV bool begin_tile() {
    const u32 stage = pipeline.wait();
    const Step& step = shared.queue[count];
    if (uniform(step.flags) & Step::DONE) return false;
    const int query = step.start + 16 * warp + lane_index() / 4;
    const i64 row = step.first_row(p) + query;
    float lse[2], delta[2];
    UNROLL for (int r = 0; r < 2; r++) {
      const bool exists = query + 8 * r < step.queries;
      lse[r] = exists ? __ldg(p.lse + row + 8 * r) : -INF;
      delta[r] = exists && p.grad_lse ? -__ldg(p.grad_lse + row + 8 * r) : 0.f;
    }

    Operand<Element, V_DIM> out;
    read<V_DIM>(grad_out, stage), read<V_DIM>(out, pipeline.wait());
    float dots[2] = {};
    UNROLL for (int i = 0; i < V_DIM / 4; i++) dots[i % 2] = dot_pairs<Element>(grad_out[i], out[i], dots[i % 2]);
    read<QK_DIM>(queries, pipeline.wait());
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
    const u32 k_stage = pipeline.wait(), v_stage = pipeline.wait();
    const Step& step = shared.queue[count++];
    const int flags = uniform(step.flags);
    NO_UNROLL for (int skipped = 0; skipped < KEY_STEP; skipped += WIDTH) {
      const auto keys = shared.tile<WIDTH, QK_DIM>(k_stage, skipped);
      Accumulator<WIDTH> scores, dp;
      Operand<Element, WIDTH> ds;
      // ptxas before 13.3 can put dS in the registers of an operand of the same size that the loop never writes.
      // DONE is not set here, so this write changes nothing. The tests look for the fault in the machine code.
      UNROLL for (int i = 0; i < WIDTH / 4; i++) {
        if (WIDTH == QK_DIM) queries[i] ^= flags & Step::DONE;
        if (WIDTH == V_DIM) grad_out[i] ^= flags & Step::DONE;
      }
      start_gemm_nt(scores, queries, keys);  // S = Q K^T
      start_gemm_nt(dp, grad_out, shared.tile<WIDTH, V_DIM>(v_stage, skipped));  // dP = dO V^T
      const Patch<false> patch{p, step, warp, skipped};
      const auto gradients = step_gradients(patch, dropout, scores, [&](int i) { return rows[row_half(i)].lse; },
                                            [&](int i, float x) { return less_delta(p, x, rows[row_half(i)].delta); });
      wgmma_wait<1>(scores);  // S = Q K^T
      ping_pong.wait();
      gradients.begin(flags);
      pipeline.keep_order();
      wgmma_wait<0>(dp);  // dP = dO V^T
      gradients.finish(dp, ds);
      start_gemm_nn(dq, ds, keys, accumulate);  // dQ += dS K
      ping_pong.pass();
      wgmma_wait<0>(dq);  // dQ += dS K
      accumulate = true;
    }
    pipeline.release(k_stage), pipeline.release(v_stage);
    return flags;
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void sparsetile_attention_query_gradients(
    const __grid_constant__ Params p) {
  if (uniform(other_backward_chosen(p, false))) return;
  run_roles<Shared, TileScheduler<false, KEY_STEP>, QueryTileProducer<Shared, true>, Consumer>(p);
}
