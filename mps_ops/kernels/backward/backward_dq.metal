// The gradient of the queries, and on request that of the logits. One threadgroup takes a tile of query rows through
// the keys that they see, as prefill does, and computes each tile of probabilities anew.
#include "kernels/backward/pair_stage.h"
#include "kernels/backward/tile_gradient.h"

struct OwnRecords {
  RowRecord of[kRowBlocks];

  FM_FUNC OwnRecords(RecordRows records, TileLane place) {
    FM_EACH (row, kRowBlocks) of[row] = unpack_record(records.at(place.row(row), 0, 0).load());
  }
};

// Gives the gradient of the products, for the tile that starts at key `first`.
FM_FUNC ScoreTile differentiate_tile(const thread ScoreTile& scores, const thread ScoreTile& biased,
                                     const thread ScoreTile& grad_weights, const thread OwnRecords& records,
                                     device float* grad_logits, const thread Work& work, int first, TileLane place) {
  const int band_keys = work.params->band_keys;
  const int first_of_band = work.visibility.first_of_band(band_keys, work.params->key_limit);
  ScoreTile grad_products;
  FM_EACH (row, kRowBlocks) {
    FM_EACH (block, kKeyBlocks) {
      FM_EACH (nth, 2) {
        const int key = first + place.column(block) + nth;
        const Terms terms = differentiate(scores.at[row][block][nth], biased.at[row][block][nth],
                                          grad_weights.at[row][block][nth], records.of[row], key, work);
        grad_products.at[row][block][nth] = terms.grad_product;
        if (stores_grad_logits != 0 && place.row(row) < work.rows.end && work.keys.holds(key)) {
          grad_logits[int64_t(work.flat_row(place.row(row))) * band_keys + key - first_of_band] = terms.grad_logit;
        }
      }
    }
  }
  return grad_products;
}

[[kernel, max_total_threads_per_threadgroup(FM_THREAD_BOUND)]] void backward_dq(FM_THREAD_POSITION, FM_INPUT_ARGUMENTS,
                                                                                const device Chunk* grad_out,
                                                                                const device Chunk* records,
                                                                                device Output* grad_q,
                                                                                device float* grad_logits) {
  FM_THREADGROUP_STORAGE(PairArea, area);
  const Work work = find_work(params, FM_OPTIONAL_INPUTS, group_in_dispatch, lane, kTileKeys);
  if (work.rows.size() == 0) return;
  const TileLane place = find_tile_lane(work.rows.begin + int(simdgroup) * kSimdgroupRows, lane);
  const OwnPair own = stage_own_pair(area, work.query_rows(q), work.rows_in(grad_out, params.grad_out, value_dim),
                                     work.rows.begin, simdgroup, lane);
  const OwnRecords own_records(RecordRows(records, work), place);
  PairStream<KeyRows, NoRecords> stream = {
      area.streamed, work.key_rows(k), work.value_rows(v), NoRecords{}, simdgroup * uint(kSimdWidth) + lane, 0};
  GradientSum<kKeyWidth> sum;

  int first = work.first_step();
  stream.start(first);
  while (first < work.keys.end) {
    const int next = work.step_after(first);
    const StagedValues values = stream.advance(first, next, next < work.keys.end);
    const ScoreTile grad_weights = multiply_transposed(own.valuelike, values, lane);
    const StagedKeys keys = stream.keylike(first);
    const ScoreTile scores = score(own.keylike, keys, work, lane);
    ScoreTile biased = scores;
    apply_rules(biased, work, first, place);
    sum.add(differentiate_tile(scores, biased, grad_weights, own_records, grad_logits, work, first, place), keys, lane);
    first = next;
  }
  await_transfers();  // there may have been no step

  FM_EACH (block, kRowBlocks) {
    const int row = place.row(block);
    if (row >= work.rows.end) continue;
    const int token = work.first_token + token_of(row);
    sum.store(output_row(grad_q, params.out, work, work.head_of(row), token, key_dim), block, params.score.scale, work,
              place);
  }
}
