// Which elements of a simdgroup_matrix each lane holds. Metal leaves that unspecified. This is the layout that MLX and
// PyTorch rely on, and probe.metal checks it on the device.
#pragma once

#include "kernels/common/dialect.h"

// A lane holds this row's elements in this column and the next.
FM_FUNC int block_row_of(uint lane) { return int((lane >> 2 & 4u) | (lane >> 1 & 3u)); }
FM_FUNC int block_column_of(uint lane) { return int((lane >> 1 & 4u) | (lane << 1 & 2u)); }

// The four lanes that share a row differ in these bits.
FM_CONST int kRowLaneBitLow = 1;
FM_CONST int kRowLaneBitHigh = 8;
