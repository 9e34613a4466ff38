// Attention's forward pass. docs/design/hopper-kernels.md derives the schedule.
//
// A warpgroup starts each step's Q K^T right behind the P V of the step before, and then works out the softmax while
// another warpgroup has the tensor cores. That holds across the end of a tile too, however short the tiles are.
#include "query_tiles.cuh"
#include "scores.cuh"
#include "softmax.cuh"

struct Totals {
  float2 factors;  // normalise a thread's two rows
  float lse;       // of the upper one in even lanes, of the lower in odd
};

class Consumer {
 public:
  DEV Consumer(const Params& params, Shared& team, int warp_in_team)
      : p(params), shared(team), warp(warp_in_team), ring(team.barriers), turns(warp / 4), dropout(params) {}

  DEV void run() {
    if (!begin_tile()) return;
    begin_rows(start_scores());
    for (;;) {
      for (has_sums = false; !(flags & Step::LAST); has_sums = true) next_step();
      const u32 values = ring.take();
      if (!begin_tile()) return end_last_tile(values);
      start_values(values);
      const u32 keys = start_scores();
      const Totals totals = finish_rows();
      wgmma_wait<1>(sums);
      ring.release(values);
      store_output(totals);
      begin_rows(keys);
    }
  }

 private:
  const Params& p;
  Shared& shared;
  const int warp;
  Ring<SLOTS> ring;
  const Turns<HEAD_DIM == 64 && TILE == 128> turns;  // the exponentials take as long as the products there
  const Dropout dropout;

  u32 count = ~0u, query_slot;  // `count` numbers the current step in the plan
  int flags;
  bool has_sums;
  Operand<HEAD_DIM> queries;
  Accumulator<KEY_STEP> scores;
  Operand<KEY_STEP> weights;
  Accumulator<HEAD_DIM> sums;
  OnlineSoftmax softmax;

  DEV bool begin_tile() {
    query_slot = ring.take();
    flags = uniform(shared.plan[++count].flags);
    if (flags & Step::DONE) return false;
    load_operand(queries, shared.slots[query_slot].tile().from_row(16 * warp));
    if (!QUERIES_IN_REGISTERS) {
      sync_warpgroup(warp / 4);  // the last tile's products have read the buffer
      store_operand(shared.queries().from_row(16 * warp), queries);
      fence_async_proxy();
      sync_warpgroup(warp / 4);  // and this one's find all their rows
    }
    return true;
  }

  DEV void begin_rows(u32 keys) {
    wgmma_wait<0>(scores);
    ring.release(query_slot), ring.release(keys);
    weigh<true>();
  }

  DEV void end_last_tile(u32 values) {
    start_values(values);
    const Totals totals = finish_rows();
    wgmma_wait<0>(sums);
    store_output(totals);
  }

  DEV void next_step() {
    const u32 values = ring.take();
    start_values(values);
    const u32 keys = start_scores();
    flags = uniform(shared.plan[++count].flags);
    wgmma_wait<1>(sums);
    ring.release(values);
    wgmma_wait<0>(scores);
    ring.release(keys);
    weigh<false>();
  }

  DEV u32 start_scores() {
    const u32 slot = ring.take();
    const Tile<TILE> keys = shared.slots[slot].tile();
    if (QUERIES_IN_REGISTERS) start_product_nt(scores, queries, keys);
    else start_product_nt<HEAD_DIM>(scores, shared.queries().from_row(warp / 4 * 64), keys);
    return slot;
  }

  DEV void start_values(u32 slot) { start_product_nn(sums, weights, shared.slots[slot].tile(), has_sums); }

  template <bool FIRST> DEV void weigh() {
    const Patch<false> patch{p, shared.plan[count], warp};
    turns.wait();
    patch.cap(scores);
    const auto alibi = patch.alibi();
    UNROLL for (int i = 0; i < KEY_STEP / 2; i++) scores[i] = alibi.add_to(scores[i], i);
    patch.mask(scores, flags);
    if (FIRST || !softmax.try_weights<false>(scores, to_exponent(p), weights)) {
      softmax.rebase<FIRST>(scores, to_exponent(p));
      if (!FIRST) softmax.rescale(sums);
      softmax.try_weights<true>(scores, to_exponent(p), weights);
    }
    turns.pass();
    if (DROPOUT) {
      UNROLL for (int k = 0; k < KEY_STEP / 16; k++) {
        const Draw draw = patch.draw(dropout, k);
        UNROLL for (int i = 0; i < 8; i++)
          if (!draw.keeps(i)) weights[4 * k + i / 2] &= i % 2 ? 0xffff : 0xffff0000;
      }
    }
  }

  // These two end the tile of the step before.
  DEV Totals finish_rows() const {
    const Step& step = shared.plan[count - 1];
    const float sink = p.sink_logits && step.in_sequence(p) ? __ldg(p.sink_logits + step.head) * LOG2_E : -INF;
    const auto upper = softmax.finish(0, sink), lower = softmax.finish(1, sink);
    const float kept = DROPOUT ? p.dropout_scale : 1.f;
    return {{upper.factor * kept, lower.factor * kept}, lane_index() % 2 ? lower.lse : upper.lse};
  }

  DEV void store_output(Totals totals) {
    const Step& step = shared.plan[count - 1];
    store_rows(p.out_map, step.query_box(p, step.start + 16 * warp), sums, totals.factors, shared.staging[warp]);
    const int half = lane_index() % 4, query = step.start + 16 * warp + lane_index() / 4 + 8 * half;
    if (half < 2 && query < step.queries) p.lse[step.first_row(p) + query] = totals.lse;
    __syncwarp();
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void sparsetile_attention_forward(const __grid_constant__ Params p) {
  run_roles<Shared, Planner<false, KEY_STEP>, Loader<false>, Consumer>(p);
}
