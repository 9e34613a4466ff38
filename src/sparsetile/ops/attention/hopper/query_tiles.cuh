// The shared memory and the producer of the two kernels that keep a tile of queries: forward.cu and query_gradients.cu.
//
// Q, K and V pass through one pipeline, a stage each. Q goes on into registers, which frees its stage, so the next tile's
// loads start long before this one ends.
#pragma once
#include "tile.cuh"
#include "tile_scheduler.cuh"

// Three warpgroups have too few registers to hold Q, and move it to one more buffer, outside the pipeline.
constexpr bool Q_IN_REGISTERS = TILE_ROWS <= 128;

static_assert(KEY_STEP <= TILE_ROWS, "a stage has room for TILE_ROWS keys");
static_assert(STAGES >= 3, "a consumer holds a tile's last V with the next tile's Q and K");
static_assert(StepQueue::LEAD + STAGES / 2 + 2 < StepQueue::SIZE, "the scheduler would overwrite steps that are in use");

// The kernel's result has COLS columns.
template <int COLS> struct QueryTileMemory {
  Buffer<Element, TILE_ROWS, (QK_DIM > V_DIM ? QK_DIM : V_DIM)> stages[STAGES + !Q_IN_REGISTERS];
  Buffer<Element, 16, COLS> staging[TEAM_WARPS];
  StepQueue queue;
  PipelineBarriers<STAGES> barriers;
  Suspects suspects;

  DEV void init() { barriers.init(1, TEAM_WARPS); }

  template <int ROWS, int DIM> DEV auto tile(u32 stage, int first_row = 0) const {
    return stages[stage].tile().template columns<DIM>().template rows<ROWS>(first_row);
  }
};

// With GRADIENTS, a tile starts with its rows of dO and O, before those of Q.
template <typename Shared, bool GRADIENTS> class QueryTileProducer {
 public:
  DEV QueryTileProducer(const Params& params, Shared& team) : p(params), shared(team), steps(team.queue), pipeline(team.barriers) {}

  DEV void run() {
    for (;;) {
      const Step& step = steps.next();
      if (step.flags & Step::DONE) break;
      if (step.flags & Step::FIRST) {
        const Box queries = step.query_box(p, step.flags & Step::EMPTY ? step.queries : step.start);
        if (GRADIENTS) load<TILE_ROWS, V_DIM>(p.grad_out_map, queries), load<TILE_ROWS, V_DIM>(p.out_map, queries);
        load<TILE_ROWS, QK_DIM>(p.q_map, queries);
      }
      const Box keys = step.key_box(p, step.position);
      load<KEY_STEP, QK_DIM>(p.k_map, keys), load<KEY_STEP, V_DIM>(p.v_map, keys);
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
