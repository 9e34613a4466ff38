// A warpgroup's 64 rows of the tile, as the left operand of a GEMM in every step. Their first HELD columns stay in registers,
// which spares shared memory's bandwidth, and the rest in a buffer of the warpgroup's own.
#pragma once
#include "problem.cuh"
#include "wgmma.cuh"

constexpr int WARPGROUP_BARRIER = 3;  // and the next two; a kernel's own named barriers come before it
DEV void sync_warpgroup() { named_barrier_sync<128>(WARPGROUP_BARRIER + threadIdx.x / 128 - 1); }

// A warp's 16 rows of the columns that a stage of the pipeline holds.
template <int N, class Shared> DEV void read_part(u32 (&part)[N], const Shared& shared, u32 stage, int warp) {
  load_operand(part, shared.template tile<TILE_ROWS, 4 * N>(stage).template rows<16>(16 * warp));
}

template <int DIM, int HELD> struct KeptRows {
  static constexpr bool SHARES = HELD < DIM;
  using Rest = Tile<Element, 64, SHARES ? DIM - HELD : 64>;

  Rest rest;
  Operand<Element, HELD ? HELD : 64> held;

  // The columns arrive in parts, between these two calls. Until the first, the buffer may also serve to store results.
  DEV void begin() const {
    if (SHARES) wait_for_own_stores(), sync_warpgroup();
  }
  DEV void end() const {
    if (SHARES) fence_async_proxy(), sync_warpgroup();
  }

  // Takes this warp's 16 rows of the columns from `first` on, which is a constant.
  template <int COLS> DEV void take(const Operand<Element, COLS>& part, int first) {
    const auto own = rest.template rows<16>(threadIdx.x / 32 % 4 * 16);
    UNROLL for (int k = 0; k < COLS / 16; k++) {
      const int slice = first / 16 + k;
      if (slice >= HELD / 16) stmatrix(own.fragment(slice - HELD / 16), part + 4 * k);
      else UNROLL for (int i = 0; i < 4; i++) held[4 * slice + i] = part[4 * k + i];
    }
  }

  // d = rows b^T. `more` may add instructions to the GEMM.
  template <int N, int PITCH, class... More> DEV void start_gemm_nt(Accumulator<N>& d, Tile<Element, N, DIM, PITCH> b, More... more) {
    discard(d);
    if (HELD) pin(held);
    wgmma_fence();
    UNROLL for (int k = 0; k < DIM / 16; k++) {
      if (k < HELD / 16) Wgmma<N>::template rs<Element, false>(d, held + 4 * k, b.k_major(k), k > 0);
      else Wgmma<N>::template ss<Element, false>(d, rest.k_major(k - HELD / 16), b.k_major(k), k > 0);
    }
    (more(), ...), wgmma_commit();
  }

  // ptxas before 13.3 can put a new operand of COLS columns in the registers of one of the same size that a loop never
  // writes. DONE is not set in a step, so this write changes nothing. The tests look for the fault in the machine code.
  template <int COLS> DEV void protect(int flags) {
    UNROLL for (int i = 0; i < COLS / 4; i++)
      if (HELD == COLS) held[i] ^= flags & Step::DONE;
  }
};

// A warpgroup's buffer for `KeptRows`. Once a tile's GEMMs are done, each warp stores its results through a quarter.
template <int COLS> struct OwnBuffer {
  Buffer<Element, 16, COLS> quarters[4];

  DEV u32 address() const { return shared_address(quarters); }
  DEV Buffer<Element, 16, COLS>& staging() {
    sync_warpgroup();
    return quarters[threadIdx.x / 32 % 4];
  }
};
