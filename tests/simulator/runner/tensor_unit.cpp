// The arithmetic follows a published bit-exact study of one M5 Pro. The simulator uses it for older chips too.
#include "runner/tensor_unit.h"

#include <xmmintrin.h>

#include <bit>
#include <cstdint>

namespace simulator {
namespace {

constexpr int kRows = 16, kColumns = 32, kDepth = 16;

int bit(unsigned value, int position) { return value >> position & 1; }

// With relaxed precision a float operand keeps 11 significant bits. That changes no half and no bfloat.
float truncated(float value) { return std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) >> 13 << 13); }

// Products of 11-bit numbers are exact, so only the additions round.
float dot(const float (&left)[kDepth], const float (&right)[kDepth][kColumns], int column) {
  const auto pair = [&](int k) { return left[k] * right[k][column] + left[k + 1] * right[k + 1][column]; };
  float sum = 0;
#pragma unroll
  for (int k = 0; k < kDepth / 2; k += 2) {
    sum += pair(k) + pair(k + kDepth / 2);
  }
  return sum;
}

// Not inlined, so that none of its arithmetic can move out from between the changes of the subnormal mode.
template <bool kM5Layout>
[[gnu::noinline]] void multiply(std::span<const TensorShare* const, kSimdWidth> lanes) {
  const auto for_each_slot = [&](Operand operand, auto visit) __attribute__((always_inline)) {
    for (unsigned lane = 0; lane < kSimdWidth; ++lane) {
#pragma unroll
      for (int slot = 0; slot < slots_of(operand); ++slot) {
        visit(*lanes[lane], slot, tensor_index(operand, lane, slot, kM5Layout));
      }
    }
  };

  float left[kRows][kDepth], right[kDepth][kColumns], product[kRows][kColumns];
  for_each_slot(Operand::kLeft, [&](const TensorShare& share, int slot, TensorIndex at) {
    left[at.row][at.column] = truncated(share.left[slot]);
  });
  if (lanes[0]->right_operand == Operand::kTransposedRight) {
    for_each_slot(Operand::kTransposedRight, [&](const TensorShare& share, int slot, TensorIndex at) {
      right[at.column][at.row] = share.right[slot];
    });
  } else {
    for_each_slot(Operand::kRight, [&](const TensorShare& share, int slot, TensorIndex at) {
      right[at.row][at.column] = share.right[slot];
    });
  }
  for (int row = 0; row < kRows; ++row) {
    for (int column = 0; column < kColumns; ++column) {
      product[row][column] = dot(left[row], right, column);
    }
  }
  for_each_slot(Operand::kDestination, [&](const TensorShare& share, int slot, TensorIndex at) {
    share.destination[slot] += product[at.row][at.column];
  });
}

}  // namespace

TensorIndex tensor_index(Operand operand, unsigned lane, unsigned slot, bool m5_layout) {
  const int row = bit(lane, 1) + 2 * bit(lane, 2) + 4 * bit(lane, 4);
  const int group = bit(lane, 0) + 2 * bit(lane, 3);
  if (m5_layout) {
    // Slots 0 to 7 and 8 to 15 are 16 x 16 blocks, each laid out as the left operand is.
    const TensorIndex at = {4 * group + int(slot % 4), row + 8 * bit(slot, 2)};
    const int block = 16 * bit(slot, 3);
    return operand == Operand::kTransposedRight ? TensorIndex{at.column, at.row + block}
                                                : TensorIndex{at.column + block, at.row};
  }
  const int column = 2 * group + bit(slot, 0) + 8 * bit(slot, 1);
  if (operand == Operand::kLeft) {
    return {column, row + 8 * bit(slot, 2)};
  }
  // Transposing moves no element to another lane or slot here.
  const TensorIndex at = {column + 16 * bit(slot, 2), row + 8 * bit(slot, 3)};
  return operand == Operand::kTransposedRight ? TensorIndex{at.row, at.column} : at;
}

void multiply_tensors(std::span<const TensorShare* const, kSimdWidth> lanes, bool m5_layout) {
  // Unlike the rest of a kernel's arithmetic, this keeps subnormals.
  const unsigned kernels_mode = _mm_getcsr();
  _mm_setcsr(_MM_MASK_MASK);
  m5_layout ? multiply<true>(lanes) : multiply<false>(lanes);
  _mm_setcsr(kernels_mode);
}

}  // namespace simulator
