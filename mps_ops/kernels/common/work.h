// What one threadgroup of decode, prefill or backward_dq takes: a tile of query rows of one key/value head, against one
// split of the keys that they see.
#pragma once

#include "kernels/abi/dropout.h"
#include "kernels/common/program.h"
#include "kernels/common/sequence.h"
#include "kernels/kv/loaders.h"

// The first arguments of decode, prefill and the backward kernels.
// clang-format off
#define FM_INPUT_ARGUMENTS                                                                                       \
  const constant AttentionParams& params, const device Chunk* q, const device StoredKey* k,                      \
      const device StoredValue* v, const device int* kv_len, const device int* kv_start,                         \
      const device int* counts, const device int* query_starts, const device int* key_starts,                    \
      const device uchar* mask, const device uint* labels, const device uchar* sinks, const device uchar* slopes, \
      const device uint* seed, const device int* block_table, const device uchar* k_exponents,                   \
      const device uchar* v_exponents FM_CAPTURED_ARGUMENTS

#define FM_ATTENTION_ARGUMENTS                                                                                   \
  FM_INPUT_ARGUMENTS, device Output* out, device float* row_max, device float* denominator,                      \
      device int* committed_length, device int* lags

#define FM_OPTIONAL_INPUTS OptionalInputs{Lengths{kv_len, kv_start, counts, query_starts, key_starts},           \
                                          mask, labels, sinks, slopes, seed, block_table, k_exponents, v_exponents,  \
                                          FM_CAPTURED}
// clang-format on

// The buffers that a call may do without.
struct OptionalInputs {
  Lengths lengths;
  const device uchar* mask;
  const device uint* labels;
  const device uchar* sinks;
  const device uchar* slopes;
  const device uint* seed;
  const device int* block_table;
  const device uchar* k_exponents;
  const device uchar* v_exponents;
  Captured captured;
};

// The keys that a threadgroup takes in one turn of its main loop.
FM_CONST int kStepKeys = FM_STEP_KEYS;

FM_CONST int kLoadingThreads = FM_LOADING_SIMDGROUPS != 0 ? FM_LOADING_SIMDGROUPS * kSimdWidth : kThreads;

static_assert((kStepKeys & (kStepKeys - 1)) == 0 && (kLoadingThreads & (kLoadingThreads - 1)) == 0,
              "see CacheRows::at");

FM_FUNC int start_of_step(int key) { return steps_are_aligned() ? key / kStepKeys * kStepKeys : key; }

struct Work {
  const constant AttentionParams* params;
  OptionalInputs inputs;
  int batch;
  int sequence;
  int kv_head;
  int split;
  int column_split;  // of a gradient
  int first_token;   // of the sequence, in q and the results
  int first_column;  // of the values and the output
  Span rows;         // empty for a packed sequence's spare tile
  Visibility visibility;
  Span keys;         // those of this split that any of the rows sees
  Span common_keys;  // those that all of them see
  Labels labels;
  DropoutRng rng;

  FM_FUNC Span keys_of(int row) const { return overlap(visibility.keys_of(token_of(row)), keys); }
  FM_FUNC int head_of(int row) const { return kv_head * group_size + head_in_group(row); }
  FM_FUNC float sink_of(int row) const {
    return read_number(inputs.sinks, head_of(row) * params->sinks.head, sink_storage);
  }

  FM_FUNC Indices indices_of(int row, int key) const {
    return Indices{batch, head_of(row), params->first_query + token_of(row), key};
  }
  FM_FUNC Evaluated evaluated(float product, Indices at) const {
    return evaluate(product, at, *params, inputs.captured);
  }

  // Its index in a dense [batch, head, token] tensor.
  FM_FUNC int flat_row(int row) const {
    return (batch * params->heads + head_of(row)) * params->tokens + first_token + token_of(row);
  }

  // Dropout counts a packed sequence's keys from its own first one.
  FM_FUNC int in_sequence(int key) const { return is_packed != 0 ? key - visibility.stored.begin : key; }
  FM_FUNC bool keeps(uint word, int key) const { return rng.keeps(word, rng.key_word(in_sequence(key))); }
  FM_FUNC uint row_word(int row) const {
    const uint flat_head = uint(params->dropout.first_batch + sequence) * uint(params->heads) + uint(head_of(row));
    return rng.row_word(flat_head, in_sequence(visibility.position_of(token_of(row))));
  }

  // A step is named by its first key. Those that the mask hides are left out, and one from `keys.end` on is the end.
  FM_FUNC int first_step() const { return keys.size() == 0 ? keys.begin : shown_step_from(start_of_step(keys.begin)); }
  FM_FUNC int step_after(int first) const { return shown_step_from(first + kStepKeys); }
  FM_FUNC bool must_read_mask(int first) const {
    return mask_storage != kAbsent && labels.is_mixed(uint(first / kStepKeys));
  }

  FM_FUNC int shown_step_from(int first) const {
    if (mask_storage == kAbsent) return first;
    return int(labels.next_shown(uint(first / kStepKeys), uint(ceil_div(keys.end, kStepKeys)))) * kStepKeys;
  }

  FM_FUNC QueryRows query_rows(const device Chunk* q) const { return rows_in(q, params->q, key_dim); }

  // Of any tensor that has a row for each query.
  FM_FUNC QueryRows rows_in(const device Chunk* tensor, const constant Strides& strides, int dim) const {
    return QueryRows{tensor + batch * strides.batch + kv_head * group_size * strides.head + first_token * strides.token,
                     strides.head, uint(strides.token), rows.end, dim};
  }

  FM_FUNC KeyRows key_rows(const device StoredKey* k) const {
    return cache_rows<kKeyFormat>(plane(k, params->k), plane(inputs.k_exponents, params->k_exponents), key_dim);
  }

  FM_FUNC ValueRows value_rows(const device StoredValue* v) const {
    const int skipped_bytes = first_column / kGroupSize * exponent_bytes(kValueFormat);
    return cache_rows<kValueFormat>(plane(v + first_column / kChunkElements, params->v),
                                    plane(inputs.v_exponents + skipped_bytes, params->v_exponents),
                                    value_dim - first_column);
  }

  template <int Format, typename Stored>
  FM_FUNC CacheRows<Format> cache_rows(Plane<Stored> chunks, Plane<uchar> exponents, int dim) const {
    return CacheRows<Format>{chunks, exponents, pages(), keys, dim, visibility.rotation, params->key_limit};
  }

  FM_FUNC Pages pages() const { return pages_of(params->paging, inputs.block_table, sequence); }

  // A sequence's only page is looked up once, here.
  template <typename T>
  FM_FUNC Plane<T> plane(const device T* tensor, const constant Strides& strides) const {
    const int only_page = page_size == kOnePage && keys.size() > 0 ? pages().number_of(0) : 0;
    return plane_of(tensor, strides, page_size == 0 ? batch : only_page, kv_head);
  }

  // Lengths or pages out of range leave no key visible, and this NaN then spreads to all of the row's results.
  FM_FUNC SoftmaxState initial_state() const {
    SoftmaxState state = empty_softmax(params->score.unit_log2);
    if (!visibility.valid) state.sum = NAN;
    return state;
  }

  // Splits divide only the stretch that the mask shows, or a mostly empty cache would leave most of them idle.
  FM_FUNC Span own_split_of(Span seen, int alignment, uint lane) const {
    if (mask_storage != kAbsent && labels.pairs != 0) {
      const Span tiles = labels.shown_tiles(lane);
      seen = overlap(seen, Span{tiles.begin * kStepKeys, tiles.end * kStepKeys});
    }
    const Span steps = Span{start_of_step(seen.begin), seen.end};
    return overlap(seen, own_part_of(steps, steps_are_aligned() ? kStepKeys : alignment));
  }

  FM_FUNC Span own_part_of(Span steps, int alignment) const {
    const int even_length = even_split_length(steps.size(), params->all_splits, alignment);
    return split_of(steps, params->first_split + split, params->split_length > 0 ? params->split_length : even_length);
  }
};

// Leaves the split, the rows and the keys to the caller.
FM_FUNC Work work_on(const constant AttentionParams& params, OptionalInputs inputs, Sequence sequence, int batch,
                     int kv_head, int row_tile) {
  Work work;
  work.params = &params;
  work.inputs = inputs;
  work.batch = batch;
  work.sequence = sequence.index;
  work.kv_head = kv_head;
  work.first_token = sequence.tokens.begin;
  work.first_column = 0;
  work.column_split = 0;
  work.visibility = sequence.visibility;
  work.common_keys = Span{0, 0};
  work.labels = Labels{
      inputs.labels + batch * params.labels.batch + kv_head * params.labels.head + row_tile * params.labels.token,
      params.label_pairs};
  work.rng =
      has_dropout != 0 ? DropoutRng{inputs.seed[0], inputs.seed[1], params.dropout.threshold} : DropoutRng{0u, 0u, 0u};
  return work;
}

// The grid is (key/value head and column split, split and row tile, batch row). Values too wide for the registers are
// cut into column splits, each of which computes the scores anew. A split's length is a multiple of `alignment`.
FM_FUNC Work find_work(const constant AttentionParams& params, OptionalInputs inputs, uint3 group_in_dispatch,
                       uint lane, int alignment) {
  const Group group = place_in_grid(params.origin, group_in_dispatch);
  const int column_splits = kColumnSplits * ceil_div(int(value_dim), kValueWidth);  // at most one factor is above 1
  const int kv_head = int(uint(group.x) / uint(column_splits));
  const int split = kPartial ? int(uint(group.y) / uint(params.row_tiles)) : 0;
  // Later rows see more keys. Starting them first leaves the short tiles to fill the GPU's last gaps.
  const int tile = params.row_tiles - 1 - (group.y - split * params.row_tiles);
  const Sequence sequence = is_packed != 0 ? packed_row_owner(params, inputs.lengths, tile, lane)
                                           : batch_row(params, inputs.lengths, group.z);
  const int first_row = (tile - sequence.first_tile) * kRows;

  Work work = work_on(params, inputs, sequence, group.z, kv_head, tile);
  work.split = split;
  if (kColumnSplits > 1) work.column_split = group.x - kv_head * column_splits;
  if (kColumnSplits == 1) work.first_column = (group.x - kv_head * column_splits) * kValueWidth;
  work.rows = Span{first_row, min(first_row + kRows, sequence.tokens.size() * group_size)};
  const Span tokens = Span{token_of(first_row), token_of(max(work.rows.end - 1, first_row)) + 1};
  const Span seen = work.visibility.keys_of_any(tokens);
  work.keys = kPartial ? work.own_split_of(seen, alignment, lane) : seen;
  if (page_size != 0 && !work.pages().hold(work.keys, lane)) {
    work.visibility.valid = false;
    work.keys = Span{0, 0};
  }
  work.common_keys = overlap(work.visibility.keys_of_all(tokens), work.keys);
  return work;
}
