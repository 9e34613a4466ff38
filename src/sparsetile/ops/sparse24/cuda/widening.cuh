// fp8 as fp16, which holds every value exactly, for the portable kernel on GPUs that have no fp8 mma.sp.
//
// Of each run of 32 columns, a thread's register of the packed weight holds two neighbouring groups of four, and the
// 16-bit instruction wants the two that are 16 columns apart. A sum may be taken in any order, so the weight stays in
// its threads, and x is reordered instead: a widened run holds the even groups, and then the odd ones.
#pragma once
#include "element.cuh"

// Stores the octet-th eight values of a contiguous x, whose tokens are whole runs.
DEV void store_widened(uint2* x, i64 octet, uint2 eight) {
  uint2* even = x + 2 * octet - (octet & 3);
  even[0] = widen_to_f16(eight.x), even[4] = widen_to_f16(eight.y);
}

// From the positions of a run's eight groups in a thread's two rows, those of the even or the odd groups in both.
DEV u32 widened_positions(uint2 rows, int odd) {
  const u32 first = __byte_perm(rows.x, rows.y, 0x6420), second = __byte_perm(rows.x, rows.y, 0x7531);
  return (first >> 4 * odd & 0x0f0f0f0f) | (second << 4 * (1 - odd) & 0xf0f0f0f0);
}
