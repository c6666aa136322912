// Reads an int8 cache. Values stay quantized until they are used, so that nothing waits for a load early.
#pragma once

#include "kernels/kv/chunk.h"

template <int Count>
struct Words {
  vec<uint, Count> at;
};

template <>
struct Words<1> {
  uint at[1];
};

// One chunk's elements, quantized.
using Int8Words = Words<kChunkElements / 4>;

struct Int8Chunk {
  Int8Words words;
  uint exponent;
};

// Conversions from integers are slow. Instead the int8 goes into the mantissa of a float whose exponent gives it the
// right worth there, and the same float with an int8 of zero is subtracted.
FM_FUNC float element_in(Int8Chunk quantized, int index) {
  const uint low_place = (quantized.exponent + 23u) << 23;
  const float zero =
      index % 2 == 0 ? as_type<float>(low_place | 0x80u) : as_type<float>(low_place | 0x8000u) * (1.0f / 256.0f);
  const uint pair = quantized.words.at[index / 4] >> (index / 2 % 2 * 16);
  return as_type<float>((pair & (index % 2 == 0 ? 0xffu : 0xff00u)) ^ as_type<uint>(zero)) - zero;
}

template <>
struct Reader<kInt8> {
  using Stored = Int8Words;
  using Loaded = Int8Chunk;

  const device Int8Words* address;
  const device uchar* exponent;
  bool present;

  static FM_FUNC Reader of(const device Int8Words* at, const device uchar* its_exponent, bool is_present) {
    return Reader{at, its_exponent, is_present};
  }

  FM_FUNC Int8Chunk load() const {
    Int8Chunk quantized;
    FM_EACH (word, kChunkElements / 4) quantized.words.at[word] = 0u;
    quantized.exponent = 0u;
    if (present) {
      quantized.words = *address;
      quantized.exponent = uint(*exponent);
    }
    return quantized;
  }
};
