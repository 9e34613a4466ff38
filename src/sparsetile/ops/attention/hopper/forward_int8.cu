// Attention's forward pass with S = Q K^T in int8 and P V in fp8. docs/design/int8-attention.md derives it.
//
// Each step weighs its scores against its own row maxima, and multiplies into a fresh accumulator, which ordinary
// instructions then add to O. So no distant peak flushes a step, and the tensor cores' short fp8 sums never pile up.
#include "int8.cuh"
#include "scores.cuh"
#include "tile_scheduler.cuh"
#include "wgmma.cuh"

enum NamedBarrier { Q_BARRIER = 1 };  // and the next, for the other warpgroup

static_assert(STAGES >= 3, "a consumer holds two stages");
static_assert(StepQueue::LEAD + STAGES + 2 < StepQueue::SIZE, "the scheduler would overwrite steps that are in use");

// The largest tiles leave no registers for the rounded queries, which then go through shared memory.
constexpr bool HOLDS_QUERIES = QK_DIM + KEY_STEP < 256;

struct Shared {
  Stage stages[STAGES];
  Buffer<Element, TILE_ROWS, QK_DIM> queries;
  Buffer<s8, TILE_ROWS, QK_DIM> rounded_queries;
  Buffer<Element, 16, V_DIM / TEAMS < 64 ? 64 : V_DIM / TEAMS> staging[TEAM_WARPS];
  float lost[TILE_ROWS];  // what rounding took from each query's product with the keys' mean
  StepQueue queue;
  PipelineBarriers<STAGES> barriers;
  PipelineBarriers<1> query_barriers;
  Suspects suspects;

  DEV void init() { barriers.init(1, TEAM_WARPS), query_barriers.init(1, TEAM_WARPS); }
};

__device__ Group no_keys;  // all zeros

// Groups that a bias hides whole are skipped. They have no mean, and a tile takes `lost` from its first group's.
struct VisibleGroups : EveryStep {
  static DEV bool wanted(const Params& p, const Step& step) {
    return (!KEY_BIAS && !p.key_mask) || __ldg(&group_of(p, step)->header.flags) & Header::VISIBLE;
  }
};

class Producer {
 public:
  DEV Producer(const Params& params, Shared& team)
      : p(params), shared(team), steps(team.queue), pipeline(team.barriers), query_pipeline(team.query_barriers) {}

  DEV void run() {
    for (;;) {
      const Step& step = steps.next();
      if (step.flags & Step::DONE) break;
      if (step.flags & Step::FIRST) {
        query_pipeline.acquire();
        if (elect_one()) {
          barrier_expect(query_pipeline.full(0), sizeof(shared.queries));
          const Box box = step.query_box(p, step.flags & Step::EMPTY ? step.queries : step.start);
          shared.queries.tile().load(p.q_map, box, query_pipeline.full(0));
        }
      }
      const Group* group = step.flags & Step::EMPTY ? &no_keys : group_of(p, step);
      const u32 stage = pipeline.acquire();
      if (elect_one()) {
        barrier_expect(pipeline.full(stage), sizeof(Group));
        bulk_load(shared_address(&shared.stages[stage].group), group, sizeof(Group), pipeline.full(stage));
      }
    }
    query_pipeline.commit(query_pipeline.acquire());  // An empty stage makes the consumers look at the step that says DONE.
  }

 private:
  const Params& p;
  Shared& shared;
  StepQueue::Reader steps;
  Pipeline<STAGES> pipeline;
  Pipeline<1> query_pipeline;
};

// The bits of an e4m3 number are nearly 8 (log2 p + 7), so a score becomes its weight without an exponential.
// This rounds four such values to bytes. Negative ones give 0, and none may exceed TOP_BYTE, since 127 is NaN.
constexpr float TOP_BYTE = 126;
DEV u32 pack_weights(float a, float b, float c, float d) {
  u32 packed;
  asm("{.reg .s32 a, b, c, d, high; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;"
      " cvt.pack.sat.u8.s32.b32 high, d, c, 0; cvt.pack.sat.u8.s32.b32 %0, b, a, high;}"
      : "=r"(packed) : "f"(a), "f"(b), "f"(c), "f"(d));
  return packed;
}

// The same for a pair of distances from a row's top score, with each byte in its own half. A small integer is also a
// subnormal fp16 number, and so is the result.
DEV u32 weights_of(u32 distances, u32 slopes) {
  asm("fma.rn.sat.f16x2 %0, %0, %1, %2;" : "+r"(distances) : "r"(slopes), "r"((u32)TOP_BYTE * 0x10001));
  return distances;
}

DEV u32 min_of_pairs(u32 a, u32 b) {
  asm("min.s16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEV u32 sum_of_pairs(u32 a, u32 b) {
  asm("add.s16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

class Consumer {
 public:
  DEV Consumer(const Params& params, Shared& team, int warp_in_team)
      : p(params), shared(team), warp(warp_in_team), query_pipeline(team.query_barriers) {}

  DEV void run() {
    write_ones();
    if (!begin_tile()) return;
    start_qk();
    for (;;) {
      look_at(count), enter_step();
      wgmma_wait<0>(scores);  // S = Q K^T, the first of a tile
      weigh<true>(0.f);
      while (!(flags & Step::LAST)) next_step();
      add_partial();
      start_pv(count), wgmma_wait<0>(partial), end_pv(count, header.value_scale);
      add_partial();
      const float2 factors = finish_rows();
      if (!begin_tile()) return store_output(factors);
      start_qk();
      store_output(factors);
    }
  }

 private:
  static constexpr float STALE_BY = 16;  // how far a step's maximum may exceed the one that O is relative to
  static constexpr bool PLAIN = !SOFTCAP && !ALIBI;

  const Params& p;
  Shared& shared;
  const int warp;
  Pipeline<1> query_pipeline;

  u32 count = ~0u;  // numbers the current step, in the queue and in the pipeline
  int flags, next_flags;
  int least_key_scale;  // as bits; below it, some row's scores are too flat for `weigh_integers`
  Header header, next_header;
  Accumulator<KEY_STEP + 16, int> scores;
  Operand<e4m3, KEY_STEP> probabilities;
  Operand<s8, QK_DIM> bytes;
  Accumulator<V_DIM + 8> partial;
  Accumulator<V_DIM> out;
  // For each of the thread's two rows. Maxima are in powers of two. `share` is the current step's against `maximum`, and
  // `owed` is the factor with which `partial` has yet to join O.
  float query_scale[2], maximum[2], share[2], sum[2], owed[2];

  DEV Pipeline<STAGES, true> pipeline(u32 step) const { return Pipeline<STAGES, true>(shared.barriers, step); }
  DEV const Stage& stage(u32 step) const { return shared.stages[step % STAGES]; }
  DEV float& lost(int r) const { return shared.lost[16 * warp + 8 * r + lane_index() / 4]; }
  // Without softcap and ALiBi, the queries' scales already turn scores into powers of two.
  DEV float rest_to_exponent() const { return PLAIN ? 1.f : to_exponent(p); }

  // Each warpgroup writes all that it will read. `begin_tile` orders that before its GEMMs.
  DEV void write_ones() const {
    constexpr u32 ONES = 0x38383838;
    UNROLL for (int s = 0; s < STAGES; s++) shared.stages[s].ones[threadIdx.x % (KEY_STEP / 2)] = {ONES, ONES, ONES, ONES};
    if (HOLDS_QUERIES) fence_async_proxy(), named_barrier_sync<128>(Q_BARRIER + threadIdx.x / 256);
  }

  // Quantises the next tile's queries, and waits for its first keys. Returns false if no tile is left.
  DEV bool begin_tile() {
    query_pipeline.wait();
    flags = uniform(shared.queue[++count].flags);
    if (flags & Step::DONE) return false;
    Operand<Element, QK_DIM> rows;
    Accumulator<QK_DIM> x;
    load_operand(rows, shared.queries.tile().rows<16>(16 * warp));
    rotate(rows, x);
    query_pipeline.release(0);
    pipeline(count).wait();

    const u32 mean = stage(count).keys().chunk(KEY_STEP, 0) + lane_index() % 4 * 4;
    u32 means[QK_DIM / 16];
    UNROLL for (int i = 0; i < QK_DIM / 16; i++) means[i] = load_shared(mean + i * 16);
    UNROLL for (int r = 0; r < 2; r++) {
      float peak[2] = {SMALLEST_PEAK, SMALLEST_PEAK};
      UNROLL for (int i = 0; i < QK_DIM / 2; i++)
        if (row_half(i) == r) peak[i % 2] = max_or_nan(peak[i % 2], fabsf(x[i]));
      const float scale = quad_max_or_nan(max_or_nan(peak[0], peak[1])) / 127, factor = -256 / scale;
      int product = 0;
      UNROLL for (int i = r; i < QK_DIM / 8; i += 2) {
        // Of these 16 bits the upper byte is the rounded value, and the lower is 128 more than what rounding lost.
        const auto fixed = [&](int j) { return __float_as_uint(__fmaf_rd(x[element_of(i, j)], factor, ROUNDER + 128)); };
        const u32 low = __byte_perm(fixed(0), fixed(1), 0x5140), high = __byte_perm(fixed(2), fixed(3), 0x5140);
        bytes[i] = __byte_perm(low, high, 0x7632);
        product = __dp4a((int)(__byte_perm(low, high, 0x5410) ^ 0x80808080), (int)means[i / 2], product);
      }
      query_scale[r] = -scale / QK_DIM * (PLAIN ? to_exponent(p) : 1.f);
      lost(r) = quad_sum(product) / 256 * query_scale[r] * stage(count).group.header.mean_scale;
    }
    // Distances are linear in fp16 up to 2047. Beyond that they are right only if the weight is zero anyway.
    constexpr float FLATTEST = TOP_BYTE / 2047 / (8 * 256);
    least_key_scale = __reduce_max_sync(ALL_LANES, __float_as_int(-FLATTEST / fmaxf(query_scale[0], query_scale[1])));
    if (HOLDS_QUERIES) return __syncwarp(), true;
    named_barrier_sync<128>(Q_BARRIER + threadIdx.x / 256);  // The last tile's GEMMs have read the buffer.
    store_operand(shared.rounded_queries.tile().rows<16>(16 * warp), bytes);
    fence_async_proxy();
    named_barrier_sync<128>(Q_BARRIER + threadIdx.x / 256);  // This tile's GEMMs find all their rows.
    return true;
  }

  // The sum of the step before last joins O during Q K^T, and the scores become weights during the last step's P V.
  DEV void next_step() {
    count++;
    start_qk();  // S = Q K^T
    const float value_scale = header.value_scale;
    enter_step();
    add_partial();
    pin(out);
    start_pv(count - 1);    // P V, of the step before
    wgmma_wait<1>(scores);  // S = Q K^T
    weigh<false>(value_scale);
  }

  // Waits for a step, and starts to read what describes it. Shared memory answers only after the GEMMs that are queued
  // before the request. So this goes out together with the shuffles of the step before, and a step waits once for all.
  DEV void look_at(u32 step) {
    pipeline(step).wait();
    next_flags = shared.queue[step].flags, next_header = stage(step).group.header;
  }

  DEV void enter_step() {
    flags = uniform(next_flags), header = next_header;
    header.value_scale = __int_as_float(uniform(__float_as_int(header.value_scale)));
    header.flags = uniform(header.flags) | (uniform(__float_as_int(header.key_scale)) < least_key_scale ? Header::FLOATS : 0);
  }

  // Integer GEMMs come in widths of 16, so this one runs on over the mean's rows, into the values.
  DEV void start_qk() {
    const Tile<s8, KEY_STEP + 16, QK_DIM> keys{stage(count).keys().address};
    if (HOLDS_QUERIES) start_gemm_nt(scores, bytes, keys);
    else start_gemm_nt(scores, shared.rounded_queries.tile().rows<64>(warp / 4 * 64), keys);
  }
  DEV void start_pv(u32 step) { start_gemm_nt(partial, probabilities, stage(step).values()); }

  DEV void end_pv(u32 step, float value_scale) {
    pipeline(step).release(step % STAGES);
    UNROLL for (int r = 0; r < 2; r++) sum[r] = fmaf(partial[V_DIM / 2 + 2 * r], share[r], sum[r]), owed[r] = share[r] * value_scale;
  }
  DEV void add_partial() {
    UNROLL for (int i = 0; i < V_DIM / 2; i++) out[i] = fmaf(partial[i], owed[row_half(i)], out[i]);
  }

  // Turns S into P, and sets the step's share.
  template <bool FIRST> DEV void weigh(float last_value_scale) {
    float unit[2], offset[2], top[2];  // q.k is unit S + offset
    UNROLL for (int r = 0; r < 2; r++) {
      unit[r] = query_scale[r] * header.key_scale;
      offset[r] = query_scale[r] * fmaf(header.mean_scale, scores[KEY_STEP / 2 + 2 * r], PLAIN ? 128 * header.key_scale : 0.f);
    }
    if (__builtin_expect(!PLAIN || header.flags & Header::FLOATS, 0)) weigh_floats<FIRST>(last_value_scale, unit, offset, top);
    else weigh_integers<FIRST>(last_value_scale, unit, offset, top);

    if (FIRST) {
      constexpr float LOWEST = -3.4e38f;
      UNROLL for (int r = 0; r < 2; r++) maximum[r] = fmaxf(top[r], LOWEST), sum[r] = owed[r] = 0.f;
      fill(partial, 0.f);
      UNROLL for (int i = 0; i < V_DIM / 2; i++) out[i] = 0.f;
    } else if (__builtin_expect(__any_sync(ALL_LANES, fmaxf(top[0] - maximum[0], top[1] - maximum[1]) > STALE_BY), 0)) {
      raise_maxima(top);
    }
    UNROLL for (int r = 0; r < 2; r++) share[r] = exp2f(top[r] - maximum[r]);
  }

  // Only the rows that need it move, so that no row's bits depend on its neighbours.
  DEV void raise_maxima(const float (&top)[2]) {
    float correction[2];
    UNROLL for (int r = 0; r < 2; r++) {
      const float raised = top[r] - maximum[r] > STALE_BY ? top[r] : maximum[r];
      correction[r] = exp2f(maximum[r] - raised);
      maximum[r] = raised, sum[r] *= correction[r], owed[r] *= correction[r];
    }
    UNROLL for (int i = 0; i < V_DIM / 2; i++) out[i] *= correction[row_half(i)];
  }

  template <class Score, int N> DEV void mask(Score (&s)[N]) const {
    if (__builtin_expect(!(flags & (Step::CUT_LEFT | Step::CUT_RIGHT | Step::CUT_PAIRS) | header.flags & Header::PADDED), 1)) return;
    const Patch<false, KEY_STEP> patch{p, shared.queue[count], warp};
    patch.mask(s, flags, patch.look(flags));
    if (header.flags & Header::PADDED) {
      const u32* hidden = stage(count).group.hidden;
      UNROLL for (int i = 0; i < KEY_STEP / 2; i++)
        if (hidden[i / 16] >> lane_index() % 4 * 2 & 1u << column_offset(i) % 32) s[i] = hidden_score<Score>();
    }
  }

  // Waits for the next step, and until the last step's P V has read P. `ready` is the work that need not wait.
  template <bool FIRST, class Ready> DEV void free_probabilities(Ready& ready, float last_value_scale) {
    pin(ready);
    look_at(flags & Step::LAST ? count : count + 1);
    if (FIRST) return;
    wgmma_wait<0>(partial, probabilities);  // P V
    end_pv(count - 1, last_value_scale);
  }

  // The usual step works on pairs of 16-bit scores. Q is stored negated, so the least one is the best.
  template <bool FIRST>
  DEV void weigh_integers(float last_value_scale, const float (&unit)[2], const float (&offset)[2], float (&top)[2]) {
    mask(scores);
    u32 pairs[KEY_STEP / 4], least[2];
    UNROLL for (int i = 0; i < KEY_STEP / 4; i++) {
      pairs[i] = __byte_perm(scores[2 * i], scores[2 * i + 1], 0x6521);
      least[i % 2] = i < 2 ? pairs[i] : min_of_pairs(least[i % 2], pairs[i]);
    }
    u32 both = min_of_pairs(__byte_perm(least[0], least[1], 0x5410), __byte_perm(least[0], least[1], 0x7632));
    const auto other = [&](int apart) { return __shfl_xor_sync(ALL_LANES, both, apart); };
    if (TEAMS == 1) both = min_of_pairs(min_of_pairs(both, other(1)), min_of_pairs(other(2), other(3)));
    else both = min_of_pairs(both, other(1)), both = min_of_pairs(both, other(2));  // Each was measured to be the faster.
    u32 shift[2], slopes[2], both_slopes = pack<f16>(8 * 256 * unit[0], 8 * 256 * unit[1]);
    asm("max.f16x2 %0, %0, %1;" : "+r"(both_slopes) : "r"(0xdbe0dbe0));  // -2 TOP_BYTE, which is steep enough
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; mov.b32 %0, {a, a}; mov.b32 %1, {b, b};}" : "=r"(slopes[0]), "=r"(slopes[1]) : "r"(both_slopes));
    UNROLL for (int r = 0; r < 2; r++) {
      const int best = (int)(r ? both & 0xffff0000 : both << 16) >> 8;
      top[r] = best == hidden_score<int>() ? -INF : fmaf(best, unit[r], offset[r]);
      shift[r] = __byte_perm(-best, 0, 0x2121);
    }
    UNROLL for (int i = 0; i < KEY_STEP / 4; i++) pairs[i] = weights_of(sum_of_pairs(pairs[i], shift[i % 2]), slopes[i % 2]);
    free_probabilities<FIRST>(pairs, last_value_scale);
    UNROLL for (int i = 0; i < KEY_STEP / 8; i++) probabilities[i] = __byte_perm(pairs[element_of(i, 0) / 2], pairs[element_of(i, 2) / 2], 0x6420);
  }

  template <bool FIRST>
  DEV void weigh_floats(float last_value_scale, const float (&unit)[2], const float (&offset)[2], float (&top)[2]) {
    const Patch<false, KEY_STEP> patch{p, shared.queue[count], warp};
    const float whole_offset[2] = {SOFTCAP ? offset[0] + lost(0) : offset[0], SOFTCAP ? offset[1] + lost(1) : offset[1]};
    Accumulator<KEY_STEP> x;
    UNROLL for (int i = 0; i < KEY_STEP / 2; i++)
      x[i] = fmaf(PLAIN ? scores[i] & -256 : scores[i], unit[row_half(i)], whole_offset[row_half(i)]);
    patch.cap(x);
    const auto alibi = patch.alibi();
    UNROLL for (int i = 0; i < KEY_STEP / 2; i++) {
      if (!PLAIN) x[i] = __fmul_rn(alibi.add_to(x[i], i), to_exponent(p));
#if KEY_BIAS
      x[i] += stage(count).group.bias[lane_index() % 4 * 2 + column_offset(i)];
#endif
    }
    mask(x);
    UNROLL for (int r = 0; r < 2; r++) {
      float even = x[2 * r], odd = x[2 * r + 1];
      UNROLL for (int i = 4 + 2 * r; i < KEY_STEP / 2; i += 4) even = max_or_nan(even, x[i]), odd = max_or_nan(odd, x[i + 1]);
      top[r] = quad_max_or_nan(max_or_nan(even, odd));
    }
    // A row that sees nothing gives NaN here, which converts to a byte of 0.
    UNROLL for (int i = 0; i < KEY_STEP / 2; i++) x[i] = fmaf(x[i] - top[row_half(i)], 8, TOP_BYTE);
    free_probabilities<FIRST>(x, last_value_scale);
    UNROLL for (int i = 0; i < KEY_STEP / 8; i++) {
      const auto at = [&](int j) { return x[element_of(i, j)]; };
      probabilities[i] = pack_weights(at(0), at(1), at(2), at(3));
    }
  }

  // Writes the tile's lse, and returns the factors that normalise the thread's two rows.
  DEV float2 finish_rows() const {
    const Step& step = shared.queue[count];
    const float sink = sink_of(p, step);
    Row rows[2];
    UNROLL for (int r = 0; r < 2; r++) {
      const float exponent = SOFTCAP ? maximum[r] : fmaf(lost(r), rest_to_exponent(), maximum[r]);
      rows[r] = finish_row({sum[r] * (1 / LARGEST_E4M3), exponent}, sink);
    }
    const int half = lane_index() % 4, query = step.start + 16 * warp + lane_index() / 4 + 8 * half;
    if (half < 2 && query < step.queries) p.lse[step.first_row(p) + query] = half ? rows[1].lse : rows[0].lse;
    __syncwarp();
    return {rows[0].factor * (1 / LARGEST_E4M3), rows[1].factor * (1 / LARGEST_E4M3)};
  }

  // Of the tile before the current step.
  DEV void store_output(float2 factors) {
    const Step& step = shared.queue[count - 1];
    store_rows(p.out_map, step.query_box(p, step.start + 16 * warp), out, factors, shared.staging[warp]);
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void sparsetile_attention_forward_int8(const __grid_constant__ Params p) {
  run_roles<Shared, TileScheduler<false, KEY_STEP, VisibleGroups>, Producer, Consumer>(p);
}
