// Attention's forward pass without a KV cache.
#include "forward_consumer.cuh"
#include "plain_consumer.cuh"
#include "query_tiles.cuh"

struct Buffers {
#if HELD_Q_COLS < QK_DIM
  OwnBuffer<QK_DIM - HELD_Q_COLS> queries[TILE_ROWS / 64];
#endif
  Buffer<Element, 16, STAGING_COLS> staging[TEAM_WARPS];
};
using Shared = QueryTileMemory<Buffers, KEY_STEP>;

// A warp's rows are 16 tokens of one head, which TMA stores.
class TokenRows {
 public:
  static constexpr bool SURVEYS = false;

  struct Totals {
    float2 factors;  // normalise a thread's two rows
    float lse;       // of the upper row in even lanes, and of the lower in odd ones
  };

  DEV TokenRows(const Params& params, Shared& team, int warp_in_team) : p(params), shared(team), warp(warp_in_team) {}

  DEV void begin(const Step&) const {}
  DEV void survey(const Operand<Element, PART_COLS>&, bool) const {}
  DEV void prepare(Operand<Element, PART_COLS>&) const {}
  DEV void rescale(Accumulator<KEY_STEP>&) const {}
  DEV void spoil(Accumulator<KEY_STEP>&, int, const Step&) const {}

  DEV Totals finish(const Step& step, const OnlineSoftmax& softmax) const {
    const float sink = sink_of(p, step), unit = softmax_unit(p);
    const Row upper = finish_row(softmax.weight(0, unit), sink), lower = finish_row(softmax.weight(1, unit), sink);
    const float kept = DROPOUT ? p.dropout_scale : 1.f;
    return {{upper.factor * kept, lower.factor * kept}, lane_index() % 2 ? lower.lse : upper.lse};
  }

  DEV void store(const Step& step, Accumulator<V_DIM>& out, Totals totals) const {
    store_rows(p.out_map, step.query_box(p, step.start + 16 * warp), out, totals.factors, shared.own.staging[warp]);
    const int half = lane_index() % 4, query = step.start + 16 * warp + lane_index() / 4 + 8 * half;
    if (half < 2 && query < step.queries) p.lse[step.first_row(p) + query] = totals.lse;
    __syncwarp();
  }

 private:
  const Params& p;
  Shared& shared;
  const int warp;
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void sparsetile_attention_forward(const __grid_constant__ Params p) {
  constexpr bool PLAIN = QK_DIM <= 128 && !(SOFTCAP || ALIBI || DROPOUT || CUTS || BIAS);
  using Chosen = Conditional<PLAIN, PlainConsumer<Shared, TokenRows>, Consumer<Shared, TokenRows>>;
  run_roles<Shared, TileScheduler<false, KEY_STEP>, QueryTileProducer<Shared, false>, Chosen>(p);
}
