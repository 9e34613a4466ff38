// Copies the steps of a tile from global to shared memory with cp.async, for portable.cu.
#pragma once
#include "problem.cuh"

// A line of x is one token, or with X_DOWN one column of all tokens, padded to an odd multiple of 32 bytes.
constexpr int LINES = X_DOWN ? 64 : TILE_TOKENS, LINE_BYTES = X_DOWN ? 2 * TILE_TOKENS | 32 : STEP_BYTES;

// Where a 16-byte chunk of x lies. Eight lines have it in different banks. The two chunks of a 32-byte sector stay
// together, or cp.async would fetch the sector twice.
DEV u32 chunk_offset(int line, int chunk) { return line * LINE_BYTES + 16 * (chunk ^ (X_DOWN ? line / 4 % 2 : line % 8)); }

struct Step {
  char x[LINES * LINE_BYTES];
  char weight[BANDS][FRAGMENT_BYTES];
};
constexpr u32 STAGE_BYTES = SPLITS * sizeof(Step);

// One thread's part. It keeps the address of each of its chunks, so that a step needs next to no arithmetic.
class Feed {
 public:
  DEV Feed(const Params& p, const Step& first_stage, int first_band, int first_token) : p(p) {
    const int step = threadIdx.x / LOADERS;
    weight = opaque(first_fragment(p, first_band + band()) + step * FRAGMENT_BYTES + in_band());
    weight_to = opaque(shared_address(first_stage.weight[band()]) + in_band());
    steps_left = p.steps - step;
    UNROLL for (int i = 0; i < X_COPIES; i++) {
      const int line = x_index(i) / LINE_CHUNKS, chunk = x_index(i) % LINE_CHUNKS, column = 64 * step + line;
      const int token = first_token + (X_DOWN ? 8 * chunk : line);
      // A token past the last one gets zeros, or the last one's values. Its sums are never stored.
      x[i] = opaque(X_DOWN ? p.x + column * p.x_stride + 2ll * token
                           : p.x + min(token, p.tokens - 1) * p.x_stride + step * STEP_BYTES + 16 * chunk);
      if (X_DOWN || i == 0) {
        x_to[i] = opaque(shared_address(first_stage.x) + chunk_offset(line, chunk));
        x_left[i] = opaque(token >= p.tokens ? 0 : X_DOWN ? p.columns - column : p.x_chunks - 8 * step - chunk);
      } else {  // The same chunk of a later token.
        x_to[i] = x_to[0] + 16 * LOADERS * i, x_left[i] = x_left[0];
      }
    }
  }

  // Starts the part-th of PARTS parts of the step's copies. Past the last step they write zeros.
  template <int PARTS> DEV void copy(int stage, int part) const {
    UNROLL for (int i = part; i < WEIGHT_COPIES + X_COPIES; i += PARTS) {
      if (i < WEIGHT_COPIES) copy_weight(stage * STAGE_BYTES, 16 * BAND_LOADERS * i);
      else copy_x(stage * STAGE_BYTES, i - WEIGHT_COPIES);
    }
  }

  DEV void end_step() {
    asm volatile("cp.async.commit_group;" ::: "memory");
    steps_left -= SPLITS, weight += SPLITS * FRAGMENT_BYTES;
    UNROLL for (int i = 0; i < X_COPIES; i++)
      x_left[i] -= SPLITS * (X_DOWN ? 64 : 8), x[i] += SPLITS * (X_DOWN ? 64 * p.x_stride : STEP_BYTES);
  }

 private:
  static constexpr int LOADERS = THREADS / SPLITS, BAND_LOADERS = LOADERS / BANDS;
  static constexpr int LINE_CHUNKS = X_DOWN ? TILE_TOKENS / 8 : 8, X_CHUNKS = LINES * LINE_CHUNKS;
  static constexpr int WEIGHT_COPIES = (FRAGMENT_BYTES / 16 - 1) / BAND_LOADERS + 1, X_COPIES = (X_CHUNKS - 1) / LOADERS + 1;

  const Params& p;
  const char *weight, *x[X_COPIES];
  u32 weight_to, x_to[X_COPIES];
  int steps_left, x_left[X_COPIES];  // The second counts chunks, or with X_DOWN columns.

  DEV static int band() { return threadIdx.x % LOADERS / BAND_LOADERS; }
  DEV static int in_band() { return 16 * (threadIdx.x % BAND_LOADERS); }
  // Neighbouring threads copy a whole line of x, which keeps their writes out of each other's banks.
  DEV static u32 x_index(int copy) { return LOADERS * copy + threadIdx.x % LOADERS; }

  // Does nothing unless `wanted`. Without `present` it reads nothing, and writes zeros.
  DEV static void copy_chunk(u32 to, const char* from, bool wanted, bool present) {
    asm volatile("{.reg .pred wanted, absent; setp.ne.u32 wanted, %2, 0; setp.eq.u32 absent, %3, 0;"
                 " @wanted cp.async.cg.shared.global [%0], [%1], 16, absent;}"
                 ::"r"(to), "l"(from), "r"((u32)wanted), "r"((u32)present) : "memory");
  }

  DEV void copy_weight(u32 stage, int first) const {
    copy_chunk(weight_to + stage + first, weight + first, first + in_band() < FRAGMENT_BYTES, steps_left > 0);
  }

  DEV void copy_x(u32 stage, int i) const { copy_chunk(x_to[i] + stage, x[i], x_index(i) < X_CHUNKS, x_left[i] > 0); }
};
