// Reads a quantised cache. Its codes stay as they are until they are used, so that nothing waits for a load early.
#pragma once

#include "chunk.h"
#include "code_format.h"

template <int Count>
struct Words {
  vec<uint, Count> at;
};

template <>
struct Words<1> {
  uint at[1];
};

// The codes of one chunk's elements.
using CodeWords = Words<kChunkElements / 4>;

struct Codes {
  CodeWords words;
  uint exponent;
};

// Conversions from integers are slow. Instead the code goes into the mantissa of a float whose exponent gives it the
// right worth there, and the same float with a code of zero is subtracted.
FM_FUNC float element_in(Codes codes, int index) {
  const uint low_place = (codes.exponent + 23u) << 23;
  const float zero =
      index % 2 == 0 ? as_type<float>(low_place | 0x80u) : as_type<float>(low_place | 0x8000u) * (1.0f / 256.0f);
  const uint pair = codes.words.at[index / 4] >> (index / 2 % 2 * 16);
  return as_type<float>((pair & (index % 2 == 0 ? 0xffu : 0xff00u)) ^ as_type<uint>(zero)) - zero;
}

FM_FUNC Chunk widened(Codes codes) {
  Chunk chunk;
  FM_EACH (word, 4) {
    const int first = word * kChunkElements / 4;
    chunk[word] = word_of<Element>(element_in(codes, first), element_in(codes, first + kChunkElements / 8));
  }
  return chunk;
}

// As ChunkSource.
struct CodeSource {
  const device CodeWords* address;
  const device uchar* exponent;
  bool present;

  FM_FUNC Codes load() const {
    Codes codes;
    FM_EACH (word, kChunkElements / 4) codes.words.at[word] = 0u;
    codes.exponent = 0u;
    if (present) {
      codes.words = *address;
      codes.exponent = uint(*exponent);
    }
    return codes;
  }
};
