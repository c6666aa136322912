// The forward's KeyValueStream on Hopper. A tile's values are multiplied one step late, together with the next keys.
#pragma once

#include "cuda/persistent.h"

// In latent attention the values are the keys' first columns, so one tile serves both products, for two steps.
FM_CONST bool kValuesInKeys = FM_VALUES_IN_KEYS != 0;
FM_CONST int kSlots = kValuesInKeys ? 4 : 2;

// Where there is room, the ones that sum the weights are staged as more columns of the values, and take no product of
// their own.
FM_CONST bool kOnesInValues = FM_ONES_IN_VALUES != 0;
FM_CONST int kProductColumns = kValueWidth + kOnesInValues * kBlock;
FM_CONST int kValueSlotWidth = kValuesInKeys ? kKeyWidth : kProductColumns;

FM_CONST int kValuesOffset = kValuesInKeys ? 0 : kSlots * kTileKeys * StagedKeys::kPitch;

struct StagingArea {
  Chunk queries[kRows * StagedKeys::kPitch];
  Chunk keys_and_values[kValuesOffset + kSlots * kTileKeys * StagedRows<kValueSlotWidth>::kPitch];
  uint ones[kSimdWidth];  // 8 x 8 elements
  Queue<kSlots> key_queue;
  Queue<kSlots> value_queue;
  Progress progress;

  FM_FUNC StagedKeys keys(uint step) { return key_queue.slot_of<kKeyWidth>(step, keys_and_values); }
  FM_FUNC StagedRows<kValueSlotWidth> values(uint step) {
    return value_queue.slot_of<kValueSlotWidth>(step, keys_and_values + kValuesOffset);
  }

  FM_FUNC void set_up() {
    key_queue.set_up();
    value_queue.set_up();
    progress.set_up();
    if (threadIdx.x < kSimdWidth) ones[threadIdx.x] = kTwoOnes;
    for (uint row = threadIdx.x; kOnesInValues && row < kSlots * kTileKeys; row += kThreads) {
      *values(0).from_column(kValueWidth / 64 * 64).chunk_at(row, kValueWidth % 64 / kChunkElements) = Chunk(kTwoOnes);
    }
    show_to_wgmma();
    sync_threadgroup();
  }
};

// The loaders have no rows, and walk the kernel's loop ahead of the others.
struct KeyValueStream {
  StagingArea& area;
  KeyRows key_rows;
  ValueRows value_rows;
  int first_column;  // of the values in their slot
  bool has_rows;
  bool has_steps = false;
  Turns turns;
  uint step = area.progress.steps();
  StagedKeys queries = {area.queries};
  Queue<kSlots>& value_queue = kValuesInKeys ? area.key_queue : area.value_queue;
  RoundedWeights pending;  // of the step before

  FM_FUNC KeyValueStream(StagingArea& staging, const Work& work, KeyRows keys, ValueRows values, uint simdgroup, uint)
      : area(staging),
        key_rows(keys),
        value_rows(values),
        first_column(kValuesInKeys ? work.first_column : 0),
        has_rows(simdgroup < kWorkingSimdgroups) {}

  FM_FUNC void start(const Work& work, QueryRows query_rows, int first) {
    if (has_rows || first >= work.keys.end) return;
    area.key_queue.await_release(step - 1);  // the workers have then finished with the last place's queries
    send<kRows>(queries, query_rows, work.rows.begin);
  }

  // The loaders send the keys and the values here. The workers wait for each later, when they need it.
  FM_FUNC void receive_keys(int first, int) {
    if (has_rows) return;
    area.key_queue.await_slot(step);
    send<kTileKeys>(area.keys(step), key_rows, first);
    area.key_queue.publish(step);
    if (!kValuesInKeys) {
      value_queue.await_slot(step);
      send_columns<kTileKeys, kValueWidth>(area.values(step), value_rows, first);
      value_queue.publish(step);
    }
    end_step();
  }
  FM_FUNC void receive_values(int, bool) const {}

  // The product of the values before is still running when this returns.
  FM_FUNC ScoreTile multiply_keys(OutputTile& output) {
    const StagedKeys own = queries.from_row(turns.warpgroup * kProductRows);
    area.key_queue.receive(step);
    turns.await();
    ScoreTile products;
    // A condition around the second product alone would make ptxas wait for it too early.
    if (has_steps) {
      products = multiply_transposed(own, area.keys(step), 0);
      start_pending_product(output);
      turns.pass();
      await_product<1>(products);
    } else {
      products = multiply_transposed(own, area.keys(step), 0);
      turns.pass();
      await_product(products);
    }
    if (!kValuesInKeys) area.key_queue.release(step);
    return products;
  }

  FM_FUNC void add_values(OutputTile& output, Weights& weights) {
    pin(weights.of_keys);
    value_queue.receive(step);  // its loop also keeps ptxas from putting the wait before the softmax
    await_product(output);
    if (has_steps) value_queue.release(step - 1);
    FM_EACH (row, kLaneRows) output.rescale(row, weights.of_past[row]);
    pending = RoundedWeights(weights.of_keys);
    end_step();
  }

  FM_FUNC void finish(OutputTile& output) {
    if (!has_steps) return;
    if (has_rows) start_pending_product(output);
    area.progress.save_steps(step);
    if (!has_rows) return;
    await_product(output);
    value_queue.release(step - 1);
  }

 private:
  FM_FUNC void end_step() {
    ++step;
    has_steps = true;
  }

  FM_FUNC void start_pending_product(OutputTile& output) {
    pin(output);
    begin_product();
    add_to_columns<kProductColumns>(output, pending, area.values(step - 1).from_column(first_column));
    const Descriptor ones{shared_address(area.ones) / kChunkBytes};  // its strides of 0 repeat the block
    FM_EACH (nth, kOnesInValues ? 0 : kTileKeys / kProductDepth) {
      wgmma_add<kValueWidth, kBlock>(output, pending.of_step[nth], ones);
    }
    end_product();
  }
};
