// The records of a step's query rows, in threadgroup memory.
#pragma once

#include "kernels/backward/row_record.h"
#include "kernels/mma/stage.h"

struct StepRecords {
  const threadgroup Chunk* staged;

  FM_FUNC RowRecord at(int row) const { return reinterpret_cast<const threadgroup RowRecord*>(staged)[row]; }
};

FM_FUNC void send_records(threadgroup Chunk*, NoRecords, int, uint) {}

FM_FUNC void send_records(threadgroup Chunk* to, RecordRows records, int first, uint thread_index) {
  FM_EACH (turn, ceil_div(kStepKeys, kLoadingThreads)) {
    const int row = turn * kLoadingThreads + int(thread_index);
    if (row >= kStepKeys) continue;
    Transfer transfer;
    transfer.start(to + row, records.at(first, row, 0));
    transfer.finish(to + row);
  }
}
