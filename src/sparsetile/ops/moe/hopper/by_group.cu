// Smooth-quant of rows that are already sorted by expert. A block takes ROWS neighbours, which share a row of `smooth`.
//
// The blocks run backwards. They start on what the GEMM before them left in L2, and end on what the next one reads first.
#include "rows.cuh"
#include "sorted.cuh"

static_assert(GROUP % ROWS == 0);

extern "C" __global__ void __launch_bounds__(THREADS) sparsetile_smoothquant(const __grid_constant__ Params p) {
  __shared__ u32 peaks[ROWS][WARPS];
  allow_next_kernel();  // The sort has ended, since the GEMM before this kernel waited before it let this one start.
  const int first = (gridDim.x - 1 - blockIdx.x) * ROWS;
  const Group group = ((const Group*)p.ids)[first / GROUP];
  const int count = group.rows - first % GROUP;
  if (count <= 0) return wait_for_earlier_kernel();
  const Row smooth = read_smooth(p.smooth + (i64)group.expert * HIDDEN);
  wait_for_earlier_kernel();
  Row y[ROWS];
  UNROLL for (int i = 0; i < ROWS; i++) y[i] = smoothed(p.x + (first + min(i, count - 1)) * p.x_stride, smooth);
  Peak own_peak{0};
  UNROLL for (int i = 0; i < ROWS && i < count; i++) {
    const Peak peak{block_peak(peak_of(y[i].at), peaks[i])};
    if (threadIdx.x == i) own_peak = peak;
    write_row(p.q + (first + i) * p.q_stride, y[i], peak, nullptr);
  }
  if (threadIdx.x < min(count, ROWS)) p.scales[first + threadIdx.x] = own_peak.scale();
}
