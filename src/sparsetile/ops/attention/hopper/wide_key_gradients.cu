// dK and dV for wide heads, where one warpgroup has no room for both. docs/design/hopper-kernels.md has the schedule.
//
// Two warpgroups keep the same 64 keys. The first computes S^T and P^T, and sums dV. The second computes dP^T, gets P^T
// through shared memory, and sums dK. So each has two GEMMs of a step, and none is computed twice.
#include "kept_rows.cuh"
#include "step_terms.cuh"
#include "tile_scheduler.cuh"

static_assert(TILE_ROWS == 64 && QUERY_STEP == 64 && TEAM_WARPS == 8, "K passes through a stage of Q, and V through one of dO");
static_assert(Q_STAGES >= 2 && GRAD_STAGES >= 2, "the next step must load while this one runs");
static_assert(StepQueue::LEAD + Q_STAGES + 2 < StepQueue::SIZE, "the scheduler would overwrite steps that are in use");
static_assert(!SOFTCAP || !BIAS_GRADIENT, "the second warpgroup gets P only with softcap's derivative in it");

// An accumulator of 256 columns leaves registers for half of K or V.
constexpr bool WIDEST = QK_DIM == 256;

struct Shared {
  Buffer<Element, 64, QK_DIM> queries[Q_STAGES];
  Buffer<Element, 64, V_DIM> grad_out[GRAD_STAGES];
  OwnBuffer<WIDEST ? 128 : V_DIM> for_values;
  OwnBuffer<WIDEST ? 128 : QK_DIM> for_keys;
  float4 weights[4][8][32];  // from each warp of the first warpgroup to the same of the second
  StepTerms terms[Q_STAGES];
  Halves halves;
  StepQueue queue;
  PipelineBarriers<Q_STAGES> query_barriers;
  PipelineBarriers<GRAD_STAGES> grad_barriers;
  PipelineBarriers<1> weight_barriers[4];
  Suspects suspects;

  DEV void init() {
    halves.init();
    query_barriers.init(2, TEAM_WARPS);  // one arrival for the copies, one for the terms
    grad_barriers.init(1, TEAM_WARPS);
    for (auto& barriers : weight_barriers) barriers.init(1, 1);
  }
};

class Producer {
 public:
  DEV Producer(const Params& params, Shared& team)
      : p(params), shared(team), steps(team.queue), queries(team.query_barriers), grads(team.grad_barriers) {}

  DEV void run() {
    for (;;) {
      const Step& step = steps.next();
      const int flags = step.flags;
      if (flags & Step::DONE) break;
      prefetch_bias<QUERY_STEP, TILE_ROWS>(p, step, step.position, step.start);
      if (flags & Step::FIRST) {
        const Box keys = step.key_box(p, flags & Step::EMPTY ? step.keys : step.start);
        queries.commit(load(queries, shared.queries, p.k_map, keys));
        load(grads, shared.grad_out, p.v_map, keys);
      }
      const TermLoad terms(p, step);
      const u32 stage = load(queries, shared.queries, p.q_map, step.query_box(p, step.position));
      terms.write(p, shared.terms[stage]);
      queries.commit(stage);
      load(grads, shared.grad_out, p.grad_out_map, step.query_box(p, step.position));
    }
    const u32 stage = queries.acquire();  // Empty stages make the consumers look at the step that says DONE.
    queries.commit(stage), queries.commit(stage), grads.commit(grads.acquire());
  }

 private:
  const Params& p;
  Shared& shared;
  StepQueue::Reader steps;
  Pipeline<Q_STAGES> queries;
  Pipeline<GRAD_STAGES> grads;

  template <int DEPTH, class Stage> DEV static u32 load(Pipeline<DEPTH>& pipeline, Stage (&stages)[DEPTH], const TensorMap& map, Box box) {
    const u32 stage = pipeline.acquire();
    if (elect_one()) {
      barrier_expect(pipeline.full(stage), sizeof(Stage));
      stages[stage].tile().load(map, box, pipeline.full(stage));
    }
    return stage;
  }
};

// With VALUES it is the first warpgroup, and else the second. As in the forward pass, it starts a step's first GEMM right
// behind the second GEMM of the step before, and works on the result while the other warpgroup has the tensor cores.
//
// Shared memory answers slowly while GEMMs run. So a warp waits for the next step, and reads all that it can, before its
// own GEMMs end. Then nothing but arithmetic lies between those and its next ones.
template <bool VALUES> class Role {
 public:
  DEV Role(const Params& params, Shared& team, int warp_in_group)
      : p(params), shared(team), warp(warp_in_group), dropout(params), rows{{own_buffer().address()}} {}

  DEV void run() {
    fill(sums, 0.f);
    for (await(0); !(next_flags & Step::DONE); await(++position)) {
      begin_tile();
      start_products();
      finish_step();
      for (accumulate = false; !(flags & Step::LAST); accumulate = true) {
        start_sums();
        count++, position++;
        start_products();
        wgmma_wait<1>(sums);  // dV += P^T dO, or dK += dS^T Q
        release<!VALUES>(position - 1);
        finish_step();
      }
      start_sums();
      wgmma_wait<0>(sums);  // dV += P^T dO, or dK += dS^T Q
      release<!VALUES>(position);
      end_tile();
    }
  }

 private:
  static constexpr int DIM = VALUES ? QK_DIM : V_DIM, SUM_DIM = VALUES ? V_DIM : QK_DIM;

  const Params& p;
  Shared& shared;
  const int warp;
  const Dropout dropout;
  KeptRows<DIM, WIDEST ? 128 : DIM> rows;  // of K, or of V

  u32 count = 0, position = 0;  // number the current step in the queue, and in both pipelines, where a tile takes a place too
  int flags, next_flags;
  bool accumulate;  // whether `sums` holds a part of this tile yet
  Accumulator<QUERY_STEP> products;      // S^T, or dP^T
  Operand<Element, QUERY_STEP> operand;  // P^T, or dS^T
  Accumulator<SUM_DIM> sums;             // dV, or dK

  // Of the pipeline of Q, or else of dO.
  template <bool Q> DEV void release(u32 at) const {
    if (Q) Pipeline<Q_STAGES>(shared.query_barriers).release(at % Q_STAGES);
    else Pipeline<GRAD_STAGES>(shared.grad_barriers).release(at % GRAD_STAGES);
  }
  template <bool Q> DEV void wait(u32 at) const {
    if (Q) Pipeline<Q_STAGES>(shared.query_barriers, at).wait();
    else Pipeline<GRAD_STAGES>(shared.grad_barriers, at).wait();
  }
  template <bool Q> DEV Tile<Element, 64, Q ? QK_DIM : V_DIM> tile() const {
    return pick<Q>(shared.queries, shared.grad_out)[position % (Q ? Q_STAGES : GRAD_STAGES)].tile();
  }
  DEV const StepTerms& terms() const { return shared.terms[position % Q_STAGES]; }
  DEV auto& own_buffer() const { return pick<VALUES>(shared.for_values, shared.for_keys); }

  DEV void await(u32 at) {
    wait<true>(at), wait<false>(at);
    next_flags = uniform(shared.queue[count].flags);
  }

  DEV void begin_tile() {
    release<!VALUES>(position);
    Operand<Element, DIM> own;
    load_operand(own, tile<VALUES>().template rows<16>(16 * warp));
    fence_async_proxy();  // These reads come before TMA's next write to the stage.
    release<VALUES>(position++);
    rows.begin(), rows.template take<DIM>(own, 0), rows.end();
    wait<true>(position);
    if (!VALUES) wait<false>(position);
  }

  DEV void start_products() {
    flags = uniform(next_flags);
    rows.start_gemm_nt(products, tile<VALUES>(), [&] { (VALUES ? terms().lse : terms().delta).add_to(products, shared.halves); });
  }
  DEV void start_sums() { start_gemm_nn(sums, operand, tile<!VALUES>(), accumulate); }

  // Waits for all that the next two GEMMs read. After a tile's last step comes another tile, or the end.
  DEV void look_ahead() {
    wait<true>(position + 1), wait<false>(position + !VALUES);
    next_flags = shared.queue[count + 1].flags;
  }

  // Turns the products into the operand.
  DEV void finish_step() {
    const Patch<true, QUERY_STEP> patch{p, shared.queue[count], warp};
    Pipeline<1> exchange(shared.weight_barriers[warp], count);
    float4* shared_weights = shared.weights[warp][0] + lane_index();
    if constexpr (VALUES) {
      StepGradients gradients{patch, dropout, products, terms()};
      gradients.prepare(flags);
      look_ahead();
      exchange.acquire();
      wgmma_wait<0>(products);  // S^T = K Q^T
      gradients.begin(flags);
      UNROLL for (int k = 0; k < QUERY_STEP / 16; k++) {
        float w[8];
        gradients.finish_probabilities(k, w);
        UNROLL for (int i = 0; i < 8; i++) w[i] = SOFTCAP ? w[i] * products[8 * k + i] : products[8 * k + i];
        shared_weights[64 * k] = {w[0], w[1], w[2], w[3]}, shared_weights[64 * k + 32] = {w[4], w[5], w[6], w[7]};
        gradients.pack_probabilities(operand, k);
      }
      exchange.commit(0);
    } else {
      look_ahead();
      Accumulator<QUERY_STEP> weights;
      exchange.wait();
      UNROLL for (int i = 0; i < QUERY_STEP / 8; i++) {
        const float4 four = shared_weights[32 * i];
        weights[4 * i] = four.x, weights[4 * i + 1] = four.y, weights[4 * i + 2] = four.z, weights[4 * i + 3] = four.w;
      }
      exchange.release(0);
      wgmma_wait<0>(products);  // dP^T = V dO^T
      StepGradients{patch, dropout, weights, terms()}.template finish<false>(products, operand);
    }
    release<VALUES>(position);
  }

  DEV void end_tile() {
    const Step& step = shared.queue[count++];
    if (flags & Step::BAD) fill(sums, NOT_A_NUMBER);
    const float factor = !VALUES ? p.scale : DROPOUT ? p.dropout_scale : 1.f;
    store_rows(VALUES ? p.dv_map : p.dk_map, step.key_box(p, step.start + 16 * warp), sums, {factor, factor}, own_buffer().staging());
  }
};

struct Consumer {
  const Params& p;
  Shared& shared;
  const int warp;

  DEV Consumer(const Params& params, Shared& team, int warp_in_team) : p(params), shared(team), warp(warp_in_team) {}
  DEV void run() {
    if (warp < 4) Role<true>(p, shared, warp).run();
    else Role<false>(p, shared, warp - 4).run();
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void sparsetile_attention_wide_key_gradients(
    const __grid_constant__ Params p) {
  run_roles<Shared, TileScheduler<true, QUERY_STEP>, Producer, Consumer>(p);
}
