// The frame of a persistent attention kernel, and the moving of tiles between global and shared memory.
#pragma once
#include "planner.cuh"
#include "wgmma.cuh"

struct Idle {
  template <typename Shared> DEV Idle(const Params&, Shared&, int) {}
  DEV void run() {}
};

// Gives each warp its role. Shared has `plan` and `init()`, and the others have `run()`. A single team leaves two warps
// over, one Helper for each of its warpgroups.
template <typename Shared, typename Planner, typename Loader, typename Consumer, typename Helper = Idle>
DEV void run_roles(const Params& p) {
  static_assert(sizeof(Shared) <= TEAM_SHARED_BYTES);
  extern __shared__ __align__(1024) char memory[];
  Shared* teams = (Shared*)memory;
  if (threadIdx.x < TEAMS) {
    teams[threadIdx.x].plan.barriers.init(1, 1);
    teams[threadIdx.x].init();
    fence_async_proxy();  // for the copy engine and the tensor cores, which use what `init` wrote
  }
  __syncthreads();

  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    give_up_registers<PRODUCER_REGISTERS>();
    const int team = TEAMS == 1 ? 0 : warp / 2;
    if (warp < 2 * TEAMS) {
      if (warp % 2) Planner(p, teams[team].plan).run(team);
      else Loader(p, teams[team]).run();
    } else {
      Helper(p, teams[0], warp - 2).run();
    }
  } else {
    claim_registers<CONSUMER_REGISTERS>();
    Consumer(p, teams[TEAMS == 1 ? 0 : warp / 4 - 1], (warp - 4) % TEAM_WARPS).run();
    if (elect_one()) tma_wait_read();  // shared memory must outlive the stores that read it
  }
}

template <int ROWS, int COLUMNS = HEAD_DIM> struct alignas(1024) Buffer {
  char bytes[ROWS * COLUMNS * 2];

  DEV Tile<ROWS> tile() const { return {shared_address(bytes)}; }

  // For one thread, after it has told the barrier to expect the bytes.
  DEV void load(const TensorMap& map, Box box, u32 barrier) {
    UNROLL for (int panel = 0; panel < COLUMNS / 64; panel++, box.column += 64)
      tma_load(tile().from_panel(panel).address, map, box, barrier);
  }
};

// Waits until the copy engine has read what this warp last stored from shared memory.
DEV void await_own_stores() {
  if (elect_one()) tma_wait_read();
  __syncwarp();
}

// Writes a warp's 16 rows, each times its factor, through a buffer that only this warp uses.
template <int N, int COLUMNS>
DEV void store_rows(const TensorMap& map, Box box, float (&rows)[N], float2 factors, Buffer<16, COLUMNS>& staging) {
  constexpr int WIDTH = 2 * N < COLUMNS ? 2 * N : COLUMNS;
  UNROLL for (int first = 0; first < N; first += WIDTH / 2) {
    await_own_stores();
    UNROLL for (int k = 0; k < WIDTH / 16; k++) {
      u32 piece[4];
      UNROLL for (int i = 0; i < 4; i++) {
        const float factor = i % 2 ? factors.y : factors.x, *pair = rows + first + 8 * k + 2 * i;
        piece[i] = pack(pair[0] * factor, pair[1] * factor);
      }
      store_piece(staging.tile().piece(k), piece);
    }
    fence_async_proxy();
    __syncwarp();
    if (elect_one()) {
      UNROLL for (int panel = 0; panel < WIDTH / 64; panel++) {
        Box at = box;
        at.column += 2 * first + 64 * panel;
        tma_store(map, at, staging.tile().from_panel(panel).address);
      }
      tma_commit();
    }
    __syncwarp();  // without it ptxas takes the caller's loop for divergent, and gives up uniform registers there
  }
}
