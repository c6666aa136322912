// The tile verbs on mma.sync, which every supported NVIDIA GPU has. See kernels/mma/lowering.h.
#pragma once

#include "cuda/tensor_cores.h"

template <int Width>
using StagedRows = PaddedRows<Width>;

FM_CONST bool kFusesExponents = false;

template <int Columns>
FM_FUNC void await_product(Tile<Columns>&) {}

// Four matrices of 8 rows by one chunk. They make up square (down, across) of the staged rows, counted in 16 rows and
// two chunks, and lanes 8i to 8i + 7 say where in it the rows of matrix i are. The lane's part of the address is kept
// apart from the constant part, or the compiler holds every square's address in a register of its own.
template <bool Transposed, int Width>
FM_FUNC uint4 load_matrices(StagedRows<Width> rows, int down, int across, int lane_row, int lane_chunk) {
  const uint address =
      shared_address(rows.chunk_at(lane_row, lane_chunk)) + (16 * down * rows.kPitch + 2 * across) * kChunkBytes;
  uint4 words;
#define FM_LDMATRIX(layout)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])          \
               : "r"(address))
  if constexpr (Transposed) {
    FM_LDMATRIX(".trans");
  } else {
    FM_LDMATRIX("");
  }
  return words;
}

#define FM_MMA(shape, type, upper, lower, left, right0, right1)        \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type          \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "                   \
      "{%0,%1,%2,%3};"                                                 \
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1]) \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right0), "r"(right1))

// A float32 as the sum of two tf32 numbers. The high part is truncated, since rounding could overflow.
FM_FUNC uint tf32_high(uint bits) { return bits & 0xffffe000u; }
FM_FUNC uint tf32_low(uint bits) { return as_type<uint>(as_type<float>(bits) - as_type<float>(tf32_high(bits))); }

// Adds the product of 16 rows by two chunks and two chunks by 8 columns to two blocks, one above the other.
FM_FUNC void mma(float2& upper, float2& lower, uint4 left, uint right0, uint right1) {
  if constexpr (is_same_v<Element, half>) {
    FM_MMA("m16n8k16", "f16", upper, lower, left, right0, right1);
  } else if constexpr (is_same_v<Element, bfloat>) {
    FM_MMA("m16n8k16", "bf16", upper, lower, left, right0, right1);
  } else {
    // Three tf32 products give float32 accuracy. They start from zero because tensor cores truncate as they add, and
    // over thousands of keys that bias would show.
    uint4 high, low;
    FM_EACH (nth, 4) {
      high[nth] = tf32_high(left[nth]);
      low[nth] = tf32_low(left[nth]);
    }
    float2 top(0.0f), bottom(0.0f);
    // The queries' low part goes first on either side, so that every kernel gets the same bits for a score.
    if (!kOwnsKeys) FM_MMA("m16n8k8", "tf32", top, bottom, low, tf32_high(right0), tf32_high(right1));
    FM_MMA("m16n8k8", "tf32", top, bottom, high, tf32_low(right0), tf32_low(right1));
    if (kOwnsKeys) FM_MMA("m16n8k8", "tf32", top, bottom, low, tf32_high(right0), tf32_high(right1));
    FM_MMA("m16n8k8", "tf32", top, bottom, high, tf32_high(right0), tf32_high(right1));
    upper += top;
    lower += bottom;
  }
}

template <int Width>
FM_FUNC ScoreTile multiply_transposed(StagedRows<Width> queries, StagedRows<Width> keys, uint lane) {
  ScoreTile products;
  products.clear();
  FM_EACH (inner, StagedRows<Width>::kChunks / 2) {
    uint4 query[kLaneRows / 2];
    FM_EACH (row, kLaneRows / 2) {
      query[row] = load_matrices<false>(queries, row, inner, lane % 16, lane / 16);
    }
    FM_EACH (pair, kKeyBlocks / 2) {
      const uint4 key = load_matrices<false>(keys, pair, inner, lane / 16 * 8 + lane % 8, lane / 8 % 2);
      FM_EACH (row, kLaneRows / 2) {
        FM_EACH (nth, 2) {
          mma(products.runs[2 * row][2 * pair + nth], products.runs[2 * row + 1][2 * pair + nth], query[row],
              key[2 * nth], key[2 * nth + 1]);
        }
      }
    }
  }
  return products;
}

// The right operands for the keys of one mma and two blocks of columns.
template <int Width>
FM_FUNC uint4 values_operands(StagedRows<Width> values, int inner, int pair, uint lane) {
  if (kRoundsWeights) return load_matrices<true>(values, inner, pair, lane % 16, lane / 16);
  const Element* own = values.element_at(lane % 4 * 2, lane / 4);
  uint4 words;
  FM_EACH (nth, 4) {
    words[nth] = as_type<uint>(float(own[(8 * inner + nth % 2) * values.kElementPitch + 16 * pair + nth / 2 * 8]));
  }
  return words;
}

// Columns come in pairs of blocks, so an odd block is the weights' sum.
template <int Columns, int Width>
FM_FUNC void accumulate(Tile<Columns>& output, const Weights& weights, StagedRows<Width> values, uint lane) {
  constexpr int kBlocks = Columns / kBlock;
  FM_EACH (row, kLaneRows) output.rescale(row, weights.of_past[row]);
  FM_EACH (inner, kTileKeys / (2 * kChunkElements)) {
    uint4 weight[kLaneRows / 2];
    FM_EACH (row, kLaneRows / 2) weight[row] = weights_operand(weights.of_keys, row, inner);
    const auto add_to_column = [&](int column, uint right0, uint right1) {
      FM_EACH (row, kLaneRows / 2) {
        mma(output.runs[2 * row][column], output.runs[2 * row + 1][column], weight[row], right0, right1);
      }
    };
    FM_EACH (pair, kBlocks / 2) {
      const uint4 value = values_operands(values, inner, pair, lane);
      FM_EACH (nth, 2) add_to_column(2 * pair + nth, value[2 * nth], value[2 * nth + 1]);
    }
    if (kBlocks % 2) add_to_column(kBlocks - 1, kTwoOnes, kTwoOnes);
  }
}

template <int Columns, typename AnyTile>
FM_FUNC void store_row(OutputRow destination, bool is_present, const AnyTile& tile, int row, int first_column) {
  if (is_present) store_runs<Columns>(destination, tile, row, first_column);
}
