// Rows of q, k and v travel as raw 16-byte chunks, whatever their dtype.
#pragma once

#include "kernels/common/dialect.h"

using Chunk = uint4;

FM_CONST int kChunkElements = kChunkBytes / int(sizeof(Element));

template <typename T>
FM_FUNC float element_of(Chunk chunk, int index);

template <>
FM_FUNC float element_of<float>(Chunk chunk, int index) {
  return as_type<float>(uint(chunk[index]));
}

template <>
FM_FUNC float element_of<half>(Chunk chunk, int index) {
  const half2 pair = as_type<half2>(uint(chunk[index / 2]));
  return float(pair[index % 2]);
}

// A bfloat is the upper half of a float.
template <>
FM_FUNC float element_of<bfloat>(Chunk chunk, int index) {
  const uint pair = chunk[index / 2];
  return as_type<float>(index % 2 == 0 ? pair << 16 : pair & 0xffff0000u);
}

FM_FUNC float element_in(Chunk chunk, int index) { return element_of<Element>(chunk, index); }

// The word that holds one element or two, which the dtype must represent exactly.
template <typename T>
FM_FUNC uint word_of(float first, float second);

template <>
FM_FUNC uint word_of<float>(float first, float) {
  return as_type<uint>(first);
}

template <>
FM_FUNC uint word_of<half>(float first, float second) {
  return as_type<uint>(half2(half(first), half(second)));
}

template <>
FM_FUNC uint word_of<bfloat>(float first, float second) {
  return as_type<uint>(first) >> 16 | (as_type<uint>(second) & 0xffff0000u);
}

FM_FUNC Chunk widened(Chunk chunk) { return chunk; }

template <typename Quantized>
FM_FUNC Chunk widened(Quantized quantized) {
  Chunk chunk;
  FM_EACH (word, 4) {
    const int first = word * kChunkElements / 4;
    chunk[word] = word_of<Element>(element_in(quantized, first), element_in(quantized, first + kChunkElements / 8));
  }
  return chunk;
}

// Where a chunk lies, in some number format, and how it is read. An absent one counts as zeros, and is not read.
template <int Format>
struct Reader;

template <>
struct Reader<kPlain> {
  using Stored = Chunk;
  using Loaded = Chunk;

  const device Chunk* address;
  bool present;

  static FM_FUNC Reader of(const device Chunk* at, const device uchar*, bool is_present) {
    return Reader{at, is_present};
  }

  FM_FUNC Chunk load() const {
    Chunk chunk = Chunk(0u);
    if (present) chunk = *address;
    return chunk;
  }
};

using ChunkSource = Reader<kPlain>;
