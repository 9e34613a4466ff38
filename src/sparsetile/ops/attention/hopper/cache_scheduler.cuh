// The tile scheduler of a call with a KV cache. It draws the items that cache_plan.cu numbered, and looks up their pages.
#pragma once
#include "cache_workspace.cuh"
#include "step_walker.cuh"

// A step's keys are loaded in boxes of `box_keys`, none of which crosses the end of a page.
constexpr int MOST_BOXES = KEY_STEP / 16, NO_BOX = -1;

// For each box, where its first key and its first value lie. A box that no row of the tile sees has NO_BOX, and reads as zeros.
struct alignas(16) Boxes {
  int k[MOST_BOXES], v[MOST_BOXES];
};

// The rules of a piece. The pieces of a tile take turns at its steps, which divides them evenly under most masks.
struct Piece : EveryStep {
  Boxes* boxes;  // one for each step in the queue
  int stride, skipped;
  bool muted;

  // A read of the page table from memory takes as long as a step, so the lanes bring the entries of theirs into L1.
  DEV static void foresee(const Params& p, const Step& step, int position) {
    if (p.page_size) prefetch_page(p, step.sequence, position), prefetch_page(p, step.sequence, min(position + KEY_STEP, step.keys) - 1);
  }

  // Each lane looks up one box. `Step::outer_k` is the start of the keys in a contiguous cache.
  template <class Acquire> DEV int prepare(const Params& p, const Step& step, u32 count, Acquire acquire) const {
    const int offset = lane_index() * p.box_keys, first = step.position + offset;
    const int first_seen = step.start + step.keys - step.queries - step.left;
    const int last_seen = min(step.start + p.tile_tokens, step.queries) - 1 + step.keys - step.queries + p.right;
    const bool seen = !muted && offset < KEY_STEP && first <= min(last_seen, step.keys - 1) &&
                      (first + p.box_keys > first_seen || first < step.sink_tokens);
    const u32 entry = entry_of(p, first);
    const i64 page = seen ? read_page(p, step.sequence, entry) : 0;
    acquire();
    const bool exists = (u64)page < p.page_count;
    const int slot = step.outer_k + first - entry * p.page_size;
    const auto place = [&](int page_stride, int token_stride, int head_stride) {
      return seen && exists ? (int)page * page_stride + slot * token_stride + step.kv_head * head_stride : NO_BOX;
    };
    Boxes& own = boxes[count % StepQueue::SIZE];
    if (lane_index() < MOST_BOXES && !muted) {
      own.k[lane_index()] = place(p.k_page_stride, p.k_token_stride, p.k_head_stride);
      own.v[lane_index()] = place(p.v_page_stride, p.v_token_stride, p.v_head_stride);
    }
    const u32 lost = __reduce_or_sync(ALL_LANES, seen && !exists ? ((1u << p.box_keys / 16) - 1) << offset / 16 : 0);
    return lost << Step::LOST_SHIFT | (step.rows(p) <= 64 ? Step::SHORT : 0);
  }
};

// A kernel's code has usually left L2 since its last launch, and fetching it delays the first results by microseconds. So
// while cache_plan.cu runs, a second, muted scheduler walks a made-up tile, and the other warps work on one of zeros.
class CacheScheduler {
 public:
  template <class Shared> DEV CacheScheduler(const Params& params, Shared* team, int) : p(params), walker(params, team->queue) {
    walker.rules.boxes = team->boxes, walker.rules.muted = uniform(threadIdx.x / 32) != 1;
  }

  DEV void run() {
    Overview& overview = Workspace{p}.overview();
    const bool muted = walker.rules.muted;
    int queue = SHORT, item = 0;
    if (!muted) {
      if (!FP8) send_rehearsal();  // With widening, it would last until after the first real load.
      wait_for_earlier_kernel();
      if (128 * lane_index() < 40 * (p.batch + 2)) prefetch_to_l1((const char*)&overview + 128 * lane_index());
      if (blockIdx.x >= overview.short_blocks) queue = LONG;
      item = blockIdx.x - (queue == SHORT ? 0 : overview.short_blocks);
    }
    for (bool switched = false;;) {
      if (muted || item < overview.items[queue]) schedule(queue, item);
      else if (switched || !overview.items[queue ^= 1]) break;
      else switched = true;
      if (muted) return;
      item = uniform(lane_index() ? 0 : atomicAdd(overview.drawn + queue, 1));
    }
    walker.signal(Step::DONE);
  }

 private:
  static constexpr int KEYS_IN_L2 = 1 << 15;

  const Params& p;
  StepWalker<false, KEY_STEP, Piece> walker;

  DEV void send_rehearsal() {
    walker.step = {}, walker.step.sequence = -1;
    if (lane_index() < 4 * MOST_BOXES) ((int*)walker.rules.boxes)[lane_index()] = NO_BOX;
    constexpr int FLAGS = Step::SHORT | Step::REHEARSAL;
    walker.signal(FLAGS | Step::FIRST), walker.signal(FLAGS | Step::LAST);
  }

  // A muted scheduler must read none of the workspace, or L1 would keep what was there before the plan.
  DEV void schedule(int queue, u32 item) {
    const bool muted = walker.rules.muted;
    const int* first_items = Workspace{p}.first_items(queue);
    const int segment = find_last(muted ? 2 : p.batch + 2, [&](int index) { return muted || first_items[index] <= item; });
    Request request = {1, 1, min(p.max_seqlen_k, 2 * KEY_STEP), 0, 1};
    if (!muted) request = Workspace{p}.requests()[segment], item -= first_items[segment];

    // Tiles that run together should share their keys in L2, and the longest should start first.
    const u32 tiles = ceil_div(request.queries, p.tile_tokens), packs = (u32)p.heads / p.pack;
    const u32 piece = item / (tiles * packs), within = item % (tiles * packs);
    const bool by_head = (i64)request.keys * p.kv_heads > KEYS_IN_L2;
    const u32 faster = by_head ? tiles : packs, high = within / faster, low = within % faster;

    Step& step = walker.step;
    step.sequence = segment - 1, step.queries = request.queries, step.keys = request.keys;
    step.outer_q = request.outer_q, step.outer_k = request.start;
    step.start = (tiles - 1 - (by_head ? low : high)) * p.tile_tokens;
    step.pieces = request.pieces, step.first_part = request.first_part + piece, step.first_merge = piece ? -1 : request.first_merge;
    const int head = (by_head ? high : low) * p.pack;
    step.kv_head = (u32)head / ((u32)p.heads / p.kv_heads);
    walker.rules.stride = request.pieces, walker.rules.skipped = piece;
    walker.walk_tile(head, 1, request.bad);
  }
};
