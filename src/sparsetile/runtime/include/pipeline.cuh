// Synchronisation within a thread block: mbarriers, pipelines of shared-memory stages, and named barriers.
#pragma once
#include "base.cuh"

DEV void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
DEV void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEV void barrier_arrive(u32 barrier, u32 count) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}
// Arrives, and holds the phase open until TMA has delivered `bytes`.
DEV void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
DEV void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
               ::"r"(barrier), "r"(parity) : "memory");
}

// Orders this thread's ordinary shared-memory writes before later reads by the tensor cores or TMA.
DEV void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// One arrival for the whole warp, after all that its lanes did before. Electing the lane keeps the address in uniform
// registers, which is faster in most loops, but not in all.
template <bool ELECT = false> DEV void warp_arrive(u32 barrier) {
  __syncwarp();
  if (ELECT ? elect_one() : lane_index() == 0) barrier_arrive(barrier);
}

template <int DEPTH> struct PipelineBarriers {
  u64 full[DEPTH], empty[DEPTH];

  // Takes the numbers of arrivals that fill a stage and that empty it.
  DEV void init(u32 producers, u32 consumers) {
    for (int stage = 0; stage < DEPTH; stage++) {
      barrier_init(shared_address(full + stage), producers);
      barrier_init(shared_address(empty + stage), consumers);
    }
  }
};

// One warp's position in a pipeline of DEPTH stages. A producer acquires a stage, and then commits it or lets TMA
// complete its `full` barrier. A consumer waits for a stage, and releases it when it has read it.
template <int DEPTH, bool ELECT = false> struct Pipeline {
  u32 barriers, next, parity;

  // Starts after `passed` stages.
  DEV explicit Pipeline(PipelineBarriers<DEPTH>& shared, u32 passed = 0)
      : barriers(shared_address(&shared)), next(passed % DEPTH), parity(passed / DEPTH % 2) {}
  DEV u32 full(u32 stage) const { return barriers + 8 * stage; }
  DEV u32 empty(u32 stage) const { return barriers + 8 * (DEPTH + stage); }

  DEV void wait_until_empty() const { barrier_wait(empty(next), parity ^ 1); }
  DEV u32 acquire() {
    wait_until_empty();
    return advance();
  }
  DEV void commit(u32 stage) const { warp_arrive(full(stage)); }
  DEV u32 wait() {
    barrier_wait(full(next), parity);
    return advance();
  }
  // For the same stage of other barriers, which complete before this pipeline's own.
  DEV u32 wait_at(const PipelineBarriers<DEPTH>& others) {
    barrier_wait(shared_address(others.full + next), parity);
    return advance();
  }
  DEV void release(u32 stage) const { warp_arrive<ELECT>(empty(stage)); }

  // Waits again for the last stage, which the warp must still hold, and so returns at once. ptxas moves no instruction
  // across the loop. That stops it from hoisting the wait for a GEMM above the arithmetic that should overlap the GEMM.
  DEV void keep_order() const { barrier_wait(full(next ? next - 1 : DEPTH - 1), next ? parity : parity ^ 1); }

  // Takes the next stage without waiting.
  DEV u32 advance() {
    const u32 stage = next;
    if (++next == DEPTH) next = 0, parity ^= 1;
    return stage;
  }
};

// Named barriers, for COUNT threads. Each kernel lists its ids in one enum. Id 0 belongs to __syncthreads.
template <int COUNT> DEV void named_barrier_sync(int id) { asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(COUNT) : "memory"); }
template <int COUNT> DEV void named_barrier_arrive(int id) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(COUNT) : "memory"); }

// Makes two warpgroups alternate through a stretch of code, so that one's arithmetic overlaps the other's GEMMs.
// It uses the named barriers FIRST_ID and FIRST_ID + 1.
template <bool ENABLED, int FIRST_ID> struct PingPong {
  int self;

  DEV explicit PingPong(int warpgroup) : self(warpgroup) {
    if (self == 1) pass();
  }
  DEV void wait() const {
    if (ENABLED) named_barrier_sync<256>(FIRST_ID + self);
  }
  DEV void pass() const {
    if (ENABLED) named_barrier_arrive<256>(FIRST_ID + 1 - self);
  }
};

// Programmatic dependent launch. A `Kernel` that is `early` may start once the one ahead of it has allowed that, and must
// wait for that one before it touches global memory.
DEV void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
DEV void wait_for_earlier_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Moves registers between warpgroups. Each role must be one branch of a single `if`.
template <int COUNT> DEV void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEV void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
