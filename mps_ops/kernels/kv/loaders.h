// Where the chunks of q, k and v lie: in dense rows, a ring or pages, in any number format. No main loop knows which.
#pragma once

#include "kernels/common/mask.h"
#include "kernels/common/specialization.h"
#include "kernels/kv/int4.h"
#include "kernels/kv/int8.h"
#include "kernels/kv/pages.h"

// One key/value head's queries, or anything else that has a row for each, by packed row.
struct QueryRows {
  using Located = ChunkSource;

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

// A mask's labels are for steps that start on multiples of their size, and such steps meet the fewest pages.
FM_FUNC bool steps_are_aligned() { return mask_storage != kAbsent || page_size > 0; }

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
    const uint offset = slot.page * page_stride + slot.first * token_stride + uint(column);
    // In bytes, or the compiler scales each load's address anew.
    const ulong bytes_ahead = ulong(uint(slot.ahead) * uint(sizeof(T))) * token_stride;
    return reinterpret_cast<const device T*>(reinterpret_cast<const device uchar*>(base + offset) + bytes_ahead);
  }
};

template <typename T>
FM_FUNC Plane<T> plane_of(const device T* tensor, const constant Strides& strides, int batch, int head) {
  return Plane<T>{tensor + batch * strides.batch + head * strides.head, uint(strides.batch), uint(strides.token)};
}

// One head's keys or values, from some column on. Those outside `keys` may hold NaN, so they are absent.
template <int Format>
struct CacheRows {
  using Located = Reader<Format>;

  Plane<typename Reader<Format>::Stored> chunks;
  Plane<uchar> exponents;
  Pages pages;
  Span keys;
  int dim;
  int rotation;  // these two describe a ring
  int slots;

  // Of key `first + ahead`. With pages, adding the two must carry nothing out of the bits below kPageAlignment.
  FM_FUNC Located at(int first, int ahead, int chunk) const {
    const bool has_begun = !(steps_are_aligned() || kOwnsKeys) || ahead >= keys.begin - first;
    const bool present = has_begun && ahead < keys.end - first && chunk * kChunkElements < dim;
    const Slot slot = slot_of(first, ahead);
    const int group = chunk * kChunkElements / kGroupSize;
    return Located::of(chunks.at(slot, chunk), exponents.at(slot, group * exponent_bytes(Format)), present);
  }

  FM_FUNC Slot slot_of(int first, int ahead) const {
    if (is_ring != 0) return Slot{0u, uint(wrap_once(first + rotation + ahead, slots)), 0};
    if (page_size <= 0) return Slot{0u, uint(first), ahead};
    // Loads within kPageAlignment keys share a look-up, as long as no condition guards it. An absent key's page is
    // unused.
    const int key = first + (ahead & -kPageAlignment);
    const int page = pages.number_of(max(min(key, keys.end - 1), 0));
    return Slot{uint(page), uint(pages.place_in_page(key)), ahead & (kPageAlignment - 1)};
  }
};

using KeyRows = CacheRows<kKeyFormat>;
using ValueRows = CacheRows<kValueFormat>;
using StoredKey = Reader<kKeyFormat>::Stored;
using StoredValue = Reader<kValueFormat>::Stored;
