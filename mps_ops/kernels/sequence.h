// The sequence that a threadgroup works on: a batch row, or one of several that are packed end to end.
#pragma once

#include "length.h"
#include "specialisation.h"

// The buffers that say where sequences start and end.
struct Lengths {
  const device int* kv_len;
  const device int* kv_start;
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
  const Reach reach = Reach{params.reach.back, params.reach.ahead};
  return Sequence{batch, Span{0, params.tokens}, 0,
                  is_ring != 0 ? make_ring_visibility(start, end, params.key_limit, params.tokens, reach)
                               : make_visibility(start, end, params.key_limit, params.tokens, reach)};
}

// One spare tile for each sequence lets its first tile follow from its first token alone, with no running sum.
FM_FUNC int first_tile_of(int sequence, int first_token) { return first_token * group_size / kRows + sequence; }

// Which sequence a tile belongs to, or -1 if the starts are out of order. The whole SIMD-group calls this together.
FM_FUNC int find_owner(const constant AttentionParams& params, const device int* starts, int tile, uint lane) {
  int ended = 0;
  int disordered = 0;
  for (int sequence = int(lane); sequence < params.packing.sequences; sequence += kSimdWidth) {
    const int64_t begin = read_length(params.packing.query_starts, starts, sequence);
    const int64_t end = read_length(params.packing.query_starts, starts, sequence + 1);
    if (begin < 0 || begin > end || end > params.tokens || (sequence == 0 && begin != 0)) {
      disordered = 1;
    } else if (first_tile_of(sequence + 1, int(end)) <= tile) {
      ++ended;
    }
  }
  return simd_max(disordered) != 0 ? -1 : simd_sum(ended);
}

FM_FUNC Sequence packed_sequence(const constant AttentionParams& params, Lengths lengths, int tile, uint lane) {
  const constant Packing& packing = params.packing;
  const Reach reach = Reach{params.reach.back, params.reach.ahead};
  const int index = find_owner(params, lengths.query_starts, tile, lane);
  // Starts out of order leave no telling which row is whose, so all of them are invalid.
  if (index < 0) return Sequence{0, Span{0, params.tokens}, 0, make_visibility(0, -1, 0, 0, reach)};

  const int begin = index == 0 ? 0 : int(read_length(packing.query_starts, lengths.query_starts, index));
  const int first_tile = first_tile_of(index, begin);
  // The tokens past the last sequence see no key.
  if (index == packing.sequences) {
    return Sequence{0, Span{begin, params.tokens}, first_tile, make_visibility(0, 0, 0, 0, reach)};
  }

  const Span tokens = Span{begin, int(read_length(packing.query_starts, lengths.query_starts, index + 1))};
  const int64_t first_key = read_length(packing.key_starts, lengths.key_starts, index);
  const int64_t next_first_key = read_length(packing.key_starts, lengths.key_starts, index + 1);
  const bool in_order = 0 <= first_key && first_key <= next_first_key && next_first_key <= params.key_limit;
  const int64_t room = in_order ? next_first_key - first_key : -1;
  const int64_t keys = packing.has_kv_len != 0 ? read_length(params.kv_len, lengths.kv_len, index) : room;
  const bool valid = 0 <= keys && keys <= room && keys <= packing.most_keys && tokens.size() <= packing.most_queries;
  return Sequence{index, tokens, first_tile,
                  make_visibility(first_key, valid ? first_key + keys : -1, params.key_limit, tokens.size(), reach)};
}
