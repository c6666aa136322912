// Lengths and positions that live on the device.
#pragma once

#include "dialect.h"

// Negative if the batch row's entry is.
FM_FUNC int64_t read_length(const constant LengthSource& source, const device int* entries, int batch) {
  if (source.words == 0) return source.offset;
  const device int* entry = entries + batch * source.stride;
  const int high = source.words == 2 ? entry[1] : entry[0] < 0 ? -1 : 0;
  if (high < 0) return -1;
  // An entry so large that the sum passes 63 bits comes out negative, and so invalid.
  return int64_t((ulong(high) << 32 | ulong(uint(entry[0]))) + ulong(source.offset));
}
