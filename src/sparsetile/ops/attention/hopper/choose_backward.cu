// Chooses between the two kinds of backward pass by how many keys a query sees under the block mask.
//
// The host cannot know that without waiting, so it launches both kinds and the one not chosen returns at once. The
// estimate comes from a fixed sample of the mask. It affects speed alone.
#include "masks.cuh"

constexpr int SAMPLERS = 1024, ROUNDS = 8;

// The index below `count` at which an evenly spread sequence with this step, a fraction of 2^32, stands.
DEV u32 spread(u32 sample, u32 step, u32 count) { return __umulhi(sample * step, count); }

extern "C" __global__ __launch_bounds__(SAMPLERS) void sparsetile_attention_choose_backward(const __grid_constant__ Params p) {
  const int queries = p.max_seqlen_q;
  const i64 keys = p.max_seqlen_k;
  bool seen[ROUNDS];
  UNROLL for (int round = 0; round < ROUNDS; round++) {
    const u32 sample = round * SAMPLERS + threadIdx.x;
    Step step;
    step.sequence = spread(sample, 0xBB67AE85, p.batch), step.head = spread(sample, 0xA54FF53A, p.heads);
    step.kv_head = (u32)step.head / (p.heads / p.kv_heads);
    const u32 query = spread(sample, 0x9E3779B9, queries), key = spread(sample, 0x6A09E667, keys);
    const MaskRows rows(p, step.sequence);
    const int row = query / p.block_q;
    u32 kept = !p.keep;
    if (p.keep && row < rows.count) kept = p.keep[step.plane(p.keep_strides) + (i64)(rows.first + row) * p.keep_columns + key / p.block_k];
    if (p.ranges && kept != WHOLE && Area{query, query, key, key}.in_ranges(p, step) == Area::HIDDEN) kept = 0;
    seen[round] = kept && key / p.block_k * (i64)p.block_k < (row + 1ll) * p.block_q + keys - queries + p.right;
  }
  int count = 0;
  UNROLL for (int round = 0; round < ROUNDS; round++) count += __syncthreads_count(seen[round]);
  if (threadIdx.x == 0) *p.fuse = count * keys >= (i64)p.fusing_keys * SAMPLERS * ROUNDS;
}
