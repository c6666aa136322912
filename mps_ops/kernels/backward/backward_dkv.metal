// The gradients of the keys and values. One threadgroup takes a tile of keys through the query rows that see them. The
// rows pack the whole query group, so its sum needs no atomics and always has the same order.
#include "kernels/backward/key_work.h"
#include "kernels/backward/pair_stream.h"
#include "kernels/backward/tile_gradient.h"

// Applies one of scoring.h's rules to a tile whose rows are keys, and whose columns start at query row `first`.
template <typename Rule>
FM_FUNC void apply_turned(thread ScoreTile& scores, const thread Work& work, int first, TileLane place) {
  FM_EACH (nth, ScoreTile::kHeld) {
    const Rule rule(work, first + place.column(nth), place.first_row);
    FM_EACH (key, kLaneRows) scores.set(key, nth, rule.applied_to(scores.at(key, nth), key * kBlock));
  }
}

// The whole SIMD-group calls this together.
FM_FUNC bool is_plain(const thread KeyWork& key_work, int first, StepRecords records, uint lane) {
  bool plain = !key_work.must_read_mask(first) && slope_storage == kAbsent && !key_work.has_edge(first);
  FM_EACH (turn, ceil_div(kStepRows, kSimdWidth)) {
    const RowRecord record = records.at((turn * kSimdWidth + int(lane)) % kStepRows);
    plain = plain && record.has_offset();
  }
  return simd_all(plain);
}

struct TermTiles {
  ScoreTile weights;
  ScoreTile grad_products;
};

template <bool IsPlain>
FM_FUNC TermTiles differentiate_tile(const thread PairProducts& products, StepRecords records,
                                     const thread KeyWork& key_work, int first, TileLane place) {
  const thread Work& work = key_work.work;
  const ScoreTile scores = scores_of(products.scores, work);
  ScoreTile biased = scores;
  if (!IsPlain) {
    if (key_work.must_read_mask(first)) apply_turned<ApplyMask>(biased, work, first, place);
    if (slope_storage != kAbsent) apply_turned<SubtractDistance>(biased, work, first, place);
    if (key_work.has_edge(first)) apply_turned<HideInvisible>(biased, work, first, place);
  }
  TermTiles tiles;
  FM_EACH (nth, ScoreTile::kHeld) {
    const RowRecord record = records.at(place.column(nth));
    FM_EACH (key, kLaneRows) {
      const Terms terms =
          differentiate<IsPlain>(scores.at(key, nth), biased.at(key, nth), products.grad_weights.at(key, nth), record,
                                 first + place.column(nth), place.row(key), work);
      tiles.weights.set(key, nth, terms.weight);
      tiles.grad_products.set(key, nth, terms.grad_product);
    }
  }
  return tiles;
}

[[kernel, max_total_threads_per_threadgroup(FM_THREAD_BOUND)]] void backward_dkv(FM_THREAD_POSITION, FM_INPUT_ARGUMENTS,
                                                                                 const device Chunk* grad_out,
                                                                                 const device Chunk* records,
                                                                                 device Output* grad_k,
                                                                                 device Output* grad_v) {
  FM_THREADGROUP_STORAGE(StagingArea, staging);
  const KeyWork key_work = find_key_work(params, FM_OPTIONAL_INPUTS, group_in_dispatch, lane);
  const thread Work& work = key_work.work;
  if (key_work.slots.size() == 0) return;
  const TileLane place = find_tile_lane(work, key_work.slots.begin, simdgroup, lane);
  const PairRows<KeyRows> own = {work.key_rows(k), work.value_rows(v)};
  const PairRows<QueryRows> streamed = {work.query_rows(q), work.rows_in(grad_out, params.grad_out, value_dim)};
  PairStream<QueryRows, RecordRows> stream(staging, streamed, RecordRows(records, work), simdgroup, lane);
  GradientSum<kOwnKeyColumns> key_sum;
  GradientSum<kOwnValueColumns> value_sum;

  int first = key_work.first_step(lane);
  stream.start(own, key_work.slots.begin, first, first < work.rows.end);
  for (int next = 0; first < work.rows.end; first = next) {
    next = key_work.step_after(first, lane);
    stream.advance(first, next, next < work.rows.end);
    if (!stream.has_rows()) continue;
    const bool plain = kFusesExponents && is_plain(key_work, first, stream.records(), lane);
    const PairProducts products = stream.multiply(first);
    const TermTiles terms = plain ? differentiate_tile<true>(products, stream.records(), key_work, first, place)
                                  : differentiate_tile<false>(products, stream.records(), key_work, first, place);
    key_sum.add(terms.grad_products, stream.keylike().from_column(place.result_part * kOwnKeyColumns), lane);
    value_sum.add(terms.weights, stream.valuelike(first).from_column(place.result_part * kOwnValueColumns), lane);
    await_product(key_sum.tile);
    await_product(value_sum.tile);
  }
  stream.finish();
  if (!stream.has_rows()) return;

  FM_EACH (block, kLaneRows) {
    const int slot = place.row(block);
    const bool is_present = slot < key_work.slots.end;
    const OutputRow key_row = output_row(grad_k, params.out, work, work.kv_head, slot, key_dim);
    const OutputRow value_row = output_row(grad_v, params.grad_v, work, work.kv_head, slot, value_dim);
    key_sum.store(key_row.from_column(place.result_part * kOwnKeyColumns), is_present, block, params.score.scale, work,
                  place);
    value_sum.store(value_row.from_column(place.result_part * kOwnValueColumns), is_present, block, 1.0f, work, place);
  }
}
