// Reads an int4 cache. Values stay quantized until they are used, so that nothing waits for a load early.
#pragma once

#include "kernels/kv/chunk.h"

// What holds the values of one chunk.
template <int Elements>
struct Nibbles {
  using Type = uint;
};

template <>
struct Nibbles<4> {
  using Type = ushort;
};

struct Int4Chunk {
  uint nibbles;
  uint grid;
};

// 1 or -1, or else 0 or NaN for such a group. With no branch, the compiler computes it once for a whole chunk.
FM_FUNC float sign_of(Int4Grid grid) {
  const uint kept = grid.is_zero() ? 0u : ~0u, nan = grid.is_nan() ? 0x7fc00000u : 0u;
  return as_type<float>(((0x3f800000u | (grid.bits & 16u) << 27) & kept) | nan);
}

// Conversions from integers are slow. This is for one below 2^23.
FM_FUNC float float_of(int small) { return as_type<float>(0x4b000000u | uint(small)) - 8388608.0f; }

// The value likewise goes into a float's mantissa, at a place where its lowest bit is worth an int8 of 1. `start` makes
// up for that float's offset, and both multiply-adds are exact.
FM_FUNC float element_in(Int4Chunk quantized, int index) {
  const Int4Grid grid = Int4Grid{quantized.grid};
  const float step = sign_of(grid) * float_of(grid.step_size());
  const uint place = index % 2 == 0 ? 8u : 12u;
  const uint offset = (grid.exponent() + 23u - place) << 23;
  const uint pair = index < 2 ? quantized.nibbles << 8 : quantized.nibbles >> (index / 2 * 8 - 8);
  const float start = fma(as_type<float>(offset), step, sign_of(grid) * as_type<float>(grid.start_as_float()));
  return fma(as_type<float>(offset | (pair & (15u << place))), -step, start);
}

template <>
struct Reader<kInt4> {
  using Stored = Nibbles<kChunkElements>::Type;
  using Loaded = Int4Chunk;

  const device Stored* address;
  const device ushort* grid;
  bool present;

  static FM_FUNC Reader of(const device Stored* at, const device uchar* its_grid, bool is_present) {
    return Reader{at, reinterpret_cast<const device ushort*>(its_grid), is_present};
  }

  FM_FUNC Int4Chunk load() const {
    Int4Chunk quantized = Int4Chunk{0u, 0u};
    if (present) quantized = Int4Chunk{uint(*address), uint(*grid)};
    return quantized;
  }
};
