// The 2:4 product on mma.sp, for sm80 and later. A block takes BANDS bands of the weight and TILE_TOKENS tokens, and
// all its threads feed a ring of STAGES stages with cp.async.
//
// Four warps cover a band's rows. A block's two groups of four take half of the tokens each, or with SPLITS == 2 all
// tokens and every other step.
#include "epilogue.cuh"

constexpr int WARP_TOKENS = TILE_TOKENS * SPLITS / 2, SUMS = WARP_TOKENS / 2;

struct Step {
  char x[TILE_TOKENS * STEP_BYTES];  // The 16-byte chunk c of token t lies at chunk c ^ (t % 8).
  char weight[BANDS][FRAGMENT_BYTES];
};
using Stage = Step[SPLITS];
static_assert(THREADS == 256 && STAGES * sizeof(Stage) <= SHARED_BYTES);

#if INPUT == F16
#define FORM "k32.row.col.f32.f16.f16.f32"
#elif INPUT == B16
#define FORM "k32.row.col.f32.bf16.bf16.f32"
#elif INPUT == E4M3
#define FORM "k64.row.col.f32.e4m3.e4m3.f32"
#else
#define FORM "k64.row.col.s32.s8.s8.s32"
#endif

// d += a b, for 16 rows and 8 tokens.
template <int SELECTOR> DEV void mma_sparse(Sum* d, uint4 a, u32 positions, uint4 b) {
  asm("mma.sp::ordered_metadata.sync.aligned.m16n8" FORM
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"
      : SUM(d[0]), SUM(d[1]), SUM(d[2]), SUM(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(b.z), "r"(b.w), "r"(positions), "n"(SELECTOR));
}

// Register r of the right operand is the r-th 16 bytes of the instruction's 64, for each of 8 tokens.
DEV uint4 load_tokens(const char* x, int first_token, int instruction) {
  const int token = lane_index() % 8, chunk = 4 * instruction + lane_index() / 8;
  uint4 b;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(b.x), "=r"(b.y), "=r"(b.z), "=r"(b.w)
               : "r"(shared_address(x) + (first_token + token) * STEP_BYTES + ((chunk ^ token) << 4)) : "memory");
  return b;
}

// Copies 16 bytes, or without `present` writes zeros.
DEV void copy_chunk(const char* to, const char* from, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(shared_address(to)), "l"(from), "r"(present ? 16 : 0) : "memory");
}

DEV void load_step(const Params& p, Step& to, int step, int first_band, int first_token) {
  UNROLL for (int band = 0; band < BANDS; band++) {
    const char* fragment = first_fragment(p, first_band + band) + (i64)step * FRAGMENT_BYTES;
    UNROLL for (int first = 0; first < FRAGMENT_BYTES; first += 16 * THREADS) {
      const int at = first + 16 * threadIdx.x;
      if (first + 16 * THREADS <= FRAGMENT_BYTES || at < FRAGMENT_BYTES) copy_chunk(to.weight[band] + at, fragment + at);
    }
  }
  const int chunk = threadIdx.x % 8, column = 8 * step + chunk;
  const char* x = p.x + 16ll * min(column, p.x_chunks - 1);
  UNROLL for (int first = 0; first < TILE_TOKENS; first += THREADS / 8) {
    const int line = first + threadIdx.x / 8, token = min(first_token + line, p.tokens - 1);
    if (TILE_TOKENS >= THREADS / 8 || line < TILE_TOKENS)
      copy_chunk(to.x + line * STEP_BYTES + ((chunk ^ line % 8) << 4), x + token * p.x_stride, column < p.x_chunks);
  }
}

// Commits a group of copies even past the last stage, so that counting groups always finds the oldest stage.
DEV void load_stage(const Params& p, Stage& to, int stage, int first_band, int first_token) {
  if (stage * SPLITS < p.steps) {
    UNROLL for (int i = 0; i < SPLITS; i++) load_step(p, to[i], stage * SPLITS + i, first_band, first_token);
  }
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int I> DEV void multiply_half(Sum (&sums)[BANDS][SUMS], const Step& step, int first_token) {
  uint4 b[WARP_TOKENS / 8];
  UNROLL for (int n = 0; n < WARP_TOKENS / 8; n++) b[n] = load_tokens(step.x, first_token + 8 * n, I);
  UNROLL for (int band = 0; band < BANDS; band++) {
    const Fragment a(step.weight[band]);
    UNROLL for (int n = 0; n < WARP_TOKENS / 8; n++) {
      Sum part[4] = {};  // The tensor core's fp8 sums drop low bits, so PRECISE keeps them short.
      mma_sparse<I * SECOND_SELECTOR>(PRECISE ? part : sums[band] + 4 * n, a.values[I], a.positions[I], b[n]);
      UNROLL for (int i = 0; i < (PRECISE ? 4 : 0); i++) sums[band][4 * n + i] += part[i];
    }
  }
}

// Leaves the whole sums in the first group. The second passes its own through the idle ring.
DEV void add_splits(Sum (&sums)[BANDS][SUMS], Sum* ring, int group) {
  static_assert(SPLITS == 1 || 4 * 128 * BANDS * SUMS <= SHARED_BYTES);
  Sum* mine = ring + threadIdx.x % 128;
  __syncthreads();  // No warp reads the ring any more.
  UNROLL for (int i = 0; i < BANDS * SUMS; i++)
    if (group == 1) mine[128 * i] = sums[i / SUMS][i % SUMS];
  __syncthreads();
  UNROLL for (int i = 0; i < BANDS * SUMS; i++) sums[i / SUMS][i % SUMS] += mine[128 * i];
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void sparse_product(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char memory[];
  Stage* ring = (Stage*)memory;
  const int2 tile = tile_at<32 / BANDS>(blockIdx.x, ceil_div(p.rows, BANDS * BAND_ROWS), ceil_div(p.tokens, TILE_TOKENS));
  const int first_band = tile.x * BANDS, first_token = tile.y * TILE_TOKENS;
  const int group = threadIdx.x / 128, own_token = SPLITS == 1 ? group * WARP_TOKENS : 0;

  Sum sums[BANDS][SUMS];
  UNROLL for (int band = 0; band < BANDS; band++) clear(sums[band]);
  NO_UNROLL for (int stage = 0; stage < STAGES - 1; stage++) load_stage(p, ring[stage], stage, first_band, first_token);
  int slot = 0, spare = STAGES - 1;
  NO_UNROLL for (int stage = 0; stage * SPLITS < p.steps; stage++) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();  // This stage has arrived from every thread, and every warp has left the one before.
    const Step& step = ring[slot][group % SPLITS];
    multiply_half<0>(sums, step, own_token);
    load_stage(p, ring[spare], stage + STAGES - 1, first_band, first_token);
    multiply_half<1>(sums, step, own_token);
    spare = slot, slot = slot == STAGES - 1 ? 0 : slot + 1;
  }
  if (SPLITS > 1) add_splits(sums, (Sum*)memory, group);
  if (group % SPLITS == 0) {
    UNROLL for (int band = 0; band < BANDS; band++) Epilogue(p, first_band + band, first_token + own_token).store(sums[band]);
  }
}
