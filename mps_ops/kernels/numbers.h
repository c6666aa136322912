// Reads the inputs whose dtype is not always q's, and says what a hidden key's score is.
#pragma once

#include "dialect.h"

// The score of a key that the row cannot see.
#define FM_HIDDEN (-INFINITY)

// Entry `index` of a mask, the sinks, the slopes or a rotary table. A bool reads as the bias that it stands for.
template <typename Number = Element>
FM_FUNC float read_number(const device uchar* numbers, int64_t index, int storage) {
  if (storage == kBools) return numbers[index] != 0 ? 0.0f : FM_HIDDEN;
  if (storage == kElements) return float(reinterpret_cast<const device Number*>(numbers)[index]);
  return reinterpret_cast<const device float*>(numbers)[index];
}
