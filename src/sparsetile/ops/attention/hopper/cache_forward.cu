// Attention's forward pass over a KV cache. docs/design/cache-kernels.md explains it.
#include "cache_widening.cuh"
#include "forward_consumer.cuh"
#include "roles.cuh"

// A warp's rows are pairs of a token and a head. Its threads write them to the result, or as parts to the workspace.
class PackedRows {
 public:
  static constexpr bool SURVEYS = QueryRange::NEEDED;

  struct Totals {
    Weight weights[2];
  };

  DEV PackedRows(const Params& params, Shared& team, int warp_in_team) : p(params), shared(team), warp(warp_in_team) {}

  // What an idle warp does with the next stage, which it returns.
  template <int DIM> DEV u32 idle_at(Pipeline<STAGES, true>& pipeline) const {
    if (!FP8) return pipeline.wait();
    const u32 stage = pipeline.wait_at(shared.landed);
    widen<DIM, 4, 16>(shared, stage, warp % 4);
    pass_on(shared, stage, 1);
    return stage;
  }

  DEV void begin(const Step& step) {
    present = step.rows(p) - row(0);
    ranges[0] = ranges[1] = {};
    if (FP8) factors[0] = factors[1] = k_scale_of(p, step.kv_head);
  }

  DEV void survey(const Operand<Element, PART_COLS>& part, bool last) {
    UNROLL for (int i = 0; i < PART_COLS / 4; i++) ranges[i % 2].include(part[i]);
    UNROLL for (int half = 0; last && half < 2; half++) factors[half] *= ranges[half].close();
  }

  DEV void prepare(Operand<Element, PART_COLS>& part) const {
    UNROLL for (int i = 0; i < PART_COLS / 4; i++) {
      if (SURVEYS) part[i] = ranges[i % 2].narrow(part[i]);
      if (8 * (i % 2) >= present) part[i] = 0;
    }
  }

  DEV void rescale(Accumulator<KEY_STEP>& scores) const {
    UNROLL for (int i = 0; FP8 && i < KEY_STEP / 2; i++) scores[i] *= factors[row_half(i)];
  }

  // A row that sees a key in a missing page becomes NaN.
  DEV void spoil(Accumulator<KEY_STEP>& scores, int flags, const Step& step) const {
    if (!(flags >> Step::LOST_SHIFT)) return;
    bool lost[2] = {};
    UNROLL for (int i = 0; i < KEY_STEP / 2; i++) lost[row_half(i)] |= flags >> (Step::LOST_SHIFT + i / 8) & 1 && scores[i] != -INF;
    UNROLL for (int half = 0; half < 2; half++)
      if (lost[half] && row(half) < step.rows(p)) scores[2 * half] = NOT_A_NUMBER, *p.bad_pages = 1;
  }

  DEV Totals finish(const Step&, const OnlineSoftmax& softmax) const {
    return {{softmax.weight(0, softmax_unit(p)), softmax.weight(1, softmax_unit(p))}};
  }

  DEV void store(const Step& step, Accumulator<V_DIM>& out, Totals totals) const {
    const Workspace workspace{p};
    const int column = lane_index() % 4 * 2;
    const bool scaled = FP8 && step.in_sequence(p), bad_scale = scaled && has_bad_scale(p, step.kv_head);
    const float v_scale = scaled ? v_scale_of(p, step.kv_head) : 1.f;
    UNROLL for (int half = 0; half < 2; half++) {
      if (row(half) >= step.rows(p)) continue;
      const int token = step.token_of(p, row(half)), head = step.head_of(p, row(half));
      const float sink = bad_scale ? NOT_A_NUMBER : sink_of(p, step, row(half));
      const i64 result = row_offset(p, p.result_strides, step, token, head), lse = lse_offset(p, step, token, head);
      if (step.pieces == 1) {
        const Row whole = finish_row(totals.weights[half], sink);
        const float factor = whole.factor * v_scale;
        if (column == 0) p.lse[lse] = whole.lse;
        u32* pairs = (u32*)((Result*)p.results + result + column);
        UNROLL for (int k = 0; k < V_DIM / 8; k++)
          if (8 * k < p.value_dim) pairs[4 * k] = pack<Result>(out[4 * k + 2 * half] * factor, out[4 * k + 2 * half + 1] * factor);
      } else {
        const int merge = token * p.heads + head, part = step.first_part + merge * step.pieces;
        if (column == 0) workspace.weights()[part] = totals.weights[half];
        if (column == 0 && step.first_merge >= 0) workspace.merges()[step.first_merge + merge] = {result, lse, part, step.pieces, sink, v_scale};
        float2* pairs = (float2*)(workspace.parts() + (i64)part * V_DIM + column);
        UNROLL for (int k = 0; k < V_DIM / 8; k++) pairs[4 * k] = {out[4 * k + 2 * half], out[4 * k + 2 * half + 1]};
      }
    }
    __syncwarp();
  }

 private:
  const Params& p;
  const Shared& shared;
  const int warp;
  int present;       // the tile's rows from this thread's upper one on
  QueryRange ranges[2];
  float factors[2];  // turn the GEMM's sums into q.k

  DEV int row(int half) const { return 16 * warp + lane_index() / 4 + 8 * half; }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void sparsetile_attention_cache_forward(const __grid_constant__ Params p) {
  run_roles<Shared, CacheScheduler, CacheProducer, Consumer<Shared, PackedRows>, Widener>(p);
}
