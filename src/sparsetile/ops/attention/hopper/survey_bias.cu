// Says of each 64 x 64 group of a bias whether it hides some pairs or all, and packs a bool bias into bits. Attention then
// skips the hidden groups, and reads nothing for those that hide nothing. One warp takes one group.
#include "masks.cuh"

DEV bool is_visible(const Params& p, i64 at) {
  if (BIAS == 4) return __ldg((const float*)p.bias + at) != -INF;
  if (BIAS == 2) return __ldg((const u16*)p.bias + at) != (BF16 ? 0xff80 : 0xfc00);
  return __ldg((const u8*)p.bias + at);
}

extern "C" __global__ __launch_bounds__(128) void sparsetile_attention_survey_bias(const __grid_constant__ Params p) {
  const i64 group = (i64)blockIdx.x * 4 + threadIdx.x / 32;
  if (group >= p.survey_groups) return;
  // Along a side that the bias broadcasts over, one group stands for all.
  const int queries = p.bias_query_stride ? p.max_seqlen_q : GROUP, keys = p.bias_key_stride ? p.max_seqlen_k : GROUP;
  const u32 rows = ceil_div(queries, GROUP), columns = ceil_div(keys, GROUP), planes = p.bias_strides.y ? p.heads : 1;
  const i64 line = group / columns, plane = line / rows;
  const int first_query = line % rows * GROUP, first_key = group % columns * GROUP;
  const i64 origin = plane / planes * p.bias_strides.x + plane % planes * p.bias_strides.y;

  // Repeating the last query and the last key changes no state.
  i64 offsets[2];
  UNROLL for (int half = 0; half < 2; half++) offsets[half] = (i64)min(first_key + 32 * half + lane_index(), keys - 1) * p.bias_key_stride;
  constexpr int ROWS_AT_ONCE = 8;
  u32 state = 0;
  NO_UNROLL for (int first = 0; first < GROUP; first += ROWS_AT_ONCE) {
    bool visible[2 * ROWS_AT_ONCE];
    UNROLL for (int i = 0; i < 2 * ROWS_AT_ONCE; i++)
      visible[i] = is_visible(p, origin + (i64)min(first_query + first + i / 2, queries - 1) * p.bias_query_stride + offsets[i % 2]);
    u32 own = 0;
    UNROLL for (int i = 0; i < 2 * ROWS_AT_ONCE; i++) {
      const u32 word = __ballot_sync(ALL_LANES, visible[i]);
      state |= (word ? SOME_VISIBLE : 0) | (~word ? SOME_HIDDEN : 0);
      if (lane_index() == i) own = word;
    }
    if (!BIAS && lane_index() < 2 * ROWS_AT_ONCE) p.bias_bits[(group * GROUP + first) * 2 + lane_index()] = own;
  }
  if (lane_index() == 0) p.bias_states[group] = state;
}
