// A warpgroup's finished 16-bit results, which wait in registers until it can store them beside the next tile's MMAs.
#pragma once
#include "epilogue.cuh"

// `map` shows the result in boxes of 64 rows and 64 tokens, and TMA leaves out what lies beyond its edges.
struct HeldResults {
  static constexpr int BOXES = TILE_TOKENS / 64;
  static_assert(TILE_TOKENS % 64 == 0 && sizeof(Stored) == 2 && STORE != DIRECT);

  DEV explicit HeldResults(const TensorMap& map) : map(map) {}

  DEV void take(const Params& p, const Acc (&acc)[TILE_TOKENS / 2], int new_band, int new_token) {
    band = new_band, token = new_token;
    const Epilogue epilogue(p, band, token);
    UNROLL for (int box = 0; box < BOXES; box++)
      UNROLL for (int piece = 0; piece < 4; piece++)
        UNROLL for (int m = 0; m < 4; m++) {
          const int at = 32 * box + 8 * piece + 2 * m;
          pairs[box][piece][m] = opaque(pack<Output>(epilogue.finish(acc[at], at), epilogue.finish(acc[at + 1], at + 1)));
        }
  }

  // Stores one box, if any are held, through the buffer that the box before it used.
  DEV void store(int box, char* staging) const {
    if (band < 0) return;
    if (leads()) tma_wait_read();
    warpgroup_sync();
    send(box, staging);
  }

  // Stores the block's last results through a buffer that has room for them all, and waits until TMA has read them.
  DEV void store_all(char* buffer) const {
    UNROLL for (int box = 0; box < BOXES; box++) send(box, buffer + box * STAGING_BYTES);
    if (leads()) tma_wait_read();
    __syncwarp();
  }

 private:
  const TensorMap& map;
  u32 pairs[BOXES][4][4];
  int band = -1, token = 0;

  DEV static bool leads() { return threadIdx.x % 128 == 0; }

  DEV void send(int box, char* staging) const {
    const u32 from = shared_address(staging);
    UNROLL for (int piece = 0; piece < 4; piece++) stage_piece(from, piece, pairs[box][piece]);
    fence_async_proxy();
    warpgroup_sync();
    if (leads()) {
      const int row = band * BAND_ROWS, first = token + 64 * box;
      if (STORE == ROW_LINES) tma_store(map, first, row, from);
      else tma_store(map, row, first, from);
      tma_commit();
    }
    __syncwarp();
  }
};
