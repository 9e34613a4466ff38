// MoE smooth-quant for many aligned 16-bit tokens, and a `smooth` that takes much of L2.
//
// A cluster keeps a tile of tokens in shared memory, each block one slice of the columns. So x is read once, and L2 has
// only `smooth` to keep. One warp of each block fetches the next tile and sorts its slots by expert. The other warps take
// equal runs of that list, and hold an expert's slice in registers for as long as their slots have that expert.
#include "slices.cuh"
#include "sorted.cuh"

constexpr int CONSUMERS = WARPS - 1, STAGES = 2, SLICE_BYTES = SLICE * VALUE_BYTES;

static_assert(ALIGNED && INPUT != FP32 && !SORTED && MAX_SLOTS <= 32 * CONSUMERS);

struct alignas(8) Slot {
  u32 row;  // of q
  union {
    u32 source;  // EXPERT x the expert + the token within the tile
    u32 peak;    // once the row is written
  };
  static constexpr u32 EXPERT = 1 << 16;
};

// A tile's slots, with each expert's together, and then those with invalid ids.
struct List {
  Slot slots[MAX_SLOTS];
  int valid;
};

struct Shared {
  Mailbox::Boxes boxes[WARPS];
  PipelineBarriers<STAGES> barriers;
  List lists[STAGES];
  u16 starts[MAX_EXPERTS + 1];  // Invalid ids count as one more expert.
};

extern __shared__ __align__(128) u8 stages[];

// The clusters take tiles in turn.
struct Tile {
  int first, tokens;

  DEV explicit Tile(const Params& p) { move(p, blockIdx.x / BLOCKS * p.chunk); }
  DEV void advance(const Params& p) { move(p, first + min(gridDim.x / BLOCKS * p.chunk, p.tokens - first)); }
  DEV int slots() const { return tokens * TOPK; }

 private:
  DEV void move(const Params& p, int token) { first = token, tokens = min(p.chunk, p.tokens - token); }
};

DEV u32 address_of(const Params& p, u32 stage) { return shared_address(stages) + stage * p.chunk * SLICE_BYTES; }

// A counting sort by one warp. It is stable, so all blocks of the cluster make the same list.
struct Sorter {
  static constexpr int STEPS = MAX_SLOTS / 32;
  u32 experts[STEPS], earlier[STEPS];  // for each of a lane's slots: its expert, and how many slots before it have that one

  DEV void count(const Params& p, const Tile& tile, u16* counts) {
    UNROLL for (int i = 0; i < STEPS; i++) {
      const int slot = 32 * i + lane_index();
      const u64 id = id_of(p, tile.first * TOPK + min(slot, tile.slots() - 1));
      experts[i] = slot < tile.slots() && id < p.experts ? id : p.experts;  // Slots past the tile's end come last.
    }
    NO_UNROLL for (int expert = lane_index(); expert <= p.experts; expert += 32) counts[expert] = 0;
    __syncwarp();
    UNROLL for (int i = 0; i < STEPS; i++) {
      const u32 alike = __match_any_sync(ALL_LANES, experts[i]);
      earlier[i] = counts[experts[i]] + __popc(alike & ((1u << lane_index()) - 1));
      __syncwarp();
      if (alike >> lane_index() == 1) counts[experts[i]] = earlier[i] + 1;
      __syncwarp();
    }
  }

  DEV static void turn_into_starts(const Params& p, u16* counts) {
    const int each = p.experts / 32 + 1, first = each * lane_index(), end = min(first + each, p.experts + 1);
    int own = 0;
    NO_UNROLL for (int expert = first; expert < end; expert++) own += counts[expert];
    int start = running_sum(own);
    NO_UNROLL for (int expert = end - 1; expert >= first; expert--) counts[expert] = start -= counts[expert];
    __syncwarp();
  }

  // The clusters' lists start at different experts, so that L2 sees each row of `smooth` often.
  DEV void write(const Params& p, const Tile& tile, const u16* starts, List& list) const {
    const u32 valid = starts[p.experts], shift = blockIdx.x / BLOCKS % 16 * valid / (16 * CONSUMERS);
    UNROLL for (int i = 0; i < STEPS; i++) {
      const u32 slot = 32 * i + lane_index(), at = starts[experts[i]] + earlier[i];
      list.slots[at < shift ? at + valid - shift : at < valid ? at - shift : at] = {
          slot % TOPK * p.tokens + tile.first + slot / TOPK, experts[i] * Slot::EXPERT + slot / TOPK};
    }
    if (lane_index() == 0) list.valid = valid;
  }
};

DEV void fetch(const Params& p, const Tile& tile, u32 to, u32 barrier) {
  const u32 bytes = own_columns() * VALUE_BYTES;
  barrier_expect(barrier, tile.tokens * bytes);
  NO_UNROLL for (int token = 0; token < tile.tokens; token++)
    bulk_load(to + token * SLICE_BYTES, slice_of(p, tile.first + token), bytes, barrier, CacheHint::EVICT_FIRST);
}

DEV void produce(const Params& p, Shared& shared) {
  Pipeline<STAGES> pipeline(shared.barriers);
  NO_UNROLL for (Tile tile(p); tile.tokens > 0; tile.advance(p)) {
    Sorter sorter;
    sorter.count(p, tile, shared.starts);
    sorter.turn_into_starts(p, shared.starts);
    const u32 stage = pipeline.acquire();
    if (elect_one()) fetch(p, tile, address_of(p, stage), pipeline.full(stage));
    __syncwarp();
    sorter.write(p, tile, shared.starts, shared.lists[stage]);
    pipeline.commit(stage);
  }
}

DEV void read_smooth(Slice& smooth, const float* own) {
  UNROLL for (int run = 0; run < RUNS; run++) {
    const float4 four = exists(run) ? __ldg((const float4*)own + 32 * run) : float4{};
    smooth[run][0] = four.x, smooth[run][1] = four.y, smooth[run][2] = four.z, smooth[run][3] = four.w;
  }
}

DEV void smooth_token(Slice& y, u32 own, const Slice& smooth) {
  UNROLL for (int run = 0; run < RUNS; run++) {
    const uint2 pairs = exists(run) ? load_shared<uint2>(own + 128 * VALUE_BYTES * run) : uint2{};
    UNROLL for (int i = 0; i < 4; i++) y[run][i] = multiply(from_16_bits(i < 2 ? pairs.x : pairs.y, i % 2), smooth[run][i]);
  }
}

// Takes 1 to 32 slots of the tile at `address`.
DEV void quantize_run(const Params& p, Slot* slots, int count, u32 address, Mailbox& mailbox) {
  const float* own_smooth = opaque(p.smooth + own_rank() * SLICE + column_of(0));
  const u32 own_x = opaque(address + column_of(0) * VALUE_BYTES);
  u8* output = own_output(p);
  u32 source = slots[0].source;
  Slice smooth;
  read_smooth(smooth, own_smooth + source / Slot::EXPERT * HIDDEN);
  NO_UNROLL for (int n = 0; n < count; n++) {
    const u32 next = n + 1 < count ? slots[n + 1].source : source;
    Slice y;
    smooth_token(y, own_x + source % Slot::EXPERT * SLICE_BYTES, smooth);
    if (__any_sync(ALL_LANES, (next ^ source) >= Slot::EXPERT)) {
      read_smooth(smooth, own_smooth + next / Slot::EXPERT * HIDDEN);
      scheduling_fence(next);  // Without a real branch, the loads start late and cost every row their instructions.
    }
    source = next;
    const Peak peak = mailbox.share(peak_of(y));
    slots[n].peak = peak.bits;
    write_row(output + slots[n].row * p.q_stride, y, peak);
    __syncwarp();
  }
  if (own_rank() == 0 && lane_index() < count) p.scales[slots[lane_index()].row] = Peak{slots[lane_index()].peak}.scale();
}

DEV void clear_invalid(const Params& p, const Tile& tile, const List& list, int warp) {
  NO_UNROLL for (int at = list.valid + warp; at < tile.slots(); at += CONSUMERS) {
    const u32 row = list.slots[at].row;
    write_zeros(own_output(p) + row * p.q_stride);
    if (own_rank() == 0 && lane_index() == 0) p.scales[row] = 0;
  }
}

DEV void consume(const Params& p, Shared& shared, Mailbox& mailbox, int warp) {
  Pipeline<STAGES> pipeline(shared.barriers);
  NO_UNROLL for (Tile tile(p); tile.tokens > 0; tile.advance(p)) {
    const u32 stage = pipeline.wait();
    List& list = shared.lists[stage];
    const u32 valid = uniform(list.valid), first = warp * valid / CONSUMERS, count = (warp + 1) * valid / CONSUMERS - first;
    if (count) quantize_run(p, list.slots + first, count, address_of(p, stage), mailbox);
    clear_invalid(p, tile, list, warp);
    pipeline.release(stage);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) CLUSTERED void sparsetile_smoothquant(const __grid_constant__ Params p) {
  __shared__ Shared shared;
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) shared.barriers.init(2, CONSUMERS);  // A stage is full when its tokens and its list are there.
  Mailbox mailbox(shared.boxes[warp]);
  __syncthreads();  // The pipeline's barriers are ready.
  cluster_meet();
  if (warp == CONSUMERS) return produce(p, shared);
  consume(p, shared, mailbox, warp);
}
