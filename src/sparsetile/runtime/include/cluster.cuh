// Thread blocks of a cluster, which reach one another's shared memory.
#pragma once
#include "base.cuh"

// Orders all that every thread of the cluster did before it, shared memory included, before all that follows.
DEV void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Waits for every thread of the cluster, but not for what they wrote.
DEV void cluster_meet() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// Orders this thread's initialisation of barriers before its next arrival at the cluster's, and so before any signal.
DEV void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Where the block with this rank keeps a shared variable.
DEV u32 address_in(u32 rank, const void* variable) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(variable)), "r"(rank));
  return address;
}

// The same as a pointer.
template <class T> DEV T* in_block(u32 rank, T* variable) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(variable) : "r"(rank));
  return variable;
}

// In a cluster an address has the block's rank in its high bits, where a descriptor of wgmma keeps the panels' distance.
DEV u32 within_block(const void* variable) { return shared_address(variable) & 0x3ffff; }

DEV void arrive_in(u32 rank, const u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, barrier)) : "memory");
}

DEV uint4 load_from(u32 rank, const uint4* variable) {
  uint4 v;
  asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(address_in(rank, variable)) : "memory");
  return v;
}

DEV int load_from(u32 rank, const int* variable) {
  int value;
  asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(value) : "r"(address_in(rank, variable)) : "memory");
  return value;
}

// Writes a variable of the block with this rank, and counts its bytes at that block's barrier.
DEV void send(u32 rank, const float2* variable, float2 value, const u64* barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
               ::"r"(address_in(rank, variable)), "f"(value.x), "f"(value.y), "r"(address_in(rank, barrier)) : "memory");
}

// The same for a word, with both addresses from `address_in`. It takes no branch.
DEV void send_if(bool sends, u32 to, u32 word, u32 barrier) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];}"
               ::"r"(to), "r"(word), "r"(barrier), "r"((u32)sends) : "memory");
}
