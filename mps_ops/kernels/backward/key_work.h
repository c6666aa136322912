// What one threadgroup of backward_dkv takes: a tile of one head's keys, against one split of the query rows that see
// them. It is work.h turned on its side, so a tile's rows are keys and a step is a run of query rows.
#pragma once

#include "kernels/common/work.h"

FM_CONST int kOwnKeys = kRows;
FM_CONST int kStepRows = kStepKeys;

struct KeyWork {
  Work work;         // its rows start on a whole step, and its keys are the stored ones among the slots
  Span slots;        // those whose gradients are written; empty for a packed sequence's spare tile
  Span common_rows;  // those that see every one of kOwnKeys keys

  // A step is named by its first row. The whole SIMD-group calls these together.
  FM_FUNC int first_step(uint lane) const { return shown_step_from(work.rows.begin, lane); }
  FM_FUNC int step_after(int first, uint lane) const { return shown_step_from(first + kStepRows, lane); }
  FM_FUNC bool must_read_mask(int first) const { return mask_storage != kAbsent && labels_at(first).is_mixed(tile()); }
  FM_FUNC bool has_edge(int first) const { return !common_rows.covers(Span{first, first + kStepRows}); }

  // Each step has its label in a word of its own, so the lanes look ahead together.
  FM_FUNC int shown_step_from(int first, uint lane) const {
    if (mask_storage == kAbsent) return first;
    for (; first < work.rows.end; first += kSimdWidth * kStepRows) {
      const int own = first + int(lane) * kStepRows;
      const int nearest = simd_min(own < work.rows.end && labels_at(own).is_shown(tile()) ? own : work.rows.end);
      if (nearest < work.rows.end) return nearest;
    }
    return first;
  }

  FM_FUNC uint tile() const { return uint(slots.begin) / uint(kOwnKeys); }
  FM_FUNC Labels labels_at(int first) const {
    return Labels{work.labels.words + int(uint(first) / uint(kStepRows)) * work.params->labels.token,
                  work.labels.pairs};
  }
};

FM_FUNC Span rows_of(Span tokens, Span sequence) {
  const Span real = overlap(tokens, Span{0, sequence.size()});
  return real.size() == 0 ? Span{0, 0} : Span{real.begin * group_size, real.end * group_size};
}

// The grid is (key/value head and column split, key tile and split, batch row). Earlier keys are seen by more rows, so
// they start first.
FM_FUNC KeyWork find_key_work(const constant AttentionParams& params, OptionalInputs inputs, uint3 group_in_dispatch,
                              uint lane) {
  const Group group = place_in_grid(params.origin, group_in_dispatch);
  const int kv_head = int(uint(group.x) / uint(kColumnSplits));
  const int tile = kPartial ? int(uint(group.y) / uint(params.splits)) : group.y;
  const KeyOwner owner = is_packed != 0
                             ? packed_key_owner(params, inputs.lengths, tile, lane)
                             : KeyOwner{batch_row(params, inputs.lengths, group.z), Span{0, params.key_limit}, 0};
  const Visibility visibility = owner.sequence.visibility;
  const int first_slot = owner.slots.begin + (tile - owner.first_tile) * kOwnKeys;
  const Span whole_tile = Span{first_slot, first_slot + kOwnKeys};

  KeyWork key_work;
  key_work.slots = overlap(whole_tile, owner.slots);
  key_work.common_rows = rows_of(visibility.tokens_seeing_all(whole_tile), owner.sequence.tokens);

  Work work = work_on(params, inputs, owner.sequence, group.z, kv_head, 0);
  work.column_split = group.x - kv_head * kColumnSplits;
  work.split = kPartial ? group.y - tile * params.splits : 0;
  work.keys = overlap(key_work.slots, visibility.stored);
  work.rows = rows_of(visibility.tokens_seeing_any(work.keys), owner.sequence.tokens);
  work.rows.begin = work.rows.begin / kStepRows * kStepRows;
  if (kPartial) work.rows = work.own_part_of(work.rows, kStepRows);
  key_work.work = work;
  return key_work;
}
