// The operands of matrix products: tiles in the registers of a SIMD-group, and rows staged in threadgroup memory.
#pragma once

#include "kernels/common/work.h"

FM_CONST int kTileKeys = kStepKeys;

// In each block of a tile, a lane holds two adjacent columns of one row. The lowering says which.
FM_CONST int kRowBlocks = kSimdgroupRows / kBlock;
FM_CONST int kKeyBlocks = kTileKeys / kBlock;
FM_CONST int kValueBlocks = kValueWidth / kBlock;

static_assert(kRows == kSimdgroups * kSimdgroupRows, "each SIMD-group has rows of its own");
static_assert(kSimdgroupRows % kBlock == 0 && kTileKeys % kBlock == 0, "tiles are whole blocks");

// The SIMD-group's query rows by `ColumnBlocks` blocks, in float32.
template <int ColumnBlocks>
struct Tile {
  float2 at[kRowBlocks][ColumnBlocks];

  FM_FUNC Tile() {
    FM_EACH (row, kRowBlocks) {
      FM_EACH (column, ColumnBlocks) at[row][column] = float2(0.0f);
    }
  }
};

using ScoreTile = Tile<kKeyBlocks>;

template <int ColumnBlocks>
FM_FUNC void rescale(thread Tile<ColumnBlocks>& tile, int row, float factor) {
  FM_EACH (column, ColumnBlocks) tile.at[row][column] *= factor;
}

// How much each key of a tile counts in a row's output, and how much the output so far still does.
struct Weights {
  ScoreTile of_keys;
  float of_past[kRowBlocks];
};

// Rows of `Width` elements in threadgroup memory. One chunk of padding puts a column's elements in different banks.
template <int Width>
struct StagedRows {
  FM_CONST int kChunks = Width / kChunkElements;
  FM_CONST int kPitch = kChunks + 1;
  FM_CONST int kElementPitch = kPitch * kChunkElements;

  threadgroup Chunk* base;

  FM_FUNC threadgroup Chunk* chunk_at(int row, int chunk) const { return base + row * kPitch + chunk; }
  FM_FUNC const threadgroup Element* element_at(int row, int column) const {
    return reinterpret_cast<const threadgroup Element*>(base) + row * kElementPitch + column;
  }
  FM_FUNC StagedRows from_row(int row) const { return StagedRows{chunk_at(row, 0)}; }
  FM_FUNC StagedRows from_column(int column) const { return StagedRows{base + column / kChunkElements}; }
};

using StagedKeys = StagedRows<kKeyWidth>;  // queries too
using StagedValues = StagedRows<kValueWidth>;

// A chunk on its way to threadgroup memory waits in registers, so that its load overlaps the arithmetic.
template <typename Loaded>
struct HeldTransfer {
  FM_CONST bool kWritesAtStart = false;

  Loaded held;

  template <typename Source>
  FM_FUNC void start(threadgroup Chunk*, Source source) {
    held = source.load();
  }
  FM_FUNC void finish(threadgroup Chunk* destination) const { *destination = widened(held); }

  // Does nothing: Metal has no prefetch, and quantized values go without one.
  template <typename Source>
  static FM_FUNC void prefetch(Source) {}
};
