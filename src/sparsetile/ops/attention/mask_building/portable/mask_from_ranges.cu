// Stores each query's range of keys, and the bounds of each group of 64 queries. One warp takes one group.
#include "mask_rows.cuh"

struct Params {
  const void *starts, *ends;  // (lines, queries)
  int2* ranges;               // (lines, groups, 64)
  int4* bounds;               // (lines, groups)
  int wide_starts, wide_ends, lines, groups, queries, keys;
};

extern "C" __global__ void __launch_bounds__(THREADS) sparsetile_mask_from_ranges(const __grid_constant__ Params p) {
  const i64 group = warp_row();
  if (group >= (i64)p.lines * p.groups) return;
  const auto within_keys = [&](i64 key) { return (int)min(max(key, 0ll), (i64)p.keys); };
  int4 bounds = {p.keys, 0, 0, p.keys};
  for (int member = threadIdx.x % 32; member < 64; member += 32) {
    const int query = group % p.groups * 64 + member;
    const i64 at = group / p.groups * p.queries + query;
    int2 range = {0, 0};
    if (query < p.queries) {
      range = {within_keys(integer(p.starts, p.wide_starts, at)), within_keys(integer(p.ends, p.wide_ends, at))};
      if (range.x < range.y) bounds.x = min(bounds.x, range.x), bounds.y = max(bounds.y, range.y);
      else range = {0, 0};
      bounds.z = max(bounds.z, range.x), bounds.w = min(bounds.w, range.y);
    }
    p.ranges[64 * group + member] = range;
  }
  for (int apart = 16; apart; apart /= 2) {
    const auto other = [&](int value) { return __shfl_xor_sync(ALL_LANES, value, apart); };
    bounds = {min(bounds.x, other(bounds.x)), max(bounds.y, other(bounds.y)), max(bounds.z, other(bounds.z)), min(bounds.w, other(bounds.w))};
  }
  if (threadIdx.x % 32 == 0) p.bounds[group] = bounds;
}
