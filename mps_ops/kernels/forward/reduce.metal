// Merges the splits of each row. It is a launch of its own because Metal does not order one threadgroup's writes
// before another's reads. A threadgroup takes a block of one row's columns, and its SIMD-groups take turns at the
// splits.
#include "kernels/common/softmax.h"

// Splits whose loads a lane has in flight together.
FM_CONST int kBatch = 8;

// A lane's columns lie a SIMD-group's width apart.
FM_CONST int kLaneColumns = FM_VALUE_WIDTH / kSimdWidth;

struct Columns {
  float at[kLaneColumns];
};

struct ReduceArea {
  float values[kLaneColumns * kThreads];
  float maxima[kSimdgroups];
  float sums[kSimdgroups];
};

static_assert(sizeof(ReduceArea) == FM_THREADGROUP_BYTES, "the planner counts threadgroup memory differently");

// One row's splits, from a lane's first column on.
struct Splits {
  const device float* values;
  const device float* maxima;
  const device float* sums;
  int count;
  int value_stride;
  int columns;
};

// Folds splits first, first + kSimdgroups and so on into the state and the values.
FM_FUNC void fold_batch(thread SoftmaxState& state, thread Columns& total, Splits splits, int first) {
  float maxima[kBatch];
  float sums[kBatch];
  Columns values[kBatch];
  float highest = FM_HIDDEN;
  FM_EACH (nth, kBatch) {
    const int split = first + nth * kSimdgroups;
    const bool present = split < splits.count;
    maxima[nth] = present ? splits.maxima[split] : FM_HIDDEN;
    sums[nth] = present ? splits.sums[split] : 0.0f;
    const device float* row = splits.values + int64_t(split) * splits.value_stride;
    FM_EACH (own, kLaneColumns)
      values[nth].at[own] = present && own * kSimdWidth < splits.columns ? row[own * kSimdWidth] : 0.0f;
    highest = max(highest, maxima[nth]);
  }
  const float shrink = state.raise_max(highest);
  FM_EACH (own, kLaneColumns) total.at[own] *= shrink;
  FM_EACH (nth, kBatch) {
    const float weight = state.weight_of(maxima[nth]);
    state.sum += weight * sums[nth];
    FM_EACH (own, kLaneColumns) total.at[own] += weight * values[nth].at[own];
  }
}

// The grid is (token and block of columns, head, batch row).
[[kernel, max_total_threads_per_threadgroup(FM_THREAD_BOUND)]] void reduce(
    FM_THREAD_POSITION, const constant ReduceParams& params, const device float* split_out,
    const device float* split_max, const device float* split_sum, device Element* out, device float* row_max,
    device float* row_log_sum) {
  FM_THREADGROUP_STORAGE(ReduceArea, area);
  const Group group = place_in_grid(params.origin, group_in_dispatch);
  const int batch = group.z;
  const int head = group.y;
  const int token = int(uint(group.x) / uint(params.column_blocks));
  const int column = (group.x - token * params.column_blocks) * FM_VALUE_WIDTH + int(lane);
  const int row = (batch * params.heads + head) * params.tokens + token;
  const int64_t first_state = int64_t(row) * params.splits;
  const Splits splits = Splits{split_out + first_state * params.value_dim + column,
                               split_max + first_state,
                               split_sum + first_state,
                               params.splits,
                               params.value_dim,
                               params.value_dim - column};

  SoftmaxState state = empty_softmax(M_LOG2E_F);
  Columns values;
  FM_EACH (own, kLaneColumns) values.at[own] = 0.0f;
  for (int first = int(simdgroup); first < splits.count; first += kBatch * kSimdgroups) {
    fold_batch(state, values, splits, first);
  }

  FM_EACH (own, kLaneColumns) area.values[own * kThreads + int(simdgroup * uint(kSimdWidth) + lane)] = values.at[own];
  if (lane == 0) {
    area.maxima[simdgroup] = state.max_score;
    area.sums[simdgroup] = state.sum;
  }
  sync_threadgroup();
  if (simdgroup != 0) return;

  const SoftmaxState merged = merge_states<kSimdgroups, 1>(area.maxima, area.sums, M_LOG2E_F);
  device Element* merged_row = out + batch * params.out.batch + head * params.out.head + token * params.out.token;
  FM_EACH (own, kLaneColumns) {
    if (own * kSimdWidth >= splits.columns) continue;
    float total = 0.0f;
    FM_EACH (part, kSimdgroups)
      total += merged.weight_of(area.maxima[part]) * area.values[own * kThreads + part * kSimdWidth + int(lane)];
    merged_row[(column + own * kSimdWidth) * params.out.column] = Element(total * reciprocal_or_zero(merged.sum));
  }
  if (params.writes_stats != 0 && column == 0) {
    row_max[row] = merged.reported_max(1.0f);
    row_log_sum[row] = precise::log(merged.sum);
  }
}
