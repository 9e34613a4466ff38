// What only the Hopper kernel moves data with: a cluster's shared memory, and the copy engine.
#pragma once
#include "tma.cuh"

// Orders all that every thread of the cluster did before it, shared memory included, before all that follows.
DEV void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

DEV u32 address_in(int block, u32 address) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(block));
  return remote;
}

DEV uint4 load_from(int block, u32 address) {
  uint4 v;
  asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(address_in(block, address)) : "memory");
  return v;
}

// How long L2 should keep what a copy touches.
enum class Reuse : u64 { NORMAL = 0x1000000000000000, NONE = 0x12F0000000000000 };

DEV void bulk_load(u32 to, const char* from, u32 bytes, u32 barrier, Reuse reuse) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;" ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"((u64)reuse) : "memory");
}

DEV void box_load(u32 to, const TensorMap& map, int column, int line, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(&map), "r"(column), "r"(line), "r"(barrier) : "memory");
}
