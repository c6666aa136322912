// The tile verbs on simdgroup_matrix. See lowering.h.
#pragma once

#include "kernels/mma/lanes_apple.h"
#include "kernels/mma/tile.h"

using Transfer = HeldTransfer<Chunk>;

FM_FUNC void await_transfers() {}

template <int Width>
using StagedRows = PaddedRows<Width>;

FM_CONST bool kFusesExponents = false;
FM_CONST int kKeyBlocks = kTileKeys / kBlock;

template <int Columns>
FM_FUNC void await_product(thread Tile<Columns>&) {}

using OutputTile = Tile<kValueWidth>;

// The weights enter the product in float32, so they add up to the softmax's own sum.
FM_CONST bool kHalfWeights = false;
FM_FUNC float applied_weight(const thread OutputTile&, int, float sum) { return sum; }

template <int Columns, typename AnyTile>
FM_FUNC void store_row(OutputRow destination, bool is_present, const thread AnyTile& tile, int row, int first_column) {
  if (is_present) store_runs<Columns>(destination, tile, row, first_column);
}

using FloatBlock = simdgroup_matrix<float, 8, 8>;
using ElementBlock = simdgroup_matrix<Element, 8, 8>;

FM_FUNC FloatBlock as_block(float2 pair) {
  FloatBlock block;
  block.thread_elements()[0] = pair[0];
  block.thread_elements()[1] = pair[1];
  return block;
}

template <int Width>
FM_FUNC ElementBlock load_block(StagedRows<Width> rows, int row_block, int column_block, bool transposed) {
  ElementBlock block;
  simdgroup_load(block, rows.element_at(row_block * kBlock, column_block * kBlock),
                 ulong(StagedRows<Width>::kElementPitch), ulong2(0, 0), transposed);
  return block;
}

template <typename LeftBlock>
FM_FUNC float2 block_multiply_add(float2 sum, LeftBlock left, ElementBlock right) {
  FloatBlock before = as_block(sum);
  FloatBlock after;
  simdgroup_multiply_accumulate(after, left, right, before);
  return float2(after.thread_elements()[0], after.thread_elements()[1]);
}

template <int Width>
FM_FUNC ScoreTile multiply_transposed(StagedRows<Width> queries, StagedRows<Width> keys, uint) {
  ScoreTile products;
  products.clear();
  FM_EACH (inner, Width / kBlock) {
    scheduling_fence();
    FM_EACH (row, kLaneRows) {
      const ElementBlock query = load_block(queries, row, inner, false);
      FM_EACH (key, kKeyBlocks) {
        products.runs[row][key] =
            block_multiply_add(products.runs[row][key], query, load_block(keys, key, inner, true));
      }
    }
  }
  return products;
}

// The tile's product is summed apart from the output, so that rounding errors grow with the tiles and not the keys.
template <int Columns, int Width>
FM_FUNC void accumulate(thread Tile<Columns>& output, const thread Weights& weights, StagedRows<Width> values, uint) {
  FM_EACH (column, Columns / kBlock) {
    scheduling_fence();
    Tile<kBlock> product;
    product.clear();
    FM_EACH (key, kKeyBlocks) {
      const ElementBlock value = load_block(values, key, column, false);
      FM_EACH (row, kLaneRows) {
        product.runs[row][0] =
            block_multiply_add(product.runs[row][0], as_block(weights.of_keys.runs[row][key]), value);
      }
    }
    FM_EACH (row, kLaneRows) {
      FM_EACH (nth, 2) {
        output.runs[row][column][nth] =
            fma(output.runs[row][column][nth], weights.of_past[row], product.runs[row][0][nth]);
      }
    }
  }
}
