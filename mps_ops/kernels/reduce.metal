// Merges the splits of each row. It is a launch of its own because Metal does not order one threadgroup's writes
// before another's reads. A threadgroup takes a block of one row's columns, and its SIMD-groups take turns at the
// splits.
#include "softmax.h"

// Splits whose loads a lane has in flight together.
FM_CONST int kBatch = 8;

// A lane's columns lie a SIMD-group's width apart.
FM_CONST int kLaneColumns = FM_VALUE_WIDTH / kSimdWidth;

struct Columns {
  float at[kLaneColumns];
};

struct ReduceArea {
  float values[kLaneColumns * kThreads];
  float peaks[kSimdgroups];
  float sums[kSimdgroups];
};

static_assert(sizeof(ReduceArea) == FM_THREADGROUP_BYTES, "the planner counts threadgroup memory differently");

// One row's splits, from a lane's first column on.
struct Splits {
  const device float* values;
  const device float* peaks;
  const device float* sums;
  int count;
  int value_stride;
  int columns;
};

// Folds splits first, first + kSimdgroups and so on into the state and the values.
FM_FUNC void fold_batch(thread SoftmaxState& state, thread Columns& total, Splits splits, int first) {
  float peaks[kBatch];
  float sums[kBatch];
  Columns values[kBatch];
  float highest = FM_HIDDEN;
  FM_EACH (nth, kBatch) {
    const int split = first + nth * kSimdgroups;
    const bool present = split < splits.count;
    peaks[nth] = present ? splits.peaks[split] : FM_HIDDEN;
    sums[nth] = present ? splits.sums[split] : 0.0f;
    const device float* row = splits.values + int64_t(split) * splits.value_stride;
    FM_EACH (own, kLaneColumns)
      values[nth].at[own] = present && own * kSimdWidth < splits.columns ? row[own * kSimdWidth] : 0.0f;
    highest = max(highest, peaks[nth]);
  }
  const float shrink = state.raise_peak(highest);
  FM_EACH (own, kLaneColumns) total.at[own] *= shrink;
  FM_EACH (nth, kBatch) {
    const float weight = state.weight_of(peaks[nth]);
    state.sum += weight * sums[nth];
    FM_EACH (own, kLaneColumns) total.at[own] += weight * values[nth].at[own];
  }
}

// The grid is (token and block of columns, head, batch row).
// clang-format off
[[kernel, max_total_threads_per_threadgroup(FM_THREADS)]] void reduce(
    FM_THREAD_POSITION,
    const constant ReduceParams& params [[buffer(FM_SLOT_PARAMS)]],
    const device float* split_out [[buffer(FM_SLOT_SPLIT_OUT)]],
    const device float* split_max [[buffer(FM_SLOT_SPLIT_MAX)]],
    const device float* split_sum [[buffer(FM_SLOT_SPLIT_SUM)]],
    device Element* out [[buffer(FM_SLOT_MERGED_OUT)]],
    device float* row_max [[buffer(FM_SLOT_MERGED_MAX)]],
    device float* row_sum [[buffer(FM_SLOT_MERGED_SUM)]]) {
  // clang-format on
  FM_THREADGROUP_STORAGE(ReduceArea, area);
  const Group group = place_in_grid(params.origin, group_in_piece);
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
    area.peaks[simdgroup] = state.peak;
    area.sums[simdgroup] = state.sum;
  }
  sync_threadgroup();
  if (simdgroup != 0) return;

  const SoftmaxState merged = merge_states<kSimdgroups, 1>(area.peaks, area.sums, M_LOG2E_F);
  device Element* merged_row = out + batch * params.out.batch + head * params.out.head + token * params.out.token;
  FM_EACH (own, kLaneColumns) {
    if (own * kSimdWidth >= splits.columns) continue;
    float total = 0.0f;
    FM_EACH (part, kSimdgroups)
      total += merged.weight_of(area.peaks[part]) * area.values[own * kThreads + part * kSimdWidth + int(lane)];
    merged_row[(column + own * kSimdWidth) * params.out.column] = Element(total * reciprocal_or_zero(merged.sum));
  }
  if (params.writes_stats != 0 && column == 0) {
    row_max[row] = merged.reported_max(1.0f);
    row_sum[row] = precise::log(merged.sum);
  }
}
