// Adds up the parts of the rows whose steps were dealt into several pieces.
//
// A warp takes a slice of one row, four columns in each lane. While there are warps enough, slices are narrow, and groups
// of lanes share out the parts.
#include "cache_workspace.cuh"

constexpr int WARPS = 8;
constexpr int READS = 8;  // in flight for each lane

DEV Sum of_lane(const Sum& own, int distance) {
  const auto of = [&](float value) { return __shfl_xor_sync(ALL_LANES, value, distance); };
  return {{of(own.weight.total), of(own.weight.exponent)}, {of(own.values.x), of(own.values.y), of(own.values.z), of(own.values.w)}};
}

extern "C" __global__ __launch_bounds__(32 * WARPS, 2) void sparsetile_attention_cache_merge(const __grid_constant__ Params p) {
  const Workspace workspace{p};
  const int merges = workspace.overview().merges, warps = gridDim.x * WARPS;
  const u32 lanes = merges <= warps / (V_DIM / 32) ? 8 : min(V_DIM / 4, 32), groups = 32 / lanes, slices = V_DIM / 4 / lanes;
  for (int job = blockIdx.x * WARPS + threadIdx.x / 32; job < merges * slices; job += warps) {
    const Merge merge = workspace.merges()[job / slices];
    const int column = 4 * (job % slices * lanes + lane_index() % lanes);
    Sum sum;
    for (int first = lane_index() / lanes; first < merge.pieces; first += groups * READS) {
      Sum parts[READS];
      UNROLL for (int i = 0; i < READS; i++) {
        const i64 part = merge.first_part + first + groups * i;
        if (first + groups * i < merge.pieces) parts[i] = {workspace.weights()[part], *(const float4*)(workspace.parts() + part * V_DIM + column)};
      }
      UNROLL for (const Sum& part : parts) sum.add(part);
    }
    for (int distance = lanes; distance < 32; distance *= 2) sum.add(of_lane(sum, distance));
    if (lane_index() < lanes) sum.store(p, merge.result, merge.lse, column, merge.sink, merge.v_scale);
  }
}
