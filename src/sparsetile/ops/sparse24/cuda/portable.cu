// The 2:4 product on mma.sp, for sm80 and later. A block takes BANDS bands of the weight and TILE_TOKENS tokens, and
// all its threads feed a ring of STAGES stages with cp.async.
//
// Four warps cover a band's rows. A block's two groups of four take half of the tokens each, or with SPLITS == 2 all
// tokens and every other step.
//
// Shared memory is nearly as busy as the tensor cores, so neither may wait for the other: operands are read a little
// ahead of their products, across the end of a stage too, and the copies are issued between the products.
#include "portable_feed.cuh"
#include "staged_store.cuh"

constexpr int WARP_TOKENS = TILE_TOKENS * SPLITS / 2, SUMS = WARP_TOKENS / 2;
constexpr int OCTETS = WARP_TOKENS / 8;        // of tokens: each is one instruction for each band
constexpr int LEAD = OCTETS < 3 ? OCTETS : 3;  // octets that are read ahead
constexpr int BURST_OCTETS = 3;                // from one burst of copies to the next

using Stage = Step[SPLITS];
static_assert(THREADS == 256 && STAGES >= 3 && STAGES * sizeof(Stage) <= SHARED_BYTES);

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

// A warp's sums, and its operands for the two halves of a step.
struct Multiplier {
  Sum sums[BANDS][SUMS];
  uint4 values[2][BANDS], tokens[2][OCTETS];
  u32 positions[2][BANDS];
  int first_token;

  DEV void read_band(const Step& step, int half, int band) {
    const Fragment fragment(step.weight[band]);
    values[half][band] = fragment.values[half];
    positions[half][band] = half && !EIGHT_BIT ? positions[0][band] : fragment.positions[half];
  }

  // Register r of the right operand is the r-th 16 bytes of the instruction's 64, for each of 8 tokens.
  DEV void read_octet(const Step& step, int half, int octet) {
    const int lane = lane_index(), token = first_token + 8 * octet;
    const u32 at = X_DOWN ? (32 * half + lane) * COLUMN_BYTES + 2 * token
                          : (token + lane % 8) * STEP_BYTES + ((4 * half + lane / 8 ^ lane % 8) << 4);
    uint4& b = tokens[half][octet];
#if X_DOWN
#define LOAD_MATRICES "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16"
#else
#define LOAD_MATRICES "ldmatrix.sync.aligned.m8n8.x4.shared.b16"
#endif
    asm volatile(LOAD_MATRICES " {%0, %1, %2, %3}, [%4];"
                 : "=r"(b.x), "=r"(b.y), "=r"(b.z), "=r"(b.w) : "r"(shared_address(step.x) + at) : "memory");
  }

  DEV void begin(const Step& step) {
    UNROLL for (int band = 0; band < BANDS; band++) clear(sums[band]), read_band(step, 0, band);
    UNROLL for (int octet = 0; octet < LEAD; octet++) read_octet(step, 0, octet);
  }

  // Multiplies one half of `step`, and reads ahead into the half that follows, which lies in `next`.
  template <int HALF, typename Between> DEV void multiply(const Step& step, const Step& next, Between between) {
    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
      if (octet + LEAD < OCTETS) read_octet(step, HALF, octet + LEAD);
      else read_octet(next, 1 - HALF, octet + LEAD - OCTETS);
      UNROLL for (int band = octet; band < BANDS; band += OCTETS) read_band(next, 1 - HALF, band);
      UNROLL for (int band = 0; band < BANDS; band++) {
        Sum part[4] = {}, *total = sums[band] + 4 * octet;  // The tensor core's fp8 sums drop low bits.
        mma_sparse<HALF * SECOND_SELECTOR>(PRECISE ? part : total, values[HALF][band], positions[HALF][band], tokens[HALF][octet]);
        UNROLL for (int i = 0; i < (PRECISE ? 4 : 0); i++) total[i] += part[i];
      }
      between(octet);
    }
  }
};

// Waits until all but this thread's newest PENDING stages have arrived, and then for the other threads' parts of them.
template <int PENDING> DEV void await_stages() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
  __syncthreads();
}

// Leaves the whole sums in the first group. The second passes its own through the idle ring.
DEV void add_splits(Sum (&sums)[BANDS][SUMS], Sum* ring, int group) {
  static_assert(SPLITS == 1 || 4 * 128 * BANDS * SUMS <= SHARED_BYTES);
  Sum* mine = ring + threadIdx.x % 128;
  UNROLL for (int i = 0; i < BANDS * SUMS; i++)
    if (group == 1) mine[128 * i] = sums[i / SUMS][i % SUMS];
  __syncthreads();
  UNROLL for (int i = 0; i < BANDS * SUMS; i++) sums[i / SUMS][i % SUMS] += mine[128 * i];
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void sparse_product(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char memory[];
  const int2 tile = tile_at<32 / BANDS>(blockIdx.x, ceil_div(p.rows, BANDS * BAND_ROWS), ceil_div(p.tokens, TILE_TOKENS));
  const int first_band = tile.x * BANDS, first_token = tile.y * TILE_TOKENS, group = uniform(threadIdx.x / 128);
  const auto slot = [&](int index) -> Step& { return ((Stage*)memory)[index][group % SPLITS]; };

  Feed feed(p, first_band, first_token);
  NO_UNROLL for (int stage = 0; stage < STAGES - 1; stage++) feed.copy<1>(slot(stage), 0), feed.end_step();
  await_stages<STAGES - 2>();
  Multiplier own;
  own.first_token = SPLITS == 1 ? group * WARP_TOKENS : 0;
  own.begin(slot(0));

  int before = STAGES - 1, now = 0;
  NO_UNROLL for (int step = 0; step < p.steps; step += SPLITS) {
    const int next = now == STAGES - 1 ? 0 : now + 1;
    own.multiply<0>(slot(now), slot(now), [](int) {});
    await_stages<STAGES - 3>();  // The next stage is there, and every warp has left the one before.
    own.multiply<1>(slot(now), slot(next), [&](int octet) {
      if (octet % BURST_OCTETS == 0) feed.copy<(OCTETS - 1) / BURST_OCTETS + 1>(slot(before), octet / BURST_OCTETS);
    });
    feed.end_step();
    before = now, now = next;
  }

  await_stages<0>();  // The ring is idle, and can pass on sums and results.
  if (SPLITS > 1) add_splits(own.sums, (Sum*)memory, group);
  if (group % SPLITS) return;
  UNROLL for (int band = 0; band < BANDS; band++)
    store_band(p, own.sums[band], first_band + band, first_token + own.first_token, memory + group * STAGING_BYTES);
}
