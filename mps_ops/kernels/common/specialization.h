// The attention kernels' tile sizes. They are macros, since a function constant cannot size storage.
#pragma once

#include "kernels/common/dialect.h"

FM_CONST int kRows = FM_ROWS;
FM_CONST int kSimdgroupRows = FM_SIMDGROUP_ROWS;
FM_CONST int kKeyWidth = FM_KEY_WIDTH;
FM_CONST int kValueWidth = FM_VALUE_WIDTH;

// In backward_dkv, the keys and the query rows swap roles.
FM_CONST bool kOwnsKeys = FM_OWNS_KEYS != 0;

// Gradients too wide for the registers are cut into column splits, each of which computes the scores anew.
FM_CONST int kColumnSplits = FM_COLUMN_SPLITS > 1 ? FM_COLUMN_SPLITS : 1;

// This many adjacent SIMD-groups have the same rows, and each takes a slice of the head's columns.
FM_CONST int kHeadSlices = FM_HEAD_SLICES;

// The columns of a result that one SIMD-group sums.
FM_CONST int kOwnKeyColumns = kKeyWidth / (kColumnSplits * kHeadSlices);
FM_CONST int kOwnValueColumns = kValueWidth / (kColumnSplits * kHeadSlices);

// A partial result is one split's state, for reduce to merge, or its term of a gradient.
FM_CONST bool kPartial = FM_PARTIAL != 0;
#if FM_PARTIAL
using Output = float;
#else
using Output = Element;
#endif

// A key/value head's rows pack its whole query group, token by token: row r is token r / G of query head r % G. That is
// what lets one read of K and V serve the group.
FM_FUNC int token_of(int row) { return int(uint(row) / uint(group_size)); }

// Not `%`: a row can be a quotient, and Apple's compiler is known to get `(x / A) % B` wrong.
FM_FUNC int head_in_group(int row) { return row - token_of(row) * group_size; }
