// The consumers of the forward pass for heads of up to 128, with no softcap, ALiBi, dropout, bias or mask that cuts blocks.
//
// They follow the schedule of forward_consumer.cuh. A warpgroup's way from its Q K^T to its next P V takes longer than another
// one's GEMMs, so each wait or taken branch on that way leaves the tensor cores idle. These consumers move them off it.
#pragma once
#include "kept_rows.cuh"
#include "online_softmax.cuh"

// `Rows` writes a warp's results.
template <class Shared, class Rows> class PlainConsumer {
 public:
  DEV PlainConsumer(const Params& params, Shared& team, int warp_in_team)
      : p(params), shared(team), warp(warp_in_team), pipeline(team.barriers), ping_pong(warp / 4), rows(params, team, warp_in_team),
        unit(__shfl_sync(ALL_LANES, softmax_unit(params), 0)) {}

  DEV void run() {
#if HELD_Q_COLS < QK_DIM
    queries.rest = {shared.own.queries[warp / 4].address()};
#endif
    fill(out, 0.f);
    begin_tile();
    wgmma_wait<0>(scores);  // S = Q K^T
    while (!(flags & Step::DONE)) {
      first_softmax();
      further_steps();
      const Step& last = shared.queue[count];
      start_pv();             // O += P V, the last of the old tile
      begin_tile();           // S = Q K^T, the first of the new
      const auto totals = rows.finish(last, softmax);
      wgmma_wait<1>(out);     // O += P V
      pipeline.release(v_stage);
      rows.store(last, out, totals);
      fill(out, 0.f);
      wgmma_wait<0>(scores);  // S = Q K^T
    }
  }

 private:
  static constexpr int CUT = Step::CUT_RIGHT | Step::CUT_LEFT, FIRST_TURN_BARRIER = 1;
  // At head dim 64 the exponentials take as long as the GEMMs, so two warpgroups take turns at them.
  static constexpr bool IN_TURNS = QK_DIM == 64 && TILE_ROWS == 128;
  // Each step waits for its V while its Q K^T runs. Two teams at head dim 128 are faster if they wait for the next K there too.
  static constexpr bool KEYS_AHEAD = QK_DIM == 128 && TEAMS == 2;

  const Params& p;
  Shared& shared;
  const int warp;
  Pipeline<STAGES, true> pipeline;
  const PingPong<IN_TURNS, FIRST_TURN_BARRIER> ping_pong;
  Rows rows;
  const float unit;

  u32 count = ~0u, q_stage, k_stage, v_stage;  // `count` numbers the current step in the queue
  int flags;
  KeptRows<QK_DIM, HELD_Q_COLS> queries;
  Accumulator<KEY_STEP> scores;
  Operand<Element, KEY_STEP> probabilities;
  Accumulator<V_DIM> out;
  OnlineSoftmax softmax;

  // After the last tile this multiplies whatever the stage holds. A branch around it would make ptxas serialise the GEMMs.
  DEV void begin_tile() {
    q_stage = pipeline.wait();
    flags = uniform(shared.queue[++count].flags);
    Operand<Element, QK_DIM> own;
    queries.begin();
    read_part(own, shared, q_stage, warp);
    queries.take<QK_DIM>(own, 0);
    queries.end();
    k_stage = flags & Step::DONE ? q_stage : pipeline.wait();
    start_qk();
  }

  DEV void first_softmax() {
    pipeline.release(q_stage), pipeline.release(k_stage);
    wait_ahead();
    mask();
    if (IN_TURNS) ping_pong.wait();
    softmax.raise_maxima<true>(scores, unit, out);
    exponentials<true>();
  }

  // ptxas leaves rare code where it stands, so the inner loop ends for a step that needs any.
  DEV void further_steps() {
    while (!(flags & Step::LAST)) {
      bool in_range;
      do {
        multiply();
        in_range = false;
        if (IN_TURNS) ping_pong.wait();
        if (flags & CUT) break;
        in_range = exponentials<false>();
      } while (in_range & !(flags & Step::LAST));
      if (flags & CUT) mask(), in_range = exponentials<false>();
      if (!in_range) {
        softmax.raise_maxima<false>(scores, unit, out);
        softmax.try_exponentials<true>(scores, unit, probabilities);
      }
    }
  }

  DEV void multiply() {
    count++;
    start_pv();             // O += P V, of the step before
    k_stage = KEYS_AHEAD ? pipeline.advance() : pipeline.wait();  // `wait_ahead` may have seen it full.
    start_qk();             // S = Q K^T
    flags = uniform(shared.queue[count].flags);
    wgmma_wait<1>(out);     // O += P V
    pipeline.release(v_stage);
    wait_ahead();
    wgmma_wait<0>(scores);  // S = Q K^T
    pipeline.release(k_stage);
  }

  DEV void wait_ahead() {
    v_stage = pipeline.wait();
    if (KEYS_AHEAD) Pipeline<STAGES, true>(pipeline).wait();
  }

  DEV void start_qk() { queries.start_gemm_nt(scores, shared.template tile<KEY_STEP, QK_DIM>(k_stage)); }
  DEV void start_pv() { start_gemm_nn(out, probabilities, shared.template tile<KEY_STEP, V_DIM>(v_stage), true); }
  DEV void mask() { Patch<false, KEY_STEP>{p, shared.queue[count], warp}.mask(scores, flags, {}); }

  // The turn passes on before they end, since the other warpgroup is slow to start. The sum's sign bit is never set, not
  // even in a NaN that an addition gives, but its use keeps ptxas from passing the turn at once.
  template <bool RAISED> DEV bool exponentials() {
    return softmax.try_exponentials<RAISED>(scores, unit, probabilities, [&](float sum) {
      if (IN_TURNS) named_barrier_arrive<256>(FIRST_TURN_BARRIER + 1 - ping_pong.self + (__float_as_uint(sum) >> 31));
    });
  }
};
