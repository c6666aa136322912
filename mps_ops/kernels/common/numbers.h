// Reads the inputs whose dtype is not always q's: lengths, masks and other tables of numbers.
#pragma once

#include "kernels/common/dialect.h"

// The score of a key that the row cannot see.
#define FM_HIDDEN (-INFINITY)

// Entry `index` of a mask, the sinks, the slopes or a rotary table. A bool reads as the bias that it stands for.
template <typename Number = Element>
FM_FUNC float read_number(const device uchar* numbers, int64_t index, int storage) {
  if (storage == kBools) return numbers[index] != 0 ? 0.0f : FM_HIDDEN;
  if (storage == kElements) return float(reinterpret_cast<const device Number*>(numbers)[index]);
  return reinterpret_cast<const device float*>(numbers)[index];
}

// A length or position. Negative if the batch row's entry is.
FM_FUNC int64_t read_length(const constant LengthSource& source, const device int* entries, int batch) {
  if (source.words == 0) return source.offset;
  const device int* entry = entries + batch * source.stride;
  const int high = source.words == 2 ? entry[1] : entry[0] < 0 ? -1 : 0;
  if (high < 0) return -1;
  // An entry so large that the sum passes 63 bits comes out negative, and so invalid.
  return int64_t((ulong(high) << 32 | ulong(uint(entry[0]))) + ulong(source.offset));
}
