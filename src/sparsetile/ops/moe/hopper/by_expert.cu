// MoE smooth-quant for any number of experts. A block serves one expert within one chunk of the slots (token, k).
//
// It keeps the expert's smooth row in registers, so an output byte costs L2 two bytes of x and not four of smooth.
// TMA keeps STAGES rows of x on their way. The blocks of a chunk are neighbours in the grid and run together,
// so that a token comes from DRAM once and from L2 for its other experts.
#include "rows.cuh"

constexpr int WARPS = THREADS / 32, IDS_IN_FLIGHT = 8, ROW_BYTES = HIDDEN * VALUE_BYTES;

// What a stage holds: the output row, and where x's row begins.
struct alignas(8) Staged { int row, offset; };

struct Shared {
  u64 full[STAGES];
  Staged staged[STAGES];
  u32 peaks[2][WARPS];  // Rows take turns, so that one barrier a row is enough.
  int valid, invalid;
  u16 slots[MAX_CHUNK];  // from the chunk's first: valid ones at the front, invalid ones at the back
};

extern __shared__ __align__(128) u8 stages[];  // and after them the staging row of `write_ragged`

DEV int first_slot(const Params& p) { return blockIdx.x / p.experts * p.chunk; }
DEV int own_expert(const Params& p) { return blockIdx.x % p.experts; }
DEV int output_row(const Params& p, u32 slot) { return slot % p.topk * p.tokens + slot / p.topk; }

// Lists this block's slots. Those with invalid ids are dealt out in turn, because padding can make them the majority.
DEV void find_slots(const Params& p, Shared& shared) {
  const int first = first_slot(p), expert = own_expert(p), count = min(p.chunk, p.tokens * p.topk - first);
  NO_UNROLL for (int start = threadIdx.x; start < count; start += IDS_IN_FLIGHT * THREADS) {
    u64 ids[IDS_IN_FLIGHT];
    UNROLL for (int j = 0; j < IDS_IN_FLIGHT; j++) ids[j] = id_of(p, first + min(start + j * THREADS, count - 1));
    UNROLL for (int j = 0; j < IDS_IN_FLIGHT; j++) {
      const u32 i = start + j * THREADS;
      if (i >= count) break;
      if (ids[j] == expert) shared.slots[atomicAdd(&shared.valid, 1)] = i;
      else if (ids[j] >= p.experts && i % p.experts == expert)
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
  const u32 stage = n % STAGES, slot = first_slot(p) + shared.slots[n], barrier = shared_address(shared.full + stage);
  const u8* from = p.x + slot / p.topk * p.x_stride;
  u8* to = stages + stage * STAGE_BYTES;
  const int offset = ALIGNED ? 0 : (u64)from % 16;
  const int bytes = ALIGNED ? ROW_BYTES : whole_units(p, from - offset, offset + ROW_BYTES, to);
  shared.staged[stage] = {output_row(p, slot), offset};
  barrier_expect(barrier, bytes);  // The arrival publishes what this thread wrote.
  if (bytes) bulk_load(shared_address(to), from - offset, bytes, barrier);
}

DEV u32 block_peak(u32 own, u32* peaks) {
  const u32 peak = __reduce_max_sync(ALL_LANES, own);
  if (lane_index() == 0) peaks[threadIdx.x / 32] = peak;
  __syncthreads();  // Every warp has read its part of the stage, and has written its peak.
  return __reduce_max_sync(ALL_LANES, peaks[min(lane_index(), WARPS - 1)]);
}

DEV void write_row(const Params& p, int row, const Row& y, Peak peak) {
  u8* to = p.q + row * p.q_stride;
  if (peak.gives_zeros()) write_zeros(to);
  else if constexpr (ALIGNED) write_aligned(to, y, peak.inverse());
  else write_ragged(to, y, peak.inverse(), stages + STAGES * STAGE_BYTES);
  if (threadIdx.x == THREADS - 1) p.scales[row] = peak.scale();
}

DEV void quantize_valid(const Params& p, Shared& shared, u32 count) {
  if (threadIdx.x < min(count, (u32)STAGES)) fetch(p, shared, threadIdx.x);
  const Row smooth = read_smooth(p.smooth + (i64)own_expert(p) * HIDDEN);
  NO_UNROLL for (u32 n = 0; n < count; n++) {
    const u32 stage = n % STAGES;
    barrier_wait(shared_address(shared.full + stage), n / STAGES % 2);
    const Staged staged = shared.staged[stage];
    const Row y = smoothed(stages + stage * STAGE_BYTES + (ALIGNED ? 0 : staged.offset), smooth);
    const Peak peak{block_peak(peak_of(y.at), shared.peaks[n % 2])};
    if (threadIdx.x == 0 && n + STAGES < count) fetch(p, shared, n + STAGES);
    __syncwarp();
    write_row(p, staged.row, y, peak);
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

extern "C" __global__ void __launch_bounds__(THREADS) sparsetile_smoothquant(const __grid_constant__ Params p) {
  __shared__ Shared shared;
  if (threadIdx.x == 0) {
    shared.valid = shared.invalid = 0;
    for (int stage = 0; stage < STAGES; stage++) barrier_init(shared_address(shared.full + stage), 1);
    fence_async_proxy();
  }
  __syncthreads();  // The counters and barriers are ready.
  find_slots(p, shared);
  __syncthreads();  // The lists are complete.
  if (shared.valid) quantize_valid(p, shared, shared.valid);
  clear_invalid(p, shared);
}
