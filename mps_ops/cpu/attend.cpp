// Runs a call's tasks on PyTorch's threads, and writes their results.
#include <ATen/Parallel.h>
#include <c10/util/FunctionRef.h>

#include <atomic>
#include <memory>

#include "cpu/cpu.h"
#include "cpu/worker.h"

namespace fm::cpu {
namespace {

using Emit = c10::function_ref<void(QueryRow, int split, Partial)>;

// The inverse of Shape::index_of.
QueryRow row_at(const Shape& shape, int64_t index) {
  const int64_t heads = shape.kv_heads * shape.group, head = index / shape.tokens;
  return {head / heads, head % heads, int(index % shape.tokens)};
}

// Writes rows that have seen all their keys.
template <typename T>
class Writer {
 public:
  Writer(const Shape& shape, const at::Tensor& sinks, const AttentionResults& results)
      : shape_(shape),
        sinks_(sinks),
        out_(results.out.mutable_data_ptr<T>()),
        strides_(results.out.strides()),
        max_(floats_of(results.row_max)),
        log_sum_(floats_of(results.row_sum)) {}

  void write(QueryRow row, Partial whole) const {
    const int dim = shape_.dims.value;
    if (sinks_.defined()) whole.add_sink(number_at<T>(sinks_, row.head * sinks_.stride(0)), dim);
    whole.normalise(dim);
    T* const out = out_ + row.batch * strides_[0] + row.head * strides_[1] + row.token * strides_[2];
    if (strides_[3] == 1) {
      at::vec::convert(whole.output, out, dim);
    } else {
      for (int d = 0; d < dim; ++d) out[d * strides_[3]] = T(whole.output[d]);
    }
    if (max_) max_[shape_.index_of(row)] = whole.max;
    if (log_sum_) log_sum_[shape_.index_of(row)] = std::log(whole.sum);
  }

 private:
  const Shape& shape_;
  const at::Tensor& sinks_;
  T* out_;
  at::IntArrayRef strides_;
  float* max_;
  float* log_sum_;
};

// Threads take tasks as they come free, which evens out causal tiles, ragged batches and cores of unequal speed.
template <typename T, typename Layout>
void run_tasks(const AttentionCall& call, const Shape& shape, const Schedule& schedule, Emit emit) {
  const int64_t tasks = schedule.tasks();
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, schedule.is_worth_threads() ? tasks : 1, 1, [&](int64_t, int64_t) {
    Worker<T, Layout> worker(call, shape.dims, schedule.tile_rows());
    for (int64_t index = next++; index < tasks; index = next++) {
      const Task task = schedule.task(index);
      worker.run(task, [&](QueryRow row, Partial partial) { emit(row, task.split, partial); });
    }
  });
}

template <typename T>
void attend_as(const AttentionCall& call, const AttentionResults& results) {
  const Shape shape(call);
  const Schedule schedule(call, shape, at::get_num_threads(), Pass::forward);
  const int splits = schedule.splits(), dim = shape.dims.value;
  const auto run = schedule.has_few_rows() ? run_tasks<T, DimsInLanes> : run_tasks<T, RowsInLanes>;
  const auto run_into = [&](const SplitResults<float>& parts) {
    run(call, shape, schedule,
        [&](QueryRow row, int split, Partial part) { parts.store(shape.index_of(row), split, part); });
  };
  if (call.fixed_splits) {
    return run_into({floats_of(results.row_max), floats_of(results.row_sum), floats_of(results.out), splits, dim});
  }

  const Writer<T> writer(shape, call.scoring.sinks, results);
  if (splits == 1)
    return run(call, shape, schedule, [&](QueryRow row, int, Partial whole) { writer.write(row, whole); });

  // Keys are split only when the tiles are few, which bounds this memory.
  const int64_t rows = shape.batch * shape.kv_heads * shape.rows_per_kv_head(), count = rows * splits;
  const std::unique_ptr<float[]> memory(new float[count * (2 + dim)]);
  const SplitResults<float> parts{&memory[0], &memory[count], &memory[2 * count], splits, dim};
  run_into(parts);
  at::parallel_for(0, rows, parts.merge_grain(), [&](int64_t begin, int64_t end) {
    float* const merged = thread_scratch(dim);
    for (int64_t row = begin; row < end; ++row) writer.write(row_at(shape, row), parts.merge(row, merged));
  });
}

}  // namespace

void attend(const AttentionCall& call, const AttentionResults& results) {
  if (call.packed) return attend_packed(call, results);
  with_dtype_of(call.q, [&](auto element) { attend_as<decltype(element)>(call, results); });
}

}  // namespace fm::cpu
