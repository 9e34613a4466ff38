// Hands each warp's result to all the warps of its team, in this block and in the rest of its cluster.
#pragma once
#include "cluster.cuh"
#include "pipeline.cuh"

#if CLUSTER > 1
#define TEAM_KERNEL extern "C" __global__ __cluster_dims__(CLUSTER, 1, 1) __maxnreg__(REGISTERS)
#else
#define TEAM_KERNEL extern "C" __global__ __maxnreg__(REGISTERS)
#endif

__shared__ float2 warp_values[WARPS > 1 ? WARPS : 1];
__shared__ u64 delivered;  // a barrier that opens when all of `warp_values` has arrived from the cluster

// Every thread calls this first. It tells the cluster that this block has started and can take deliveries.
DEV void join_team() {
  if (CLUSTER == 1) return;
  if (threadIdx.x == 0) {
    barrier_init(shared_address(&delivered), 1);
    barrier_expect(shared_address(&delivered), sizeof warp_values);
    fence_barrier_init();
  }
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

// Every thread calls this once, with a value that is the same in all of a warp. Returns the values of all the warps.
DEV const float2* exchange(float2 value, int warp) {
  if (CLUSTER == 1) {
    if (lane_index() == 0) warp_values[warp] = value;
    __syncthreads();
    return warp_values;
  }
  __syncwarp();
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");  // All blocks have joined.
  if (const u32 rank = lane_index(); rank < CLUSTER) send(rank, warp_values + warp, value, &delivered);
  __syncwarp();
  // This also keeps the block alive until every write to its memory has landed.
  barrier_wait(shared_address(&delivered), 0);
  return warp_values;
}
