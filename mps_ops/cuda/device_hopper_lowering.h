// The tile verbs on Hopper's wgmma, for 16-bit dtypes. See kernels/mma/lowering.h.
#pragma once

#include "cuda/tensor_cores.h"
#include "cuda/wgmma.h"

FM_CONST int kWarpgroupThreads = 4 * kSimdWidth;
FM_CONST int kProductRows = 64;
FM_CONST int kProductDepth = 16;
FM_CONST bool kFusesExponents = true;

static_assert(kSimdgroupRows == 16 && kRows % kProductRows == 0, "a wgmma takes 16 rows from each of four warps");

// wgmma's 128-byte swizzle. Each 8 rows are cut into blocks of 8 chunks, and a row's number permutes its chunks within
// a block. The base is a multiple of a block's size.
template <int Width>
struct StagedRows {
  FM_CONST int kChunks = Width / kChunkElements;
  FM_CONST int kPitch = round_up(kChunks, 8);
  FM_CONST int kBlockBytes = 8 * 8 * kChunkBytes;

  Chunk* base;

  // In bytes, as if there were no swizzle.
  static FM_FUNC constexpr int offset_of(int row, int column) {
    return row * kPitch * kChunkBytes + column / 64 * kBlockBytes + column % 64 * int(sizeof(Element));
  }

  FM_FUNC Chunk* chunk_at(uint row, uint chunk) const {
    return base + row / 8 * 8 * kPitch + row % 8 * 8 + (chunk ^ row % 8);
  }
  FM_FUNC StagedRows from_row(int row) const { return {base + offset_of(row, 0) / kChunkBytes}; }
  FM_FUNC StagedRows from_column(int column) const { return {base + offset_of(0, column) / kChunkBytes}; }

  FM_FUNC Descriptor descriptor() const {
    constexpr ulong kSwizzled = 1ul << 62, kStrides = ulong(kBlockBytes / kChunkBytes) << 16 | ulong(8 * kPitch) << 32;
    return {shared_address(base) / kChunkBytes | kStrides | kSwizzled};
  }
};

FM_FUNC uint loader_index() { return threadIdx.x % kWarpgroupThreads; }

// The loaders fill the first `Columns` columns. A thread keeps its place in the blocks, so that each address is one
// register plus a constant.
template <int Rows, int Columns, int Width, typename Source>
FM_FUNC void send_columns(StagedRows<Width> to, Source source, int first) {
  constexpr int kRowsAtOnce = kWarpgroupThreads / 8, kChunks = Columns / kChunkElements;
  static_assert(Rows % kRowsAtOnce == 0, "every thread has a row in each turn");
  const int row = loader_index() / 8, chunk = loader_index() % 8;
  Chunk* const own = to.chunk_at(row, chunk);
  FM_EACH (turn, Rows / kRowsAtOnce) {
    const Chunk* const from = source.at(first + row, turn * kRowsAtOnce, chunk).address;
    FM_EACH (block, ceil_div(kChunks, 8)) {
      if (8 * (block + 1) > kChunks && 8 * block + chunk >= kChunks) continue;
      const bool present = source.at(first + row, turn * kRowsAtOnce, 8 * block + chunk).present;
      Transfer().start(own + to.offset_of(turn * kRowsAtOnce, 64 * block) / kChunkBytes, {from + 8 * block, present});
    }
  }
}

template <int Rows, int Width, typename Source>
FM_FUNC void send(StagedRows<Width> to, Source source, int first) {
  send_columns<Rows, Width>(to, source, first);
}

template <int Width>
FM_FUNC ScoreTile multiply_transposed(StagedRows<Width> queries, StagedRows<Width> keys, uint) {
  ScoreTile products;
  const Descriptor left = queries.descriptor(), right = keys.descriptor();
  begin_product();
  wgmma_transposed<false>(products, left, right);
  FM_EACH (step, Width / kProductDepth - 1) {
    const int ahead = keys.offset_of(0, (step + 1) * kProductDepth);
    wgmma_transposed<true>(products, left.advanced(ahead), right.advanced(ahead));
  }
  end_product();
  return products;
}

// The left operands of a tile's product with the values.
struct RoundedWeights {
  uint4 of_step[kTileKeys / kProductDepth];

  RoundedWeights() = default;
  FM_FUNC explicit RoundedWeights(const ScoreTile& weights) {
    FM_EACH (step, kTileKeys / kProductDepth) of_step[step] = weights_operand(weights, 0, step);
  }
};

// Adds to the tile's first `Count` columns.
template <int Count, int Columns, int Width>
FM_FUNC void add_to_columns(Tile<Columns>& output, const RoundedWeights& weights, StagedRows<Width> values) {
  const Descriptor right = values.descriptor();
  FM_EACH (step, kTileKeys / kProductDepth) {
    wgmma_add<0, Count>(output, weights.of_step[step], right.advanced(values.offset_of(step * kProductDepth, 0)));
  }
}

template <int Columns, int Width>
FM_FUNC void accumulate(Tile<Columns>& output, const Weights& weights, StagedRows<Width> values, uint) {
  FM_EACH (row, kLaneRows) output.rescale(row, weights.of_past[row]);
  RoundedWeights rounded(weights.of_keys);
  pin(output);
  begin_product();
  add_to_columns<Columns>(output, rounded, values);
  end_product();
}

// In 16 bits, a row's four runs would fill half a sector of memory. So neighbouring lanes trade every other run first.
template <int Columns, typename AnyTile>
FM_FUNC void store_row(OutputRow destination, bool is_present, const AnyTile& tile, int row, int first_column) {
  if (sizeof(Output) != 2 || aligned_output == 0) {
    if (is_present) store_runs<Columns>(destination, tile, row, first_column);
    return;
  }
  constexpr int kPairs = Columns / (2 * kBlock);
  const bool is_odd = first_column & kRun;
  vec<uint, 2> words[kPairs];
  FM_EACH (pair, kPairs) {
    const uint left = round_pair(tile.runs[row][2 * pair]), right = round_pair(tile.runs[row][2 * pair + 1]);
    const uint traded = simd_shuffle_xor(is_odd ? left : right, kRowLaneBitLow);
    words[pair] = {is_odd ? traded : left, is_odd ? right : traded};
  }
  if (!is_present) return;
  const int first = first_column + (is_odd ? kBlock - kRun : 0);
  FM_EACH (pair, kPairs) {
    const int column = first + 2 * kBlock * pair;
    if (column < destination.columns) *reinterpret_cast<vec<uint, 2>*>(destination.base + column) = words[pair];
  }
}
