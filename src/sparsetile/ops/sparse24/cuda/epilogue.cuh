// From the accumulator to results: scales, bias, c and the activation.
//
// Lane l of warp w holds element i of a band's accumulator at row 16 w + l / 4 + 8 (i / 2 % 2)
// and token 8 (i / 4) + 2 (l % 4) + i % 2.
#pragma once
#include "activation.cuh"
#include "element.cuh"
#include "problem.cuh"
#include "tile.cuh"

using Output = Half<OUTPUT == B16>;  // where results have 16 bits

#if OUTPUT == S32
using Result = int;
#else
using Result = float;
#endif

#if OUTPUT == F16 || OUTPUT == B16
using Stored = unsigned short;
#else
using Stored = Result;
#endif

DEV Result load_as(int type, const void* array, i64 index) {
  if (OUTPUT == S32 || type == S32) return ((const int*)array)[index];
  if (type == F32) return ((const float*)array)[index];
  const unsigned short half = ((const unsigned short*)array)[index];
  const float value = to_float(f16{half});
  return type == B16 ? __uint_as_float((u32)half << 16) : value;
}

// Finishes this thread's accumulator for one band. Reads are clamped into the arrays, so any element may be finished.
struct Epilogue {
  const Params& p;
  int first_row, first_token;
  Result scale[2], bias[2];

  DEV Epilogue(const Params& p, int band, int token)
      : p(p), first_row(band * BAND_ROWS + threadIdx.x % 128 / 32 * 16 + lane_index() / 4),
        first_token(token + lane_index() % 4 * 2) {
    UNROLL for (int half = 0; half < 2; half++) {
      const int at = min(row(2 * half), p.rows - 1);
      scale[half] = p.weight_scale ? p.alpha * p.weight_scale[at * p.weight_scale_stride] : p.alpha;
      bias[half] = p.bias ? load_as(p.bias_type, p.bias, at * p.bias_stride) : 0;
    }
  }
  DEV int row(int i) const { return first_row + i / 2 % 2 * 8; }
  DEV int token(int i) const { return first_token + i / 4 * 8 + i % 2; }

  DEV Result finish(Acc sum, int i) const {
    const int at_row = min(row(i), p.rows - 1), at_token = min(token(i), p.tokens - 1);
    Result result = sum;
    if (X_SCALE) result *= __ldg(p.x_scale + at_token * p.x_scale_stride);
    result = result * scale[i / 2 % 2] + bias[i / 2 % 2];
    if (ADD_C) result += (Result)p.beta * load_as(C_TYPE, p.c, at_row * p.c_row_stride + at_token * p.c_token_stride);
    if constexpr (OUTPUT == S32) return result;
    else return activate<ACTIVATION>(result);
  }

  // Each thread stores its own results. This takes any type, strides and alignment.
  template <int N> DEV void store(const Acc (&acc)[N]) const {
    UNROLL for (int i = 0; i < N; i++) {
      if (row(i) >= p.rows || token(i) >= p.tokens) continue;
      const i64 at = row(i) * p.out_row_stride + token(i) * p.out_token_stride;
      const Result result = finish(acc[i], i);
      if constexpr (sizeof(Stored) == 2) ((Stored*)p.out)[at] = pack<Output>(result, 0.f);
      else ((Stored*)p.out)[at] = result;
    }
  }
};

// A warpgroup's results can go through shared memory, 64 lines of 128 bytes at a time, and leave as whole lines.
//
// The macro STORE: each thread for itself, or in lines that each belong to one token, or to one row.
enum Store { DIRECT, TOKEN_LINES, ROW_LINES };

constexpr int STAGING_BYTES = 64 * 128;
// A line holds this many results, and so many tokens are staged at a time. With 32 bits a token's rows fill two lines.
constexpr int LINE = 128 / sizeof(Stored), CHUNK = LINE / 8;

// There is one WARPGROUP_BARRIER for each of up to three warpgroups.
enum NamedBarrier { WARPGROUP_BARRIER = 1, CONSUMERS_BARRIER = 4 };

DEV void warpgroup_sync() { named_barrier_sync<128>(WARPGROUP_BARRIER + threadIdx.x / 128); }
DEV u32 swizzled(int line, int chunk) { return line * 128 + ((chunk ^ line % 8) << 4); }

// Where a line of the m-th 8 x 8 matrix of a piece goes. That matrix is row half m % 2 and token half m / 2.
DEV u32 place_of(int piece, int m, int line) {
  const int rows = 2 * (threadIdx.x % 128 / 32) + m % 2, tokens = 2 * piece + m / 2;
  return STORE == ROW_LINES ? swizzled(8 * rows + line, tokens) : swizzled(8 * tokens + line, rows);
}

// Stages this warp's 16 rows of the piece-th 16 tokens. GPUs before Hopper have no stmatrix.
DEV void stage_piece(u32 staging, int piece, const u32 (&r)[4]) {
#if STMATRIX
  const u32 at = staging + place_of(piece, lane_index() / 8, lane_index() % 8);
  if (STORE == ROW_LINES) return stmatrix(at, r);
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(at), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
#else
  UNROLL for (int m = 0; m < 4; m++) {
    const u32 pair = STORE == TOKEN_LINES ? transpose_pairs(r[m]) : r[m];
    store_shared(staging + place_of(piece, m, lane_index() / 4) + lane_index() % 4 * 4, pair);
  }
#endif
}

// These two finish and stage this thread's elements from `first` on, for LINE tokens or as many as are left.
template <int N> DEV void stage_halves(char* staging, const Epilogue& epilogue, const Acc (&acc)[N], int first) {
  UNROLL for (int i = first; i < first + LINE / 2 && i < N; i += 8) {
    u32 pairs[4];
    UNROLL for (int m = 0; m < 4; m++) {
      const int at = i + 2 * m;
      pairs[m] = at >= N ? 0 : pack<Output>(epilogue.finish(acc[at], at), epilogue.finish(acc[at + 1], at + 1));
    }
    stage_piece(shared_address(staging), (i - first) / 8, pairs);
  }
}

template <int N> DEV void stage_words(char* staging, const Epilogue& epilogue, const Acc (&acc)[N], int first) {
  UNROLL for (int i = first; i < first + LINE / 2 && i < N; i++) {
    const u32 row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
    const u32 token = (i - first) / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    const u32 line = STORE == ROW_LINES ? row : row / LINE * LINE + token, place = STORE == ROW_LINES ? token : row % LINE;
    ((Result*)(staging + swizzled(line, place / CHUNK)))[place % CHUNK] = epilogue.finish(acc[i], i);
  }
}

// The host has checked that lines are aligned to 16 bytes and end on such a boundary.
DEV void write_lines(const Params& p, const char* staging, int band, int first_token, int end_token) {
  const int chunk = threadIdx.x % 8;
  UNROLL for (int pass = 0; pass < 4; pass++) {
    const int line = 16 * pass + threadIdx.x % 128 / 8, upper = 16 * pass / LINE * LINE;
    const int row = band * BAND_ROWS + (STORE == ROW_LINES ? line : upper + CHUNK * chunk);
    const int token = first_token + (STORE == ROW_LINES ? CHUNK * chunk : line - upper);
    const i64 at = STORE == ROW_LINES ? row * p.out_row_stride + token : token * p.out_token_stride + row;
    const uint4 results = *(const uint4*)(staging + swizzled(line, chunk));
    if (row < p.rows && token < end_token) *(uint4*)((Stored*)p.out + at) = results;
  }
}

template <int N> DEV void store_in_lines(const Params& p, const Acc (&acc)[N], int band, int token, char* staging) {
  const Epilogue epilogue(p, band, token);
  UNROLL for (int first = 0; first < N; first += LINE / 2) {
    warpgroup_sync();  // The lines staged before have been read.
    if constexpr (sizeof(Stored) == 2) stage_halves(staging, epilogue, acc, first);
    else stage_words(staging, epilogue, acc, first);
    warpgroup_sync();  // Every warp's pieces are there, and this part of c, which may be `out`, has been read.
    write_lines(p, staging, band, token + 2 * first, min(token + 2 * N, p.tokens));
  }
}

template <int N> DEV void store_band(const Params& p, const Acc (&acc)[N], int band, int token, char* staging) {
  if constexpr (STORE == DIRECT) Epilogue(p, band, token).store(acc);
  else store_in_lines(p, acc, band, token, staging);
}
