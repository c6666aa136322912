// The tile verbs on simdgroup_matrix. cuda/device_lowering.h has the same verbs for NVIDIA's tensor cores.
#pragma once

#include "kernels/mma/lanes_apple.h"
#include "kernels/mma/tile.h"

using Transfer = HeldTransfer<Chunk>;

FM_FUNC void await_transfers() {}

using OutputTile = Tile<kValueBlocks>;

// The weights enter the product in float32, so they add up to the softmax's own sum.
FM_CONST bool kHalfWeights = false;
FM_FUNC float applied_weight(const thread OutputTile&, int, float sum) { return sum; }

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

// Keeps the compiler from hoisting every load of an unrolled product to its top, which would spill.
FM_FUNC void scheduling_fence() { simdgroup_barrier(mem_flags::mem_none); }

template <int Width>
FM_FUNC ScoreTile multiply_transposed(StagedRows<Width> queries, StagedRows<Width> keys, uint) {
  ScoreTile products;
  FM_EACH (inner, Width / kBlock) {
    scheduling_fence();
    FM_EACH (row, kRowBlocks) {
      const ElementBlock query = load_block(queries, row, inner, false);
      FM_EACH (key, kKeyBlocks) {
        products.at[row][key] = block_multiply_add(products.at[row][key], query, load_block(keys, key, inner, true));
      }
    }
  }
  return products;
}

// The tile's product is summed apart from the output, so that rounding errors grow with the tiles and not the keys.
template <int Blocks, int Width>
FM_FUNC void accumulate(thread Tile<Blocks>& output, const thread Weights& weights, StagedRows<Width> values, uint) {
  FM_EACH (column, Blocks) {
    scheduling_fence();
    Tile<1> product;
    FM_EACH (key, kKeyBlocks) {
      const ElementBlock value = load_block(values, key, column, false);
      FM_EACH (row, kRowBlocks) {
        product.at[row][0] = block_multiply_add(product.at[row][0], as_block(weights.of_keys.at[row][key]), value);
      }
    }
    FM_EACH (row, kRowBlocks) {
      FM_EACH (nth, 2) {
        output.at[row][column][nth] = fma(output.at[row][column][nth], weights.of_past[row], product.at[row][0][nth]);
      }
    }
  }
}
