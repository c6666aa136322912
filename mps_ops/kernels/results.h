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

  // `column` is even.
  FM_FUNC void store_pair(int column, float first, float second) const {
    if (column >= value_dim) return;
    if (paired_stores != 0) {
      vec<Output, 2> pair;
      pair[0] = Output(first);
      pair[1] = Output(second);
      *reinterpret_cast<device vec<Output, 2>*>(base + column) = pair;
    } else {
      base[column * column_stride] = Output(first);
      base[(column + 1) * column_stride] = Output(second);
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
