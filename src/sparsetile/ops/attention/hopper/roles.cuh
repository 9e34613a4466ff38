// The frame of a persistent kernel, which gives each warp its role.
#pragma once
#include "problem.cuh"

struct Idle {
  template <typename Shared> DEV Idle(const Params&, Shared&, int) {}
  DEV void run() {}
};

// Gives each warp its role. Shared is one team's memory and has `queue` and `init()`, and without a cache `suspects`.
// Each role has `run()`. A single team leaves two warps over, which become one Helper for each of its warpgroups.
template <typename Shared, typename Scheduler, typename Producer, typename Consumer, typename Helper = Idle>
DEV void run_roles(const Params& p) {
  constexpr int CONSUMER_REGISTERS = CACHE ? 224 : THREADS == 512 ? 160 : 240;
  constexpr int PRODUCER_REGISTERS = THREADS == 512 ? 32 : 504 - 2 * CONSUMER_REGISTERS;
  static_assert(THREADS == 384 || THREADS == 512, "the registers are divided for two or three consumer warpgroups");
  static_assert(TEAMS * sizeof(Shared) <= SHARED_BYTES, "the stages do not fit in shared memory");
  extern __shared__ __align__(1024) char memory[];
  Shared* teams = (Shared*)memory;
  if (threadIdx.x < TEAMS) {
    teams[threadIdx.x].queue.init();
    teams[threadIdx.x].init();
    fence_async_proxy();  // TMA and the tensor cores use what `init` wrote.
  }
  if constexpr (CACHE) __syncthreads();     // cache_plan.cu has checked the values.
  else check_values(p, teams[0].suspects);  // It also puts the barriers' initialisation before their use.

  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    give_up_registers<PRODUCER_REGISTERS>();
    const int team = TEAMS == 1 ? 0 : warp / 2;
    if constexpr (CACHE) {  // The first helper starts as a second scheduler.
      if (warp == 1 || warp == 2) Scheduler(p, teams, team).run();
      if (warp == 0) Producer(p, teams[0]).run();
      else if (warp > 1) Helper(p, teams[0], warp - 2).run();
    } else if (warp < 2 * TEAMS) {
      if (warp % 2) Scheduler(p, teams, team).run();
      else Producer(p, teams[team]).run();
    } else {
      Helper(p, teams[0], warp - 2).run();
    }
  } else {
    claim_registers<CONSUMER_REGISTERS>();
    Consumer(p, teams[TEAMS == 1 ? 0 : warp / 4 - 1], (warp - 4) % TEAM_WARPS).run();
    if (elect_one()) tma_wait_read();  // Shared memory must outlive the stores that read it.
  }
}
