// MoE smooth-quant for any number of experts. A block serves one expert within one chunk of the slots (token, k).
//
// It keeps the expert's smooth row in registers, so an output byte costs L2 two bytes of x and not four of smooth.
// TMA keeps STAGES rows of x on their way. The blocks of a chunk are neighbours in the grid and run together,
// so that a token comes from DRAM once and from L2 for its other experts.
#include "rows.cuh"

constexpr int IDS_IN_FLIGHT = 8, ROW_BYTES = HIDDEN * VALUE_BYTES, SMOOTH_BYTES = 4 * HIDDEN;
constexpr int MOST_PINNED_BYTES = 12 << 20, RELEASING_CHUNKS = 5;

struct Shared {
  u64 full[STAGES];
  int offsets[STAGES];  // where in each stage a ragged row begins
  u32 peaks[2][WARPS];  // Rows take turns, so that one barrier a row is enough.
  Peak row_peaks[32];
  int first, valid, invalid;
  u16 slots[MAX_CHUNK];  // from the chunk's first: valid ones at the front, invalid ones at the back
};

extern __shared__ __align__(128) u8 stages[];  // and after them the staging row of `write_ragged`

DEV int first_slot(const Params& p) { return blockIdx.x / p.experts * p.chunk; }
DEV int own_expert(const Params& p) { return blockIdx.x % p.experts; }
DEV int output_row(const Params& p, u32 slot) { return slot % TOPK * p.tokens + slot / TOPK; }

// Lists this block's slots. Those with invalid ids are dealt out in turn, because padding can make them the majority.
DEV void find_slots(const Params& p, Shared& shared) {
  const int first = first_slot(p), expert = own_expert(p), count = min(p.chunk, p.tokens * TOPK - first);
  NO_UNROLL for (int start = threadIdx.x; start < count; start += IDS_IN_FLIGHT * THREADS) {
    u64 ids[IDS_IN_FLIGHT];
    UNROLL for (int j = 0; j < IDS_IN_FLIGHT; j++) ids[j] = id_of(p, first + min(start + j * THREADS, count - 1));
    UNROLL for (int j = 0; j < IDS_IN_FLIGHT; j++) {
      const u32 i = start + j * THREADS;
      if (i >= count) break;
      if (ids[j] == expert) shared.slots[atomicAdd(&shared.valid, 1)] = i;
      else if (!SORTED && ids[j] >= p.experts && i % p.experts == expert)
        shared.slots[MAX_CHUNK - 1 - atomicAdd(&shared.invalid, 1)] = i;
    }
  }
}

// How many bytes of a ragged row TMA takes, from the 16-byte boundary `first`. It moves whole units, so
// this thread copies a last one that would pass the end of x.
DEV int whole_units(const Params& p, const u8* first, int length, u8* stage) {
  const int bytes = (length + 15) & ~15;
  if (first + bytes <= p.x + (p.tokens - 1) * p.x_stride + ROW_BYTES) return bytes;
  NO_UNROLL for (int i = bytes - 16; i < length; i++) stage[i] = first[i];
  fence_async_proxy();  // The engine writes the stage's next row after these.
  return bytes - 16;
}

// One thread starts the copy of the list's nth token.
DEV void fetch(const Params& p, Shared& shared, u32 n) {
  const u32 stage = n % STAGES, slot = shared.first + shared.slots[n], barrier = shared_address(shared.full + stage);
  const u8* from = p.x + slot / TOPK * p.x_stride;
  u8* to = stages + stage * STAGE_BYTES;
  const int offset = ALIGNED ? 0 : (u64)from % 16;
  const int bytes = ALIGNED ? ROW_BYTES : whole_units(p, from - offset, offset + ROW_BYTES, to);
  if (!ALIGNED) shared.offsets[stage] = offset;
  barrier_expect(barrier, bytes);  // The arrival publishes what this thread wrote.
  if (bytes) bulk_load(shared_address(to), from - offset, bytes, barrier);
}

// Every chunk reads all of `smooth`, and the stream of x would push it out of L2. So a long call pins it there, if it fits, and
// the last chunks release it. That takes several, since each half of L2 has its own copy. The layer leaves all of L2 to its GEMMs.
constexpr bool MAY_PIN = ALIGNED && !SORTED;

DEV CacheHint hint_for_smooth(const Params& p) {
  const u32 releasing = RELEASING_CHUNKS * p.experts;
  if (p.experts > MOST_PINNED_BYTES / SMOOTH_BYTES || gridDim.x <= 2 * releasing) return CacheHint::EVICT_NORMAL;
  return gridDim.x - blockIdx.x > releasing ? CacheHint::EVICT_LAST : CacheHint::DEMOTE;
}

DEV const float* own_smooth(const Params& p) { return p.smooth + (i64)own_expert(p) * HIDDEN; }

DEV Row read_own_smooth(const Params& p) {
  if constexpr (!MAY_PIN) return read_smooth(own_smooth(p));
  Row smooth = {};
  UNROLL for (int run = 0; run < RUNS; run++)
    UNROLL for (int i = 0; i + 4 <= RUN; i += 4)
      if (exists(run)) load_four(smooth.at[run] + i, own_smooth(p) + column_of(run) + i, hint_for_smooth(p));
  return smooth;
}

// A block without slots reads its row only to release it.
DEV void release_own_smooth(const Params& p, Shared& shared) {
  static_assert(SMOOTH_BYTES <= STAGES * STAGE_BYTES);
  if (threadIdx.x > 0 || hint_for_smooth(p) != CacheHint::DEMOTE) return;
  const u32 barrier = shared_address(shared.full);
  barrier_expect(barrier, SMOOTH_BYTES);
  bulk_load(shared_address(stages), own_smooth(p), SMOOTH_BYTES, barrier, CacheHint::DEMOTE);
  barrier_wait(barrier, 0);
}

DEV void quantize_valid(const Params& p, Shared& shared, u32 count) {
  if (threadIdx.x < min(count, (u32)STAGES)) fetch(p, shared, threadIdx.x);
  const Row smooth = read_own_smooth(p);
  const bool fetches = uniform(threadIdx.x / 32) == 0;
  if (SORTED) wait_for_earlier_kernel(), allow_next_kernel();
  NO_UNROLL for (u32 first = 0; first < count; first += 32) {  // A lane finds the row of one slot, and writes its scale.
    const u32 end = min(first + 32, count), slot = first_slot(p) + shared.slots[min(first + lane_index(), end - 1)];
    const int row = SORTED ? p.places[slot] : output_row(p, slot);
    NO_UNROLL for (u32 n = first; n < end; n++) {
      const u32 stage = n % STAGES;
      barrier_wait(shared_address(shared.full + stage), n / STAGES % 2);
      const Row y = smoothed(stages + stage * STAGE_BYTES + (ALIGNED ? 0 : shared.offsets[stage]), smooth);
      const Peak peak{block_peak(peak_of(y.at), shared.peaks[n % 2])};
      if (fetches && elect_one()) {
        shared.row_peaks[n % 32] = peak;
        if (n + STAGES < count) fetch(p, shared, n + STAGES);
      }
      __syncwarp();
      write_row(p.q + __shfl_sync(ALL_LANES, row, n) * p.q_stride, y, peak, stages + STAGES * STAGE_BYTES);
      __syncwarp();
    }
    if (fetches && first + lane_index() < end) p.scales[row] = shared.row_peaks[lane_index()].scale();
    __syncwarp();
  }
}

DEV void clear_invalid(const Params& p, const Shared& shared) {
  NO_UNROLL for (int n = 0; n < shared.invalid; n++) {
    const int row = output_row(p, first_slot(p) + shared.slots[MAX_CHUNK - 1 - n]);
    write_zeros(p.q + row * p.q_stride);
    if (threadIdx.x == 0) p.scales[row] = 0;
  }
}

// Shared memory limits the blocks of fp32 rows on an SM. Without being told, ptxas spills to fit one more.
extern "C" __global__ void __launch_bounds__(THREADS, INPUT == FP32) sparsetile_smoothquant(const __grid_constant__ Params p) {
  __shared__ Shared shared;
  if (threadIdx.x == 0) {
    shared.first = first_slot(p), shared.valid = shared.invalid = 0;
    for (int stage = 0; stage < STAGES; stage++) barrier_init(shared_address(shared.full + stage), 1);
    fence_async_proxy();
  }
  __syncthreads();  // The counters and barriers are ready.
  find_slots(p, shared);
  __syncthreads();  // The lists are complete.
  if (!SORTED) clear_invalid(p, shared);
  if (shared.valid) quantize_valid(p, shared, uniform(shared.valid));
  else if (SORTED) wait_for_earlier_kernel();
  else if (MAY_PIN) release_own_smooth(p, shared);
}
