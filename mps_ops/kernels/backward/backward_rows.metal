// Prepares a record for each query row, so that the other backward kernels need neither the output nor each other.
#include "kernels/backward/row_record.h"

FM_CONST int kRowLanes = 8;
FM_CONST int kRowsAtOnce = kThreads / kRowLanes;

// The whole SIMD-group calls this together, and each run of kRowLanes lanes gets its own row's product.
FM_FUNC float dot_of_rows(QueryRows left, QueryRows right, int row, uint lane) {
  float sum = 0.0f;
  for (int chunk = int(lane % uint(kRowLanes)); chunk * kChunkElements < value_dim; chunk += kRowLanes) {
    const Chunk factors = left.at(row, 0, chunk).load();
    const Chunk others = right.at(row, 0, chunk).load();
    FM_EACH (nth, kChunkElements) sum = fma(element_in(factors, nth), element_in(others, nth), sum);
  }
  FM_EACH (bit, 3) sum += simd_shuffle_xor(sum, ushort(1 << bit));
  return sum;
}

[[kernel, max_total_threads_per_threadgroup(FM_THREAD_BOUND)]] void backward_rows(
    FM_THREAD_POSITION, FM_INPUT_ARGUMENTS, const device Chunk* grad_out, device Chunk* records,
    const device Chunk* out, const device float* row_max, const device float* row_log_sum, const device float* grad_lse,
    device float* row_delta) {
  const Work work = find_work(params, FM_OPTIONAL_INPUTS, group_in_dispatch, lane, kSplitAlignment);
  const QueryRows gradients = work.rows_in(grad_out, params.grad_out, value_dim);
  const QueryRows outputs = work.rows_in(out, params.out, value_dim);
  const int own_row = int((simdgroup * uint(kSimdWidth) + lane) / uint(kRowLanes));

  for (int first = work.rows.begin; first < work.rows.end; first += kRowsAtOnce) {
    const int row = first + own_row;
    const float product = dot_of_rows(gradients, outputs, row, lane);
    if (row >= work.rows.end || lane % uint(kRowLanes) != 0) continue;

    const int index = work.flat_row(row);
    const bool is_empty = row_max[index] == -INFINITY;
    RowRecord record;
    record.max = is_empty ? 0.0f : row_max[index];
    record.inverse_sum = is_empty ? 0.0f : precise::exp(-row_log_sum[index]);
    record.delta = params.has_grad_lse != 0 ? product - grad_lse[index] : product;
    const float offset = -(row_max[index] + row_log_sum[index]) * M_LOG2E_F;
    record.word = has_dropout != 0 ? work.row_word(row) : as_type<uint>(may_be_fused(offset) ? offset : NAN);
    records[first_record_of(work) + row] = record.packed();
    row_delta[index] = record.delta;
  }
}
