// Copies the steps of a tile from global to shared memory with cp.async, for portable.cu.
#pragma once
#include "problem.cuh"

constexpr int COLUMN_BYTES = 2 * TILE_TOKENS + 16;  // An odd number of chunks keeps eight columns in different banks.

struct Step {
  // The 16-byte chunk c of token t lies at chunk c ^ (t % 8) of line t. With X_DOWN, a line is one column of all tokens.
  char x[X_DOWN ? 64 * COLUMN_BYTES : TILE_TOKENS * STEP_BYTES];
  char weight[BANDS][FRAGMENT_BYTES];
};

// One thread's part. All its chunks lie at fixed distances from two pointers, so a step needs little arithmetic.
class Feed {
 public:
  DEV Feed(const Params& p, int first_band, int first_token) : p(p), step(threadIdx.x / LOADERS) {
    weight = first_fragment(p, first_band + band()) + step * FRAGMENT_BYTES + in_band();
    const i64 line_index = X_DOWN ? 64 * step + line() : first_token + line();
    x = p.x + line_index * p.x_stride + (X_DOWN ? 2ll * first_token : step * STEP_BYTES) + 16 * chunk();
    tokens_left = p.tokens - first_token - (X_DOWN ? 8 * chunk() : line());
  }

  // Starts the part-th of PARTS parts of the step's copies. Past the last step they write zeros.
  template <int PARTS> DEV void copy(Step& to, int part) const {
    UNROLL for (int i = part; i < WEIGHT_COPIES + X_COPIES; i += PARTS) {
      if (i < WEIGHT_COPIES) copy_weight(to, 16 * BAND_LOADERS * i);
      else copy_x(to, i - WEIGHT_COPIES);
    }
  }

  DEV void end_step() {
    asm volatile("cp.async.commit_group;" ::: "memory");
    step += SPLITS, weight += SPLITS * FRAGMENT_BYTES, x += SPLITS * (X_DOWN ? 64 * p.x_stride : STEP_BYTES);
  }

 private:
  static constexpr int LOADERS = THREADS / SPLITS, BAND_LOADERS = LOADERS / BANDS;
  // Neighbouring threads copy a whole line of x, which keeps their writes out of each other's banks.
  static constexpr int LINES = X_DOWN ? 64 : TILE_TOKENS, LINE_LOADERS = X_DOWN ? TILE_TOKENS / 8 : 8, LINES_A_COPY = LOADERS / LINE_LOADERS;
  static constexpr int WEIGHT_COPIES = (FRAGMENT_BYTES / 16 - 1) / BAND_LOADERS + 1, X_COPIES = (LINES - 1) / LINES_A_COPY + 1;

  const Params& p;
  const char *weight, *x;
  int step, tokens_left;

  DEV static int band() { return threadIdx.x % LOADERS / BAND_LOADERS; }
  DEV static int in_band() { return 16 * (threadIdx.x % BAND_LOADERS); }
  DEV static int line() { return threadIdx.x % LOADERS / LINE_LOADERS; }
  DEV static int chunk() { return threadIdx.x % LOADERS % LINE_LOADERS; }

  // Does nothing unless `wanted`. Without `present` it reads nothing, and writes zeros.
  DEV static void copy_chunk(const char* to, const char* from, bool wanted, bool present) {
    asm volatile("{.reg .pred wanted, absent; setp.ne.u32 wanted, %2, 0; setp.eq.u32 absent, %3, 0;"
                 " @wanted cp.async.cg.shared.global [%0], [%1], 16, absent;}"
                 ::"r"(shared_address(to)), "l"(from), "r"((u32)wanted), "r"((u32)present) : "memory");
  }

  DEV void copy_weight(Step& to, int first) const {
    copy_chunk(to.weight[band()] + in_band() + first, weight + first, first + in_band() < FRAGMENT_BYTES, step < p.steps);
  }

  DEV void copy_x(Step& to, int i) const {
    const int skipped = LINES_A_COPY * i, own = skipped + line();
    const bool wanted = line() < min(LINES_A_COPY, LINES - skipped);
    const bool present = X_DOWN ? tokens_left > 0 && 64 * step + own < p.columns : skipped < tokens_left && 8 * step + chunk() < p.x_chunks;
    const int at = X_DOWN ? own * COLUMN_BYTES + 16 * chunk() : own * STEP_BYTES + ((chunk() ^ line() % 8) << 4);
    copy_chunk(to.x + at, x + skipped * p.x_stride, wanted, present);
  }
};
