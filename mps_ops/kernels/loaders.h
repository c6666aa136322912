// Where the chunks of q, k and v lie. How a cache is stored is known only here.
#pragma once

#include "chunk.h"
#include "mask.h"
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

// One head's keys or values. Those outside `keys` may hold NaN, so they are absent.
struct CacheRows {
  const device Chunk* base;
  uint token_stride;
  Span keys;
  int dim;
  int rotation;  // these two describe a ring
  int slots;
  bool may_start_early;  // a tile, before the first key

  // Of key `first + ahead`. A caller's loads share `first` and differ in a constant `ahead`, so each costs one add.
  FM_FUNC ChunkSource at(int first, int ahead, int chunk) const {
    const bool has_begun = !may_start_early || ahead >= keys.begin - first;
    const bool present = has_begun && ahead < keys.end - first && chunk * kChunkElements < dim;
    if (is_ring != 0) {
      return ChunkSource{base + (uint(wrap_once(first + rotation + ahead, slots)) * token_stride + uint(chunk)),
                         present};
    }
    return ChunkSource{base + (uint(first) * token_stride + uint(chunk)) + ulong(ahead) * token_stride, present};
  }
};
