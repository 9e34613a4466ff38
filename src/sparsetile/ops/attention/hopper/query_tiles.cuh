// Shared memory and loads of the two kernels that keep a tile of queries: the forward pass and the query gradients.
//
// Every tile passes through one ring. Those of the queries go on into registers, which frees their slots, so the next
// tile's loads start long before this one ends.
#pragma once
#include "team.cuh"

#ifndef RING_SLOTS
#define RING_SLOTS (HEAD_DIM == 128 ? 6 : 8)
#endif
constexpr int SLOTS = RING_SLOTS;
static_assert(SLOTS >= 3 && Plan::LEAD + SLOTS / 2 + 2 < Plan::SIZE);

struct Shared {
  Buffer<TILE> slots[SLOTS];
  Buffer<16> staging[TEAM_WARPS];
  Plan plan;
  RingBarriers<SLOTS> barriers;

  DEV void init() { barriers.init(1, TEAM_WARPS); }
};

class RingLoader {
 public:
  DEV RingLoader(const Params& params, Shared& team) : p(params), shared(team), steps(team.plan), ring(team.barriers) {}

 protected:
  const Params& p;
  Shared& shared;
  PlanReader steps;
  Ring<SLOTS> ring;

  DEV void load_queries(const TensorMap& map, const Step& step) {
    load(map, step.query_box(p, step.flags & Step::EMPTY ? step.queries : step.start), ONCE);
  }
  DEV void load_keys(const TensorMap& map, const Step& step) { load(map, step.key_box(p, step.position), Reuse::NORMAL); }

  // Hands over a slot with nothing in it, so that the consumers look at the step that says DONE.
  DEV void announce_end() { ring.publish(ring.acquire()); }

 private:
  DEV void load(const TensorMap& map, int4 box, Reuse reuse) {
    const u32 slot = ring.acquire();
    if (elect_one()) {
      barrier_expect(ring.full(slot), sizeof(Buffer<TILE>));
      shared.slots[slot].load(map, box, ring.full(slot), reuse);
    }
  }
};
