// The gradient of the queries, and on request that of the logits or of a score function's load. One threadgroup takes a
// tile of query rows through the keys that they see, as prefill does, and computes each tile of probabilities anew.
#include "kernels/backward/pair_stream.h"
#include "kernels/backward/tile_gradient.h"

struct OwnRecords {
  RowRecord of[kLaneRows];

  FM_FUNC OwnRecords(RecordRows records, TileLane place) {
    FM_EACH (row, kLaneRows) of[row] = unpack_record(records.at(place.row(row), 0, 0).load());
  }

  // The whole SIMD-group calls this together.
  FM_FUNC bool have_offsets() const {
    bool have = true;
    FM_EACH (row, kLaneRows) have = have && of[row].has_offset();
    return simd_all(have);
  }
};

// Gives the gradient of the products, for the tile that starts at key `first`.
template <bool IsPlain>
FM_FUNC ScoreTile differentiate_tile(const thread PairProducts& products, const thread OwnRecords& records,
                                     device float* grad_logits, const thread Work& work, int first, TileLane place) {
  const ScoreTile scores = scores_of(products.scores, work);
  ScoreTile biased = scores;
  if (!IsPlain) apply_rules(biased, work, first, place);
  const int band_keys = work.params->band_keys;
  const int first_of_band = work.visibility.first_of_band(band_keys, work.params->key_limit);
  ScoreTile grad_products;
  FM_EACH (row, kLaneRows) {
    FM_EACH (nth, ScoreTile::kHeld) {
      const int key = first + place.column(nth);
      const Terms terms =
          differentiate<IsPlain>(scores.at(row, nth), biased.at(row, nth), products.grad_weights.at(row, nth),
                                 records.of[row], place.row(row), key, work);
      grad_products.set(row, nth, terms.grad_product);
      if (stores_grad_logits != 0 && place.result_part == 0 && place.row(row) < work.rows.end && work.keys.holds(key)) {
        grad_logits[int64_t(work.flat_row(place.row(row))) * band_keys + key - first_of_band] =
            has_score_mod() ? terms.grad_product : terms.grad_logit;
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
  FM_THREADGROUP_STORAGE(StagingArea, staging);
  const Work work = find_work(params, FM_OPTIONAL_INPUTS, group_in_dispatch, lane, kTileKeys);
  if (work.rows.size() == 0) return;
  const TileLane place = find_tile_lane(work, work.rows.begin, simdgroup, lane);
  const OwnRecords own_records(RecordRows(records, work), place);
  const bool may_be_plain = kFusesExponents && own_records.have_offsets();
  const PairRows<QueryRows> own = {work.query_rows(q), work.rows_in(grad_out, params.grad_out, value_dim)};
  const PairRows<KeyRows> streamed = {work.key_rows(k), work.value_rows(v)};
  PairStream<KeyRows, NoRecords> stream(staging, streamed, NoRecords{}, simdgroup, lane);
  GradientSum<kOwnKeyColumns> sum;
  const int first_column = place.result_part * kOwnKeyColumns;

  int first = work.first_step();
  stream.start(own, work.rows.begin, first, first < work.keys.end);
  for (int next = 0; first < work.keys.end; first = next) {
    next = work.step_after(first);
    stream.advance(first, next, next < work.keys.end);
    if (!stream.has_rows()) continue;
    const PairProducts products = stream.multiply(first);
    const ScoreTile grad_products =
        may_be_plain && !needs_rules(work, first)
            ? differentiate_tile<true>(products, own_records, grad_logits, work, first, place)
            : differentiate_tile<false>(products, own_records, grad_logits, work, first, place);
    sum.add(grad_products, stream.keylike().from_column(first_column), lane);
    await_product(sum.tile);
  }
  stream.finish();
  if (!stream.has_rows()) return;

  FM_EACH (block, kLaneRows) {
    const int row = place.row(block);
    const OutputRow destination =
        output_row(grad_q, params.out, work, work.head_of(row), work.first_token + token_of(row), key_dim);
    sum.store(destination.from_column(first_column), row < work.rows.end, block, params.score.scale, work, place);
  }
}
