// One product on the matrix units of an M5, in the descriptor and the form that MLX and PyTorch ship.
//
// Metal leaves the lane layout unspecified. We rely on theirs, and the first call of a process confirms it. A lane has
// the rows r and r + 8 that it has in a simdgroup_matrix, and is number g of the four that share them. Then slot 8 h +
// 4 i + j is row r + 8 i and column 16 h + 4 g + j. A transposed right operand has row 16 h + r + 8 i and column 4 g +
// j there.
#pragma once

#include "kernels/mma/tile.h"

FM_CONST int kProductRows = 16;
FM_CONST int kProductDepth = 16;

// A lane's part of the left operand, and of the right one.
template <typename T>
struct LeftSlots {
  T at[8];
};

struct RightSlots {
  Element at[16];
};

// Adds left x right to block number `block` of the tile's columns. The cooperative tensors stay within this function,
// since passing them on is reported to lose the results.
template <bool TransposesRight, typename Left, int Columns>
FM_FUNC void multiply_add(thread Tile<Columns>& tile, int block, LeftSlots<Left> left, RightSlots right) {
  constexpr auto descriptor =
      mpp::tensor_ops::matmul2d_descriptor(kProductRows, kTensorColumns, kProductDepth, false, TransposesRight, true,
                                           mpp::tensor_ops::matmul2d_descriptor::mode::multiply_accumulate);
  mpp::tensor_ops::matmul2d<descriptor, metal::execution_simdgroup> product;
  auto left_operand = product.template get_left_input_cooperative_tensor<Left, Element, float>();
  auto right_operand = product.template get_right_input_cooperative_tensor<Left, Element, float>();
  auto sums =
      product.template get_destination_cooperative_tensor<metal::remove_addrspace_t<decltype(left_operand)>,
                                                          metal::remove_addrspace_t<decltype(right_operand)>, float>();
  FM_EACH (slot, 8) left_operand[slot] = left.at[slot];
  FM_EACH (slot, 16) {
    right_operand[slot] = right.at[slot];
    sums[slot] = tile.at(slot >> 2 & 1, 8 * block + slot / 8 * 4 + slot % 4);
  }
  product.run(left_operand, right_operand, sums);
  FM_EACH (slot, 16) tile.set(slot >> 2 & 1, 8 * block + slot / 8 * 4 + slot % 4, sums[slot]);
}

// MLX and PyTorch pass this barrier before they read their sums. All threads of the threadgroup call it together.
FM_FUNC void drain_products() { threadgroup_barrier(mem_flags::mem_none); }
