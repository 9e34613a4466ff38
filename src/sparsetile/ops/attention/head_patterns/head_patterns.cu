// Turns a pattern for each head (dense, streaming or block-sparse) into a block mask and into token windows.
// head_patterns.py defines both in PyTorch. Needs no headers and runs on any architecture.

typedef long long i64;
typedef unsigned char u8;

constexpr int BLOCK = 128;
constexpr int THREADS = 256;
constexpr int UNBOUNDED = -1;
constexpr int SINKS_ONLY = -2147483647 - 1;
constexpr int MAX_BOUND = 1 << 30;

struct Params {
    const int* types;      // (heads,)
    const int* streaming;  // (heads, 2): sink and local sizes; or null
    const u8* base;        // (batch, planes, rows, cols), each plane contiguous; or null
    const int* cu_seqlens_q;
    const int* cu_seqlens_k;
    u8* keep;    // (batch, heads, rows, cols), or null
    int* lefts;  // (heads,), or null unless the streaming sizes count tokens
    int* sinks;
    i64 base_batch_stride;
    i64 base_plane_stride;
    int heads;
    int planes;
    int rows;
    int cols;
    int causal;
    int shares;  // Thread blocks for each plane.
};

// Row r keeps the columns [0, sink) and [end - local, end), where end = first_end + r * slope.
struct Band {
    int sink, local, first_end, slope;

    __device__ bool keeps(int row, int col) const {
        const int end = first_end + row * slope;
        return col < sink || (col < end && end - col <= local);
    }
};

template <int WIDTH>
struct alignas(WIDTH) Run {
    u8 entries[WIDTH];
};

__device__ int clamp(int value, int low, int high) { return max(low, min(value, high)); }

__device__ int length(const int* cu_seqlens, int b) {
    return (int)max(0ll, min((i64)cu_seqlens[b + 1] - cu_seqlens[b], (i64)MAX_BOUND));
}

__device__ Band streaming_band(const Params& p, int b, int h) {
    const int queries = length(p.cu_seqlens_q, b), keys = length(p.cu_seqlens_k, b);
    const int sink = p.streaming[2 * h], local = p.streaming[2 * h + 1];
    if (!p.causal) return {sink, local, (keys + BLOCK - 1) / BLOCK, 0};
    return {sink, local, (max(keys - queries, 0) + BLOCK - 1) / BLOCK + 1 - max(queries - keys, 0) / BLOCK, 1};
}

// How many heads before `h` are marked 1. The whole thread block must call this.
__device__ int ones_before(const int* types, int h) {
    int count = 0;
    for (int first = 0; first < h; first += THREADS) {
        const int other = first + threadIdx.x;
        count += __syncthreads_count(other < h && types[other] == 1);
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
        for (int i = 0; i < WIDTH; ++i) run.entries[i] = band.keeps(row, col + i);
        target[n] = run;
    }
}

// The grid is (sequence, head, share), flattened. Without `keep` it has one thread block for each head.
extern "C" __global__ void __launch_bounds__(THREADS, 4) sparsetile_head_patterns(const __grid_constant__ Params p) {
    const int pair = blockIdx.x / p.shares, b = pair / p.heads, h = pair % p.heads;
    const int type = p.types[h];
    const bool streams = type < 0 && p.streaming;

    if (p.lefts && b == 0 && blockIdx.x % p.shares == 0 && threadIdx.x == 0) {
        const int local = clamp(p.streaming[2 * h + 1], 0, MAX_BOUND);
        p.lefts[h] = !streams ? UNBOUNDED : local == 0 ? SINKS_ONLY : local - 1;
        p.sinks[h] = streams ? clamp(p.streaming[2 * h], 0, MAX_BOUND) : 0;
    }
    if (!p.keep) return;

    const u8* source = nullptr;
    Band band = {p.cols, 0, 0, 0};  // Dense.
    if (type > 0 && p.base) {
        const int index = type == 1 ? ones_before(p.types, h) : type - 1;
        source = p.base + b * p.base_batch_stride + min(index, p.planes - 1) * p.base_plane_stride;
    } else if (streams && !p.lefts) {
        band = streaming_band(p, b, h);
    }

    u8* plane = p.keep + (i64)pair * p.rows * p.cols;
    if ((p.cols | (i64)source | (i64)plane) % 16 == 0) {
        fill<16>(plane, source, band, p);
    } else {
        fill<1>(plane, source, band, p);
    }
}
