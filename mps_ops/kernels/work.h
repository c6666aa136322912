// What one threadgroup of decode or prefill attends: a tile of query rows of one key/value head, against one split of
// the keys that they see.
//
// A head's rows pack its whole query group, token by token: row r is token r / G of query head r % G. That is what
// lets one read of K and V serve the group.
#pragma once

#include "chunk.h"
#include "length.h"
#include "softmax.h"
#include "visibility.h"

FM_FUNCTION_CONSTANT(group_size, FM_CONSTANT_GROUP_SIZE);
FM_FUNCTION_CONSTANT(key_dim, FM_CONSTANT_KEY_DIM);
FM_FUNCTION_CONSTANT(value_dim, FM_CONSTANT_VALUE_DIM);
FM_FUNCTION_CONSTANT(scale_sign, FM_CONSTANT_SCALE_SIGN);
FM_FUNCTION_CONSTANT(aligned_output, FM_CONSTANT_ALIGNED_OUTPUT);

FM_CONST int kRows = FM_ROWS;
FM_CONST int kSimdgroupRows = FM_SIMDGROUP_ROWS;
FM_CONST int kKeyWidth = FM_KEY_WIDTH;
FM_CONST int kValueWidth = FM_VALUE_WIDTH;

// A partial result is one split's state, for reduce to merge.
FM_CONST bool kPartial = FM_PARTIAL != 0;
#if FM_PARTIAL
using Output = float;
#else
using Output = Element;
#endif

// clang-format off
#define FM_ATTENTION_ARGUMENTS                                       \
  const constant AttentionParams& params [[buffer(FM_SLOT_PARAMS)]], \
  const device Chunk* q [[buffer(FM_SLOT_Q)]],                       \
  const device Chunk* k [[buffer(FM_SLOT_K)]],                       \
  const device Chunk* v [[buffer(FM_SLOT_V)]],                       \
  const device int* kv_len [[buffer(FM_SLOT_KV_LEN)]],               \
  const device int* kv_start [[buffer(FM_SLOT_KV_START)]],           \
  device Output* out [[buffer(FM_SLOT_OUT)]],                        \
  device float* row_max [[buffer(FM_SLOT_ROW_MAX)]],                 \
  device float* row_sum [[buffer(FM_SLOT_ROW_SUM)]]
// clang-format on

FM_FUNC int token_of(int row) { return int(uint(row) / uint(group_size)); }

// Not `%`: a row can be a quotient, and Apple's compiler is known to get `(x / A) % B` wrong.
FM_FUNC int head_in_group(int row) { return row - token_of(row) * group_size; }

// The score transform. Scores stay in units of the scale's magnitude, which the softmax applies for free.
FM_FUNC float score_of(float product) { return scale_sign > 0 ? product : product * float(scale_sign); }

// Loads one key/value head's queries, by packed row.
struct QueryRows {
  const device Chunk* base;
  int64_t head_stride;
  uint token_stride;
  int end;

  FM_FUNC ChunkSource at(int first, int ahead, int chunk) const {
    const int row = first + ahead;
    return ChunkSource{base + head_in_group(row) * head_stride + (uint(token_of(row)) * token_stride + uint(chunk)),
                       row < end && chunk * kChunkElements < key_dim};
  }
};

// Loads one head's keys or values. Slots from `end` on may hold NaN, so they are absent.
struct CacheRows {
  const device Chunk* base;
  uint token_stride;
  int end;
  int dim;

  // Of key `first + ahead`. A caller's loads share `first` and differ in a constant `ahead`, so each costs one add.
  FM_FUNC ChunkSource at(int first, int ahead, int chunk) const {
    return ChunkSource{base + (uint(first) * token_stride + uint(chunk)) + ulong(ahead) * token_stride,
                       ahead < end - first && chunk * kChunkElements < dim};
  }
};

struct Work {
  const constant AttentionParams* params;
  int batch;
  int kv_head;
  int split;
  Span rows;
  Visibility visibility;
  Span keys;         // those of this split that any of the rows sees
  Span common_keys;  // those that all of them see

  FM_FUNC Span keys_of(int row) const {
    const Span seen = visibility.keys_of(token_of(row));
    return Span{max(seen.begin, keys.begin), min(seen.end, keys.end)};
  }

  FM_FUNC int head_of(int row) const { return kv_head * group_size + head_in_group(row); }

  FM_FUNC QueryRows query_rows(const device Chunk* q) const {
    return QueryRows{q + batch * params->q.batch + kv_head * group_size * params->q.head, params->q.head,
                     uint(params->q.token), rows.end};
  }

  FM_FUNC CacheRows key_rows(const device Chunk* k) const { return cache_rows(k, params->k, key_dim); }
  FM_FUNC CacheRows value_rows(const device Chunk* v) const { return cache_rows(v, params->v, value_dim); }

  FM_FUNC CacheRows cache_rows(const device Chunk* cache, const constant Strides& strides, int dim) const {
    return CacheRows{cache + batch * strides.batch + kv_head * strides.head, uint(strides.token), keys.end, dim};
  }

  // Lengths out of range leave no key visible, and this NaN then spreads to all of the row's results.
  FM_FUNC SoftmaxState initial_state() const {
    SoftmaxState state = empty_softmax(params->scale_log2);
    if (!visibility.valid) state.sum = NAN;
    return state;
  }
};

// The grid is (key/value head, split and row tile, batch row). A split's length is a multiple of `granule`.
FM_FUNC Work find_work(const constant AttentionParams& params, uint3 group_in_piece, const device int* kv_len,
                       const device int* kv_start, int granule) {
  const Group group = place_in_grid(params.origin, group_in_piece);
  Work work;
  work.params = &params;
  work.batch = group.z;
  work.kv_head = group.x;
  work.split = kPartial ? int(uint(group.y) / uint(params.row_tiles)) : 0;
  // Later rows see more keys. Starting them first leaves the short tiles to fill the GPU's last gaps.
  const int tile = params.row_tiles - 1 - (group.y - work.split * params.row_tiles);
  work.rows = Span{tile * kRows, min((tile + 1) * kRows, params.tokens * group_size)};
  work.visibility =
      make_visibility(read_length(params.kv_start, kv_start, work.batch),
                      read_length(params.kv_len, kv_len, work.batch), params.key_limit, params.tokens, params.reach);

  const Span tokens = Span{token_of(work.rows.begin), token_of(work.rows.end - 1) + 1};
  const Span seen = work.visibility.keys_of_any(tokens);
  const int split_length =
      params.split_length > 0 ? params.split_length : even_split_length(seen.size(), params.splits, granule);
  work.keys = kPartial ? split_of(seen, work.split, split_length) : seen;
  work.common_keys = work.visibility.keys_of_all(tokens);
  work.common_keys.end = min(work.common_keys.end, work.keys.end);
  return work;
}
