// The tile verbs on Metal 4's tensor products, for 16-bit dtypes. See lowering.h.
//
// Nothing is staged: a lane reads its own part of each operand from device memory. The units' layout is not ours, but a
// product does not care in which order its rows, its columns or the terms of its sums come. So:
//   - keys are read in an order that gives the scores the layout that shared code expects;
//   - a lane takes one whole chunk from each 32 columns, and holds those same columns of a sum of values.
#pragma once

#include "kernels/mma/lanes_apple.h"
#include "kernels/mma/tensor_product.h"

static_assert(kSimdgroupRows == kProductRows && kTileKeys % kTensorColumns == 0, "tiles are whole products");
static_assert(sizeof(Element) == 2, "the matrix units would truncate float32");

FM_CONST bool kFusesExponents = true;
FM_CONST bool kHalfWeights = false;

// `Width` columns of the rows from `first` on, where they lie.
template <int Width, typename Source>
struct DeviceRows {
  Source source;
  int first;
  int first_chunk;

  // The lane's chunk in that block of columns.
  FM_FUNC Chunk load(int row, int ahead, int block, uint lane) const {
    const int chunk = first_chunk + kRowLanes * block + block_column_of(lane) / kRun;
    return widened(source.at(first + row, ahead, chunk).load());
  }
  FM_FUNC DeviceRows from_column(int column) const { return DeviceRows{source, first, column / kChunkElements}; }
};

template <int Width, typename Source>
FM_FUNC DeviceRows<Width, Source> rows_from(Source source, int first) {
  return DeviceRows<Width, Source>{source, first, 0};
}

FM_FUNC Element unpacked(Chunk chunk, int index) {
  return as_type<Element>(ushort(chunk[index / 2] >> (index % 2 * 16)));
}

// The key that stands in a product's row r, among 16. That of row r + 8 is 4 further on.
FM_FUNC int permuted_key_of(uint lane) {
  const int row = block_row_of(lane);
  return (row & 1) | (row & 4) >> 1 | (row & 2) << 2;
}

template <int Width, typename Queries, typename Keys>
FM_FUNC ScoreTile multiply_transposed(DeviceRows<Width, Queries> queries, DeviceRows<Width, Keys> keys, uint lane) {
  ScoreTile products;
  products.clear();
  FM_EACH (inner, Width / kTensorColumns) {
    if (inner % 2 == 0) scheduling_fence();
    Chunk query[2];
    FM_EACH (nth, 2) query[nth] = queries.load(block_row_of(lane), kBlock * nth, inner, lane);
    FM_EACH (block, kTileKeys / kTensorColumns) {
      Chunk key[4];
      FM_EACH (nth, 4)
        key[nth] = keys.load(permuted_key_of(lane), 32 * block + 16 * (nth / 2) + 4 * (nth % 2), inner, lane);
      FM_EACH (step, kTensorColumns / kProductDepth) {
        LeftSlots<Element> left;
        RightSlots right;
        FM_EACH (slot, 8) left.at[slot] = unpacked(query[slot / 4], 4 * step + slot % 4);
        FM_EACH (slot, 16) right.at[slot] = unpacked(key[slot / 4], 4 * step + slot % 4);
        multiply_add<true>(products, block, left, right);
      }
    }
  }
  return products;
}

// The units drop a float's low 13 bits, which would bias every sum. This rounds them off first.
FM_FUNC float rounded_weight(float weight) { return as_type<float>((as_type<uint>(weight) + 0x1000u) & 0xffffe000u); }

// After the values' columns, it has the lane's sum of the rounded weights.
using OutputTile = Tile<kValueWidth + kBlock>;

// The whole SIMD-group calls this together.
FM_FUNC float applied_weight(const thread OutputTile& output, int row, float) {
  float sum = output.at(row, OutputTile::kHeld - 1);
  sum += simd_shuffle_xor(sum, ushort(kRowLaneBitLow));
  return sum + simd_shuffle_xor(sum, ushort(kRowLaneBitHigh));
}

template <int Columns, int Width, typename Values>
FM_FUNC void accumulate(thread Tile<Columns>& output, const thread Weights& weights, DeviceRows<Width, Values> values,
                        uint lane) {
  constexpr bool kSumsWeights = Columns == kValueWidth + kBlock;  // as only an OutputTile does
  constexpr int kLast = Tile<Columns>::kHeld - 1;
  FM_EACH (row, kLaneRows) output.rescale(row, weights.of_past[row]);
  FM_EACH (step, kTileKeys / kProductDepth) {
    scheduling_fence();
    LeftSlots<float> left;
    FM_EACH (slot, 8) {
      left.at[slot] = rounded_weight(weights.of_keys.at(slot / 4, 4 * step + slot % 4));
      if (kSumsWeights) output.set(slot / 4, kLast, output.at(slot / 4, kLast) + left.at[slot]);
    }
    FM_EACH (block, Columns / kTensorColumns) {
      Chunk value[2];
      FM_EACH (nth, 2) value[nth] = values.load(permuted_key_of(lane), kProductDepth * step + 4 * nth, block, lane);
      RightSlots right;
      FM_EACH (slot, 16) right.at[slot] = unpacked(value[slot >> 2 & 1], slot / 8 * 4 + slot % 4);
      multiply_add<false>(output, block, left, right);
    }
  }
}

template <int Columns>
FM_FUNC void await_product(thread Tile<Columns>&) {}

template <int Columns, typename AnyTile>
FM_FUNC void store_row(OutputRow destination, bool is_present, const thread AnyTile& tile, int row, int first_column) {
  if (!is_present) return;
  FM_EACH (quad, Columns / (4 * kRowLanes)) {
    float4 four;
    FM_EACH (nth, 4) four[nth] = tile.at(row, 4 * quad + nth);
    destination.store<4>(quad / 2 * kTensorColumns + first_column / kRun * kChunkElements + quad % 2 * 4, four);
  }
}
