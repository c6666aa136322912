// The PairStream that stages each tile in threadgroup memory.
#pragma once

#include "kernels/backward/staged_records.h"
#include "kernels/mma/own_rows.h"

// When fetching ahead, the next pair arrives while this one is used.
FM_CONST int kTurnsStaged = kFetchesAhead ? 2 : 1;

FM_CONST int kStepValuesOffset = kSharedBuffer ? 0 : kStepKeys * StagedKeys::kPitch;
FM_CONST int kStepRecordsOffset =
    max_of(kStepKeys * StagedKeys::kPitch, kStepValuesOffset + kStepKeys * StagedValues::kPitch);
FM_CONST int kStepChunks = kStepRecordsOffset + kStepKeys;

struct StagingArea {
  OwnRowsArea<kKeyWidth> own_keylike;
  OwnRowsArea<kValueWidth> own_valuelike;
  Chunk streamed[kTurnsStaged * kStepChunks];
};

// All threads of the threadgroup call each verb together, and every one helps to load.
template <typename Source, typename Records>
struct PairStream {
  threadgroup StagingArea* area;
  OwnRows<kKeyWidth> own_keylike;
  OwnRows<kValueWidth> own_valuelike;
  PairRows<Source> rows;
  Records record_rows;
  uint simdgroup;
  uint lane;
  int turn;  // the half of the buffers that holds the current pair

  FM_FUNC PairStream(threadgroup StagingArea& staging, PairRows<Source> streamed, Records records, uint own_simdgroup,
                     uint own_lane)
      : area(&staging),
        own_keylike(staging.own_keylike, own_simdgroup, own_lane),
        own_valuelike(staging.own_valuelike, own_simdgroup, own_lane),
        rows(streamed),
        record_rows(records),
        simdgroup(own_simdgroup),
        lane(own_lane),
        turn(0) {}

  FM_FUNC bool has_rows() const { return true; }

  template <typename Owned>
  FM_FUNC void start(PairRows<Owned> own, int first_own, int first, bool) {
    own_keylike.load(own.keylike, first_own);
    own_valuelike.load(own.valuelike, first_own);
    if (kFetchesAhead) send_pair(1 - turn, first);
  }

  // Makes the pair at `first` the current one.
  FM_FUNC void advance(int first, int next, bool has_next) {
    if (kFetchesAhead) {
      settle();
      if (has_next) send_pair(turn, next);
      turn = 1 - turn;
    } else {
      vacate();
      send_pair(turn, first);
      settle();
    }
  }

  FM_FUNC PairProducts multiply(int first) const {
    PairProducts products;
    products.grad_weights = own_valuelike.multiply(StagedValues{buffer(turn) + kStepValuesOffset});
    if (kSharedBuffer) replace(keylike(), rows.keylike, first);
    products.scores = own_keylike.multiply(keylike());
    return products;
  }

  FM_FUNC StagedKeys keylike() const { return StagedKeys{buffer(turn)}; }
  FM_FUNC StepRecords records() const { return StepRecords{buffer(turn) + kStepRecordsOffset}; }

  // Where the tiles share a buffer, this ends the use of the key-like one.
  FM_FUNC StagedValues valuelike(int first) const {
    const StagedValues staged = StagedValues{buffer(turn) + kStepValuesOffset};
    if (kSharedBuffer) replace(staged, rows.valuelike, first);
    return staged;
  }

  FM_FUNC void finish() const {
    await_transfers();  // there may have been no step
  }

  template <int Width>
  FM_FUNC void replace(StagedRows<Width> staged, Source source, int first) const {
    vacate();
    send<kStepKeys>(staged, source, first, thread_index());
    settle();
  }

  FM_FUNC void send_pair(int to, int first) const {
    send<kStepKeys>(StagedValues{buffer(to) + kStepValuesOffset}, rows.valuelike, first, thread_index());
    if (!kSharedBuffer) send<kStepKeys>(StagedKeys{buffer(to)}, rows.keylike, first, thread_index());
    send_records(buffer(to) + kStepRecordsOffset, record_rows, first, thread_index());
  }

  FM_FUNC threadgroup Chunk* buffer(int which) const { return area->streamed + which * kStepChunks; }
  FM_FUNC uint thread_index() const { return simdgroup * uint(kSimdWidth) + lane; }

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
