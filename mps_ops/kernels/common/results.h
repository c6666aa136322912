// Where decode and prefill put a row: finished, or as one split's state.
#pragma once

#include "kernels/common/work.h"
#include "kernels/kv/commit.h"

struct RowResult {
  float output_factor;  // for the accumulated values
  float max;            // the largest logit
  float sum;            // of exp(logit - max)
};

// `applied` is the sum of the weights that the values were really multiplied by, which means nothing under dropout. The
// first split takes in the sink.
FM_FUNC RowResult finish_row(const thread Work& work, int row, SoftmaxState state, float applied) {
  const float factor =
      has_dropout != 0 ? reciprocal_or_zero(state.sum) * work.params->dropout.boost : reciprocal_or_zero(applied);
  RowResult result = RowResult{factor, state.reported_max(work.params->score.unit), state.sum};
  if (state.sum != state.sum) return RowResult{state.sum, state.sum, state.sum};
  if (sink_storage == kAbsent || work.split != 0) {
    if (kPartial) result.output_factor *= state.sum;
    return result;
  }

  SoftmaxState logits = SoftmaxState{M_LOG2E_F, max(result.max, FM_NO_MAX), state.sum};
  const float sink = work.sink_of(row);
  logits.raise_max(sink);
  const float weight_of_keys = logits.sum;
  logits.add(sink);
  const float of_keys = kPartial ? weight_of_keys : weight_of_keys * reciprocal_or_zero(logits.sum);
  return RowResult{result.output_factor * of_keys, logits.reported_max(1.0f), logits.sum};
}

struct OutputRow {
  device Output* base;
  int64_t column_stride;
  int columns;

  FM_FUNC OutputRow from_column(int first) const {
    return OutputRow{base + first * column_stride, column_stride, columns - first};
  }

  // `column` is a multiple of `Count`.
  template <int Count>
  FM_FUNC void store(int column, vec<float, Count> values) const {
    if (column >= columns) return;
    vec<Output, Count> rounded;
    FM_EACH (nth, Count) rounded[nth] = Output(values[nth]);
    if (aligned_output != 0) {
      *reinterpret_cast<device vec<Output, Count>*>(base + column) = rounded;
    } else {
      FM_EACH (nth, Count) {
        if (column + nth < columns) base[(column + nth) * column_stride] = rounded[nth];
      }
    }
  }
};

// A row of the work's batch row and split.
FM_FUNC OutputRow output_row(device Output* tensor, const constant Strides& strides, const thread Work& work, int head,
                             int token, int dim) {
  return OutputRow{
      tensor + work.batch * strides.batch + head * strides.head + token * strides.token + int64_t(work.split) * dim,
      strides.column, dim};
}

struct Results {
  device Output* out;
  device float* row_max;
  device float* denominator;  // a split's sum of weights, or the log of a finished row's

  FM_FUNC OutputRow destination_of(const thread Work& work, int row) const {
    return output_row(out, work.params->out, work, work.head_of(row), work.first_token + token_of(row), value_dim)
        .from_column(work.first_column);
  }

  // The row must be one of the work's.
  FM_FUNC void store_stats(const thread Work& work, int row, RowResult result) const {
    const constant AttentionParams& params = *work.params;
    if (params.writes_stats == 0 || work.first_column != 0) return;
    const int64_t index = int64_t(work.flat_row(row)) * params.splits + work.split;
    row_max[index] = result.max;
    denominator[index] = kPartial ? result.sum : precise::log(result.sum);
  }
};

// Whether this SIMD-group is the one that commits the lengths of a cache's step. It does so last, when registers are
// free.
FM_FUNC bool commits_here(const constant AttentionParams& params, uint3 group_in_dispatch, uint simdgroup) {
  const Group group = place_in_grid(params.origin, group_in_dispatch);
  return commits_length != 0 && (group.x | group.y | group.z | int(simdgroup)) == 0;
}
