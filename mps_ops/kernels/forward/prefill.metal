// Attention for many query rows, on matrix tiles. One threadgroup takes a tile of rows through the keys that they can
// see, a tile of keys at a time, so no more than one tile of scores ever exists.
#include "kernels/forward/key_value_stream.h"
#include "kernels/forward/tile_softmax.h"

[[kernel, max_total_threads_per_threadgroup(FM_THREAD_BOUND)]] void prefill(FM_THREAD_POSITION,
                                                                            FM_ATTENTION_ARGUMENTS) {
  FM_THREADGROUP_STORAGE(StagingArea, staging);
  const Work work = find_work(params, FM_OPTIONAL_INPUTS, group_in_dispatch, lane, kTileKeys);
  if (work.rows.size() == 0) return;
  KeyValueStream stream(staging, work, work.key_rows(k), work.value_rows(v), simdgroup, lane);
  int first = work.first_step();
  stream.start(work, work.query_rows(q), first);
  const TileLane place = find_tile_lane(work, work.rows.begin, simdgroup, lane);
  TileSoftmax softmax(work.initial_state());

  // Every thread walks the same tiles, so every thread reaches each barrier.
  while (first < work.keys.end) {
    const int next = work.step_after(first);
    stream.receive_keys(first, next);
    ScoreTile scores;
    if (stream.has_rows) {
      scores = scores_of(stream.multiply_keys(softmax.output), work);
      if (has_score_mod()) apply<ModifyScore>(scores, work, first, place);
      apply_rules(scores, work, first, place);
    }

    stream.receive_values(next, next < work.keys.end);
    if (stream.has_rows) {
      Weights weights = softmax.fold(scores);
      if (has_dropout != 0) apply<DropWeights>(weights.of_keys, work, first, place);
      stream.add_values(softmax.output, weights);
    }
    first = next;
  }

  stream.finish(softmax.output);
  if (stream.has_rows) softmax.store(Results{out, row_max, denominator}, work, place);
  if (commits_here(params, group_in_dispatch, simdgroup))
    commit_lengths(committed_length, lags, kv_len, params.batch, lane);
}
