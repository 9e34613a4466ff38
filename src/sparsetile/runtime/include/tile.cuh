// Matrices in shared memory and in a warpgroup's registers, and their way between those and global memory.
#pragma once
#include "element.cuh"
#include "pipeline.cuh"
#include "tma.cuh"

// A warpgroup holds 64 rows. Lane l of its warp w holds element i of an accumulator at row 16 w + l / 4 + 8 (i / 2 % 2)
// and column 8 (i / 4) + 2 (l % 4) + i % 2. Packed in 16-bit pairs, an accumulator is the next GEMM's left operand.
template <int COLS, class Sum = float> using Accumulator = Sum[COLS / 2];
template <class T, int COLS> using Operand = u32[COLS * sizeof(T) / 8];

DEV constexpr int row_half(int element) { return element / 2 % 2; }
DEV constexpr int column_offset(int element) { return element / 4 * 8 + element % 2; }

// A view of ROWS x COLS elements in shared memory, in TMA's 128-byte swizzle. The columns are cut into panels of 128
// bytes, which lie PITCH rows apart. Within a panel, the 16-byte chunk c of row r lies at chunk c ^ (r % 8).
// A tile whose rows have only 64 bytes takes the 64-byte swizzle, in which it lies at chunk c ^ (r / 2 % 4).
template <class T, int ROWS, int COLS, int PITCH = ROWS> struct Tile {
  static constexpr int ROW_BYTES = COLS * sizeof(T) == 64 ? 64 : 128, SLICES = ROW_BYTES / 32;
  static constexpr int PANEL_COLS = ROW_BYTES / sizeof(T), PANELS = COLS / PANEL_COLS;
  static constexpr u32 PANEL_BYTES = PITCH * ROW_BYTES, BYTES = ROWS * COLS * sizeof(T);
  static_assert(ROWS % 8 == 0 && COLS % PANEL_COLS == 0, "the swizzle repeats every 8 rows and every panel");

  u32 address;

  // Parts of the tile. `first` is a multiple of 8.
  template <int COUNT> DEV Tile<T, COUNT, COLS, PITCH> rows(int first = 0) const {
    static_assert(COUNT <= ROWS, "the tile has fewer rows");
    return {address + first * ROW_BYTES};
  }
  template <int COUNT> DEV Tile<T, ROWS, COUNT, PITCH> columns() const {
    static_assert(COUNT <= COLS && COUNT % PANEL_COLS == 0, "the columns must be whole panels of the tile");
    return {address};
  }
  DEV Tile<T, ROWS, PANEL_COLS, PITCH> panel(int index) const { return {address + index * PANEL_BYTES}; }

  // wgmma's descriptors for the k-th slice of the dimension that a GEMM sums over. A slice of a K-major operand is 32
  // bytes of each row, and a slice of an MN-major one is 16 rows.
  DEV u64 k_major(int k) const { return descriptor(k / SLICES * PANEL_BYTES + k % SLICES * 32); }
  DEV u64 mn_major(int k) const { return descriptor(k * 2048); }

  // This lane's address for ldmatrix and stmatrix, in the k-th 32 bytes of the first 16 rows.
  DEV u32 fragment(int k) const {
    const int lane = lane_index();
    return address + k / SLICES * PANEL_BYTES + ((lane % 16 * ROW_BYTES + ((lane / 16 ^ swizzle(lane)) << 4)) ^ k % SLICES << 5);
  }
  // The address of a 16-byte chunk of the first panel.
  DEV u32 chunk(int row, int index) const { return address + row * ROW_BYTES + ((index ^ swizzle(row)) << 4); }

  // Starts a TMA load of each panel. One thread calls this, after it has told the barrier to expect BYTES.
  DEV void load(const TensorMap& map, Box box, u32 barrier) const {
    UNROLL for (int index = 0; index < PANELS; index++, box.column += PANEL_COLS) tma_load(panel(index).address, map, box, barrier);
  }

 private:
  DEV static int swizzle(int row) { return ROW_BYTES == 128 ? row % 8 : row / 2 % 4; }

  DEV u64 descriptor(u32 offset) const {
    constexpr u32 HIGH = 8 * ROW_BYTES >> 4 | 128u / ROW_BYTES << 30;  // the distance of groups of 8 rows; the swizzle
    const u32 low = (address >> 4) + ((offset >> 4) + (PANEL_BYTES >> 4 << 16));
    u64 whole;
    asm("mov.b64 %0, {%1, %2};" : "=l"(whole) : "r"(low), "n"(HIGH));
    return whole;
  }
};

// The shared memory of a tile.
template <class T, int ROWS, int COLS> struct alignas(1024) Buffer {
  char bytes[Tile<T, ROWS, COLS>::BYTES];

  DEV Tile<T, ROWS, COLS> tile() const { return {shared_address(bytes)}; }
};

DEV void ldmatrix(u32* r, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
}
DEV void ldmatrix_transposed(u32* r, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
}
DEV u32 load_shared(u32 address) {
  u32 word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}
DEV void store_shared(u32 address, u32 word) { asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory"); }
DEV uint4 load_shared_chunk(u32 address) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(address) : "memory");
  return v;
}
DEV void store_shared_chunk(u32 address, uint4 v) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}
DEV void stmatrix(u32 address, const u32* r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}

// Transposes an 8 x 8 matrix of 16-bit values that a warp holds in pairs.
DEV u32 transpose_pairs(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// These two move a warp's 16 rows between shared memory and registers.
template <class T, int COLS, int PITCH> DEV void load_operand(Operand<T, COLS>& operand, Tile<T, 16, COLS, PITCH> tile) {
  UNROLL for (int k = 0; k < COLS * sizeof(T) / 32; k++) ldmatrix(operand + 4 * k, tile.fragment(k));
}
template <class T, int COLS, int PITCH> DEV void store_operand(Tile<T, 16, COLS, PITCH> tile, const Operand<T, COLS>& operand) {
  UNROLL for (int k = 0; k < COLS * sizeof(T) / 32; k++) stmatrix(tile.fragment(k), operand + 4 * k);
}

// Waits until TMA has read what this warp last stored from shared memory.
DEV void wait_for_own_stores() {
  if (elect_one()) tma_wait_read();
  __syncwarp();
}

// Writes a warp's 16 rows of an accumulator to global memory, through a buffer that only this warp uses. Each thread
// gives a factor for its upper row and one for its lower.
template <class T, int N, int COLS>
DEV void store_rows(const TensorMap& map, Box box, float (&rows)[N], float2 factors, Buffer<T, 16, COLS>& staging) {
  constexpr int WIDTH = 2 * N < COLS ? 2 * N : COLS;
  static_assert(sizeof(T) == 2 && 2 * N % WIDTH == 0, "the rows must fill whole passes of a 16-bit buffer");
  UNROLL for (int first = 0; first < N; first += WIDTH / 2) {
    wait_for_own_stores();
    UNROLL for (int k = 0; k < WIDTH / 16; k++) {
      u32 pairs[4];
      UNROLL for (int i = 0; i < 4; i++) {
        const float factor = i % 2 ? factors.y : factors.x, *pair = rows + first + 8 * k + 2 * i;
        pairs[i] = pack<T>(pair[0] * factor, pair[1] * factor);
      }
      stmatrix(staging.tile().fragment(k), pairs);
    }
    fence_async_proxy();
    __syncwarp();
    if (elect_one()) {
      UNROLL for (int panel = 0; panel < WIDTH / 64; panel++) {
        Box at = box;
        at.column += 2 * first + 64 * panel;
        tma_store(map, at, staging.tile().panel(panel).address);
      }
      tma_commit();
    }
    __syncwarp();  // Without this, ptxas takes the caller's loop for divergent and gives up uniform registers there.
  }
}
