// Warpgroup matrix products on 16-bit tiles, with sums in fp32.
//
// A warpgroup holds 64 rows. Lane l of its warp w holds element i of an accumulator at row 16 w + l / 4 + 8 (i / 2 % 2)
// and column 8 (i / 4) + 2 (l % 4) + i % 2. Packed in pairs, an accumulator is the next product's left operand.
#pragma once
#include "element.cuh"

template <int COLUMNS> using Accumulator = float[COLUMNS / 2];
template <int COLUMNS> using Operand = u32[COLUMNS / 4];

DEV constexpr int row_half(int element) { return element / 2 % 2; }
DEV constexpr int column_offset(int element) { return element / 4 * 8 + element % 2; }

// ROWS rows in shared memory, as panels of 64 columns. The 16-byte chunk c of row r lies at chunk c ^ (r % 8).
template <int ROWS> struct Tile {
  static constexpr u32 PANEL_BYTES = ROWS * 128;
  u32 address;

  DEV Tile from_row(int row) const { return {address + row * 128}; }
  DEV Tile from_panel(int panel) const { return {address + panel * PANEL_BYTES}; }

  // Matrix descriptors of the k-th 16 columns, or 16 rows, as the dimension that a product sums over.
  DEV u64 across(int k) const { return descriptor(k / 4 * PANEL_BYTES + k % 4 * 32); }
  DEV u64 down(int k) const { return descriptor(k * 2048); }

  // This lane's address for ldmatrix and stmatrix in the k-th 16 x 16 piece of the first 16 rows.
  DEV u32 piece(int k) const {
    const int lane = lane_index();
    return address + k / 4 * PANEL_BYTES + ((lane % 16 * 128 + ((lane / 16 ^ lane % 8) << 4)) ^ k % 4 << 5);
  }

 private:
  DEV u64 descriptor(u32 offset) const {
    constexpr u32 HIGH = 1024 >> 4 | 1u << 30;  // groups of 8 rows lie 1024 bytes apart; 128-byte swizzle
    const u32 low = (address >> 4) + ((offset >> 4) + (PANEL_BYTES >> 4 << 16));
    u64 whole;
    asm("mov.b64 %0, {%1, %2};" : "=l"(whole) : "r"(low), "n"(HIGH));
    return whole;
  }
};

DEV void load_piece(u32* r, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
}
DEV void store_piece(u32 address, const u32* r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}

// A warp's 16 rows, from and to the top of a tile.
template <int N, int ROWS> DEV void load_operand(u32 (&operand)[N], Tile<ROWS> tile) {
  UNROLL for (int k = 0; k < N / 4; k++) load_piece(operand + 4 * k, tile.piece(k));
}
template <int N, int ROWS> DEV void store_operand(Tile<ROWS> tile, const u32 (&operand)[N]) {
  UNROLL for (int k = 0; k < N / 4; k++) store_piece(tile.piece(k), operand + 4 * k);
}

// Orders earlier writes to registers before the products that follow.
DEV void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving uses of these registers across this point.
template <int N> DEV void pin(float (&registers)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(registers[i])::"memory");
}
template <int N> DEV void pin(u32 (&registers)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(registers[i])::"memory");
}

// Waits until at most PENDING products are running. `finished` names the accumulators that may then be read.
template <int PENDING, typename... Registers> DEV void wgmma_wait(Registers&... finished) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  (pin(finished), ...);
}

#define SUM8(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define SUM32(c, i) SUM8(c, i), SUM8(c, i + 8), SUM8(c, i + 16), SUM8(c, i + 24)
#define FIRST32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
                "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NEXT32 "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
               "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA_OF(type, columns, add) \
  "{.reg .pred p; setp.ne.b32 p, " add ", 0; wgmma.mma_async.sync.aligned.m64n" columns "k16.f32." type "." type
#define WGMMA(columns, add) WGMMA_OF(ELEMENT, columns, add)

// One instruction, d = a b + (add ? d : 0), for 16 terms. DOWN says that shared operands are summed down their rows.
template <int DOWN> DEV void wgmma(Accumulator<64>& d, u64 a, u64 b, int add) {
  asm volatile(WGMMA("64", "%34") " {" FIRST32 "}, %32, %33, p, 1, 1, %35, %35;}"
               : SUM32("+f", 0) : "l"(a), "l"(b), "r"(add), "n"(DOWN));
}
template <int DOWN> DEV void wgmma(Accumulator<128>& d, u64 a, u64 b, int add) {
  asm volatile(WGMMA("128", "%66") " {" FIRST32 "," NEXT32 "}, %64, %65, p, 1, 1, %67, %67;}"
               : SUM32("+f", 0), SUM32("+f", 32) : "l"(a), "l"(b), "r"(add), "n"(DOWN));
}
template <int DOWN> DEV void wgmma(Accumulator<64>& d, const u32* a, u64 b, int add) {
  asm volatile(WGMMA("64", "%37") " {" FIRST32 "}, {%32, %33, %34, %35}, %36, p, 1, 1, %38;}"
               : SUM32("+f", 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(DOWN));
}
template <int DOWN> DEV void wgmma(Accumulator<128>& d, const u32* a, u64 b, int add) {
  asm volatile(WGMMA("128", "%69") " {" FIRST32 "," NEXT32 "}, {%64, %65, %66, %67}, %68, p, 1, 1, %70;}"
               : SUM32("+f", 0), SUM32("+f", 32)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(DOWN));
}

// d += a b, for bf16 operands whatever the kernel's type.
DEV void wgmma_add_bf16(Accumulator<64>& d, u64 a, u64 b) {
  asm volatile(WGMMA_OF("bf16", "64", "1") " {" FIRST32 "}, %32, %33, p, 1, 1, 0, 0;}" : SUM32("+f", 0) : "l"(a), "l"(b));
}
DEV void wgmma_add_bf16(Accumulator<128>& d, u64 a, u64 b) {
  asm volatile(WGMMA_OF("bf16", "128", "1") " {" FIRST32 "," NEXT32 "}, %64, %65, p, 1, 1, 0, 0;}"
               : SUM32("+f", 0), SUM32("+f", 32) : "l"(a), "l"(b));
}

// Declares that an accumulator's old values are no longer needed, which frees its registers up to here.
template <int N> DEV void discard(float (&d)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "=f"(d[i]));
}

// d = a b^T, over TERMS columns. The caller may add more instructions before it commits them as one product.
template <int TERMS, int N, int A, int B> DEV void issue_product_nt(float (&d)[N], Tile<A> a, Tile<B> b) {
  discard(d), wgmma_fence();
  UNROLL for (int k = 0; k < TERMS / 16; k++) wgmma<0>(d, a.across(k), b.across(k), k > 0);
}

// Each function below starts one product, which wgmma_wait counts as one.

// d = a b^T
template <int N, int K, int ROWS> DEV void start_product_nt(float (&d)[N], u32 (&a)[K], Tile<ROWS> b) {
  discard(d), pin(a), wgmma_fence();
  UNROLL for (int k = 0; k < K / 4; k++) wgmma<0>(d, a + 4 * k, b.across(k), k > 0);
  wgmma_commit();
}
// d = a b^T, over TERMS columns
template <int TERMS, int N, int A, int B> DEV void start_product_nt(float (&d)[N], Tile<A> a, Tile<B> b) {
  issue_product_nt<TERMS>(d, a, b);
  wgmma_commit();
}
// d = a^T b
template <int N, int ROWS> DEV void start_product_tn(float (&d)[N], Tile<ROWS> a, Tile<ROWS> b) {
  discard(d), wgmma_fence();
  UNROLL for (int k = 0; k < ROWS / 16; k++) wgmma<1>(d, a.down(k), b.down(k), k > 0);
  wgmma_commit();
}
// d = a b + (add ? d : 0)
template <int N, int K, int ROWS> DEV void start_product_nn(float (&d)[N], u32 (&a)[K], Tile<ROWS> b, bool add) {
  pin(d), pin(a), wgmma_fence();
  UNROLL for (int k = 0; k < K / 4; k++) wgmma<1>(d, a + 4 * k, b.down(k), add || k > 0);
  wgmma_commit();
}
