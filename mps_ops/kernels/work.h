// What one threadgroup of decode, prefill or backward_dq takes: a tile of query rows of one key/value head, against one
// split of the keys that they see.
#pragma once

#include "dropout.h"
#include "loaders.h"
#include "sequence.h"

// clang-format off
#define FM_INPUT_ARGUMENTS                                           \
  const constant AttentionParams& params [[buffer(FM_SLOT_PARAMS)]], \
  const device Chunk* q [[buffer(FM_SLOT_Q)]],                       \
  const device StoredChunk* k [[buffer(FM_SLOT_K)]],                 \
  const device StoredChunk* v [[buffer(FM_SLOT_V)]],                 \
  const device int* kv_len [[buffer(FM_SLOT_KV_LEN)]],               \
  const device int* kv_start [[buffer(FM_SLOT_KV_START)]],           \
  const device int* query_starts [[buffer(FM_SLOT_QUERY_STARTS)]],   \
  const device int* key_starts [[buffer(FM_SLOT_KEY_STARTS)]],       \
  const device uchar* mask [[buffer(FM_SLOT_MASK)]],                 \
  const device uint* labels [[buffer(FM_SLOT_LABELS)]],              \
  const device uchar* sinks [[buffer(FM_SLOT_SINKS)]],               \
  const device uchar* slopes [[buffer(FM_SLOT_SLOPES)]],             \
  const device uint* seed [[buffer(FM_SLOT_SEED)]],                  \
  const device int* block_table [[buffer(FM_SLOT_BLOCK_TABLE)]],     \
  const device uchar* k_exponents [[buffer(FM_SLOT_K_EXPONENTS)]],   \
  const device uchar* v_exponents [[buffer(FM_SLOT_V_EXPONENTS)]]

#define FM_ATTENTION_ARGUMENTS                                       \
  FM_INPUT_ARGUMENTS,                                                \
  device Output* out [[buffer(FM_SLOT_OUT)]],                        \
  device float* row_max [[buffer(FM_SLOT_ROW_MAX)]],                 \
  device float* row_sum [[buffer(FM_SLOT_ROW_SUM)]]

#define FM_OPTIONS Options{Lengths{kv_len, kv_start, query_starts, key_starts}, mask, labels, sinks, slopes, seed, \
                           block_table, k_exponents, v_exponents}
// clang-format on

// The buffers that a call may do without.
struct Options {
  Lengths lengths;
  const device uchar* mask;
  const device uint* labels;
  const device uchar* sinks;
  const device uchar* slopes;
  const device uint* seed;
  const device int* block_table;
  const device uchar* k_exponents;
  const device uchar* v_exponents;
};

// The keys that a threadgroup takes in one turn of its main loop.
FM_CONST int kStepKeys = FM_STEP_KEYS;

static_assert((kStepKeys & (kStepKeys - 1)) == 0 && (kThreads & (kThreads - 1)) == 0, "see CacheRows::at");

FM_FUNC int start_of_step(int key) { return steps_are_aligned() ? key / kStepKeys * kStepKeys : key; }

struct Work {
  const constant AttentionParams* params;
  Options options;
  int batch;
  int sequence;
  int kv_head;
  int split;
  int first_token;   // of the sequence, in q and the results
  int first_column;  // of the values and the output
  Span rows;         // empty for a packed sequence's spare tile
  Visibility visibility;
  Span keys;         // those of this split that any of the rows sees
  Span common_keys;  // those that all of them see
  Labels labels;
  Lottery lottery;

  FM_FUNC Span keys_of(int row) const { return overlap(visibility.keys_of(token_of(row)), keys); }
  FM_FUNC int head_of(int row) const { return kv_head * group_size + head_in_group(row); }
  FM_FUNC float sink_of(int row) const {
    return read_number(options.sinks, head_of(row) * params->sinks.head, sink_storage);
  }

  // Its index in a dense [batch, head, token] tensor.
  FM_FUNC int flat_row(int row) const {
    return (batch * params->heads + head_of(row)) * params->tokens + first_token + token_of(row);
  }

  // Dropout counts a packed sequence's keys from its own first one.
  FM_FUNC int in_sequence(int key) const { return is_packed != 0 ? key - visibility.stored.begin : key; }
  FM_FUNC bool keeps(uint word, int key) const { return lottery.keeps(word, lottery.key_word(in_sequence(key))); }
  FM_FUNC uint row_word(int row) const {
    const uint flat_head = uint(params->dropout.first_batch + sequence) * uint(params->heads) + uint(head_of(row));
    return lottery.row_word(flat_head, in_sequence(visibility.position_of(token_of(row))));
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

  FM_FUNC CacheRows key_rows(const device StoredChunk* k) const {
    return cache_rows(plane(k, params->k), plane(options.k_exponents, params->k_exponents), key_dim);
  }

  FM_FUNC CacheRows value_rows(const device StoredChunk* v) const {
    return cache_rows(plane(v + first_column / kChunkElements, params->v),
                      plane(options.v_exponents + first_column / kCodeGroup, params->v_exponents),
                      value_dim - first_column);
  }

  FM_FUNC CacheRows cache_rows(Plane<StoredChunk> chunks, Plane<uchar> exponents, int dim) const {
    return CacheRows{chunks, exponents, pages(), keys, dim, visibility.rotation, params->key_limit};
  }

  FM_FUNC Pages pages() const { return pages_of(params->paging, options.block_table, sequence); }

  // A sequence's only page is looked up once, here.
  template <typename T>
  FM_FUNC Plane<T> plane(const device T* tensor, const constant Strides& strides) const {
    const int only_page = page_size == kOnePage && keys.size() > 0 ? pages().number_of(0) : 0;
    return plane_of(tensor, strides, page_size == 0 ? batch : only_page, kv_head);
  }

  // Lengths or pages out of range leave no key visible, and this NaN then spreads to all of the row's results.
  FM_FUNC SoftmaxState initial_state() const {
    SoftmaxState state = empty_softmax(params->score_unit_log2);
    if (!visibility.valid) state.sum = NAN;
    return state;
  }

  // Splits share out only the stretch that the mask shows, or a mostly empty cache would leave most of them idle.
  FM_FUNC Span own_split_of(Span seen, int granule, uint lane) const {
    if (mask_storage != kAbsent && labels.pairs != 0) {
      const Span tiles = labels.shown_tiles(lane);
      seen = overlap(seen, Span{tiles.begin * kStepKeys, tiles.end * kStepKeys});
    }
    const Span steps = Span{start_of_step(seen.begin), seen.end};
    const int even_length = even_split_length(steps.size(), params->splits, steps_are_aligned() ? kStepKeys : granule);
    return overlap(seen, split_of(steps, split, params->split_length > 0 ? params->split_length : even_length));
  }
};

// Leaves the split, the rows and the keys to the caller.
FM_FUNC Work work_on(const constant AttentionParams& params, Options options, Sequence sequence, int batch, int kv_head,
                     int row_tile) {
  Work work;
  work.params = &params;
  work.options = options;
  work.batch = batch;
  work.sequence = sequence.index;
  work.kv_head = kv_head;
  work.first_token = sequence.tokens.begin;
  work.first_column = 0;
  work.visibility = sequence.visibility;
  work.common_keys = Span{0, 0};
  work.labels = Labels{
      options.labels + batch * params.labels.batch + kv_head * params.labels.head + row_tile * params.labels.token,
      params.label_pairs};
  work.lottery =
      has_dropout != 0 ? Lottery{options.seed[0], options.seed[1], params.dropout.threshold} : Lottery{0u, 0u, 0u};
  return work;
}

// The grid is (key/value head and slab, split and row tile, batch row). Values too wide for the registers are cut into
// slabs, each of which computes the scores anew. A split's length is a multiple of `granule`.
FM_FUNC Work find_work(const constant AttentionParams& params, Options options, uint3 group_in_piece, uint lane,
                       int granule) {
  const Group group = place_in_grid(params.origin, group_in_piece);
  const int slabs = ceil_div(int(value_dim), kValueWidth);
  const int kv_head = int(uint(group.x) / uint(slabs));
  const int split = kPartial ? int(uint(group.y) / uint(params.row_tiles)) : 0;
  // Later rows see more keys. Starting them first leaves the short tiles to fill the GPU's last gaps.
  const int tile = params.row_tiles - 1 - (group.y - split * params.row_tiles);
  const Sequence sequence = is_packed != 0 ? packed_row_owner(params, options.lengths, tile, lane)
                                           : batch_row(params, options.lengths, group.z);
  const int first_row = (tile - sequence.first_tile) * kRows;

  Work work = work_on(params, options, sequence, group.z, kv_head, tile);
  work.split = split;
  work.first_column = (group.x - kv_head * slabs) * kValueWidth;
  work.rows = Span{first_row, min(first_row + kRows, sequence.tokens.size() * group_size)};
  const Span tokens = Span{token_of(first_row), token_of(max(work.rows.end - 1, first_row)) + 1};
  const Span seen = work.visibility.keys_of_any(tokens);
  work.keys = kPartial ? work.own_split_of(seen, granule, lane) : seen;
  if (page_size != 0 && !work.pages().hold(work.keys, lane)) {
    work.visibility.valid = false;
    work.keys = Span{0, 0};
  }
  work.common_keys = overlap(work.visibility.keys_of_all(tokens), work.keys);
  return work;
}
