// Threadgroup memory in the backward. A threadgroup owns a pair of tiles, which it stages once, and meets a stream of
// other pairs. One tile of a pair is as wide as the keys and the other as the values: (q, grad_out) or (k, v).
#pragma once

#include "kernels/backward/row_record.h"
#include "kernels/mma/stage.h"

// When fetching ahead, the next pair arrives while this one is used.
FM_CONST int kTurnsStaged = kFetchesAhead ? 2 : 1;

using StagedRecords = StagedRows<kChunkElements>;

FM_CONST int kStepValuesOffset = kSharedBuffer ? 0 : kStepKeys * StagedKeys::kPitch;
FM_CONST int kStepRecordsOffset =
    max_of(kStepKeys * StagedKeys::kPitch, kStepValuesOffset + kStepKeys * StagedValues::kPitch);
FM_CONST int kStepChunks = kStepRecordsOffset + kStepKeys * StagedRecords::kPitch;

struct PairArea {
  Chunk own_keylike[kRows * StagedKeys::kPitch];
  Chunk own_valuelike[kRows * StagedValues::kPitch];
  Chunk streamed[kTurnsStaged * kStepChunks];
};

static_assert(sizeof(PairArea) == FM_THREADGROUP_BYTES, "the planner counts threadgroup memory differently");

// The SIMD-group's rows of the owned pair. It can be read once the stream has first advanced.
struct OwnPair {
  StagedKeys keylike;
  StagedValues valuelike;
};

template <typename Source>
FM_FUNC OwnPair stage_own_pair(threadgroup PairArea& area, Source keylike, Source valuelike, int first, uint simdgroup,
                               uint lane) {
  const uint thread_index = simdgroup * uint(kSimdWidth) + lane;
  const int own = int(simdgroup) * kSimdgroupRows;
  return OwnPair{send<kRows, kKeyWidth>(area.own_keylike, keylike, first, thread_index).from_row(own),
                 send<kRows, kValueWidth>(area.own_valuelike, valuelike, first, thread_index).from_row(own)};
}

// For a stream of keys, which come with no records.
struct NoRecords {};

// All threads of the threadgroup call each verb together. Where the tiles share a buffer, asking for one ends the use
// of the other.
template <typename Source, typename Records>
struct PairStream {
  threadgroup Chunk* buffers;
  Source keylike_rows;
  Source valuelike_rows;
  Records record_rows;
  uint thread_index;
  int turn;  // the half of the buffers that holds the current pair

  FM_FUNC void start(int first) const {
    if (kFetchesAhead) send_pair(1 - turn, first);
  }

  // Makes the pair at `first` the current one, and gives its value-like tile.
  FM_FUNC StagedValues advance(int first, int next, bool has_next) {
    if (kFetchesAhead) {
      settle();
      if (has_next) send_pair(turn, next);
      turn = 1 - turn;
    } else {
      vacate();
      send_pair(turn, first);
      settle();
    }
    return StagedValues{buffer(turn) + kStepValuesOffset};
  }

  FM_FUNC StagedKeys keylike(int first) const { return current<kKeyWidth>(keylike_rows, first, 0); }
  FM_FUNC StagedValues valuelike(int first) const {
    return current<kValueWidth>(valuelike_rows, first, kStepValuesOffset);
  }
  FM_FUNC StagedRecords records() const { return StagedRecords{buffer(turn) + kStepRecordsOffset}; }

  template <int Width>
  FM_FUNC StagedRows<Width> current(Source rows, int first, int offset) const {
    if (kSharedBuffer) {
      vacate();
      send<kStepKeys, Width>(buffers, rows, first, thread_index);
      settle();
    }
    return StagedRows<Width>{buffer(turn) + offset};
  }

  FM_FUNC void send_pair(int to, int first) const {
    send<kStepKeys, kValueWidth>(buffer(to) + kStepValuesOffset, valuelike_rows, first, thread_index);
    if (!kSharedBuffer) send<kStepKeys, kKeyWidth>(buffer(to), keylike_rows, first, thread_index);
    send_records(buffer(to) + kStepRecordsOffset, record_rows, first);
  }

  FM_FUNC void send_records(threadgroup Chunk*, NoRecords, int) const {}
  FM_FUNC void send_records(threadgroup Chunk* to, RecordRows rows, int first) const {
    send<kStepKeys, kChunkElements>(to, rows, first, thread_index);
  }

  FM_FUNC threadgroup Chunk* buffer(int which) const { return buffers + which * kStepChunks; }

  // Waits until every thread has finished reading.
  FM_FUNC void vacate() const {
    sync_threadgroup();  // lets the buffers be written
  }

  // Waits until everything sent has arrived.
  FM_FUNC void settle() const {
    await_transfers();
    sync_threadgroup();
  }
};
