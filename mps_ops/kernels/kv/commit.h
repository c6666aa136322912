// A cache's step counts its new tokens after kv_append, whose threadgroups all read the old lengths.
#pragma once

#include "kernels/common/dialect.h"

// Stores the rows' new lengths as the longest one, and each row's lag behind it. One whole SIMD-group calls this.
FM_FUNC void commit_lengths(device int* length, device int* lags, const device int* new_lengths, int rows, uint lane) {
  int longest = -1;
  for (int row = int(lane); row < rows; row += kSimdWidth) longest = max(longest, new_lengths[row]);
  longest = simd_max(longest);
  for (int row = int(lane); row < rows; row += kSimdWidth) lags[row] = lag_of(new_lengths[row], longest);
  if (lane == 0) *length = longest;
}
