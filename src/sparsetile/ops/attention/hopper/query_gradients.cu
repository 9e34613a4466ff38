// dQ and delta, for the backward pass in two kernels. Each tile of queries sums its own dQ, so the result repeats.
#include "gradients.cuh"
#include "query_tiles.cuh"

enum NamedBarrier { PING_PONG_BARRIER = 1 };  // and the next

constexpr int WIDTH = DROPOUT || KEY_STEP < QUERY_STEP ? (KEY_STEP < 64 ? KEY_STEP : 64) : QUERY_STEP;  // of the scores held at once

// With three stages, the next K must take the place of this V. So dP comes first, which frees that place early.
constexpr bool VALUES_FIRST = STAGES == 3;
static_assert(STAGES > 3 || (VALUES_FIRST && WIDTH == KEY_STEP), "the next step must load while this one runs");

struct Buffers {
#if HELD_Q_COLS == QK_DIM
  Buffer<Element, 16, QK_DIM> staging[TEAM_WARPS];
#else
  OwnBuffer<QK_DIM - HELD_Q_COLS> queries[TILE_ROWS / 64];
#endif
#if HELD_GRAD_COLS < V_DIM
  OwnBuffer<V_DIM - HELD_GRAD_COLS> grad_out[TILE_ROWS / 64];
#endif
};
using Shared = QueryTileMemory<Buffers, WIDTH>;

struct TwoRows {
  RowTerms rows[2];

  DEV const RowTerms& operator[](int element) const { return rows[row_half(element)]; }
};

class Consumer {
 public:
  DEV Consumer(const Params& params, Shared& team, int warp_in_team)
      : p(params), shared(team), warp(warp_in_team), pipeline(team.barriers), ping_pong(warp / 4), dropout(params) {}

  DEV void run() {
#if HELD_Q_COLS < QK_DIM
    queries.rest = {shared.own.queries[warp / 4].address()};
#endif
#if HELD_GRAD_COLS < V_DIM
    grad_out.rest = {shared.own.grad_out[warp / 4].address()};
#endif
    fill(dq, 0.f);
    while (begin_tile()) {
      accumulate = false;
      while (!(next_step() & Step::LAST)) {}
      const Step& step = shared.queue[count - 1];
      const float2 factors = {p.scale * find_gain(step, 0), p.scale * find_gain(step, 1)};
      store_rows(p.dq_map, step.query_box(p, step.start + 16 * warp), dq, factors, staging());
    }
  }

 private:
  const Params& p;
  Shared& shared;
  const int warp;
  Pipeline<STAGES> pipeline;
  const PingPong<QK_DIM % 128 == 0 && TEAMS == 1, PING_PONG_BARRIER> ping_pong;
  const Dropout dropout;

  u32 count = 0;  // numbers the current step in the queue
  bool accumulate;  // whether `dq` holds a part of this tile yet
  KeptRows<QK_DIM, HELD_Q_COLS> queries;
  KeptRows<V_DIM, HELD_GRAD_COLS> grad_out;
  Accumulator<QK_DIM> dq;
  TwoRows terms;
  float totals[2];  // with a bias, this thread's part of the sums of P

  DEV Buffer<Element, 16, QK_DIM>& staging() const {
#if HELD_Q_COLS == QK_DIM
    return shared.own.staging[warp];
#else
    return shared.own.queries[warp / 4].staging();
#endif
  }

  DEV void read(Operand<Element, PART_COLS>& part, u32 stage) {
    read_part(part, shared, stage, warp);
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

    Operand<Element, PART_COLS> part, out;
    float dots[2] = {};
    UNROLL for (int first = 0; first < V_DIM; first += PART_COLS) {
      read(part, first ? pipeline.wait() : stage), read(out, pipeline.wait());
      UNROLL for (int i = 0; i < PART_COLS / 4; i++) dots[i % 2] = dot_pairs<Element>(part[i], out[i], dots[i % 2]);
      grad_out.take<PART_COLS>(part, first);
    }
    queries.begin();  // `staging` has waited for the GEMMs that read dO, and `end` covers it too.
    UNROLL for (int first = 0; first < QK_DIM; first += PART_COLS) read(part, pipeline.wait()), queries.take<PART_COLS>(part, first);
    queries.end();
    UNROLL for (int r = 0; r < 2; r++) {
      delta[r] += quad_sum(dots[r]);
      if (lane_index() % 4 == 0 && query + 8 * r < step.queries) p.delta[row + 8 * r] = delta[r];
      terms.rows[r] = RowTerms::of(lse[r], delta[r], 0.f), totals[r] = 0.f;
    }
    return true;
  }

  // A bias can make lse so large that rounding takes the logarithm of the sum out of it. Such a row's probabilities
  // are divided by their sum, here and in the kernel that follows.
  DEV float find_gain(const Step& step, int r) const {
    if (!BIAS) return 1.f;
    const float sum = quad_sum(totals[r]) + terms.rows[r].probability(p, sink_of(p, step));
    const float total = fabsf(terms.rows[r].lse) > LARGEST_EXACT_LSE && sum > 0.f ? sum : 1.f;
    const int query = step.start + 16 * warp + lane_index() / 4 + 8 * r;
    if (lane_index() % 4 == 0 && query < step.queries) p.gains[step.first_row(p) + query] = -__log2f(total);
    __syncwarp();
    return 1.f / total;
  }

  // Returns the step's flags.
  DEV int next_step() {
    const u32 first_stage = pipeline.wait();
    u32 k_stage = first_stage, v_stage = VALUES_FIRST ? first_stage : pipeline.wait();
    const Step& step = shared.queue[count++];
    const int flags = uniform(step.flags);
    NO_UNROLL for (int skipped = 0; skipped < KEY_STEP; skipped += WIDTH) {
      const Patch<false, WIDTH> patch{p, step, warp, shared_address(shared.bias + warp), skipped};
      const auto keys = [&] { return shared.tile<KEY_STEP, QK_DIM>(k_stage).rows<WIDTH>(skipped); };
      const auto values = shared.tile<KEY_STEP, V_DIM>(v_stage).rows<WIDTH>(skipped);
      Accumulator<WIDTH> scores, dp;
      Operand<Element, WIDTH> ds;
      patch.bias().request();
      queries.protect<WIDTH>(flags), grad_out.protect<WIDTH>(flags);
      if (VALUES_FIRST) grad_out.start_gemm_nt(dp, values), k_stage = pipeline.wait();
      queries.start_gemm_nt(scores, keys());                  // S = Q K^T
      if (!VALUES_FIRST) grad_out.start_gemm_nt(dp, values);  // dP = dO V^T
      StepGradients gradients{patch, dropout, scores, terms};
      gradients.prepare(flags);
      if (VALUES_FIRST) wgmma_wait<1>(dp), pipeline.release(v_stage);
      wgmma_wait<!VALUES_FIRST>(scores);  // S = Q K^T
      ping_pong.wait();
      gradients.begin(flags);
      if (!VALUES_FIRST) pipeline.keep_order(), wgmma_wait<0>(dp);  // dP = dO V^T
      gradients.finish(dp, ds);
      UNROLL for (int i = 0; i < WIDTH / 2; i++)
        if (BIAS) totals[row_half(i)] += fabsf(scores[i]);
      start_gemm_nn(dq, ds, keys(), accumulate);  // dQ += dS K
      ping_pong.pass();
      wgmma_wait<0>(dq);  // dQ += dS K
      accumulate = true;
    }
    pipeline.release(k_stage);
    if (!VALUES_FIRST) pipeline.release(v_stage);
    return flags;
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void sparsetile_attention_query_gradients(
    const __grid_constant__ Params p) {
  if (uniform(other_backward_chosen(p, false))) return;
  run_roles<Shared, TileScheduler<false, KEY_STEP>, QueryTileProducer<Shared, true, VALUES_FIRST>, Consumer>(p);
}
