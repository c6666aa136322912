// Merges the splits of each row. It is a launch of its own because Metal does not order one threadgroup's writes
// before another's reads. A threadgroup takes 32 columns of one row, and its SIMD-groups take turns at the splits.
#include "softmax.h"

// Splits whose loads a lane has in flight together.
FM_CONST int kBatch = 8;

struct ReduceArea {
  float values[kSimdgroups * kSimdWidth];
  float peaks[kSimdgroups];
  float sums[kSimdgroups];
};

static_assert(sizeof(ReduceArea) == FM_THREADGROUP_BYTES, "the planner counts threadgroup memory differently");

// One column of one row's splits.
struct Splits {
  const device float* values;
  const device float* peaks;
  const device float* sums;
  int count;
  int value_stride;
};

// Folds splits first, first + kSimdgroups and so on into the state and the value.
FM_FUNC void fold_batch(thread SoftmaxState& state, thread float& value, Splits splits, int first) {
  float peaks[kBatch];
  float sums[kBatch];
  float values[kBatch];
  float highest = FM_HIDDEN;
  FM_EACH (nth, kBatch) {
    const int split = first + nth * kSimdgroups;
    const bool present = split < splits.count;
    peaks[nth] = present ? splits.peaks[split] : FM_HIDDEN;
    sums[nth] = present ? splits.sums[split] : 0.0f;
    values[nth] = present ? splits.values[int64_t(split) * splits.value_stride] : 0.0f;
    highest = max(highest, peaks[nth]);
  }
  value *= state.raise_peak(highest);
  FM_EACH (nth, kBatch) {
    const float weight = state.weight_of(peaks[nth]);
    state.sum += weight * sums[nth];
    value += weight * values[nth];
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
  const int column = (group.x - token * params.column_blocks) * kSimdWidth + int(lane);
  const int row = (batch * params.heads + head) * params.tokens + token;
  const int64_t first_state = int64_t(row) * params.splits;
  const Splits splits = Splits{split_out + first_state * params.value_dim + min(column, params.value_dim - 1),
                               split_max + first_state, split_sum + first_state, params.splits, params.value_dim};

  SoftmaxState state = empty_softmax(M_LOG2E_F);
  float value = 0.0f;
  for (int first = int(simdgroup); first < splits.count; first += kBatch * kSimdgroups) {
    fold_batch(state, value, splits, first);
  }

  area.values[simdgroup * uint(kSimdWidth) + lane] = value;
  if (lane == 0) {
    area.peaks[simdgroup] = state.peak;
    area.sums[simdgroup] = state.sum;
  }
  sync_threadgroup();
  if (simdgroup != 0 || column >= params.value_dim) return;

  const SoftmaxState merged = merge_states<kSimdgroups, 1>(area.peaks, area.sums, M_LOG2E_F);
  float total = 0.0f;
  FM_EACH (part, kSimdgroups) total += merged.weight_of(area.peaks[part]) * area.values[uint(part * kSimdWidth) + lane];
  out[batch * params.out.batch + head * params.out.head + token * params.out.token + column * params.out.column] =
      Element(total * reciprocal_or_zero(merged.sum));
  if (params.writes_stats != 0 && column == 0) {
    row_max[row] = merged.reported_max(1.0f);
    row_sum[row] = precise::log(merged.sum);
  }
}
