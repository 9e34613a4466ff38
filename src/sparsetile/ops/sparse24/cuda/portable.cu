// The 2:4 product on mma.sp, for sm80 and later. A block takes BANDS bands of the weight and TILE_TOKENS tokens, and
// all its threads feed a ring of STAGES stages with cp.async.
//
// Four warps cover a band's rows. A block's two groups of four take half of the tokens each, or with SPLITS == 2 all
// tokens and every other step.
//
// Shared memory is nearly as busy as the tensor cores, so neither may wait for the other: operands are read a little
// ahead of their products, across the end of a stage too, and the copies are issued between the products. Any other
// instruction also delays the products, so the unsplit tiles' loop is unrolled over the ring, with constant offsets.
#include "portable_feed.cuh"
#include "staged_store.cuh"

constexpr int WARP_TOKENS = TILE_TOKENS * SPLITS / 2, SUMS = WARP_TOKENS / 2;
constexpr int OCTETS = WARP_TOKENS / 8;        // of tokens: each is one instruction for each band
constexpr int LEAD = OCTETS < 3 ? OCTETS : 3;  // octets that are read ahead
// A step's copies start in bursts between the octets of its second half, clear of the reads that follow the barrier.
constexpr int BURST_OCTETS = 3, FIRST_BURST = OCTETS > 3 ? 3 : 0, BURSTS = (OCTETS - 1 - FIRST_BURST) / BURST_OCTETS + 1;
// The split tiles wait for memory in any case. With fp8 widened, their unrolled loop would outgrow the instruction cache.
constexpr int UNROLLED_STAGES = SPLITS == 1 ? STAGES : 1;

static_assert(THREADS == 256 && STAGES >= 3 && STAGES * STAGE_BYTES <= SHARED_BYTES);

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
  u32 values_at, positions_at, tokens_at[2];  // in the first stage

  DEV Multiplier(const Step& first_stage, int first_token) {
    const int lane = lane_index(), thread = threadIdx.x % 128;
    values_at = opaque(shared_address(first_stage.weight) + 16 * thread);
    positions_at = opaque(shared_address(first_stage.weight) + VALUE_BYTES + 4 * thread);
    UNROLL for (int i = 0; i < 2; i++) {  // for each half, or with X_DOWN for the even and the odd octets
      const u32 at = X_DOWN ? chunk_offset(lane, first_token / 8 + i) : chunk_offset(first_token + lane % 8, 4 * i + lane / 8);
      tokens_at[i] = opaque(shared_address(first_stage.x) + at);
    }
    UNROLL for (int band = 0; band < BANDS; band++) clear(sums[band]), read_band(0, 0, band);
    UNROLL for (int octet = 0; octet < LEAD; octet++) read_octet(0, 0, octet);
  }

  // What `Fragment` reads, one half at a time.
  DEV void read_band(int stage, int half, int band) {
    const u32 at = stage * STAGE_BYTES + band * FRAGMENT_BYTES;
    uint4& a = values[half][band];
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a.x), "=r"(a.y), "=r"(a.z), "=r"(a.w) : "r"(values_at + at + half * VALUE_BYTES / 2) : "memory");
    if (half && !EIGHT_BIT) positions[1][band] = positions[0][band];
    else asm volatile("ld.shared.u32 %0, [%1];" : "=r"(positions[half][band]) : "r"(positions_at + at + 512 * half) : "memory");
  }

  // Register r of the right operand is the r-th 16 bytes of the instruction's 64, for each of 8 tokens.
  DEV void read_octet(int stage, int half, int octet) {
    const u32 at = X_DOWN ? tokens_at[octet % 2] + octet / 2 * 32 + 32 * half * LINE_BYTES : tokens_at[half] + 8 * octet * LINE_BYTES;
    uint4& b = tokens[half][octet];
#if X_DOWN
#define LOAD_MATRICES "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16"
#else
#define LOAD_MATRICES "ldmatrix.sync.aligned.m8n8.x4.shared.b16"
#endif
    asm volatile(LOAD_MATRICES " {%0, %1, %2, %3}, [%4];"
                 : "=r"(b.x), "=r"(b.y), "=r"(b.z), "=r"(b.w) : "r"(at + stage * STAGE_BYTES) : "memory");
  }

  // Multiplies one half of a stage, and reads ahead into the half that follows.
  template <int HALF, typename Between> DEV void multiply(int stage, Between between) {
    const int next = stage + HALF < STAGES ? stage + HALF : 0;
    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
      if (octet + LEAD < OCTETS) read_octet(stage, HALF, octet + LEAD);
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

extern "C" __global__ __launch_bounds__(THREADS, 1) void sparsetile_sparse24_gemm(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char memory[];
  const int2 tile = tile_at<32 / BANDS>(blockIdx.x, ceil_div(p.rows, BANDS * BAND_ROWS), ceil_div(p.tokens, TILE_TOKENS));
  const int first_band = tile.x * BANDS, first_token = tile.y * TILE_TOKENS, group = uniform(threadIdx.x / 128);
  const int own_token = SPLITS == 1 ? group * WARP_TOKENS : 0;
  const Step& first_stage = ((const Step*)memory)[group % SPLITS];

  Feed feed(p, first_stage, first_band, first_token);
  NO_UNROLL for (int stage = 0; stage < STAGES - 1; stage++) feed.copy<1>(stage, 0), feed.end_step();
  await_stages<STAGES - 2>();
  Multiplier own(first_stage, own_token);

  NO_UNROLL for (int left = p.steps;; left -= STAGES * SPLITS) {
#pragma unroll UNROLLED_STAGES
    for (int stage = 0; stage < STAGES; stage++) {
      own.multiply<0>(stage, [](int) {});
      await_stages<STAGES - 3>();  // The next stage is there, and every warp has left the one before.
      own.multiply<1>(stage, [&](int octet) {
        const int since = octet - FIRST_BURST;
        if (since >= 0 && since % BURST_OCTETS == 0) feed.copy<BURSTS>(stage ? stage - 1 : STAGES - 1, since / BURST_OCTETS);
      });
      feed.end_step();
      if (left <= (stage + 1) * SPLITS) goto summed;  // A `break` would join the stages' paths, which costs moves.
    }
  }

summed:
  await_stages<0>();  // The ring is idle, and can pass on sums and results.
  if (SPLITS > 1) add_splits(own.sums, (Sum*)memory, group);
  if (group % SPLITS) return;
  UNROLL for (int band = 0; band < BANDS; band++)
    store_band(p, own.sums[band], first_band + band, first_token + own_token, memory + group * STAGING_BYTES);
}
