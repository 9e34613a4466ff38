// Attention's forward pass. docs/design/hopper-kernels.md derives the schedule.
//
// A warpgroup starts each step's S = Q K^T right behind the O += P V of the step before, and then works out the softmax
// while another warpgroup has the tensor cores. That holds across the end of a tile too, however short the tiles are.
#include "query_tiles.cuh"
#include "scores.cuh"
#include "wgmma.cuh"

// There is one PING_PONG_BARRIER for each of two warpgroups, and one Q_BARRIER for each of three.
enum NamedBarrier { PING_PONG_BARRIER = 1, Q_BARRIER = 3 };

using Shared = QueryTileMemory<V_DIM>;

// The online softmax of the two rows that a thread shares with its quad, in powers of two.
//
// P is 2^(c S - maximum), where c is `to_exponent` and the maximum may be stale. Any value gives the same result as long as
// P stays in range, so a step first tries the one that it has, without looking for its scores' maximum. Only if P comes
// out too large does it raise the maximum, rescale O, and take the exponentials again.
//
// The multiply-add is exact, so the maximum's own rounding error stays in the exponent. Beyond HUGE that would take P out
// of range. Such a row uses the next power of two above c instead, which makes its maximum exact. This only shrinks
// weights that are below 2^-8 anyway, since neighbouring fp32 scores lie that far apart there.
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
      const float even = exp2f(fmaf(s[2 * i], factor[r], -shift[r])), odd = exp2f(fmaf(s[2 * i + 1], factor[r], -shift[r]));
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
      if (!FIRST) correction[r] = exp2f(old - finite_maximum(r));
      sum[r] = FIRST ? 0.f : sum[r] * correction[r];
    }
    if (!FIRST) {
      UNROLL for (int i = 0; i < V_DIM / 2; i++) out[i] *= correction[row_half(i)];
    }
  }

  DEV Row finish(int r, float c, float sink) const {
    const float total = quad_sum(sum[r]);
    const float exponent = fabsf(maximum[r]) <= HUGE ? maximum[r] : __fmul_rn(maximum[r], c / power_of_two_above(c));
    return finish_row(total, exponent, sink);
  }

 private:
  static constexpr float LARGEST_SUM = 2048;  // of a thread's P in one step; far below fp16's limit
  static constexpr float HUGE = 0x1p27f;      // Up to here, rounding the maximum scales P by at most 2^4.

  float maximum[2];  // -inf until the row has seen a key
  float sum[2];      // this thread's part of the row sums

  DEV static float power_of_two_above(float c) { return __uint_as_float((__float_as_uint(c) | 0x7fffff) + 1); }
  DEV static float factor_for(float exponent, float c) { return fabsf(exponent) <= HUGE ? c : power_of_two_above(c); }
  DEV float finite_maximum(int r) const { return maximum[r] == -INF ? 0.f : maximum[r]; }
};

class Consumer {
 public:
  DEV Consumer(const Params& params, Shared& team, int warp_in_team)
      : p(params), shared(team), warp(warp_in_team), pipeline(team.barriers), ping_pong(warp / 4), dropout(params) {}

  DEV void run() {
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
  Pipeline<STAGES> pipeline;
  // At head dim 64 the exponentials take as long as the GEMMs.
  const PingPong<QK_DIM == 64 && V_DIM == 64 && TILE_ROWS == 128, PING_PONG_BARRIER> ping_pong;
  const Dropout dropout;

  u32 count = ~0u, q_stage;  // `count` numbers the current step in the queue
  int flags;
  bool accumulate;  // whether `out` holds a part of this tile yet
  Operand<Element, QK_DIM> queries;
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
    load_operand(queries, shared.tile<16, QK_DIM>(q_stage, 16 * warp));
    if constexpr (!Q_IN_REGISTERS) {
      named_barrier_sync<128>(Q_BARRIER + warp / 4);  // The last tile's GEMMs have read the buffer.
      store_operand(shared.tile<16, QK_DIM>(STAGES, 16 * warp), queries);
      fence_async_proxy();
      named_barrier_sync<128>(Q_BARRIER + warp / 4);  // This tile's GEMMs find all their rows.
    }
    return true;
  }

  DEV void first_softmax(u32 k_stage) {
    wgmma_wait<0>(scores);  // S = Q K^T
    pipeline.release(q_stage), pipeline.release(k_stage);
    softmax_step<true>();
  }

  DEV void next_step() {
    const u32 v_stage = pipeline.wait();
    start_pv(v_stage);               // O += P V, of the step before
    const u32 k_stage = start_qk();  // S = Q K^T
    flags = uniform(shared.queue[++count].flags);
    wgmma_wait<1>(out);              // O += P V
    pipeline.release(v_stage);
    wgmma_wait<0>(scores);           // S = Q K^T
    pipeline.release(k_stage);
    softmax_step<false>();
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
    const auto keys = shared.tile<KEY_STEP, QK_DIM>(stage);
    if constexpr (Q_IN_REGISTERS) start_gemm_nt(scores, queries, keys);
    else start_gemm_nt(scores, shared.tile<64, QK_DIM>(STAGES, warp / 4 * 64), keys);
    return stage;
  }

  DEV void start_pv(u32 stage) { start_gemm_nn(out, probabilities, shared.tile<KEY_STEP, V_DIM>(stage), accumulate); }

  // Turns S into P.
  template <bool FIRST> DEV void softmax_step() {
    const Patch<false> patch{p, shared.queue[count], warp};
    ping_pong.wait();
    patch.cap(scores);
    const auto alibi = patch.alibi();
    UNROLL for (int i = 0; i < KEY_STEP / 2; i++) scores[i] = alibi.add_to(scores[i], i);
    patch.mask(scores, flags);
    if (FIRST || !softmax.try_exponentials<false>(scores, to_exponent(p), probabilities)) {
      softmax.raise_maxima<FIRST>(scores, to_exponent(p), out);
      softmax.try_exponentials<true>(scores, to_exponent(p), probabilities);
    }
    ping_pong.pass();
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
    const auto upper = softmax.finish(0, to_exponent(p), sink), lower = softmax.finish(1, to_exponent(p), sink);
    const float kept = DROPOUT ? p.dropout_scale : 1.f;
    return {{upper.factor * kept, lower.factor * kept}, lane_index() % 2 ? lower.lse : upper.lse};
  }

  DEV void store_output(Totals totals) {
    const Step& step = shared.queue[count - 1];
    store_rows(p.out_map, step.query_box(p, step.start + 16 * warp), out, totals.factors, shared.staging[warp]);
    const int half = lane_index() % 4, query = step.start + 16 * warp + lane_index() / 4 + 8 * half;
    if (half < 2 && query < step.queries) p.lse[step.first_row(p) + query] = totals.lse;
    __syncwarp();
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void sparsetile_attention_forward(const __grid_constant__ Params p) {
  run_roles<Shared, TileScheduler<false, KEY_STEP>, QueryTileProducer<Shared, false>, Consumer>(p);
}
