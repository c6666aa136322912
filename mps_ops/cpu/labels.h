// What a mask holds for a panel of rows and a block of keys.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include <utility>

#include "cpu/rows.h"
#include "cpu/schedule.h"

namespace fm::cpu {

// Calls `visit` with the tensor's elements, as the type that they have. Bools come as bytes.
template <typename Visit>
auto with_elements(const at::Tensor& numbers, const Visit& visit) {
  if (numbers.scalar_type() == at::kBool) return visit(elements_of<uint8_t>(numbers));
  return with_dtype_of(numbers, [&](auto element) { return visit(elements_of<decltype(element)>(numbers)); });
}

struct Label {
  bool shows_a_key = false;
  bool is_mixed = false;  // it holds anything but "shown, with no bias"

  bool is_both() const { return shows_a_key && is_mixed; }
  void add(Label other) { *this = {shows_a_key || other.shows_a_key, is_mixed || other.is_mixed}; }
};

// It has no early exit, so that the compiler can vectorize it.
template <typename Entry>
C10_ALWAYS_INLINE Label label_of_entries(const Entry* entries, int64_t stride, int count) {
  uint8_t shown = 0, mixed = 0;
  for (int key = 0; key < count; ++key) {
    const Entry entry = entries[key * stride];
    constexpr bool is_bool = std::is_same_v<Entry, uint8_t>;
    shown |= is_bool ? entry != 0 : float(entry) != kHidden;
    mixed |= is_bool ? entry == 0 : float(entry) != 0;
  }
  return {shown != 0, mixed != 0};
}

template <typename Entry>
Label label_of_row(const Entry* entries, int64_t stride, int count) {
  return stride == 1 ? label_of_entries(entries, 1, count) : label_of_entries(entries, stride, count);
}

// A mask with an entry for each block of tokens and keys, which may be 1 x 1.
struct MaskView {
  const at::Tensor& entries;
  BlockSize block = {1, 1};
  int first_query = 0;

  int64_t offset_of(QueryRow row, int key) const {
    const at::IntArrayRef strides = entries.strides();
    return row.batch * strides[0] + row.head * strides[1] + (first_query + row.token) / block.tokens * strides[2] +
           key / block.keys * strides[3];
  }

  Label label(const Task& task, Span rows, Span keys) const {
    const int count = (keys.end - 1) / block.keys - keys.begin / block.keys + 1;
    return with_elements(entries, [&](const auto* all) {
      Label label;
      int64_t previous = -1;
      for (int row = rows.begin; row < rows.end && !label.is_both(); ++row) {
        const int64_t first = offset_of(task.query(row), keys.begin);
        if (std::exchange(previous, first) != first) label.add(label_of_row(all + first, entries.stride(3), count));
      }
      return label;
    });
  }
};

// The blocks of a prepared mask's summary.
constexpr BlockSize kSummaryBlock = {16, kMaxBlockKeys};

// A block mask that says where a [B, H, T, S] mask is all hidden or all clear. What that broadcasts over is read once.
inline at::Tensor summary_of(const at::Tensor& mask) {
  const auto distinct = [&](int dim) { return mask.stride(dim) == 0 ? 1 : mask.size(dim); };
  const auto blocks = [](int64_t count, int size) { return ceil_div<int64_t>(count, size); };
  const int64_t heads = distinct(1), tokens = distinct(2), keys = mask.size(3);
  const int64_t rows = blocks(tokens, kSummaryBlock.tokens), columns = blocks(keys, kSummaryBlock.keys);
  const at::Tensor summary = at::empty({distinct(0), heads, rows, columns}, at::kFloat);
  float* const kinds = summary.mutable_data_ptr<float>();
  const MaskView whole{mask};
  at::parallel_for(0, distinct(0) * heads * rows, 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t first = row % rows * kSummaryBlock.tokens;
      for (int key = 0; key < keys; key += kSummaryBlock.keys) {
        Label label;
        for (int64_t token = first; token < min_of(first + kSummaryBlock.tokens, tokens) && !label.is_both(); ++token) {
          const int64_t offset = whole.offset_of({row / rows / heads, row / rows % heads, int(token)}, key);
          const int count = int(min_of<int64_t>(kSummaryBlock.keys, keys - key));
          label.add(
              with_elements(mask, [&](const auto* all) { return label_of_row(all + offset, mask.stride(3), count); }));
        }
        kinds[row * columns + key / kSummaryBlock.keys] = !label.shows_a_key ? kHidden
                                                          : label.is_mixed   ? kPartialBlock
                                                                             : 0;
      }
    }
  });
  return summary.expand({mask.size(0), mask.size(1), blocks(mask.size(2), kSummaryBlock.tokens), columns});
}

}  // namespace fm::cpu
