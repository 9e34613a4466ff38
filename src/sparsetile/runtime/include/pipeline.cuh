// Hand-over of shared-memory buffers between warps.
#pragma once
#include "base.cuh"

DEV void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
DEV void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
// Arrives, and holds the phase open until the copy engine has delivered `bytes`.
DEV void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
DEV void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
               ::"r"(barrier), "r"(parity) : "memory");
}

// Orders this thread's ordinary shared-memory writes before later reads by the tensor cores or the copy engine.
DEV void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// One arrival for the whole warp, after all that its lanes did before.
DEV void warp_arrive(u32 barrier) {
  __syncwarp();
  if (lane_index() == 0) barrier_arrive(barrier);
}

template <int SLOTS> struct RingBarriers {
  u64 full[SLOTS], empty[SLOTS];

  // The arrivals that fill a slot, and those that empty it.
  DEV void init(u32 writers, u32 readers) {
    for (int slot = 0; slot < SLOTS; slot++) {
      barrier_init(shared_address(full + slot), writers);
      barrier_init(shared_address(empty + slot), readers);
    }
  }
};

// One warp's position in a ring of buffers. A writer calls acquire and then fills; a reader calls take and release.
template <int SLOTS> struct Ring {
  u32 barriers, next = 0, parity = 0;

  DEV explicit Ring(RingBarriers<SLOTS>& shared) : barriers(shared_address(&shared)) {}
  DEV u32 full(u32 slot) const { return barriers + 8 * slot; }
  DEV u32 empty(u32 slot) const { return barriers + 8 * (SLOTS + slot); }

  DEV void await_free() const { barrier_wait(empty(next), parity ^ 1); }
  DEV u32 acquire() {
    await_free();
    return advance();
  }
  DEV void publish(u32 slot) const { warp_arrive(full(slot)); }
  DEV u32 take() {
    barrier_wait(full(next), parity);
    return advance();
  }
  DEV void release(u32 slot) const { warp_arrive(empty(slot)); }

  // Waits again for the slot last taken, which must still be held, and so returns at once. ptxas moves no instruction
  // across the loop: this stops it from hoisting a wait for a product above the arithmetic that should overlap it.
  DEV void keep_order() const { barrier_wait(full(next ? next - 1 : SLOTS - 1), next ? parity : parity ^ 1); }

 private:
  DEV u32 advance() {
    const u32 slot = next;
    if (++next == SLOTS) next = 0, parity ^= 1;
    return slot;
  }
};

// Makes two warpgroups alternate through a stretch of code, so that one's arithmetic overlaps the other's products.
template <bool ENABLED> struct Turns {
  int self;

  DEV explicit Turns(int warpgroup) : self(warpgroup) {
    if (self == 1) pass();
  }
  DEV void wait() const {
    if (ENABLED) asm volatile("bar.sync %0, 256;" ::"r"(1 + self) : "memory");
  }
  DEV void pass() const {
    if (ENABLED) asm volatile("bar.arrive %0, 256;" ::"r"(2 - self) : "memory");
  }
};

// A barrier for one warpgroup. It uses the hardware barriers that follow those of Turns.
DEV void sync_warpgroup(int warpgroup) { asm volatile("bar.sync %0, 128;" ::"r"(3 + warpgroup) : "memory"); }

// Moves registers between warpgroups. Each role must be one branch of a single `if`.
template <int COUNT> DEV void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEV void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
