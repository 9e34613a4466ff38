// Attention's forward pass. docs/design/hopper-kernels.md derives the schedule.
//
// A warpgroup starts each step's S = Q K^T right behind the O += P V of the step before, and then works out the softmax
// while another warpgroup has the tensor cores. That holds across the end of a tile too, however short the tiles are.
#include "query_tiles.cuh"
#include "scores.cuh"
#include "wgmma.cuh"

enum NamedBarrier { PING_PONG_BARRIER = 1 };  // and the next

constexpr int Q_PARTS = QK_DIM / PART_COLS;
static_assert(STAGES >= 2 + Q_PARTS, "a consumer holds a tile's last V with the next tile's Q and K");

struct Buffers {
#if HELD_Q_COLS < QK_DIM
  OwnBuffer<QK_DIM - HELD_Q_COLS> queries[TILE_ROWS / 64];
#endif
  Buffer<Element, 16, STAGING_COLS> staging[TEAM_WARPS];
};
using Shared = QueryTileMemory<Buffers, KEY_STEP>;

// The online softmax of the two rows that a thread shares with its quad, in powers of two.
//
// P is 2^(c S - maximum), where c is `to_exponent` and the maximum may be stale. Any value gives the same result as long as
// P stays in range, so a step first tries the one that it has, without looking for its scores' maximum. Only if P comes
// out too large does it raise the maximum, rescale O, and take the exponentials again.
//
// The multiply-add is exact, so the maximum's own rounding error stays in the exponent. Beyond HUGE that would take P out
// of range. Such a row uses the next power of two above c instead, which makes its maximum exact. This only shrinks
// weights that are below 2^-8 anyway, since neighbouring fp32 scores lie that far apart there.
//
// With a bias, the maximum is a score itself, and c is 1. The difference is then exact at any size.
class OnlineSoftmax {
 public:
  // Returns false, and adds nothing to the row sums, if the warp must raise its maxima first.
  template <bool RAISED> DEV bool try_exponentials(const Accumulator<KEY_STEP>& s, float c, Operand<Element, KEY_STEP>& p) {
    float factor[2], shift[2], added[2];
    UNROLL for (int r = 0; r < 2; r++) {
      factor[r] = RAISED ? factor_for(maximum[r], c) : c;
      shift[r] = RAISED ? finite_maximum(r) : maximum[r];
    }
    UNROLL for (int i = 0; i < KEY_STEP / 4; i++) {
      const int r = i % 2;
      const float even = exp_of(fmaf(s[2 * i], factor[r], -shift[r])), odd = exp_of(fmaf(s[2 * i + 1], factor[r], -shift[r]));
      added[r] = (i < 2 ? even : added[r] + even) + odd;
      p[i] = pack<Element>(even, odd);
    }
    pin(p);
    const bool ordinary = fmaxf(fabsf(maximum[0]), fabsf(maximum[1])) <= HUGE;
    if (!RAISED && !__all_sync(ALL_LANES, ordinary & (added[0] + added[1] <= LARGEST_SUM))) return false;
    sum[0] += added[0], sum[1] += added[1];
    return true;
  }

  // Raises the maxima to those of these scores, and rescales what was summed before.
  template <bool FIRST> DEV void raise_maxima(const Accumulator<KEY_STEP>& s, float c, Accumulator<V_DIM>& out) {
    float correction[2];
    UNROLL for (int r = 0; r < 2; r++) {
      float even = s[2 * r], odd = s[2 * r + 1];
      UNROLL for (int i = 4 + 2 * r; i < KEY_STEP / 2; i += 4) even = fmaxf(even, s[i]), odd = fmaxf(odd, s[i + 1]);
      const float old = FIRST ? -INF : maximum[r], largest = quad_max(fmaxf(even, odd));
      maximum[r] = fmaxf(old, largest * factor_for(largest * c, c));
      if (!FIRST) correction[r] = exp_of(old - finite_maximum(r));
      sum[r] = FIRST ? 0.f : sum[r] * correction[r];
    }
    if (!FIRST) {
      UNROLL for (int i = 0; i < V_DIM / 2; i++) out[i] *= correction[row_half(i)];
    }
  }

  DEV Row finish(int r, float c, float sink) const {
    const float total = quad_sum(sum[r]);
    const float exponent = BIAS || fabsf(maximum[r]) <= HUGE ? maximum[r] : __fmul_rn(maximum[r], c / power_of_two_above(c));
    return finish_row(total, exponent, sink);
  }

 private:
  static constexpr float LARGEST_SUM = 2048;  // of a thread's P in one step; far below fp16's limit
  static constexpr float HUGE = BIAS ? 0x1.fffffep127f : 0x1p27f;  // Up to here, rounding the maximum scales P by at most 2^4.

  float maximum[2];  // -inf until the row has seen a key
  float sum[2];      // this thread's part of the row sums

  DEV static float power_of_two_above(float c) { return __uint_as_float((__float_as_uint(c) | 0x7fffff) + 1); }
  DEV static float factor_for(float exponent, float c) { return BIAS || fabsf(exponent) <= HUGE ? c : power_of_two_above(c); }
  DEV float finite_maximum(int r) const { return maximum[r] == -INF ? 0.f : maximum[r]; }
};

class Consumer {
 public:
  DEV Consumer(const Params& params, Shared& team, int warp_in_team)
      : p(params), shared(team), warp(warp_in_team), pipeline(team.barriers), ping_pong(warp / 4), dropout(params) {}

  DEV void run() {
#if HELD_Q_COLS < QK_DIM
    queries.rest = {shared.own.queries[warp / 4].address()};
#endif
    fill(out, 0.f);
    if (!begin_tile()) return;
    first_softmax(start_qk());
    for (;;) {
      for (accumulate = false; !(flags & Step::LAST); accumulate = true) next_step();
      const u32 v_stage = pipeline.wait();
      if (!begin_tile()) return end_last_tile(v_stage);
      start_pv(v_stage);                // O += P V, the last of the old tile
      const u32 k_stage = start_qk();   // S = Q K^T, the first of the new
      const Totals totals = finish_rows();
      wgmma_wait<1>(out);               // O += P V
      pipeline.release(v_stage);
      store_output(totals);
      first_softmax(k_stage);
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

  u32 count = ~0u, q_stage;  // `count` numbers the current step in the queue
  int flags;
  bool accumulate;  // whether `out` holds a part of this tile yet
  KeptRows<QK_DIM, HELD_Q_COLS> queries;
  Accumulator<KEY_STEP> scores;
  Operand<Element, KEY_STEP> probabilities;
  Accumulator<V_DIM> out;
  OnlineSoftmax softmax;

  struct Totals {
    float2 factors;  // normalise a thread's two rows
    float lse;       // of the upper row in even lanes, and of the lower in odd ones
  };

  // Returns false if no tile is left.
  DEV bool begin_tile() {
    q_stage = pipeline.wait();
    flags = uniform(shared.queue[++count].flags);
    if (flags & Step::DONE) return false;
    queries.begin();
    UNROLL for (int first = 0; first < QK_DIM; first += PART_COLS) {
      Operand<Element, PART_COLS> part;
      shared.read_part(part, first ? pipeline.wait() : q_stage, warp);
      queries.take<PART_COLS>(part, first);
    }
    queries.end();
    return true;
  }

  DEV float unit() const { return BIAS ? 1.f : to_exponent(p); }
  using Scores = Patch<false, KEY_STEP>;
  DEV Scores current_patch() const { return {p, shared.queue[count], warp, shared_address(shared.bias + warp)}; }

  DEV void first_softmax(u32 k_stage) {
    const auto visible = current_patch().look(flags);
    const auto bias = current_patch().bias().read();
    wgmma_wait<0>(scores);  // S = Q K^T
    UNROLL for (int part = 0; part < Q_PARTS; part++) pipeline.release(part ? (q_stage + part) % STAGES : q_stage);
    pipeline.release(k_stage);
    softmax_step<true>(visible, bias);
  }

  DEV void next_step() {
    const u32 v_stage = pipeline.wait();
    u32 k_stage = BIAS_STAGED ? pipeline.wait() : 0;
    count++;
    current_patch().bias().request();
    if (GEMMS_IN_TURNS) ping_pong.wait();
    start_pv(v_stage);               // O += P V, of the step before
    if (!BIAS_STAGED) k_stage = pipeline.wait();
    queries.start_gemm_nt(scores, shared.tile<KEY_STEP, QK_DIM>(k_stage));  // S = Q K^T
    if (GEMMS_IN_TURNS) ping_pong.pass();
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
    const Totals totals = finish_rows();
    wgmma_wait<0>(out);  // O += P V
    store_output(totals);
  }

  // Returns the stage that holds K.
  DEV u32 start_qk() {
    const u32 stage = pipeline.wait();
    queries.start_gemm_nt(scores, shared.tile<KEY_STEP, QK_DIM>(stage));
    current_patch().bias().request();
    return stage;
  }

  DEV void start_pv(u32 stage) { start_gemm_nn(out, probabilities, shared.tile<KEY_STEP, V_DIM>(stage), accumulate); }

  // Turns S into P.
  template <bool FIRST> DEV void softmax_step(const Scores::Visible& visible, const Scores::BiasPairs& bias) {
    const Scores patch = current_patch();
    if (SOFTMAX_IN_TURNS) ping_pong.wait();
    patch.cap(scores);
    patch.add_bias<KEY_STEP / 16, false>(scores, bias, 0);
    const auto alibi = patch.alibi();
    UNROLL for (int i = 0; i < KEY_STEP / 2; i++) scores[i] = alibi.add_to(scores[i], i);
    patch.mask(scores, flags, visible);
    if (FIRST || !softmax.try_exponentials<false>(scores, unit(), probabilities)) {
      softmax.raise_maxima<FIRST>(scores, unit(), out);
      softmax.try_exponentials<true>(scores, unit(), probabilities);
    }
    if (SOFTMAX_IN_TURNS) ping_pong.pass();
    if (DROPOUT) {
      UNROLL for (int k = 0; k < KEY_STEP / 16; k++) {
        const Draw draw = patch.draw(dropout, k);
        UNROLL for (int i = 0; i < 8; i++)
          if (!draw.keeps(i)) probabilities[4 * k + i / 2] &= i % 2 ? 0xffff : 0xffff0000;
      }
    }
  }

  // These two end the tile of the step before.
  DEV Totals finish_rows() const {
    const float sink = sink_of(p, shared.queue[count - 1]);
    const auto upper = softmax.finish(0, unit(), sink), lower = softmax.finish(1, unit(), sink);
    const float kept = DROPOUT ? p.dropout_scale : 1.f;
    return {{upper.factor * kept, lower.factor * kept}, lane_index() % 2 ? lower.lse : upper.lse};
  }

  DEV void store_output(Totals totals) {
    const Step& step = shared.queue[count - 1];
    store_rows(p.out_map, step.query_box(p, step.start + 16 * warp), out, totals.factors, shared.own.staging[warp]);
    const int half = lane_index() % 4, query = step.start + 16 * warp + lane_index() / 4 + 8 * half;
    if (half < 2 && query < step.queries) p.lse[step.first_row(p) + query] = totals.lse;
    __syncwarp();
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void sparsetile_attention_forward(const __grid_constant__ Params p) {
  run_roles<Shared, TileScheduler<false, KEY_STEP>, QueryTileProducer<Shared, false>, Consumer>(p);
}
