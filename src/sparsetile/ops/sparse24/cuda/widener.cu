// Widens an fp8 x as widening.cuh describes. A thread takes eight values.
#include "widening.cuh"

struct Params {
  const char* x;
  uint2* widened;
  i64 x_stride;        // in bytes
  int tokens, octets;  // of values in a token
};

extern "C" __global__ __launch_bounds__(THREADS) void sparsetile_widen_rows(const __grid_constant__ Params p) {
  const u64 octet = (u64)blockIdx.x * THREADS + threadIdx.x, token = octet / p.octets;
  if (token < p.tokens) store_widened(p.widened, octet, __ldg((const uint2*)(p.x + token * p.x_stride) + octet % p.octets));
}
