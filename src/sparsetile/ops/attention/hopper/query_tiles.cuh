// Shared memory and loads of the two kernels that keep a tile of queries: the forward pass and the query gradients.
//
// Every tile passes through one ring. Those of the queries go on into registers, which frees their slots, so the next
// tile's loads start long before this one ends.
#pragma once
#include "team.cuh"

constexpr int KEY_STEP = TILE == 64 ? 64 : 128;
static_assert(TILE == KEY_STEP || PANELS == 1);  // keys then fill the top of a slot's only panel

// Three warpgroups have too few registers to hold their queries, and move them to one more slot, outside the ring.
constexpr bool QUERIES_IN_REGISTERS = TILE != 192;

constexpr int SLOTS = HEAD_DIM == 128 || TILE == 192 ? 6 : 8;
static_assert(Plan::LEAD + SLOTS / 2 + 2 < Plan::SIZE);

struct Shared {
  Buffer<TILE> slots[SLOTS + !QUERIES_IN_REGISTERS];
  Buffer<16> staging[TEAM_WARPS];
  Plan plan;
  RingBarriers<SLOTS> barriers;

  DEV Tile<TILE> queries() const { return slots[QUERIES_IN_REGISTERS ? 0 : SLOTS].tile(); }
  DEV void init() { barriers.init(1, TEAM_WARPS); }
};

// GRADIENTS: a tile starts with its rows of dO and O, before those of Q.
template <bool GRADIENTS> class Loader {
 public:
  DEV Loader(const Params& params, Shared& team) : p(params), shared(team), steps(team.plan), ring(team.barriers) {}

  DEV void run() {
    for (;;) {
      const Step& step = steps.next();
      if (step.flags & Step::DONE) break;
      if (step.flags & Step::FIRST) {
        const Box queries = step.query_box(p, step.flags & Step::EMPTY ? step.queries : step.start);
        if (GRADIENTS) load(p.grad_out_map, queries, TILE), load(p.out_map, queries, TILE);
        load(p.q_map, queries, TILE);
      }
      const Box keys = step.key_box(p, step.position);
      load(p.k_map, keys, KEY_STEP), load(p.v_map, keys, KEY_STEP);
    }
    ring.publish(ring.acquire());  // an empty slot makes the consumers look at the step that says DONE
  }

 private:
  const Params& p;
  Shared& shared;
  PlanReader steps;
  Ring<SLOTS> ring;

  DEV void load(const TensorMap& map, Box box, int rows) {
    const u32 slot = ring.acquire();
    if (elect_one()) {
      barrier_expect(ring.full(slot), rows * HEAD_DIM * 2);
      shared.slots[slot].load(map, box, ring.full(slot));
    }
  }
};
