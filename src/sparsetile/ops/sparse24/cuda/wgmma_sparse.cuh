// The sparse warpgroup product for TILE_TOKENS tokens, with the weight in registers and x in shared memory.
#pragma once
#include "problem.cuh"

// Operands 0 to 5 are the inputs, so that their numbers do not depend on the tile. Each 16 tokens add 8 sums.
#define EIGHT(i) SUM(d[i]), SUM(d[i + 1]), SUM(d[i + 2]), SUM(d[i + 3]), \
                 SUM(d[i + 4]), SUM(d[i + 5]), SUM(d[i + 6]), SUM(d[i + 7])
#define NAMES_16 "%6,%7,%8,%9,%10,%11,%12,%13"
#define NAMES_32 NAMES_16 ",%14,%15,%16,%17,%18,%19,%20,%21"
#define NAMES_48 NAMES_32 ",%22,%23,%24,%25,%26,%27,%28,%29"
#define NAMES_64 NAMES_48 ",%30,%31,%32,%33,%34,%35,%36,%37"
#define NAMES_80 NAMES_64 ",%38,%39,%40,%41,%42,%43,%44,%45"
#define NAMES_96 NAMES_80 ",%46,%47,%48,%49,%50,%51,%52,%53"
#define NAMES_112 NAMES_96 ",%54,%55,%56,%57,%58,%59,%60,%61"
#define NAMES_128 NAMES_112 ",%62,%63,%64,%65,%66,%67,%68,%69"
#define NAMES_144 NAMES_128 ",%70,%71,%72,%73,%74,%75,%76,%77"
#define NAMES_160 NAMES_144 ",%78,%79,%80,%81,%82,%83,%84,%85"
#define NAMES_176 NAMES_160 ",%86,%87,%88,%89,%90,%91,%92,%93"
#define NAMES_192 NAMES_176 ",%94,%95,%96,%97,%98,%99,%100,%101"
#define NAMES_208 NAMES_192 ",%102,%103,%104,%105,%106,%107,%108,%109"
#define NAMES_224 NAMES_208 ",%110,%111,%112,%113,%114,%115,%116,%117"
#define NAMES_240 NAMES_224 ",%118,%119,%120,%121,%122,%123,%124,%125"
#define NAMES_256 NAMES_240 ",%126,%127,%128,%129,%130,%131,%132,%133"
#define SUMS_16 EIGHT(0)
#define SUMS_32 SUMS_16, EIGHT(8)
#define SUMS_48 SUMS_32, EIGHT(16)
#define SUMS_64 SUMS_48, EIGHT(24)
#define SUMS_80 SUMS_64, EIGHT(32)
#define SUMS_96 SUMS_80, EIGHT(40)
#define SUMS_112 SUMS_96, EIGHT(48)
#define SUMS_128 SUMS_112, EIGHT(56)
#define SUMS_144 SUMS_128, EIGHT(64)
#define SUMS_160 SUMS_144, EIGHT(72)
#define SUMS_176 SUMS_160, EIGHT(80)
#define SUMS_192 SUMS_176, EIGHT(88)
#define SUMS_208 SUMS_192, EIGHT(96)
#define SUMS_224 SUMS_208, EIGHT(104)
#define SUMS_240 SUMS_224, EIGHT(112)
#define SUMS_256 SUMS_240, EIGHT(120)

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define QUOTE(a) #a
#define TEXT(a) QUOTE(a)

// After the flag that accumulates come the signs of floats, and whether 16-bit x is summed down its lines.
#if INPUT == F16
#define FORM "k32.f32.f16.f16"
#elif INPUT == B16
#define FORM "k32.f32.bf16.bf16"
#elif INPUT == E4M3
#define FORM "k64.f32.e4m3.e4m3"
#define FLAGS "1, 1, 1"
#else
#define FORM "k64.s32.s8.s8"
#define FLAGS "1"
#endif
#if !EIGHT_BIT
#define FLAGS "1, 1, 1, " TEXT(X_DOWN)
#endif

#define WGMMA_SPARSE(selector)                                                                        \
  asm volatile("wgmma.mma_async.sp.sync.aligned.m64n" TEXT(TILE_TOKENS) FORM                          \
               " {" JOIN(NAMES_, TILE_TOKENS) "}, {%0, %1, %2, %3}, %4, %5, " selector ", " FLAGS ";" \
               : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w), "+l"(b), "+r"(positions), JOIN(SUMS_, TILE_TOKENS))

// d += a b
template <int SELECTOR> DEV void wgmma_sparse(Sum (&d)[TILE_TOKENS / 2], uint4 a, u32 positions, u64 b) {
  if constexpr (SELECTOR) WGMMA_SPARSE("1");
  else WGMMA_SPARSE("0");
}
