// The passes around the fused backward kernel. A block's share of the work is QUERY_STEP queries of one head.
#include "problem.cuh"
#include "tile.cuh"

// Calls `work` for each of the block's shares, given as a step.
template <typename Work> DEV void for_each_share(const Params& p, Work work) {
  if (other_backward_chosen(p, true)) return;
  __shared__ Suspects suspects;
  check_values(p, suspects);
  const Sequences side = query_sequences(p, suspects);
  const int slots = ceil_div(p.tokens_q, QUERY_STEP), shares = side.slots<QUERY_STEP>() * p.heads;
  for (u32 share = blockIdx.x; share < shares; share += gridDim.x) {
    const u32 slot = share / p.heads;
    Step step;
    step.head = share % p.heads;
    step.sequence = side.offsets ? side.find_segment<QUERY_STEP>(slot) - 1 : slot / slots;
    step.start = (side.offsets ? slot - side.first_slot<QUERY_STEP>(step.sequence + 1) : slot % slots) * QUERY_STEP;
    side.measure(step.sequence, step.queries, step.outer_q);
    if (step.start < step.queries) work(p, step);
  }
}

// Clears the accumulator of dQ, and computes delta = sum(dO O) - grad_lse.
DEV void clear(const Params& p, const Step& step) {
  constexpr int LANES = V_DIM / 8, ROWS = 256 / LANES, PASSES = QUERY_STEP / ROWS;  // a lane reads 16 bytes of a row
  const int first_query = step.start + threadIdx.x / LANES, column = threadIdx.x % LANES * 8;
  const i64 batch = p.cu_seqlens_q ? 0 : step.sequence, before = p.cu_seqlens_q ? step.outer_q - step.queries : 0;

  uint4 out[PASSES] = {}, grad_out[PASSES] = {};
  UNROLL for (int i = 0; i < PASSES; i++) {
    const i64 token = before + first_query + ROWS * i;
    if (first_query + ROWS * i >= step.queries || column >= p.value_dim) continue;
    const i64 out_row = ((batch * p.tokens_q + token) * p.heads + step.head) * p.value_dim;
    const i64 grad_row = batch * p.grad_batch_stride + token * p.grad_token_stride + step.head * p.grad_head_stride;
    out[i] = __ldg((const uint4*)(p.out + 2 * (out_row + column)));
    grad_out[i] = __ldg((const uint4*)(p.grad_out + 2 * (grad_row + column)));
  }
  float4* sums = (float4*)dq_sums_of(p, step, step.start);
  UNROLL for (int i = 0; i < 8; i++) sums[256 * i + threadIdx.x] = {};
  UNROLL for (int i = 0; i < PASSES; i++) {
    const uint4 a = out[i], b = grad_out[i];
    float dot = dot_pairs<Element>(a.z, b.z, dot_pairs<Element>(a.w, b.w, 0.f));
    dot = dot_pairs<Element>(a.x, b.x, dot_pairs<Element>(a.y, b.y, dot));
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) dot += __shfl_xor_sync(ALL_LANES, dot, distance);
    const int query = first_query + ROWS * i;
    const i64 row = step.first_row(p) + query;
    if (column == 0 && query < step.queries) p.delta[row] = dot - (p.grad_lse ? p.grad_lse[row] : 0.f);
  }
}

// Scales the accumulator and rounds it into dQ. Each thread reads what the same thread of the fused kernel added.
DEV void round_off(const Params& p, const Step& step) {
  __shared__ Buffer<Element, 16, 64> staging[8];
  const int warp = uniform(threadIdx.x / 32);
  const float4* sums = (const float4*)dq_sums_of(p, step, step.start) + 256 * warp + lane_index();
  Accumulator<64> dq;
  UNROLL for (int i = 0; i < 8; i++) {
    const float4 four = __ldcs(sums + 32 * i);
    dq[4 * i] = four.x, dq[4 * i + 1] = four.y, dq[4 * i + 2] = four.z, dq[4 * i + 3] = four.w;
  }
  // A row that a bad value affects has an lse of NaN, but no step may have added to it.
  const int first_query = step.start + 16 * warp % QUERY_STEP;
  float factors[2];
  UNROLL for (int half = 0; half < 2; half++) {
    const int query = min(first_query + lane_index() / 4 + 8 * half, step.queries - 1);
    factors[half] = isnan(__ldg(p.lse + step.first_row(p) + query)) ? NOT_A_NUMBER : p.scale;
  }
  Box box = step.query_box(p, first_query);
  box.column = 16 * warp / QUERY_STEP * 64;
  store_rows(p.dq_map, box, dq, {factors[0], factors[1]}, staging[warp]);
}

extern "C" __global__ __launch_bounds__(256) void sparsetile_attention_clear_dq(const __grid_constant__ Params p) {
  for_each_share(p, clear);
}

extern "C" __global__ __launch_bounds__(256) void sparsetile_attention_round_dq(const __grid_constant__ Params p) {
  for_each_share(p, round_off);
  wait_for_own_stores();  // Shared memory must outlive the stores that read it.
}
