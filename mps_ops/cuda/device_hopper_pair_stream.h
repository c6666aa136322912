// The backward's PairStream on Hopper.
#pragma once

#include "cuda/persistent.h"

FM_CONST int kSlots = kFetchesAhead ? 4 : 2;

struct StagingArea {
  Chunk own_keylike[kRows * StagedKeys::kPitch];
  Chunk own_valuelike[kRows * StagedValues::kPitch];
  Chunk keylike[kSlots * kStepKeys * StagedKeys::kPitch];
  Chunk valuelike[kSlots * kStepKeys * StagedValues::kPitch];
  Chunk records[kOwnsKeys ? kSlots * kStepKeys : 1];
  Queue<kSlots> queue;
  Progress progress;

  FM_FUNC void set_up() {
    queue.set_up();
    progress.set_up();
    sync_threadgroup();
  }
};

// The loaders have no rows, and walk the kernel's loop ahead of the others.
template <typename Source, typename Records>
struct PairStream {
  StagingArea& area;
  PairRows<Source> rows;
  Records record_rows;
  uint simdgroup;
  bool has_steps = false;
  int own = own_warpgroup() * kProductRows;
  uint step = area.progress.steps() - 1;  // the current one

  FM_FUNC PairStream(StagingArea& staging, PairRows<Source> streamed, Records records, uint own_simdgroup, uint)
      : area(staging), rows(streamed), record_rows(records), simdgroup(own_simdgroup) {}

  FM_FUNC bool has_rows() const { return simdgroup < kWorkingSimdgroups; }

  template <typename Owned>
  FM_FUNC void start(PairRows<Owned> owned, int first_own, int, bool will_step) const {
    if (has_rows() || !will_step) return;
    area.queue.await_release(step);  // the workers have then finished with the last place's own pair
    send<kRows>(StagedKeys{area.own_keylike}, owned.keylike, first_own);
    send<kRows>(StagedValues{area.own_valuelike}, owned.valuelike, first_own);
  }

  FM_FUNC void advance(int first, int, bool) {
    release();
    ++step;
    has_steps = true;
    if (has_rows()) return area.queue.receive(step);
    area.queue.await_slot(step);
    send<kStepKeys>(keylike(), rows.keylike, first);
    send<kStepKeys>(valuelike(first), rows.valuelike, first);
    send_records(records_slot(), record_rows, first, loader_index());
    area.queue.publish(step);
  }

  FM_FUNC PairProducts multiply(int first) const {
    PairProducts products{multiply_transposed(StagedKeys{area.own_keylike}.from_row(own), keylike(), 0),
                          multiply_transposed(StagedValues{area.own_valuelike}.from_row(own), valuelike(first), 0)};
    await_product(products.scores);
    await_product(products.grad_weights);
    return products;
  }

  FM_FUNC StagedKeys keylike() const { return area.queue.slot_of<kKeyWidth>(step, area.keylike); }
  FM_FUNC StagedValues valuelike(int) const { return area.queue.slot_of<kValueWidth>(step, area.valuelike); }
  FM_FUNC StepRecords records() const { return {records_slot()}; }

  FM_FUNC void finish() const {
    release();
    area.progress.save_steps(step + 1);
  }

 private:
  FM_FUNC Chunk* records_slot() const { return area.records + step % kSlots * kStepKeys; }
  FM_FUNC void release() const {
    if (has_rows() && has_steps) area.queue.release(step);
  }
};
