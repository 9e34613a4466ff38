// Chooses between the two kinds of backward pass by how many keys a query sees under the block mask.
//
// The host cannot know that without waiting, so it launches both kinds and the one not chosen returns at once. The
// estimate comes from a fixed sample of the mask. It affects speed alone.
#include "problem.cuh"

constexpr int SAMPLERS = 1024, ROUNDS = 8;

// The index below `count` at which an evenly spread sequence with this step, a fraction of 2^32, stands.
DEV u32 spread(u32 sample, u32 step, u32 count) { return __umulhi(sample * step, count); }

extern "C" __global__ __launch_bounds__(SAMPLERS) void sparsetile_attention_choose_backward(const __grid_constant__ Params p) {
  const i64 queries = (i64)p.keep_rows * p.block_q, keys = (i64)p.keep_columns * p.block_k;
  bool seen[ROUNDS];
  UNROLL for (int round = 0; round < ROUNDS; round++) {
    const u32 sample = round * SAMPLERS + threadIdx.x;
    const i64 row = spread(sample, 0x9E3779B9, p.keep_rows), column = spread(sample, 0x6A09E667, p.keep_columns);
    const i64 plane = spread(sample, 0xBB67AE85, p.batch) * p.keep_batch_stride
                      + spread(sample, 0xA54FF53A, p.heads) * p.keep_head_stride;
    const bool visible = column * p.block_k < (row + 1) * p.block_q + keys - queries + p.right;
    seen[round] = p.keep[plane + row * p.keep_columns + column] && visible;
  }
  int count = 0;
  UNROLL for (int round = 0; round < ROUNDS; round++) count += __syncthreads_count(seen[round]);
  if (threadIdx.x == 0) *p.fuse = count * keys >= (i64)p.fusing_keys * SAMPLERS * ROUNDS;
}
