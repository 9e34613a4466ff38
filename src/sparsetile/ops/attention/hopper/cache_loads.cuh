// The shared memory of a call with a KV cache, and the producer that fills it.
//
// Q, K and V pass through one pipeline, as in query_tiles.cuh. With an fp8 cache, every stage completes at its `landed`
// barrier first, and cache_widening.cuh passes it on.
#pragma once
#include "cache_scheduler.cuh"
#include "kept_rows.cuh"

static_assert(StepQueue::LEAD + STAGES / 2 + 2 < StepQueue::SIZE, "the scheduler would overwrite steps that are in use");
constexpr int WIDENERS = 2, WIDENING_WARPS = WIDENERS + 4;  // See cache_widening.cuh.

struct Shared {
  Buffer<Element, STAGE_ROWS, QK_DIM> stages[STAGES];
#if HELD_Q_COLS < QK_DIM
  struct {
    OwnBuffer<QK_DIM - HELD_Q_COLS> queries[TILE_ROWS / 64];
  } own;
#endif
  Boxes boxes[StepQueue::SIZE];
  StepQueue queue;
  PipelineBarriers<STAGES> barriers, landed;

  DEV void init() { barriers.init(FP8 ? WIDENING_WARPS : 1, TEAM_WARPS), landed.init(1, 1); }

  template <int ROWS, int DIM> DEV Tile<Element, ROWS, DIM> tile(u32 stage) const { return {shared_address(stages + stage)}; }
};

// A panel of an fp8 cache holds 128 columns, and lands in the second of the two that it becomes, if there is a second.
template <int DIM> struct Stored {
  static constexpr int PANEL_COLS = FP8 ? 128 : 64, PANELS = (DIM + PANEL_COLS - 1) / PANEL_COLS;
  static constexpr u32 BYTES = PANELS * KEY_STEP * 128;

  DEV static constexpr int place(int panel) { return !FP8 ? panel : 2 * panel + (128 * panel + 64 < DIM); }
};

class CacheProducer {
 public:
  DEV CacheProducer(const Params& params, Shared& team) : p(params), shared(team), steps(team.queue), pipeline(team.barriers) {}

  DEV void run() {
    if (elect_one()) prefetch_map(p.q_map), prefetch_map(p.k_map), prefetch_map(p.v_map);
    for (;;) {
      const Step& step = steps.next();
      const Boxes boxes = shared.boxes[(steps.count - 1) % StepQueue::SIZE];
      const int flags = step.flags, keys = step.keys - step.position;
      if (flags & Step::DONE) break;
      if (flags & Step::FIRST) load_queries(step);
      const CacheHint hint = flags & Step::SHORT ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
      load<QK_DIM>(p.k_map, boxes.k, p.k_token_stride, keys, hint);
      load<V_DIM>(p.v_map, boxes.v, p.v_token_stride, keys, hint);
    }
    warp_arrive(arrival(pipeline.acquire()));  // An empty stage makes the other warps look at the step that says DONE.
  }

 private:
  static constexpr int WRAP = 1 << 30;

  const Params& p;
  Shared& shared;
  StepQueue::Reader steps;
  Pipeline<STAGES> pipeline;

  DEV u32 arrival(u32 stage) const { return FP8 ? shared_address(shared.landed.full + stage) : pipeline.full(stage); }

  // The map is (head dim, head, token, batch, 1). The box may reach into the next sequence, whose rows the consumers clear.
  DEV void load_queries(const Step& step) {
    Box box = {0, step.head, step.start + (p.cu_seqlens_q ? step.outer_q - step.queries : 0), p.cu_seqlens_q ? 0 : step.outer_q, 0};
    UNROLL for (; box.column < QK_DIM; box.column += PART_COLS) {
      const u32 stage = pipeline.acquire();
      if (elect_one()) {
        barrier_expect(arrival(stage), p.pack * p.tile_tokens * PART_COLS * sizeof(Element));
        shared.tile<TILE_ROWS, PART_COLS>(stage).load(p.q_map, box, arrival(stage));
      }
    }
  }

  // The map is (head dim, 2^30 tokens, place, wrap, 1), and the wrap takes 2^30 tokens off the address again. So a box can
  // meet the end of the tokens where its sequence ends, and TMA fills the rest with zeros in place of stale slots.
  template <int DIM> DEV void load(const TensorMap& map, const int (&places)[MOST_BOXES], int token_stride, int keys, CacheHint hint) {
    const u32 stage = pipeline.acquire();
    if (elect_one()) {
      barrier_expect(arrival(stage), Stored<DIM>::BYTES);
      UNROLL for (int box = 0; box < MOST_BOXES; box++) {
        const int first = box * p.box_keys;
        if (first >= KEY_STEP) break;
        const int count = places[box] == NO_BOX ? 0 : min(keys - first, p.box_keys);
        const Box at = {0, WRAP - count, max(places[box], 0) + count * token_stride, WRAP, 0};
        UNROLL for (int panel = 0; panel < Stored<DIM>::PANELS; panel++) {
          const u32 to = shared.tile<KEY_STEP, DIM>(stage).panel(Stored<DIM>::place(panel)).address + 128 * first;
          tma_load(to, map, {panel * Stored<DIM>::PANEL_COLS, at.row, at.z, at.w, 0}, arrival(stage), hint);
        }
      }
    }
    __syncwarp();
  }
};
