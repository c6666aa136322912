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

using OutputTile = Tile<kOwnValueColumns>;

// The weights enter the product in float32, so they add up to the softmax's own sum.
FM_CONST bool kHalfWeights = false;
FM_FUNC float applied_weight(const thread OutputTile&, int, float sum) { return sum; }

template <int Columns, typename AnyTile>
FM_FUNC void store_row(OutputRow destination, bool is_present, const thread AnyTile& tile, int row, int first_column) {
  if (is_present) store_runs<Columns>(destination, tile, row, first_column);
}

using FloatBlock = simdgroup_matrix<float, 8, 8>;
using ElementBlock = simdgroup_matrix<Element, 8, 8>;

template <typename T>
FM_FUNC simdgroup_matrix<T, 8, 8> as_block(vec<T, 2> pair) {
  simdgroup_matrix<T, 8, 8> block;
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

// `Width` columns of the SIMD-group's rows.
template <int Width>
struct RowsInRegisters {
  using Pair = vec<Element, 2>;

  Pair pairs[kLaneRows][Width / kBlock];

  template <typename Source>
  FM_FUNC void load(Source source, int first_row, int first_column, uint lane) {
    FM_EACH (row, kLaneRows) {
      FM_EACH (block, Width / kBlock) {
        const uint column = uint(first_column + block * kBlock + block_column_of(lane));
        const ChunkSource chunk =
            source.at(first_row + block_row_of(lane), row * kBlock, int(column / uint(kChunkElements)));
        const device Pair* in_chunk = reinterpret_cast<const device Pair*>(chunk.address);
        pairs[row][block] = Pair(Element(0.0f));
        if (chunk.present) pairs[row][block] = in_chunk[column % uint(kChunkElements) / 2u];
      }
    }
  }
};

template <int Width>
FM_FUNC ElementBlock own_block(const thread RowsInRegisters<Width>& rows, int row_block, int column_block) {
  return as_block<Element>(rows.pairs[row_block][column_block]);
}

template <int Width>
FM_FUNC ElementBlock own_block(StagedRows<Width> rows, int row_block, int column_block) {
  return load_block(rows, row_block, column_block, false);
}

template <typename LeftBlock>
FM_FUNC float2 block_multiply_add(float2 sum, LeftBlock left, ElementBlock right) {
  FloatBlock before = as_block<float>(sum);
  FloatBlock after;
  simdgroup_multiply_accumulate(after, left, right, before);
  return float2(after.thread_elements()[0], after.thread_elements()[1]);
}

// Neighbors are added first, so the sum is the same whether SIMD-groups bring one part each or two.
template <int Count>
FM_FUNC ScoreTile sum_in_pairs(thread ScoreTile* parts) {
  static_assert(Count == 1 || Count == 2 || Count == 4, "two rounds add them all");
  FM_EACH (pair, Count / 2) parts[2 * pair].add(parts[2 * pair + 1]);
  if (Count == 4) parts[0].add(parts[Count / 2]);
  return parts[0];
}

// Over the SIMD-group's slice of the columns, which is where `queries` and `keys` start. See `score_parts`.
template <typename Queries, int Width>
FM_FUNC ScoreTile multiply_transposed(const thread Queries& queries, StagedRows<Width> keys, uint) {
  constexpr int kParts = score_parts(max_of(kKeyWidth, kValueWidth)) / kHeadSlices;
  constexpr int kInnerBlocks = Width / kHeadSlices / kBlock;
  static_assert(kInnerBlocks * kHeadSlices * kBlock == Width && kInnerBlocks % kParts == 0, "parts are whole blocks");
  ScoreTile parts[kParts];
  FM_EACH (part, kParts) parts[part].clear();
  FM_EACH (inner, kInnerBlocks) {
    scheduling_fence();
    thread ScoreTile& part = parts[inner * kParts / kInnerBlocks];
    FM_EACH (row, kLaneRows) {
      const ElementBlock query = own_block(queries, row, inner);
      FM_EACH (key, kKeyBlocks)
        part.runs[row][key] = block_multiply_add(part.runs[row][key], query, load_block(keys, key, inner, true));
    }
  }
  return sum_in_pairs<kParts>(parts);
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
            block_multiply_add(product.runs[row][0], as_block<float>(weights.of_keys.runs[row][key]), value);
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
