// Turns a pattern for each head (dense, streaming or block-sparse) into a block mask and into token windows.
// ../torch.py defines both in PyTorch.
#include "mask_rows.cuh"

constexpr int BLOCK = 128;
constexpr int UNBOUNDED = -1;
constexpr int SINKS_ONLY = -2147483647 - 1;
constexpr int MAX_BOUND = 1 << 30;

struct Params {
  const void* types;      // (heads,)
  const void* streaming;  // (heads, 2): sink and local sizes; or null
  const void *cu_seqlens_q, *cu_seqlens_k;
  const u8* base;  // (batch, planes, rows, cols), each plane contiguous; or null
  u8* keep;        // (batch, heads, rows, cols), or null
  int* lefts;      // (heads,), or null where `keep` holds the streaming heads
  int* sinks;
  u8 *bad_plane, *bad_streaming;
  i64 base_batch_stride, base_plane_stride;
  int wide_types, wide_streaming, wide_cu_seqlens_q, wide_cu_seqlens_k;
  int heads, planes, rows, cols, causal;
  int shares;  // thread blocks for each plane
};

// Row r holds `kept` in the columns [0, sink) and [end - local, end), where end = first_end + r * slope.
struct Band {
  int sink, local, first_end, slope;
  u8 kept;

  __device__ u8 at(int row, int col) const {
    const int end = first_end + row * slope;
    return col < sink || (col < end && end - col <= local) ? kept : 0;
  }
};

template <int WIDTH>
struct alignas(WIDTH) Run {
  u8 entries[WIDTH];
};

__device__ int clamp(i64 value, int low) { return value < low ? low : value > MAX_BOUND ? MAX_BOUND : (int)value; }

// Attention itself finds bad lengths, and ignores those sequences' masks.
__device__ int length(const void* cu_seqlens, int wide, int b) {
  return clamp(clamp(integer(cu_seqlens, wide, b + 1), 0) - clamp(integer(cu_seqlens, wide, b), 0), 0);
}

__device__ Band streaming_band(const Params& p, int b, int sink, int local) {
  const int queries = length(p.cu_seqlens_q, p.wide_cu_seqlens_q, b);
  const int keys = length(p.cu_seqlens_k, p.wide_cu_seqlens_k, b);
  if (!p.causal) return {sink, local, (keys + BLOCK - 1) / BLOCK, 0, 1};
  return {sink, local, (max(keys - queries, 0) + BLOCK - 1) / BLOCK + 1 - max(queries - keys, 0) / BLOCK, 1, 1};
}

// How many heads before `h` are marked 1. The whole thread block must call this.
__device__ int ones_before(const Params& p, int h) {
  int count = 0;
  for (int first = 0; first < h; first += THREADS) {
    const int other = first + threadIdx.x;
    count += __syncthreads_count(other < h && integer(p.types, p.wide_types, other) == 1);
  }
  return count;
}

// Fills this thread block's share of a plane, from `source` if there is one and else from `band`.
// WIDTH divides the number of columns, so a run never spans two rows.
template <int WIDTH>
__device__ void fill(u8* plane, const u8* source, Band band, const Params& p) {
  const unsigned runs_in_row = p.cols / WIDTH, runs = p.rows * runs_in_row;
  const unsigned first = blockIdx.x % p.shares * THREADS + threadIdx.x, step = p.shares * THREADS;
  Run<WIDTH>* target = reinterpret_cast<Run<WIDTH>*>(plane);
  if (source) {
    for (unsigned n = first; n < runs; n += step) target[n] = reinterpret_cast<const Run<WIDTH>*>(source)[n];
    return;
  }
  for (unsigned n = first; n < runs; n += step) {
    const int row = n / runs_in_row, col = n % runs_in_row * WIDTH;
    Run<WIDTH> run;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) run.entries[i] = band.at(row, col + i);
    target[n] = run;
  }
}

// The grid is (sequence, head, share), flattened. Without `keep` it has one thread block for each head.
extern "C" __global__ void __launch_bounds__(THREADS, 4) sparsetile_head_patterns(const __grid_constant__ Params p) {
  const int pair = blockIdx.x / p.shares, b = pair / p.heads, h = pair % p.heads;
  const int type = clamp(integer(p.types, p.wide_types, h), -1);
  const int sink = p.streaming ? clamp(integer(p.streaming, p.wide_streaming, 2 * h), -1) : -1;
  const int local = p.streaming ? clamp(integer(p.streaming, p.wide_streaming, 2 * h + 1), -1) : -1;
  const int plane_number = type == 1 ? ones_before(p, h) : type - 1;
  const bool bad_plane = plane_number >= p.planes, bad_streaming = type < 0 && (sink < 0 || local < 0);
  const bool bad = bad_plane || bad_streaming, streams = type < 0 && !bad;

  if (b == 0 && blockIdx.x % p.shares == 0 && threadIdx.x == 0) {
    if (bad) *(bad_plane ? p.bad_plane : p.bad_streaming) = 1;
    if (p.lefts) {
      p.lefts[h] = !streams ? UNBOUNDED : local == 0 ? SINKS_ONLY : local - 1;
      p.sinks[h] = streams ? sink : bad && !p.keep ? -1 : 0;
    }
  }
  if (!p.keep) return;

  const u8* source = nullptr;
  Band band = {p.cols, 0, 0, 0, bad ? BAD_ROW : u8(1)};  // every column
  if (type > 0 && !bad) {
    source = p.base + b * p.base_batch_stride + plane_number * p.base_plane_stride;
  } else if (streams && !p.lefts) {
    band = streaming_band(p, b, sink, local);
  }

  u8* plane = p.keep + (i64)pair * p.rows * p.cols;
  if ((p.cols | (i64)source | (i64)plane) % 16 == 0) {
    fill<16>(plane, source, band, p);
  } else {
    fill<1>(plane, source, band, p);
  }
}
