// The gradients of the keys and values. One threadgroup takes a tile of keys through the query rows that see them. The
// rows pack the whole query group, so its sum needs no atomics and always has the same order.
#include "kernels/backward/key_work.h"
#include "kernels/backward/pair_stage.h"
#include "kernels/backward/tile_gradient.h"

FM_CONST int kKeySplitWidth = kKeyWidth / kColumnSplits;
FM_CONST int kValueSplitWidth = kValueWidth / kColumnSplits;

// Applies one of scoring.h's rules to a tile whose rows are keys, and whose columns start at query row `first`.
template <typename Rule>
FM_FUNC void apply_turned(thread ScoreTile& scores, const thread Work& work, int first, TileLane place) {
  FM_EACH (block, kKeyBlocks) {
    FM_EACH (nth, 2) {
      const Rule rule(work, first + place.column(block) + nth, place.first_row);
      FM_EACH (key, kRowBlocks) scores.at[key][block][nth] = rule.applied_to(scores.at[key][block][nth], key * kBlock);
    }
  }
}

struct TermTiles {
  ScoreTile weights;
  ScoreTile grad_products;
};

FM_FUNC TermTiles differentiate_tile(const thread ScoreTile& scores, const thread ScoreTile& biased,
                                     const thread ScoreTile& grad_weights, StagedRecords records,
                                     const thread Work& work, TileLane place) {
  TermTiles tiles;
  FM_EACH (block, kKeyBlocks) {
    FM_EACH (nth, 2) {
      const RowRecord record = unpack_record(*records.chunk_at(place.column(block) + nth, 0));
      FM_EACH (key, kRowBlocks) {
        const Terms terms = differentiate(scores.at[key][block][nth], biased.at[key][block][nth],
                                          grad_weights.at[key][block][nth], record, place.row(key), work);
        tiles.weights.at[key][block][nth] = terms.weight;
        tiles.grad_products.at[key][block][nth] = terms.grad_product;
      }
    }
  }
  return tiles;
}

[[kernel, max_total_threads_per_threadgroup(FM_THREAD_BOUND)]] void backward_dkv(FM_THREAD_POSITION, FM_INPUT_ARGUMENTS,
                                                                                 const device Chunk* grad_out,
                                                                                 const device Chunk* records,
                                                                                 device Output* grad_k,
                                                                                 device Output* grad_v) {
  FM_THREADGROUP_STORAGE(PairArea, area);
  const KeyWork key_work = find_key_work(params, FM_OPTIONAL_INPUTS, group_in_dispatch, lane);
  const thread Work& work = key_work.work;
  if (key_work.slots.size() == 0) return;
  const TileLane place = find_tile_lane(key_work.slots.begin + int(simdgroup) * kSimdgroupRows, lane);
  const OwnPair own = stage_own_pair(area, work.key_rows(k), work.value_rows(v), key_work.slots.begin, simdgroup, lane);
  PairStream<QueryRows, RecordRows> stream = {area.streamed,
                                              work.query_rows(q),
                                              work.rows_in(grad_out, params.grad_out, value_dim),
                                              RecordRows(records, work),
                                              simdgroup * uint(kSimdWidth) + lane,
                                              0};
  GradientSum<kKeySplitWidth> key_sum;
  GradientSum<kValueSplitWidth> value_sum;

  int first = key_work.first_step(lane);
  stream.start(first);
  while (first < work.rows.end) {
    const int next = key_work.step_after(first, lane);
    const StagedValues gradients = stream.advance(first, next, next < work.rows.end);
    const ScoreTile grad_weights = multiply_transposed(own.valuelike, gradients, lane);
    const StagedKeys queries = stream.keylike(first);
    const ScoreTile scores = score(own.keylike, queries, work, lane);
    ScoreTile biased = scores;
    if (key_work.must_read_mask(first)) apply_turned<AddMask>(biased, work, first, place);
    if (slope_storage != kAbsent) apply_turned<SubtractDistance>(biased, work, first, place);
    if (!key_work.common_rows.covers(Span{first, first + kStepRows}))
      apply_turned<HideInvisible>(biased, work, first, place);

    const TermTiles terms = differentiate_tile(scores, biased, grad_weights, stream.records(), work, place);
    key_sum.add(terms.grad_products, queries.from_column(key_work.column_split * kKeySplitWidth), lane);
    value_sum.add(terms.weights, stream.valuelike(first).from_column(key_work.column_split * kValueSplitWidth), lane);
    first = next;
  }
  await_transfers();  // there may have been no step

  FM_EACH (block, kRowBlocks) {
    const int slot = place.row(block);
    if (slot >= key_work.slots.end) continue;
    const OutputRow key_row = output_row(grad_k, params.out, work, work.kv_head, slot, key_dim);
    const OutputRow value_row = output_row(grad_v, params.grad_v, work, work.kv_head, slot, value_dim);
    key_sum.store(key_row.from_column(key_work.column_split * kKeySplitWidth), block, params.score.scale, work, place);
    value_sum.store(value_row.from_column(key_work.column_split * kValueSplitWidth), block, 1.0f, work, place);
  }
}
