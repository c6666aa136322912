// What the attention kernels are specialised on: macros for whatever sizes storage, and function constants for the
// rest.
#pragma once

#include "dialect.h"

FM_FUNCTION_CONSTANT(group_size, FM_CONSTANT_GROUP_SIZE);
FM_FUNCTION_CONSTANT(key_dim, FM_CONSTANT_KEY_DIM);
FM_FUNCTION_CONSTANT(value_dim, FM_CONSTANT_VALUE_DIM);
FM_FUNCTION_CONSTANT(score_transform, FM_CONSTANT_TRANSFORM);
FM_FUNCTION_CONSTANT(aligned_output, FM_CONSTANT_ALIGNED_OUTPUT);
FM_FUNCTION_CONSTANT(sink_storage, FM_CONSTANT_SINKS);
FM_FUNCTION_CONSTANT(slope_storage, FM_CONSTANT_SLOPES);
FM_FUNCTION_CONSTANT(is_ring, FM_CONSTANT_RING);
FM_FUNCTION_CONSTANT(is_packed, FM_CONSTANT_PACKED);
FM_FUNCTION_CONSTANT(has_dropout, FM_CONSTANT_DROPOUT);

FM_CONST int kRows = FM_ROWS;
FM_CONST int kSimdgroupRows = FM_SIMDGROUP_ROWS;
FM_CONST int kKeyWidth = FM_KEY_WIDTH;
FM_CONST int kValueWidth = FM_VALUE_WIDTH;

// In backward_dkv, the keys and the query rows swap roles.
FM_CONST bool kOwnsKeys = FM_OWNS_KEYS != 0;

// A partial result is one split's state, for reduce to merge, or its share of a gradient.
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
