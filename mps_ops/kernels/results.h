// Where decode and prefill put a row: finished, or as one split's state.
#pragma once

#include "work.h"

// What to multiply a row's accumulated values by, when the weights applied to them add up to `applied`.
FM_FUNC float output_factor(SoftmaxState state, float applied) {
  if (state.sum != state.sum) return state.sum;
  return reciprocal_or_zero(applied) * (kPartial ? state.sum : 1.0f);
}

struct OutputRow {
  device Output* base;
  int64_t column_stride;

  // `column` is a multiple of `Count`.
  template <int Count>
  FM_FUNC void store(int column, vec<float, Count> values) const {
    if (column >= value_dim) return;
    vec<Output, Count> rounded;
    FM_EACH (nth, Count) rounded[nth] = Output(values[nth]);
    if (aligned_output != 0) {
      *reinterpret_cast<device vec<Output, Count>*>(base + column) = rounded;
    } else {
      FM_EACH (nth, Count) base[(column + nth) * column_stride] = rounded[nth];
    }
  }
};

// The row must be one of the work's.
struct Results {
  device Output* out;
  device float* row_max;
  device float* row_sum;

  FM_FUNC OutputRow output_row(const thread Work& work, int row) const {
    const constant Strides& strides = work.params->out;
    return OutputRow{out + work.batch * strides.batch + work.head_of(row) * strides.head +
                         token_of(row) * strides.token + int64_t(work.split) * value_dim,
                     strides.column};
  }

  FM_FUNC void store_stats(const thread Work& work, int row, SoftmaxState state) const {
    const constant AttentionParams& params = *work.params;
    if (params.writes_stats == 0) return;
    const int flat_row = (work.batch * params.heads + work.head_of(row)) * params.tokens + token_of(row);
    const int64_t index = int64_t(flat_row) * params.splits + work.split;
    row_max[index] = state.reported_max(params.scale);
    row_sum[index] = kPartial ? state.sum : precise::log(state.sum);
  }
};
