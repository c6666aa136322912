// The sequence that a threadgroup works on: a batch row, or one of several that are packed end to end.
#pragma once

#include "kernels/common/numbers.h"
#include "kernels/common/specialization.h"
#include "kernels/kv/pages.h"

// The buffers that say where sequences start and end.
struct Lengths {
  const device int* kv_len;
  const device int* kv_start;
  const device int* counts;
  const device int* query_starts;
  const device int* key_starts;
};

struct Sequence {
  int index;
  Span tokens;     // in q and the results
  int first_tile;  // of the grid's row tiles
  Visibility visibility;
};

FM_FUNC Sequence batch_row(const constant AttentionParams& params, Lengths lengths, int batch) {
  const int64_t start = read_length(params.kv_start, lengths.kv_start, batch);
  const int64_t end = read_length(params.kv_len, lengths.kv_len, batch);
  const Window window = Window{params.window.left, params.window.right};
  Visibility visibility =
      is_ring != 0 ? make_ring_visibility(start, end, params.key_limit, params.tokens, window)
                   : make_visibility(start, end, params.key_limit, params.tokens + params.later_tokens, window);
  if (has_counts != 0) {
    visibility =
        with_padding(visibility, checked_count(read_length(params.counts, lengths.counts, batch), params.tokens));
  }
  return Sequence{batch, Span{0, params.tokens}, 0, visibility};
}

// Where packed sequences start among the queries or the keys, and how those fall into tiles.
struct Starts {
  const constant LengthSource* source;
  const device int* entries;
  int tokens;
  int rows_per_token;
  int latest_first;  // that the first sequence may start at

  FM_FUNC int64_t at(int sequence) const { return read_length(*source, entries, sequence); }

  // One spare tile for each sequence lets its first tile follow from its first token alone, with no running sum.
  FM_FUNC int first_tile_of(int sequence, int first_token) const {
    return first_token * rows_per_token / kRows + sequence;
  }

  // Which sequence a tile belongs to, or -1 if the starts are out of order. The whole SIMD-group calls this together.
  FM_FUNC int find_owner(int tile, int sequences, uint lane) const {
    int ended = 0;
    int disordered = 0;
    for (int sequence = int(lane); sequence < sequences; sequence += kSimdWidth) {
      const int64_t begin = at(sequence);
      const int64_t end = at(sequence + 1);
      if (begin < 0 || begin > end || end > tokens || (sequence == 0 && begin > latest_first)) {
        disordered = 1;
      } else if (first_tile_of(sequence + 1, int(end)) <= tile) {
        ++ended;
      }
    }
    return simd_max(disordered) != 0 ? -1 : simd_sum(ended);
  }
};

FM_FUNC Starts starts_of_queries(const constant AttentionParams& params, Lengths lengths) {
  return Starts{&params.packing.query_starts, lengths.query_starts, params.tokens, group_size, 0};
}

FM_FUNC Starts starts_of_keys(const constant AttentionParams& params, Lengths lengths) {
  return Starts{&params.packing.key_starts, lengths.key_starts, params.key_limit, 1, params.key_limit};
}

// `index` is as `find_owner` gives it.
FM_FUNC Sequence packed_sequence(const constant AttentionParams& params, Lengths lengths, int index) {
  const constant Packing& packing = params.packing;
  const Window window = Window{params.window.left, params.window.right};
  const Starts queries = starts_of_queries(params, lengths);
  // Starts out of order leave no telling which row is whose, so all of them are invalid.
  if (index < 0) return Sequence{0, Span{0, params.tokens}, 0, make_visibility(0, -1, 0, 0, window)};

  const int begin = index == 0 ? 0 : int(queries.at(index));
  const int first_tile = queries.first_tile_of(index, begin);
  // The tokens past the last sequence see no key.
  if (index == packing.sequences) {
    return Sequence{0, Span{begin, params.tokens}, first_tile, make_visibility(0, 0, 0, 0, window)};
  }

  const Span tokens = Span{begin, int(queries.at(index + 1))};
  const int64_t first_key = page_size != 0 ? 0 : starts_of_keys(params, lengths).at(index);
  const int64_t next_first_key = page_size != 0 ? params.key_limit : starts_of_keys(params, lengths).at(index + 1);
  const bool in_order = 0 <= first_key && first_key <= next_first_key && next_first_key <= params.key_limit;
  const int64_t room = in_order ? next_first_key - first_key : -1;
  const int64_t keys = packing.has_kv_len != 0 ? read_length(params.kv_len, lengths.kv_len, index) : room;
  const bool valid = 0 <= keys && keys <= room && keys <= packing.max_keys && tokens.size() <= packing.max_queries;
  return Sequence{index, tokens, first_tile,
                  make_visibility(first_key, valid ? first_key + keys : -1, params.key_limit, tokens.size(), window)};
}

FM_FUNC Sequence packed_row_owner(const constant AttentionParams& params, Lengths lengths, int tile, uint lane) {
  return packed_sequence(params, lengths,
                         starts_of_queries(params, lengths).find_owner(tile, params.packing.sequences, lane));
}

// The sequence that a tile of keys belongs to. Every slot has an owner, also before the first key and after the last.
struct KeyOwner {
  Sequence sequence;
  Span slots;
  int first_tile;
};

FM_FUNC KeyOwner packed_key_owner(const constant AttentionParams& params, Lengths lengths, int tile, uint lane) {
  const int sequences = params.packing.sequences;
  const Starts keys = starts_of_keys(params, lengths);
  const bool has_queries = starts_of_queries(params, lengths).find_owner(0, sequences, lane) >= 0;
  const int index = has_queries ? keys.find_owner(tile, sequences, lane) : -1;
  const int begin = index <= 0 ? 0 : int(keys.at(index));
  const int end = index < 0 || index == sequences ? params.key_limit : int(keys.at(index + 1));
  return KeyOwner{packed_sequence(params, lengths, index), Span{begin, end}, keys.first_tile_of(max(index, 0), begin)};
}
