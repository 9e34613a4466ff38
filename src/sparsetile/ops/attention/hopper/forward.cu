// Attention's forward pass. docs/hopper-kernels.md derives the schedule.
//
// A warpgroup starts each step's Q K^T together with the P V of the step before, and works out the softmax while the
// latter runs. That holds across the end of a tile too, so the tensor cores stay busy however short the tiles are.
#include "query_tiles.cuh"
#include "scores.cuh"
#include "softmax.cuh"

#ifndef SPEC
#define SPEC 0
#endif
#ifndef TURNS
#define TURNS 0
#endif

struct Loader : RingLoader {
  using RingLoader::RingLoader;

  // In the order of use: a step's values come after the next step's keys.
  DEV void run() {
    for (const Step* previous = nullptr;;) {
      const Step& step = steps.next();
      const int flags = step.flags;
      if (flags & Step::FIRST) load_queries(p.q_map, step);
      if (flags & Step::DONE) announce_end();
      else load_keys(p.k_map, step);
      if (previous) load_keys(p.v_map, *previous);
      if (flags & Step::DONE) return;
      previous = &step;
    }
  }
};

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
    const u32 keys = start_scores();
    wgmma_wait<0>(scores);
    ring.release(query_slot), ring.release(keys);
    weigh<true>();
    pack_weights();
    for (;;) {
      for (has_sums = false; !(flags & Step::LAST); has_sums = true) next_step();
      if (!begin_tile()) break;
      first_step();
    }
    start_values();
    const Totals totals = finish_rows();
    wgmma_wait<0>(sums);
    store_output(totals);
  }

 private:
  const Params& p;
  Shared& shared;
  const int warp;
  Ring<SLOTS> ring;
  const Turns<TURNS && TEAMS == 1> turns;
  const Dropout dropout;

  u32 count = ~0u, query_slot;  // `count` numbers the current step in the plan
  int flags;
  bool has_sums;
  Operand<HEAD_DIM> queries;
  Accumulator<TILE> scores;
  Operand<TILE> weights;  // of the step before
  Accumulator<HEAD_DIM> sums;
  OnlineSoftmax softmax;

  DEV bool begin_tile() {
    query_slot = ring.take();
    flags = uniform(shared.plan[++count].flags);
    if (flags & Step::DONE) return false;
    load_operand(queries, shared.slots[query_slot].tile().from_row(16 * warp));
    return true;
  }

  // A tile's first step, which also ends the tile before it.
  DEV void first_step() {
    if (SPEC == 1) {
      u32 keys, values;
      start_both(keys, values);
      const Totals totals = finish_rows();
      wgmma_wait<1>(sums);
      ring.release(values);
      store_output(totals);
      wgmma_wait<0>(scores);
      ring.release(query_slot), ring.release(keys);
      speculate<true>(weights);
      return;
    }
    if (TURNS == 1) turns.wait();
    const u32 keys = start_scores(), values = start_values();
    if (TURNS == 1) turns.pass();
    const Totals totals = finish_rows();
    wgmma_wait<1>(scores);
    ring.release(query_slot), ring.release(keys);
    weigh<true>();
    wgmma_wait<0>(sums);
    ring.release(values);
    store_output(totals);
    pack_weights();
  }

  DEV void start_both(u32& keys, u32& values) {
    keys = ring.take(), values = ring.take();
    if (TURNS == 1) turns.wait();
    start_product_nn(sums, weights, shared.slots[values].tile(), has_sums);
    start_product_nt(scores, queries, shared.slots[keys].tile());
    if (TURNS == 1) turns.pass();
  }

  template <bool FIRST> DEV void speculate(Operand<TILE>& to) {
    const Patch<false> patch{p, shared.plan[count], warp};
    if (TURNS == 2) turns.wait();
    patch.cap(scores);
    const auto alibi = patch.alibi();
    UNROLL for (int i = 0; i < TILE / 2; i++) scores[i] = alibi.add_to(scores[i], i);
    patch.mask(scores, flags);
    if (FIRST || !softmax.try_weights<false>(scores, to_exponent(p), to)) {
      softmax.rebase<FIRST>(scores, to_exponent(p));
      if (!FIRST) softmax.rescale(sums);
      softmax.try_weights<true>(scores, to_exponent(p), to);
    }
    if (DROPOUT) {
      UNROLL for (int k = 0; k < TILE / 16; k++) {
        const Draw draw = patch.draw(dropout, k);
        UNROLL for (int i = 0; i < 8; i++)
          if (!draw.keeps(i)) to[4 * k + i / 2] &= i % 2 ? 0xffff : 0xffff0000;
      }
    }
    if (TURNS == 2) turns.pass();
  }

  DEV void next_step() {
    if (SPEC == 1) {
      u32 keys, values;
      start_both(keys, values);
      flags = uniform(shared.plan[++count].flags);
      wgmma_wait<1>(sums);
      ring.release(values);
      wgmma_wait<0>(scores);
      ring.release(keys);
      speculate<false>(weights);
      return;
    }
    if (TURNS == 1) turns.wait();
    const u32 keys = start_scores(), values = start_values();
    if (TURNS == 1) turns.pass();
    flags = uniform(shared.plan[++count].flags);
    wgmma_wait<1>(scores);
    ring.release(keys);
    const bool moved = weigh<false>();
    if (moved) {
      wgmma_wait<0>(sums);
      softmax.rescale(sums);
    }
    wgmma_wait<0>(sums);
    ring.release(values);
    pack_weights();
  }

  DEV u32 start_scores() {
    const u32 slot = ring.take();
    start_product_nt(scores, queries, shared.slots[slot].tile());
    return slot;
  }

  DEV u32 start_values() {
    const u32 slot = ring.take();
    start_product_nn(sums, weights, shared.slots[slot].tile(), has_sums);
    return slot;
  }

  template <bool FIRST> DEV bool weigh() {
    const Patch<false> patch{p, shared.plan[count], warp};
    if (TURNS == 2) turns.wait();
    patch.cap(scores);
    const auto alibi = patch.alibi();
    UNROLL for (int i = 0; i < TILE / 2; i++) scores[i] = alibi.add_to(scores[i], i);
    patch.mask(scores, flags);
    const bool moved = softmax.weigh<FIRST>(scores, to_exponent(p));
    if (DROPOUT) {
      UNROLL for (int k = 0; k < TILE / 16; k++) {
        const Draw draw = patch.draw(dropout, k);
        UNROLL for (int i = 0; i < 8; i++) scores[8 * k + i] = draw.keeps(i) ? scores[8 * k + i] : 0.f;
      }
    }
    pin(scores);
    if (TURNS == 2) turns.pass();
    return moved;
  }

  DEV void pack_weights() {
    UNROLL for (int i = 0; i < TILE / 4; i++) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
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
  run_roles<Shared, Planner<false, TILE>, Loader, Consumer>(p);
}
