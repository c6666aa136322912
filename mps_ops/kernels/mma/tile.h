// The operands of matrix products: tiles in the registers of a SIMD-group, and rows staged in threadgroup memory.
#pragma once

#include "kernels/common/results.h"

FM_CONST int kTileKeys = kStepKeys;

// Four lanes share a row, and take turns at runs of this many adjacent columns. A lane has a row in each block of rows.
FM_CONST int kRun = 2;
FM_CONST int kRowLanes = 4;
FM_CONST int kLaneRows = kSimdgroupRows / kBlock;

static_assert(kSimdgroupRows % kBlock == 0 && kTileKeys % kBlock == 0, "tiles are whole blocks");

// Within its threadgroup's.
FM_FUNC int first_row_of(uint simdgroup) { return int(simdgroup / uint(kHeadSlices)) * kSimdgroupRows; }
FM_FUNC int slice_of(uint simdgroup) { return int(simdgroup % uint(kHeadSlices)); }

// The SIMD-group's rows by `Columns` columns, in float32. Shared code names an element by its place among the lane's
// own, and TileLane gives its row and column. Only a lowering uses `runs`.
template <int Columns>
struct Tile {
  FM_CONST int kHeld = Columns / kRowLanes;  // by a lane, of each of its rows
  FM_CONST int kRuns = kHeld / kRun;

  vec<float, kRun> runs[kLaneRows][kRuns];

  FM_FUNC float at(int row, int nth) const { return runs[row][nth / kRun][nth % kRun]; }
  FM_FUNC void set(int row, int nth, float value) { runs[row][nth / kRun][nth % kRun] = value; }
  FM_FUNC void rescale(int row, float factor) {
    FM_EACH (run, kRuns) runs[row][run] *= factor;
  }
  FM_FUNC void add(const thread Tile& other) {
    FM_EACH (row, kLaneRows) {
      FM_EACH (run, kRuns) runs[row][run] += other.runs[row][run];
    }
  }
  FM_FUNC void clear() {
    FM_EACH (row, kLaneRows) {
      FM_EACH (run, kRuns) runs[row][run] = vec<float, kRun>(0.0f);
    }
  }
};

// How far a lane's nth element of a row lies from its first.
FM_FUNC constexpr int columns_ahead(int nth) { return nth / kRun * (kRowLanes * kRun) + nth % kRun; }

// A row's first `Columns` columns.
template <int Columns, typename AnyTile>
FM_FUNC void store_runs(OutputRow destination, const thread AnyTile& tile, int row, int first_column) {
  FM_EACH (run, Columns / (kRowLanes * kRun))
    destination.store<kRun>(first_column + columns_ahead(run * kRun), tile.runs[row][run]);
}

using ScoreTile = Tile<kTileKeys>;

// How much each key of a tile counts in a row's output, and how much the output so far still does.
struct Weights {
  ScoreTile of_keys;
  float of_past[kLaneRows];
};

// Rows of `Width` elements in threadgroup memory. One chunk of padding puts a column's elements in different banks.
template <int Width>
struct PaddedRows {
  FM_CONST int kChunks = Width / kChunkElements;
  FM_CONST int kPitch = kChunks + 1;
  FM_CONST int kElementPitch = kPitch * kChunkElements;

  threadgroup Chunk* base;

  FM_FUNC threadgroup Chunk* chunk_at(int row, int chunk) const { return base + row * kPitch + chunk; }
  FM_FUNC const threadgroup Element* element_at(int row, int column) const {
    return reinterpret_cast<const threadgroup Element*>(base) + row * kElementPitch + column;
  }
  FM_FUNC PaddedRows from_row(int row) const { return PaddedRows{chunk_at(row, 0)}; }
  FM_FUNC PaddedRows from_column(int column) const { return PaddedRows{base + column / kChunkElements}; }
};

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
