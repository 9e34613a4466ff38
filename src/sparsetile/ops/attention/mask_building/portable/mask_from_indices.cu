// Turns each row's list of key blocks into a mask's bytes. One warp takes one row.
#include "mask_rows.cuh"

struct Params {
  const void* indices;  // (rows, width)
  const void* counts;   // (rows,), or null
  u8* keep;             // (rows, cols)
  u8 *bad_indices, *bad_counts;
  int wide_indices, wide_counts, rows, width, cols;
};

extern "C" __global__ void __launch_bounds__(THREADS) sparsetile_mask_from_indices(const __grid_constant__ Params p) {
  const i64 row = warp_row();
  if (row >= p.rows) return;
  u8* keep = p.keep + row * p.cols;
  const i64 count = p.counts ? integer(p.counts, p.wide_counts, row) : p.width;
  const int listed = count < 0 ? 0 : count > p.width ? p.width : (int)count;
  const bool bad_count = listed != count;
  fill_row(keep, p.cols, 0);

  bool bad_index = false;
  for (int at = threadIdx.x % 32; at < listed; at += 32) {
    const i64 index = integer(p.indices, p.wide_indices, row * p.width + at);
    if (index >= 0 && index < p.cols) {
      keep[index] = 1;
    } else {
      bad_index |= index != -1;
    }
  }
  if (bad_count) *p.bad_counts = 1;
  if (bad_index) *p.bad_indices = 1;
  if (__any_sync(ALL_LANES, bad_count || bad_index)) fill_row(keep, p.cols, BAD_ROW);
}
