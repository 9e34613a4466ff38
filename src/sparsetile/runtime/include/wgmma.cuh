// Warpgroup GEMMs of 64 rows, for any width and for f16, bf16, e4m3 and s8. Sums are in fp32, or in int32 for s8.
#pragma once
#include "tile.cuh"

template <class T> using SumOf = Conditional<SAME<T, s8>, int, float>;

// The parts of an instruction's text that depend on its type. The constraint "C" pastes them in at compile time.
template <class T> struct WgmmaType;
template <> struct WgmmaType<f16> { static constexpr char DENSE[] = "k16.f32.f16.f16", SPARSE[] = "k32.f32.f16.f16"; };
template <> struct WgmmaType<bf16> { static constexpr char DENSE[] = "k16.f32.bf16.bf16", SPARSE[] = "k32.f32.bf16.bf16"; };
template <> struct WgmmaType<e4m3> { static constexpr char DENSE[] = "k32.f32.e4m3.e4m3", SPARSE[] = "k64.f32.e4m3.e4m3"; };
template <> struct WgmmaType<s8> { static constexpr char DENSE[] = "k32.s32.s8.s8", SPARSE[] = "k64.s32.s8.s8"; };

// An instruction's last operands. Floats take two signs, and 16-bit types a flag for each of the SHARED operands in
// shared memory, which says whether it is MN-major.
template <class T, bool MN_MAJOR, int SHARED> struct WgmmaFlags {
  static_assert(sizeof(T) == 2 || !MN_MAJOR, "8-bit operands must be K-major");
  static constexpr char FLAG = MN_MAJOR ? '1' : '0';
  static constexpr char NONE[] = "", SIGNS[] = ", 1, 1", ONE[] = {',', '1', ',', '1', ',', FLAG, 0},
                        TWO[] = {',', '1', ',', '1', ',', FLAG, ',', FLAG, 0};
  static constexpr const char* TEXT = SAME<T, s8> ? NONE : SAME<T, e4m3> ? SIGNS : SHARED == 1 ? ONE : TWO;
};

// Inline PTX cannot loop over operands. So the first table lists each width's accumulator registers after register 0,
// and the second gives the numbers of the nine operands that follow them.
#define REGISTERS_8(F) F(1) F(2) F(3)
#define REGISTERS_16(F) REGISTERS_8(F) F(4) F(5) F(6) F(7)
#define REGISTERS_24(F) REGISTERS_16(F) F(8) F(9) F(10) F(11)
#define REGISTERS_32(F) REGISTERS_24(F) F(12) F(13) F(14) F(15)
#define REGISTERS_40(F) REGISTERS_32(F) F(16) F(17) F(18) F(19)
#define REGISTERS_48(F) REGISTERS_40(F) F(20) F(21) F(22) F(23)
#define REGISTERS_56(F) REGISTERS_48(F) F(24) F(25) F(26) F(27)
#define REGISTERS_64(F) REGISTERS_56(F) F(28) F(29) F(30) F(31)
#define REGISTERS_72(F) REGISTERS_64(F) F(32) F(33) F(34) F(35)
#define REGISTERS_80(F) REGISTERS_72(F) F(36) F(37) F(38) F(39)
#define REGISTERS_88(F) REGISTERS_80(F) F(40) F(41) F(42) F(43)
#define REGISTERS_96(F) REGISTERS_88(F) F(44) F(45) F(46) F(47)
#define REGISTERS_104(F) REGISTERS_96(F) F(48) F(49) F(50) F(51)
#define REGISTERS_112(F) REGISTERS_104(F) F(52) F(53) F(54) F(55)
#define REGISTERS_120(F) REGISTERS_112(F) F(56) F(57) F(58) F(59)
#define REGISTERS_128(F) REGISTERS_120(F) F(60) F(61) F(62) F(63)
#define REGISTERS_136(F) REGISTERS_128(F) F(64) F(65) F(66) F(67)
#define REGISTERS_144(F) REGISTERS_136(F) F(68) F(69) F(70) F(71)
#define REGISTERS_152(F) REGISTERS_144(F) F(72) F(73) F(74) F(75)
#define REGISTERS_160(F) REGISTERS_152(F) F(76) F(77) F(78) F(79)
#define REGISTERS_168(F) REGISTERS_160(F) F(80) F(81) F(82) F(83)
#define REGISTERS_176(F) REGISTERS_168(F) F(84) F(85) F(86) F(87)
#define REGISTERS_184(F) REGISTERS_176(F) F(88) F(89) F(90) F(91)
#define REGISTERS_192(F) REGISTERS_184(F) F(92) F(93) F(94) F(95)
#define REGISTERS_200(F) REGISTERS_192(F) F(96) F(97) F(98) F(99)
#define REGISTERS_208(F) REGISTERS_200(F) F(100) F(101) F(102) F(103)
#define REGISTERS_216(F) REGISTERS_208(F) F(104) F(105) F(106) F(107)
#define REGISTERS_224(F) REGISTERS_216(F) F(108) F(109) F(110) F(111)
#define REGISTERS_232(F) REGISTERS_224(F) F(112) F(113) F(114) F(115)
#define REGISTERS_240(F) REGISTERS_232(F) F(116) F(117) F(118) F(119)
#define REGISTERS_248(F) REGISTERS_240(F) F(120) F(121) F(122) F(123)
#define REGISTERS_256(F) REGISTERS_248(F) F(124) F(125) F(126) F(127)

#define WGMMA_NAME(i) ",%" #i
#define WGMMA_FLOAT(i) , "+f"(d[i])
#define WGMMA_INT(i) , "+r"(d[i])
#define WGMMA_ASM(N, before, after, ...)                                                                                    \
  if constexpr (SAME<T, s8>)                                                                                                \
    asm volatile(before " {%0" REGISTERS_##N(WGMMA_NAME) "}, " after : "+r"(d[0]) REGISTERS_##N(WGMMA_INT) : __VA_ARGS__);  \
  else                                                                                                                      \
    asm volatile(before " {%0" REGISTERS_##N(WGMMA_NAME) "}, " after : "+f"(d[0]) REGISTERS_##N(WGMMA_FLOAT) : __VA_ARGS__);

// Wgmma<N> has one function for each form of the instruction on N columns, which sums over one slice of its operands.
// B is a descriptor. `ss` takes A as a descriptor too, and `rs` in registers. Both compute d = a b + (add ? d : 0).
// `sparse` takes a 2:4 matrix A and its metadata in registers, and computes d += a b.
template <int N> struct Wgmma;
#define WGMMA_WIDTH(N, i0, i1, i2, i3, i4, i5, i6, i7, i8)                                                                  \
  template <> struct Wgmma<N> {                                                                                             \
    template <class T, bool MN_MAJOR> DEV static void ss(SumOf<T>* d, u64 a, u64 b, int add) {                              \
      WGMMA_ASM(N, "{.reg .pred p; setp.ne.b32 p, %" #i2 ", 0; wgmma.mma_async.sync.aligned.m64n" #N "%" #i3,               \
                "%" #i0 ", %" #i1 ", p%" #i4 ";}",                                                                          \
                "l"(a), "l"(b), "r"(add), "C"(WgmmaType<T>::DENSE), "C"(WgmmaFlags<T, MN_MAJOR, 2>::TEXT))                  \
    }                                                                                                                       \
    template <class T, bool MN_MAJOR> DEV static void rs(SumOf<T>* d, const u32* a, u64 b, int add) {                       \
      WGMMA_ASM(N, "{.reg .pred p; setp.ne.b32 p, %" #i5 ", 0; wgmma.mma_async.sync.aligned.m64n" #N "%" #i6,               \
                "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", p%" #i7 ";}",                                          \
                "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "C"(WgmmaType<T>::DENSE),                     \
                "C"(WgmmaFlags<T, MN_MAJOR, 1>::TEXT))                                                                      \
    }                                                                                                                       \
    template <class T, bool MN_MAJOR, int SELECTOR> DEV static void sparse(SumOf<T>* d, uint4 a, u32 metadata, u64 b) {     \
      WGMMA_ASM(N, "wgmma.mma_async.sp.sync.aligned.m64n" #N "%" #i6,                                                       \
                "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", %" #i5 ", %" #i8 ", 1%" #i7 ";",                       \
                "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(metadata), "C"(WgmmaType<T>::SPARSE),                   \
                "C"(WgmmaFlags<T, MN_MAJOR, 1>::TEXT), "n"(SELECTOR))                                                       \
    }                                                                                                                       \
  };
WGMMA_WIDTH(8, 4, 5, 6, 7, 8, 9, 10, 11, 12)           WGMMA_WIDTH(136, 68, 69, 70, 71, 72, 73, 74, 75, 76)
WGMMA_WIDTH(16, 8, 9, 10, 11, 12, 13, 14, 15, 16)      WGMMA_WIDTH(144, 72, 73, 74, 75, 76, 77, 78, 79, 80)
WGMMA_WIDTH(24, 12, 13, 14, 15, 16, 17, 18, 19, 20)    WGMMA_WIDTH(152, 76, 77, 78, 79, 80, 81, 82, 83, 84)
WGMMA_WIDTH(32, 16, 17, 18, 19, 20, 21, 22, 23, 24)    WGMMA_WIDTH(160, 80, 81, 82, 83, 84, 85, 86, 87, 88)
WGMMA_WIDTH(40, 20, 21, 22, 23, 24, 25, 26, 27, 28)    WGMMA_WIDTH(168, 84, 85, 86, 87, 88, 89, 90, 91, 92)
WGMMA_WIDTH(48, 24, 25, 26, 27, 28, 29, 30, 31, 32)    WGMMA_WIDTH(176, 88, 89, 90, 91, 92, 93, 94, 95, 96)
WGMMA_WIDTH(56, 28, 29, 30, 31, 32, 33, 34, 35, 36)    WGMMA_WIDTH(184, 92, 93, 94, 95, 96, 97, 98, 99, 100)
WGMMA_WIDTH(64, 32, 33, 34, 35, 36, 37, 38, 39, 40)    WGMMA_WIDTH(192, 96, 97, 98, 99, 100, 101, 102, 103, 104)
WGMMA_WIDTH(72, 36, 37, 38, 39, 40, 41, 42, 43, 44)    WGMMA_WIDTH(200, 100, 101, 102, 103, 104, 105, 106, 107, 108)
WGMMA_WIDTH(80, 40, 41, 42, 43, 44, 45, 46, 47, 48)    WGMMA_WIDTH(208, 104, 105, 106, 107, 108, 109, 110, 111, 112)
WGMMA_WIDTH(88, 44, 45, 46, 47, 48, 49, 50, 51, 52)    WGMMA_WIDTH(216, 108, 109, 110, 111, 112, 113, 114, 115, 116)
WGMMA_WIDTH(96, 48, 49, 50, 51, 52, 53, 54, 55, 56)    WGMMA_WIDTH(224, 112, 113, 114, 115, 116, 117, 118, 119, 120)
WGMMA_WIDTH(104, 52, 53, 54, 55, 56, 57, 58, 59, 60)   WGMMA_WIDTH(232, 116, 117, 118, 119, 120, 121, 122, 123, 124)
WGMMA_WIDTH(112, 56, 57, 58, 59, 60, 61, 62, 63, 64)   WGMMA_WIDTH(240, 120, 121, 122, 123, 124, 125, 126, 127, 128)
WGMMA_WIDTH(120, 60, 61, 62, 63, 64, 65, 66, 67, 68)   WGMMA_WIDTH(248, 124, 125, 126, 127, 128, 129, 130, 131, 132)
WGMMA_WIDTH(128, 64, 65, 66, 67, 68, 69, 70, 71, 72)   WGMMA_WIDTH(256, 128, 129, 130, 131, 132, 133, 134, 135, 136)

// Orders earlier writes to registers before the instructions that follow.
DEV void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
// Closes a group of instructions, which `wgmma_wait` counts as one GEMM.
DEV void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving uses of these registers across this point.
template <class R, int N> DEV void pin(R (&registers)[N]) {
  UNROLL for (int i = 0; i < N; i++) {
    if constexpr (SAME<R, float>) asm volatile("" : "+f"(registers[i])::"memory");
    else asm volatile("" : "+r"(registers[i])::"memory");
  }
}

// Declares that an accumulator's old values are no longer needed, which frees its registers up to this point.
template <class R, int N> DEV void discard(R (&d)[N]) {
  UNROLL for (int i = 0; i < N; i++) {
    if constexpr (SAME<R, float>) asm volatile("" : "=f"(d[i]));
    else asm volatile("" : "=r"(d[i]));
  }
}

// Sets all of an accumulator. A loop whose first GEMM ignores the old values only at run time needs this before it:
// otherwise ptxas before 13.0 serialises every wgmma of the kernel.
template <class R, int N> DEV void fill(R (&d)[N], R value) {
  UNROLL for (int i = 0; i < N; i++) d[i] = value;
  pin(d);
}

// Waits until at most PENDING GEMMs are running. `finished` names the accumulators that may then be read.
template <int PENDING, typename... Registers> DEV void wgmma_wait(Registers&... finished) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  (pin(finished), ...);
}

// d = a b^T. The caller may add instructions before it commits them all as one GEMM.
template <class T, int N, int K, int A, int B>
DEV void issue_gemm_nt(Accumulator<N, SumOf<T>>& d, Tile<T, 64, K, A> a, Tile<T, N, K, B> b) {
  discard(d), wgmma_fence();
  UNROLL for (int k = 0; k < K * sizeof(T) / 32; k++) Wgmma<N>::template ss<T, false>(d, a.k_major(k), b.k_major(k), k > 0);
}

// Each function below starts one GEMM. The types of its arguments make their shapes agree.

// d = a b^T
template <class T, int N, int K, int A, int B>
DEV void start_gemm_nt(Accumulator<N, SumOf<T>>& d, Tile<T, 64, K, A> a, Tile<T, N, K, B> b) {
  issue_gemm_nt(d, a, b);
  wgmma_commit();
}
template <class T, int N, int K, int B>
DEV void start_gemm_nt(Accumulator<N, SumOf<T>>& d, Operand<T, K>& a, Tile<T, N, K, B> b) {
  discard(d), pin(a), wgmma_fence();
  UNROLL for (int k = 0; k < K * sizeof(T) / 32; k++) Wgmma<N>::template rs<T, false>(d, a + 4 * k, b.k_major(k), k > 0);
  wgmma_commit();
}
// d = a^T b
template <class T, int N, int K, int A, int B> DEV void start_gemm_tn(Accumulator<N>& d, Tile<T, K, 64, A> a, Tile<T, K, N, B> b) {
  discard(d), wgmma_fence();
  UNROLL for (int k = 0; k < K / 16; k++) Wgmma<N>::template ss<T, true>(d, a.mn_major(k), b.mn_major(k), k > 0);
  wgmma_commit();
}
// d = a b + (add ? d : 0)
template <class T, int N, int K, int B> DEV void start_gemm_nn(Accumulator<N>& d, Operand<T, K>& a, Tile<T, K, N, B> b, bool add) {
  pin(d), pin(a), wgmma_fence();
  UNROLL for (int k = 0; k < K / 16; k++) Wgmma<N>::template rs<T, true>(d, a + 4 * k, b.mn_major(k), add || k > 0);
  wgmma_commit();
}
