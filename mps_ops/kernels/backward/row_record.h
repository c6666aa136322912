// What the backward kernels know of a query row. backward_rows writes one record for each, by packed row.
#pragma once

#include "kernels/common/work.h"

struct alignas(kChunkBytes) RowRecord {
  float max;          // the largest logit, or 0 if there is none
  float inverse_sum;  // of exp(logit - max). It is 0 for a row that saw no key, and so for a record of zeros.
  float delta;        // grad_out . out - grad_lse
  uint word;          // of dropout's RNG, or else the bits of the offset below

  // What to add to a logit in base 2, for its probability's exponent. It is NaN unless it `may_be_fused`.
  FM_FUNC float offset() const { return as_type<float>(word); }
  FM_FUNC bool has_offset() const { return has_dropout == 0 && offset() == offset(); }

  FM_FUNC Chunk packed() const {
    Chunk chunk;
    chunk[0] = as_type<uint>(max);
    chunk[1] = as_type<uint>(inverse_sum);
    chunk[2] = as_type<uint>(delta);
    chunk[3] = word;
    return chunk;
  }
};

FM_FUNC RowRecord unpack_record(Chunk chunk) {
  return RowRecord{element_of<float>(chunk, 0), element_of<float>(chunk, 1), element_of<float>(chunk, 2), chunk[3]};
}

// The index of the record of the sequence's row 0.
FM_FUNC int first_record_of(const thread Work& work) {
  return (work.batch * work.params->heads + work.kv_head * group_size) * work.params->tokens +
         work.first_token * group_size;
}

struct RecordRows {
  const device Chunk* base;
  int end;

  FM_FUNC RecordRows(const device Chunk* records, const thread Work& work)
      : base(records + first_record_of(work)), end(work.rows.end) {}

  FM_FUNC ChunkSource at(int first, int ahead, int) const {
    return ChunkSource{base + (first + ahead), first + ahead < end};
  }
};

// For a stream of keys, which come with no records.
struct NoRecords {};
