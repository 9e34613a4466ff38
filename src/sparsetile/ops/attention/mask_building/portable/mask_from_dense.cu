// Turns numbers that should be 0 or 1 into a mask's bytes. One warp takes one row, and compares bits.
#include "mask_rows.cuh"

struct Params {
  const void* numbers;  // (rows, cols)
  u8* keep;             // (rows, cols)
  u8* bad_numbers;
  u64 one, negative_zero;
  int number_bytes, rows, cols;
};

// Returns whether this lane met another value.
template <class Bits>
__device__ bool convert(const Params& p, i64 first) {
  const Bits* __restrict__ numbers = static_cast<const Bits*>(p.numbers) + first;
  u8* __restrict__ keep = p.keep + first;
  constexpr int IN_FLIGHT = 8;
  bool bad = false;
  for (int start = threadIdx.x % 32; start < p.cols; start += 32 * IN_FLIGHT) {
    Bits bits[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) bits[i] = start + 32 * i < p.cols ? numbers[start + 32 * i] : 0;
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const bool kept = bits[i] == (Bits)p.one;
      bad |= !kept && bits[i] != 0 && bits[i] != (Bits)p.negative_zero;
      if (start + 32 * i < p.cols) keep[start + 32 * i] = kept;
    }
  }
  return bad;
}

extern "C" __global__ void __launch_bounds__(THREADS) sparsetile_mask_from_dense(const __grid_constant__ Params p) {
  if (warp_row() >= p.rows) return;
  const i64 first = warp_row() * p.cols;
  const bool bad = p.number_bytes == 1   ? convert<u8>(p, first)
                   : p.number_bytes == 2 ? convert<unsigned short>(p, first)
                   : p.number_bytes == 4 ? convert<unsigned>(p, first)
                                         : convert<u64>(p, first);
  if (bad) *p.bad_numbers = 1;
  if (__any_sync(ALL_LANES, bad)) fill_row(p.keep + first, p.cols, BAD_ROW);
}
