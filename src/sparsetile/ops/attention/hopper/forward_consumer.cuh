// The consumers of attention's forward pass. docs/design/hopper-kernels.md derives the schedule.
//
// A warpgroup starts each step's S = Q K^T right behind the O += P V of the step before, and then works out the softmax
// while another warpgroup has the tensor cores. That holds across the end of a tile too, however short the tiles are.
#pragma once
#include "kept_rows.cuh"
#include "online_softmax.cuh"

enum NamedBarrier { PING_PONG_BARRIER = 1 };  // and the next

constexpr int Q_PARTS = QK_DIM / PART_COLS;
static_assert(STAGES >= 2 + Q_PARTS, "a consumer holds a tile's last V with the next tile's Q and K");

using Scores = Patch<false, KEY_STEP>;

// `Rows` knows what a warp's rows of a tile stand for. It may change their queries and scores, and it writes their results.
template <class Shared, class Rows> class Consumer {
 public:
  DEV Consumer(const Params& params, Shared& team, int warp_in_team)
      : p(params), shared(team), warp(warp_in_team), pipeline(team.barriers), ping_pong(warp / 4), dropout(params),
        rows(params, team, warp_in_team) {}

  DEV void run() {
#if HELD_Q_COLS < QK_DIM
    queries.rest = {shared.own.queries[warp / 4].address()};
#endif
    fill(out, 0.f);
    if constexpr (CACHE) {
      do {
        if (begin_tile() && run_tiles()) continue;
        if (!(flags & Step::DONE)) skip_tile();
      } while (!(flags & Step::DONE));
    } else if (begin_tile()) {
      run_tiles();
    }
  }

 private:
  const Params& p;
  Shared& shared;
  const int warp;
  Pipeline<STAGES, true> pipeline;
  // At head dim 64 the exponentials take as long as the GEMMs, so the warpgroups take turns at those. At 256 they take
  // turns at the GEMMs, whose short instructions would otherwise alternate, and leave both with their softmax at once.
  static constexpr bool SOFTMAX_IN_TURNS = QK_DIM == 64, GEMMS_IN_TURNS = QK_DIM == 256;
  const PingPong<(SOFTMAX_IN_TURNS || GEMMS_IN_TURNS) && TILE_ROWS == 128, PING_PONG_BARRIER> ping_pong;
  const Dropout dropout;
  Rows rows;

  u32 count = ~0u, q_stage;  // `count` numbers the current step in the queue
  int flags;
  bool accumulate;  // whether `out` holds a part of this tile yet
  KeptRows<QK_DIM, HELD_Q_COLS> queries;
  Accumulator<KEY_STEP> scores;
  Operand<Element, KEY_STEP> probabilities;
  Accumulator<V_DIM> out;
  OnlineSoftmax softmax;

  DEV bool has_rows() const { return !(CACHE && flags & Step::SHORT && warp >= 4); }
  DEV bool takes_turns() const { return !(CACHE && flags & Step::SHORT); }

  // Goes on until no tile is left, or until one has no rows for this warpgroup. A rehearsal ends like a last tile, and
  // returns true.
  DEV bool run_tiles() {
    first_softmax(start_qk());
    for (;;) {
      for (accumulate = false; !(flags & Step::LAST); accumulate = true) next_step();
      const u32 v_stage = pipeline.wait();
      const bool rehearsed = CACHE && flags & Step::REHEARSAL;
      if (rehearsed) count++;
      if (rehearsed || !begin_tile()) return end_last_tile(v_stage), count -= rehearsed, rehearsed;
      start_pv(v_stage);                // O += P V, the last of the old tile
      const u32 k_stage = start_qk();   // S = Q K^T, the first of the new
      const auto totals = rows.finish(shared.queue[count - 1], softmax);
      wgmma_wait<1>(out);               // O += P V
      pipeline.release(v_stage);
      rows.store(shared.queue[count - 1], out, totals);
      first_softmax(k_stage);
    }
  }

  // Returns false if there is no tile, or if it has no rows for this warpgroup.
  DEV bool begin_tile() {
    q_stage = pipeline.wait();
    flags = uniform(shared.queue[++count].flags);
    if (flags & Step::DONE || !has_rows()) return false;
    Operand<Element, PART_COLS> part;
    rows.begin(shared.queue[count]);
    UNROLL for (int index = 0; Rows::SURVEYS && index < Q_PARTS; index++) {
      read_part(part, shared, index ? pipeline.wait() : q_stage, warp);
      rows.survey(part, index == Q_PARTS - 1);
    }
    queries.begin();
    UNROLL for (int index = 0; index < Q_PARTS; index++) {
      read_part(part, shared, index && !Rows::SURVEYS ? pipeline.wait() : stage_of_part(index), warp);
      rows.prepare(part);
      queries.take<PART_COLS>(part, index * PART_COLS);
    }
    queries.end();
    return true;
  }

  DEV void skip_tile() {
    pipeline.release(q_stage);
    UNROLL for (int index = 1; index < Q_PARTS; index++) pipeline.release(pipeline.wait());
    count--;
    do {
      const u32 k_stage = rows.template idle_at<QK_DIM>(pipeline);
      flags = uniform(shared.queue[++count].flags);
      pipeline.release(k_stage);
      const u32 v_stage = rows.template idle_at<V_DIM>(pipeline);
      // `idle_at` may not have waited for the tile's stages to be full. A later wait would take an open phase for the next.
      if (flags & Step::LAST) pipeline.keep_order();
      pipeline.release(v_stage);
    } while (!(flags & Step::LAST));
  }

  DEV u32 stage_of_part(int index) const { return index ? (q_stage + index) % STAGES : q_stage; }
  DEV Scores current_patch() const {
    if constexpr (BIAS) return {p, shared.queue[count], warp, shared_address(shared.bias + warp)};
    return {p, shared.queue[count], warp};
  }

  DEV void first_softmax(u32 k_stage) {
    const auto visible = current_patch().look(flags);
    const auto bias = current_patch().bias().read();
    wgmma_wait<0>(scores);  // S = Q K^T
    UNROLL for (int part = 0; part < Q_PARTS; part++) pipeline.release(stage_of_part(part));
    pipeline.release(k_stage);
    softmax_step<true>(visible, bias);
  }

  DEV void next_step() {
    const u32 v_stage = pipeline.wait();
    u32 k_stage = BIAS_STAGED ? pipeline.wait() : 0;
    count++;
    current_patch().bias().request();
    if (GEMMS_IN_TURNS && takes_turns()) ping_pong.wait();
    start_pv(v_stage);               // O += P V, of the step before
    if (!BIAS_STAGED) k_stage = pipeline.wait();
    queries.start_gemm_nt(scores, shared.template tile<KEY_STEP, QK_DIM>(k_stage));  // S = Q K^T
    if (GEMMS_IN_TURNS && takes_turns()) ping_pong.pass();
    flags = uniform(shared.queue[count].flags);
    const auto visible = current_patch().look(flags);
    wgmma_wait<1>(out);              // O += P V
    pipeline.release(v_stage);
    const auto bias = current_patch().bias().read();
    wgmma_wait<0>(scores);           // S = Q K^T
    pipeline.release(k_stage);
    softmax_step<false>(visible, bias);
  }

  DEV void end_last_tile(u32 v_stage) {
    start_pv(v_stage);   // O += P V
    const auto totals = rows.finish(shared.queue[count - 1], softmax);
    wgmma_wait<0>(out);  // O += P V
    if (CACHE) pipeline.release(v_stage);
    rows.store(shared.queue[count - 1], out, totals);
  }

  // Returns the stage that holds K.
  DEV u32 start_qk() {
    const u32 stage = pipeline.wait();
    queries.start_gemm_nt(scores, shared.template tile<KEY_STEP, QK_DIM>(stage));
    current_patch().bias().request();
    return stage;
  }

  DEV void start_pv(u32 stage) { start_gemm_nn(out, probabilities, shared.template tile<KEY_STEP, V_DIM>(stage), accumulate); }

  // Turns S into P.
  template <bool FIRST> DEV void softmax_step(const Scores::Visible& visible, const Scores::BiasPairs& bias) {
    const Scores patch = current_patch();
    if (SOFTMAX_IN_TURNS && takes_turns()) ping_pong.wait();
    rows.rescale(scores);
    patch.cap(scores);
    patch.add_bias<KEY_STEP / 16, false>(scores, bias, 0);
    const auto alibi = patch.alibi();
    UNROLL for (int i = 0; i < KEY_STEP / 2; i++) scores[i] = alibi.add_to(scores[i], i);
    patch.mask(scores, flags, visible);
    rows.spoil(scores, flags, patch.step);
    if (FIRST || !softmax.try_exponentials<false>(scores, softmax_unit(p), probabilities)) {
      softmax.raise_maxima<FIRST>(scores, softmax_unit(p), out);
      softmax.try_exponentials<true>(scores, softmax_unit(p), probabilities);
    }
    if (SOFTMAX_IN_TURNS && takes_turns()) ping_pong.pass();
    if (DROPOUT) {
      UNROLL for (int k = 0; k < KEY_STEP / 16; k++) {
        const Draw draw = patch.draw(dropout, k);
        UNROLL for (int i = 0; i < 8; i++)
          if (!draw.keeps(i)) probabilities[4 * k + i / 2] &= i % 2 ? 0xffff : 0xffff0000;
      }
    }
  }
};
