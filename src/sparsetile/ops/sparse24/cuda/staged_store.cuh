// A warpgroup's results go through shared memory, 64 lines of 128 bytes at a time, and leave as whole lines.
#pragma once
#include "epilogue.cuh"
#include "tile.cuh"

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

// Stages this warp's 16 rows of the piece-th 16 tokens. Cards before Hopper have no stmatrix.
DEV void stage_piece(u32 staging, int piece, const u32 (&r)[4]) {
#if STMATRIX
  const u32 at = staging + place_of(piece, lane_index() / 8, lane_index() % 8);
  if (STORE == ROW_LINES) return stmatrix(at, r);
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(at), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
#else
  UNROLL for (int m = 0; m < 4; m++) {
    u32 pair = r[m];
    if (STORE == TOKEN_LINES) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    asm volatile("st.shared.u32 [%0], %1;"
                 ::"r"(staging + place_of(piece, m, lane_index() / 4) + lane_index() % 4 * 4), "r"(pair) : "memory");
  }
#endif
}

// These two finish and stage this thread's sums from `first` on, for LINE tokens or as many as are left.
template <int N> DEV void stage_halves(char* staging, const Epilogue& epilogue, const Sum (&sums)[N], int first) {
  UNROLL for (int i = first; i < first + LINE / 2 && i < N; i += 8) {
    u32 pairs[4];
    UNROLL for (int m = 0; m < 4; m++) {
      const int at = i + 2 * m;
      pairs[m] = at >= N ? 0 : pack<Output>(epilogue.finish(sums[at], at), epilogue.finish(sums[at + 1], at + 1));
    }
    stage_piece(shared_address(staging), (i - first) / 8, pairs);
  }
}

template <int N> DEV void stage_words(char* staging, const Epilogue& epilogue, const Sum (&sums)[N], int first) {
  UNROLL for (int i = first; i < first + LINE / 2 && i < N; i++) {
    const u32 row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
    const u32 token = (i - first) / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    const u32 line = STORE == ROW_LINES ? row : row / LINE * LINE + token, place = STORE == ROW_LINES ? token : row % LINE;
    ((Result*)(staging + swizzled(line, place / CHUNK)))[place % CHUNK] = epilogue.finish(sums[i], i);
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

template <int N> DEV void store_in_lines(const Params& p, const Sum (&sums)[N], int band, int token, char* staging) {
  const Epilogue epilogue(p, band, token);
  UNROLL for (int first = 0; first < N; first += LINE / 2) {
    warpgroup_sync();  // The lines staged before have been read.
    if constexpr (sizeof(Stored) == 2) stage_halves(staging, epilogue, sums, first);
    else stage_words(staging, epilogue, sums, first);
    warpgroup_sync();  // Every warp's pieces are there, and this part of c, which may be `out`, has been read.
    write_lines(p, staging, band, token + 2 * first, min(token + 2 * N, p.tokens));
  }
}

template <int N> DEV void store_band(const Params& p, const Sum (&sums)[N], int band, int token, char* staging) {
  if constexpr (STORE == DIRECT) Epilogue(p, band, token).store(sums);
  else store_in_lines(p, sums, band, token, staging);
}
