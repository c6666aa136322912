// Reads a Length on the host.
#pragma once

#include <algorithm>
#include <limits>

#include "host/call.h"

namespace fm::cpu {

// The tensor's share of the length, or 0 if there is no tensor.
inline int64_t entry_of(const Length& length, int64_t batch) {
  const at::Tensor& entries = length.per_row;
  if (!entries.defined()) return 0;
  const int64_t index = entries.numel() == 1 ? 0 : batch * entries.stride(0);
  return entries.scalar_type() == at::kInt ? elements_of<int32_t>(entries)[index]
                                           : elements_of<int64_t>(entries)[index];
}

// Gives -1 for an invalid entry. A huge one stays huge, but leaves room to add a count of tokens.
inline int64_t value_of(const Length& length, int64_t batch) {
  const int64_t entry = entry_of(length, batch);
  return entry < 0 ? -1 : length.offset + std::min(entry, std::numeric_limits<int64_t>::max() / 2);
}

}  // namespace fm::cpu
