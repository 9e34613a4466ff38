// The shared memory and the producer of the two kernels that keep a tile of queries: forward.cu and query_gradients.cu.
//
// Q, K and V pass through one pipeline, a stage each. Q goes on into `KeptRows`, which frees its stage, so the next tile's
// loads start long before this one ends. Where a stage is too small for all of Q, it takes PART_COLS of its columns.
#pragma once
#include "bias.cuh"
#include "kept_rows.cuh"
#include "tile_scheduler.cuh"

static_assert(QK_DIM >= V_DIM && TILE_ROWS * PART_COLS <= STAGE_ROWS * QK_DIM && KEY_STEP <= STAGE_ROWS, "all must fit in a stage");
static_assert(StepQueue::LEAD + STAGES / 2 + 2 < StepQueue::SIZE, "the scheduler would overwrite steps that are in use");

// `Buffers` are the kernel's own, and a warp holds BIAS_COLS columns of scores at once.
template <class Buffers, int BIAS_COLS> struct QueryTileMemory {
  Buffer<Element, STAGE_ROWS, QK_DIM> stages[STAGES];
  Buffers own;
  BiasStage<BIAS_COLS> bias[TEAM_WARPS];
  StepQueue queue;
  PipelineBarriers<STAGES> barriers;
  Suspects suspects;

  DEV void init() { barriers.init(1, TEAM_WARPS); }

  template <int ROWS, int DIM> DEV Tile<Element, ROWS, DIM> tile(u32 stage) const { return {shared_address(stages + stage)}; }
};

// With GRADIENTS, a tile starts with its rows of dO and O, before those of Q.
template <typename Shared, bool GRADIENTS, bool VALUES_FIRST = false> class QueryTileProducer {
 public:
  DEV QueryTileProducer(const Params& params, Shared& team) : p(params), shared(team), steps(team.queue), pipeline(team.barriers) {}

  DEV void run() {
    for (;;) {
      const Step& step = steps.next();
      if (step.flags & Step::DONE) break;
      prefetch_bias<TILE_ROWS, KEY_STEP>(p, step, step.start, step.position);
      if (step.flags & Step::FIRST) {
        Box rows = step.query_box(p, step.flags & Step::EMPTY ? step.queries : step.start);
        UNROLL for (; GRADIENTS && rows.column < V_DIM; rows.column += PART_COLS)
          load<TILE_ROWS, PART_COLS>(p.grad_out_map, rows), load<TILE_ROWS, PART_COLS>(p.out_map, rows);
        UNROLL for (rows.column = 0; rows.column < QK_DIM; rows.column += PART_COLS) load<TILE_ROWS, PART_COLS>(p.q_map, rows);
      }
      const Box keys = step.key_box(p, step.position);
      if (VALUES_FIRST) load<KEY_STEP, V_DIM>(p.v_map, keys);
      load<KEY_STEP, QK_DIM>(p.k_map, keys);
      if (!VALUES_FIRST) load<KEY_STEP, V_DIM>(p.v_map, keys);
    }
    pipeline.commit(pipeline.acquire());  // An empty stage makes the consumers look at the step that says DONE.
  }

 private:
  const Params& p;
  Shared& shared;
  StepQueue::Reader steps;
  Pipeline<STAGES> pipeline;

  template <int ROWS, int DIM> DEV void load(const TensorMap& map, Box box) {
    const u32 stage = pipeline.acquire();
    if (elect_one()) {
      barrier_expect(pipeline.full(stage), Tile<Element, ROWS, DIM>::BYTES);
      shared.template tile<ROWS, DIM>(stage).load(map, box, pipeline.full(stage));
    }
  }
};
