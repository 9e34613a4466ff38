// Runs of neighbouring elements, held in registers as they lie in memory.
#pragma once
#include "element.cuh"

using Element = Half<BF16>;  // where elements have 16 bits
constexpr int VECTOR = 16 / BYTES;  // elements

// COUNT elements of SIZE bytes each: bools, the kernel's 16-bit type, or floats. Moved by the widest access that fits.
template <int SIZE, int COUNT> struct Piece {
  static constexpr int LENGTH = SIZE * COUNT, WORDS = (LENGTH + 3) / 4;
  u32 words[WORDS] = {};

  DEV void load(const char* row, int column) {
    const char* at = row + column * SIZE;
    if constexpr (LENGTH == 1) words[0] = *(const unsigned char*)at;
    if constexpr (LENGTH == 2) words[0] = *(const unsigned short*)at;
    if constexpr (LENGTH == 4) words[0] = *(const u32*)at;
    if constexpr (LENGTH == 8) {
      const uint2 pair = *(const uint2*)at;
      words[0] = pair.x, words[1] = pair.y;
    }
    if constexpr (LENGTH >= 16) {
      UNROLL for (int i = 0; i < WORDS; i += 4) {
        const uint4 quad = ((const uint4*)at)[i / 4];
        words[i] = quad.x, words[i + 1] = quad.y, words[i + 2] = quad.z, words[i + 3] = quad.w;
      }
    }
  }
  DEV bool is_set(int i) const { return words[i / 4] & 0xffu << i % 4 * 8; }
  // Zeroes the elements whose counterparts in `other` are zero.
  DEV void clear_like(const Piece& other) {
    UNROLL for (int i = 0; i < WORDS; i++) {
      if constexpr (SIZE == 4) words[i] = other[i] == 0.f ? 0 : words[i];
      // Adding 0x7fff carries into a half's sign bit unless its magnitude is zero.
      else words[i] &= (((other.words[i] & 0x7fff7fff) + 0x7fff7fff) >> 15 & 0x00010001) * 0xffff;
    }
  }
  DEV float operator[](int i) const {
    if constexpr (SIZE == 4) {
      return __uint_as_float(words[i]);
    } else {
      u32 pair = words[i / 2];
      // Keeps the compiler from widening a single bf16 right behind its load, and so waiting for it there.
      if (BF16 && COUNT == 1) asm volatile("" : "+r"(pair));
      return i % 2 ? unpack<Element>(pair).y : unpack<Element>(pair).x;
    }
  }
};

// Rounds one element, or one vector, to the kernel's type and writes it.
template <int COUNT> DEV void store(char* row, int column, const float (&values)[COUNT]) {
  char* at = row + column * BYTES;
  if constexpr (COUNT == 1 && BYTES == 4) {
    *(float*)at = values[0];
  } else if constexpr (COUNT == 1) {
    *(unsigned short*)at = pack<Element>(values[0], 0.f);
  } else {
    u32 words[4];
    UNROLL for (int i = 0; i < 4; i++) {
      if constexpr (BYTES == 4) words[i] = __float_as_uint(values[i]);
      else words[i] = pack<Element>(values[2 * i], values[2 * i + 1]);
    }
    *(uint4*)at = uint4{words[0], words[1], words[2], words[3]};
  }
}
