// The 2:4 GEMM on mma.sp, for sm80 and later. A block takes BANDS bands of the weight and TILE_TOKENS tokens, and
// all its threads fill a pipeline of STAGES stages with cp.async.
//
// Four warps cover a band's rows. A block's two groups of four take half of the tokens each, or with SPLITS == 2 all
// tokens and every other step.
//
// Shared memory is nearly as busy as the tensor cores, so neither may wait for the other: operands are read a little
// ahead of their MMAs, across the end of a stage too, and the copies are issued between the MMAs. Any other
// instruction also delays the MMAs, so the unsplit tiles' loop is unrolled over the pipeline, with constant offsets.
//
// With WIDENED, the weight is fp8 and x has been widened to fp16. A step is then half a fragment, which is widened in
// registers for the 16-bit instruction.
#include "epilogue.cuh"
#include "widening.cuh"

// A band's part of a step: its values, and then their positions.
constexpr int STEPS_A_FRAGMENT = WIDENED ? 2 : 1;
constexpr int PART_BYTES = FRAGMENT_BYTES / STEPS_A_FRAGMENT, PART_VALUE_BYTES = VALUE_BYTES / STEPS_A_FRAGMENT;

// A line of x is one token, or with X_MN_MAJOR one column of all tokens, padded to an odd multiple of 32 bytes.
constexpr int LINES = X_MN_MAJOR ? 64 : TILE_TOKENS, LINE_BYTES = X_MN_MAJOR ? 2 * TILE_TOKENS | 32 : STEP_BYTES;

// Where a 16-byte chunk of x lies. Eight lines have it in different banks. The two chunks of a 32-byte sector stay
// together, or cp.async would fetch the sector twice.
DEV u32 chunk_offset(int line, int chunk) { return line * LINE_BYTES + 16 * (chunk ^ (X_MN_MAJOR ? line / 4 % 2 : line % 8)); }

struct Step {
  char x[LINES * LINE_BYTES];
  char weight[BANDS][PART_BYTES];
};
constexpr u32 STAGE_BYTES = SPLITS * sizeof(Step);

// One thread's part of the copies. It keeps the address of each of its chunks, so that a step needs next to no arithmetic.
class Producer {
 public:
  DEV Producer(const Params& p, const Step& first_stage, int first_band, int first_token) : p(p) {
    const int step = threadIdx.x / LOADERS;
    const char* fragment = first_fragment(p, first_band + band()) + in_band();
    weight = opaque(fragment + step * (WIDENED ? PART_VALUE_BYTES : FRAGMENT_BYTES));
    if (WIDENED) positions = opaque(fragment + VALUE_BYTES + step * (PART_BYTES - PART_VALUE_BYTES));
    weight_to = opaque(shared_address(first_stage.weight[band()]) + in_band());
    steps_left = STEPS_A_FRAGMENT * p.steps - step;
    UNROLL for (int i = 0; i < X_COPIES; i++) {
      const int line = x_index(i) / LINE_CHUNKS, chunk = x_index(i) % LINE_CHUNKS, column = 64 * step + line;
      const int token = first_token + (X_MN_MAJOR ? 8 * chunk : line);
      // A token past the last one gets zeros, or the last one's values. Its results are never stored.
      x[i] = opaque(X_MN_MAJOR ? p.x + column * p.x_stride + 2ll * token
                           : p.x + min(token, p.tokens - 1) * p.x_stride + step * STEP_BYTES + 16 * chunk);
      if (X_MN_MAJOR || i == 0) {
        x_to[i] = opaque(shared_address(first_stage.x) + chunk_offset(line, chunk));
        x_left[i] = opaque(token >= p.tokens ? 0 : X_MN_MAJOR ? p.columns - column : p.x_chunks - 8 * step - chunk);
      } else {  // The same chunk of a later token.
        x_to[i] = x_to[0] + 16 * LOADERS * i, x_left[i] = x_left[0];
      }
    }
  }

  // Starts the part-th of PARTS parts of the step's copies. Past the last step they write zeros.
  template <int PARTS> DEV void copy(int stage, int part) const {
    UNROLL for (int i = part; i < WEIGHT_COPIES + X_COPIES; i += PARTS) {
      if (i < WEIGHT_COPIES) copy_weight(stage * STAGE_BYTES, 16 * BAND_LOADERS * i);
      else copy_x(stage * STAGE_BYTES, i - WEIGHT_COPIES);
    }
  }

  DEV void end_step() {
    asm volatile("cp.async.commit_group;" ::: "memory");
    if (WIDENED && SPLITS == 1) {  // To the fragment's second half, or from there to the next fragment.
      const bool second = steps_left & 1;
      weight += second ? FRAGMENT_BYTES - PART_VALUE_BYTES : PART_VALUE_BYTES;
      positions += second ? PART_BYTES + PART_VALUE_BYTES : PART_BYTES - PART_VALUE_BYTES;
    } else {
      weight += SPLITS * PART_BYTES;
      if (WIDENED) positions += SPLITS * PART_BYTES;
    }
    steps_left -= SPLITS;
    UNROLL for (int i = 0; i < X_COPIES; i++)
      x_left[i] -= SPLITS * (X_MN_MAJOR ? 64 : 8), x[i] += SPLITS * (X_MN_MAJOR ? 64 * p.x_stride : STEP_BYTES);
  }

 private:
  static constexpr int LOADERS = THREADS / SPLITS, BAND_LOADERS = LOADERS / BANDS;
  static constexpr int LINE_CHUNKS = X_MN_MAJOR ? TILE_TOKENS / 8 : 8, X_CHUNKS = LINES * LINE_CHUNKS;
  static constexpr int WEIGHT_COPIES = (PART_BYTES / 16 - 1) / BAND_LOADERS + 1, X_COPIES = (X_CHUNKS - 1) / LOADERS + 1;
  static_assert(!WIDENED || PART_VALUE_BYTES % (16 * BAND_LOADERS) == 0, "a copy takes either values or positions");

  const Params& p;
  const char *weight, *positions, *x[X_COPIES];  // Only half a fragment has its positions apart.
  u32 weight_to, x_to[X_COPIES];
  int steps_left, x_left[X_COPIES];  // The second counts chunks, or with X_MN_MAJOR columns.

  DEV static int band() { return threadIdx.x % LOADERS / BAND_LOADERS; }
  DEV static int in_band() { return 16 * (threadIdx.x % BAND_LOADERS); }
  // Neighbouring threads copy a whole line of x, which keeps their writes out of each other's banks.
  DEV static u32 x_index(int copy) { return LOADERS * copy + threadIdx.x % LOADERS; }

  // Does nothing unless `wanted`. Without `present` it reads nothing, and writes zeros.
  DEV static void copy_chunk(u32 to, const char* from, bool wanted, bool present) {
    asm volatile("{.reg .pred wanted, absent; setp.ne.u32 wanted, %2, 0; setp.eq.u32 absent, %3, 0;"
                 " @wanted cp.async.cg.shared.global [%0], [%1], 16, absent;}"
                 ::"r"(to), "l"(from), "r"((u32)wanted), "r"((u32)present) : "memory");
  }

  DEV void copy_weight(u32 stage, int first) const {
    const char* from = WIDENED && first >= PART_VALUE_BYTES ? positions + (first - PART_VALUE_BYTES) : weight + first;
    copy_chunk(weight_to + stage + first, from, first + in_band() < PART_BYTES, steps_left > 0);
  }

  DEV void copy_x(u32 stage, int i) const { copy_chunk(x_to[i] + stage, x[i], x_index(i) < X_CHUNKS, x_left[i] > 0); }
};

// The tensor core's fp8 accumulator drops low bits, so each instruction's result is folded into fp32 at once.
constexpr bool FOLDS = INPUT == E4M3 && !WIDENED;
constexpr int WARP_TOKENS = TILE_TOKENS * SPLITS / 2, ACC_SIZE = WARP_TOKENS / 2;
constexpr int OCTETS = WARP_TOKENS / 8;        // of tokens: each is one instruction for each band
constexpr int LEAD = OCTETS < 3 ? OCTETS : 3;  // octets that are read ahead
// A step's copies start in bursts between the octets of its second half, clear of the reads that follow the barrier.
constexpr int BURST_OCTETS = 3, FIRST_BURST = OCTETS > 3 ? 3 : 0, BURSTS = (OCTETS - 1 - FIRST_BURST) / BURST_OCTETS + 1;
// The split tiles wait for memory in any case.
constexpr int UNROLLED_STAGES = SPLITS == 1 ? STAGES : 1;

static_assert(THREADS == 256 && STAGES >= 3 && STAGES * STAGE_BYTES <= SHARED_BYTES);

#if INPUT == F16 || WIDENED
#define FORM "k32.row.col.f32.f16.f16.f32"
#elif INPUT == B16
#define FORM "k32.row.col.f32.bf16.bf16.f32"
#elif INPUT == E4M3
#define FORM "k64.row.col.f32.e4m3.e4m3.f32"
#else
#define FORM "k64.row.col.s32.s8.s8.s32"
#endif

// d += a b, for 16 rows and 8 tokens.
template <int SELECTOR> DEV void mma_sparse(Acc* d, uint4 a, u32 positions, uint4 b) {
  asm("mma.sp::ordered_metadata.sync.aligned.m16n8" FORM
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"
      : ACC(d[0]), ACC(d[1]), ACC(d[2]), ACC(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(b.z), "r"(b.w), "r"(positions), "n"(SELECTOR));
}

// A warp's accumulator, and its operands for the two halves of a step.
struct Consumer {
  Acc acc[BANDS][ACC_SIZE];
  uint4 values[2][BANDS], tokens[2][OCTETS];
  u32 positions[2][BANDS];
  uint2 narrow[BANDS];  // With WIDENED, the values of the step's second half.
  u32 values_at, positions_at, tokens_at[2];  // in the first stage

  DEV Consumer(const Step& first_stage, int first_token) {
    const int lane = lane_index(), thread = threadIdx.x % 128;
    values_at = opaque(shared_address(first_stage.weight) + 16 * thread);
    positions_at = opaque(shared_address(first_stage.weight) + PART_VALUE_BYTES + 4 * (WIDENED ? thread & ~1 : thread));
    UNROLL for (int i = 0; i < 2; i++) {  // for each half, or with X_MN_MAJOR for the even and the odd octets
      const u32 at = X_MN_MAJOR ? chunk_offset(lane, first_token / 8 + i) : chunk_offset(first_token + lane % 8, 4 * i + lane / 8);
      tokens_at[i] = opaque(shared_address(first_stage.x) + at);
    }
    UNROLL for (int band = 0; band < BANDS; band++) clear(acc[band]), read_band(0, 0, band);
    UNROLL for (int octet = 0; octet < LEAD; octet++) read_octet(0, 0, octet);
  }

  // What `Fragment` reads, one half at a time.
  DEV void read_band(int stage, int half, int band) {
    const u32 at = stage * STAGE_BYTES + band * PART_BYTES;
    if constexpr (WIDENED) return widen_band(at, half, band);
    values[half][band] = read_values(at + half * VALUE_BYTES / 2);
    if (half && !EIGHT_BIT) positions[1][band] = positions[0][band];
    else positions[half][band] = load_shared(positions_at + at + 512 * half);
  }

  DEV uint4 read_values(u32 at) const { return load_shared_chunk(values_at + at); }

  // The operands of one 8-bit instruction become those of two 16-bit ones.
  DEV void widen_band(u32 at, int half, int band) {
    uint2 rows = narrow[band];
    if (half) {
      positions[1][band] = positions[0][band];
    } else {
      const uint4 both = read_values(at);
      rows = {both.x, both.y}, narrow[band] = {both.z, both.w};
      uint2 found;
      asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(found.x), "=r"(found.y) : "r"(positions_at + at) : "memory");
      positions[0][band] = widened_positions(found, threadIdx.x % 2);
    }
    const uint2 upper = widen_to_f16(rows.x), lower = widen_to_f16(rows.y);
    values[half][band] = {upper.x, lower.x, upper.y, lower.y};
  }

  // Register r of the right operand is the r-th 16 bytes of the instruction's 64, for each of 8 tokens.
  DEV void read_octet(int stage, int half, int octet) {
    const u32 at = X_MN_MAJOR ? tokens_at[octet % 2] + octet / 2 * 32 + 32 * half * LINE_BYTES : tokens_at[half] + 8 * octet * LINE_BYTES;
    uint4& b = tokens[half][octet];
#if X_MN_MAJOR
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
        Acc part[4] = {}, *total = acc[band] + 4 * octet;
        mma_sparse<WIDENED ? HALF : HALF * SECOND_SELECTOR>(FOLDS ? part : total, values[HALF][band], positions[HALF][band], tokens[HALF][octet]);
        UNROLL for (int i = 0; i < (FOLDS ? 4 : 0); i++) total[i] += part[i];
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

// Leaves the whole accumulator in the first group. The second passes its own through the idle pipeline.
DEV void add_splits(Acc (&acc)[BANDS][ACC_SIZE], Acc* stages, int group) {
  static_assert(SPLITS == 1 || 4 * 128 * BANDS * ACC_SIZE <= SHARED_BYTES);
  Acc* mine = stages + threadIdx.x % 128;
  UNROLL for (int i = 0; i < BANDS * ACC_SIZE; i++)
    if (group == 1) mine[128 * i] = acc[i / ACC_SIZE][i % ACC_SIZE];
  __syncthreads();
  UNROLL for (int i = 0; i < BANDS * ACC_SIZE; i++) acc[i / ACC_SIZE][i % ACC_SIZE] += mine[128 * i];
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void sparsetile_sparse24_gemm(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char memory[];
  const int2 tile = tile_at<32 / BANDS>(blockIdx.x, ceil_div(p.rows, BANDS * BAND_ROWS), ceil_div(p.tokens, TILE_TOKENS));
  const int first_band = tile.x * BANDS, first_token = tile.y * TILE_TOKENS, group = uniform(threadIdx.x / 128);
  const int own_token = SPLITS == 1 ? group * WARP_TOKENS : 0;
  const Step& first_stage = ((const Step*)memory)[group % SPLITS];

  Producer producer(p, first_stage, first_band, first_token);
  NO_UNROLL for (int stage = 0; stage < STAGES - 1; stage++) producer.copy<1>(stage, 0), producer.end_step();
  await_stages<STAGES - 2>();
  Consumer own(first_stage, own_token);

  NO_UNROLL for (int left = STEPS_A_FRAGMENT * p.steps;; left -= STAGES * SPLITS) {
#pragma unroll UNROLLED_STAGES
    for (int stage = 0; stage < STAGES; stage++) {
      own.multiply<0>(stage, [](int) {});
      await_stages<STAGES - 3>();  // The next stage is there, and every warp has left the one before.
      own.multiply<1>(stage, [&](int octet) {
        const int since = octet - FIRST_BURST;
        if (since >= 0 && since % BURST_OCTETS == 0) producer.copy<BURSTS>(stage ? stage - 1 : STAGES - 1, since / BURST_OCTETS);
      });
      producer.end_step();
      if (left <= (stage + 1) * SPLITS) goto summed;  // A `break` would join the stages' paths, which costs moves.
    }
  }

summed:
  await_stages<0>();  // The pipeline is idle, and can pass on sums and results.
  if (SPLITS > 1) add_splits(own.acc, (Acc*)memory, group);
  if (group % SPLITS) return;
  UNROLL for (int band = 0; band < BANDS; band++)
    store_band(p, own.acc[band], first_band + band, first_token + own_token, memory + group * STAGING_BYTES);
}
