// Thread blocks of a cluster: barriers, loads and copies that reach one another's shared memory.
#pragma once
#include "tma.cuh"

// Orders all that every thread of the cluster did before it, shared memory included, before all that follows.
DEV void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

DEV u32 address_in(int block, u32 address) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(block));
  return remote;
}

// One arrival for this warp at the same barrier in each of the cluster's BLOCKS.
template <int BLOCKS> DEV void warp_arrive_everywhere(u32 barrier) {
  asm volatile("{.reg .pred p; setp.lt.s32 p, %1, %2; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}"
               ::"r"(address_in(lane_index() % BLOCKS, barrier)), "r"(lane_index()), "n"(BLOCKS) : "memory");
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

// Loads a box of a matrix to the same place in each of the cluster's BLOCKS, or with 1 into this block alone.
template <int BLOCKS> DEV void box_load(u32 to, const TensorMap& map, int column, int line, u32 barrier) {
  if constexpr (BLOCKS == 1)
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(&map), "r"(column), "r"(line), "r"(barrier) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(to), "l"(&map), "r"(column), "r"(line), "r"(barrier), "h"((unsigned short)((1 << BLOCKS) - 1))
                 : "memory");
}
