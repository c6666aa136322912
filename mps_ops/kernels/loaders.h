// Where the chunks of q, k and v lie. How a cache is stored is known only here.
#pragma once

#include "codes.h"
#include "mask.h"
#include "pages.h"
#include "specialisation.h"

// One key/value head's queries, or anything else that has a row for each, by packed row.
struct QueryRows {
  const device Chunk* base;
  int64_t head_stride;
  uint token_stride;
  int end;
  int dim;

  FM_FUNC ChunkSource at(int first, int ahead, int chunk) const {
    const int row = first + ahead;
    return ChunkSource{base + head_in_group(row) * head_stride + (uint(token_of(row)) * token_stride + uint(chunk)),
                       row < end && chunk * kChunkElements < dim};
  }
};

#if FM_QUANTISED
using StoredChunk = CodeWords;
using CacheChunk = Codes;
using CacheSource = CodeSource;
#else
using StoredChunk = Chunk;
using CacheChunk = Chunk;
using CacheSource = ChunkSource;
#endif

// A key's place. A dense cache's loads share `first` and differ in a constant `ahead`, so each costs one add.
struct Slot {
  uint page;
  uint first;
  int ahead;
};

// One head's part of a cache's tensor.
template <typename T>
struct Plane {
  const device T* base;
  uint page_stride;
  uint token_stride;

  FM_FUNC const device T* at(Slot slot, int column) const {
    return base + (slot.page * page_stride + slot.first * token_stride + uint(column)) +
           ulong(slot.ahead) * token_stride;
  }
};

template <typename T>
FM_FUNC Plane<T> plane_of(const device T* tensor, const constant Strides& strides, int batch, int head) {
  return Plane<T>{tensor + batch * strides.batch + head * strides.head, uint(strides.batch), uint(strides.token)};
}

// One head's keys or values, from some column on. Those outside `keys` may hold NaN, so they are absent.
struct CacheRows {
  Plane<StoredChunk> chunks;
  Plane<uchar> exponents;
  Pages pages;
  Span keys;
  int dim;
  int rotation;  // these two describe a ring
  int slots;

  // Of key `first + ahead`.
  FM_FUNC CacheSource at(int first, int ahead, int chunk) const {
    // Only a tile that lies on a grid of its own, a mask's or backward_dkv's, starts before the first key.
    const bool has_begun = (mask_storage == kAbsent && !kOwnsKeys) || ahead >= keys.begin - first;
    const bool has_key = has_begun && ahead < keys.end - first;
    const bool present = has_key && chunk * kChunkElements < dim;
    const Slot slot = slot_of(first, ahead, has_key);
#if FM_QUANTISED
    return CodeSource{chunks.at(slot, chunk), exponents.at(slot, chunk * kChunkElements / kCodeGroup), present};
#else
    return ChunkSource{chunks.at(slot, chunk), present};
#endif
  }

  FM_FUNC Slot slot_of(int first, int ahead, bool has_key) const {
    if (is_ring != 0) return Slot{0u, uint(wrap_once(first + rotation + ahead, slots)), 0};
    if (page_size <= 0) return Slot{0u, uint(first), ahead};
    return Slot{has_key ? uint(pages.number_of(first + ahead)) : 0u, uint(pages.place_in_page(first + ahead)), 0};
  }
};
