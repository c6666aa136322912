// Runs a call's tasks on PyTorch's threads, merges their splits, and writes their results.
#include <ATen/Parallel.h>
#include <c10/util/FunctionRef.h>

#include <atomic>
#include <memory>

#include "cpu/cpu.h"
#include "cpu/strided_row.h"
#include "cpu/worker.h"

namespace fm::cpu {
namespace {

using Emit = c10::function_ref<void(const Task&, int row, Partial)>;

// Writes rows that have seen all their keys.
class Writer {
 public:
  Writer(const Shape& shape, const at::Tensor& sinks, const AttentionResults& results)
      : shape_(shape),
        sinks_(sinks),
        out_(results.out),
        max_(floats_of(results.row_max)),
        log_sum_(floats_of(results.row_log_sum)) {}

  void write(QueryRow row, Partial whole) const {
    const int dim = shape_.dims.value;
    if (sinks_.defined()) whole.add_sink(number_at(sinks_, row.head * sinks_.stride(0)), dim);
    whole.normalize(dim);
    with_dtype_of(out_, [&](auto element) {
      StridedRow<decltype(element)>(out_, {row.batch, row.token}, row.head).write(whole.output, dim);
    });
    if (max_) max_[shape_.index_of(row)] = whole.max;
    if (log_sum_) log_sum_[shape_.index_of(row)] = std::log(whole.sum);
  }

 private:
  const Shape& shape_;
  const at::Tensor& sinks_;
  const at::Tensor& out_;
  float* max_;
  float* log_sum_;
};

// Threads take tasks as they come free, which evens out causal tiles, ragged batches and cores of unequal speed.
template <typename Layout>
void run_tasks_as(const AttentionCall& call, const Shape& shape, const Schedule& schedule, int64_t first_tile,
                  int64_t tiles, Emit emit) {
  const int64_t first = first_tile * schedule.splits(), tasks = tiles * schedule.splits();
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, schedule.is_worth_threads() ? tasks : 1, 1, [&](int64_t, int64_t) {
    Worker<Layout> worker(call, shape.dims, schedule);
    for (int64_t index = next++; index < tasks; index = next++) worker.run(schedule.task(first + index), emit);
  });
}

void run_tiles(const AttentionCall& call, const Shape& shape, const Schedule& schedule, int64_t first_tile,
               int64_t tiles, Emit emit) {
  const auto run = schedule.has_few_rows() ? run_tasks_as<DimsInLanes> : run_tasks_as<RowsInLanes>;
  run(call, shape, schedule, first_tile, tiles, emit);
}

void run_and_merge(const AttentionCall& call, const Shape& shape, const Schedule& schedule, const Writer& writer) {
  const int splits = schedule.splits(), dim = shape.dims.value, rows = schedule.max_task_rows();
  const int64_t round = schedule.tiles_per_round(), count = round * rows * splits;
  const std::unique_ptr<float[]> memory(new float[count * (2 + dim)]);
  const SplitResults<float> parts{&memory[0], &memory[count], &memory[2 * count], splits, dim};
  for (int64_t first = 0; first < schedule.all_tiles(); first += round) {
    const int64_t tiles = min_of(round, schedule.all_tiles() - first);
    run_tiles(call, shape, schedule, first, tiles, [&](const Task& task, int row, Partial part) {
      parts.store((task.tile - first) * rows + row, task.split, part);
    });
    at::parallel_for(0, tiles, ceil_div<int64_t>(parts.merge_grain(), rows), [&](int64_t begin, int64_t end) {
      float* const merged = thread_scratch(dim);
      for (int64_t tile = begin; tile < end; ++tile) {
        const Task task = schedule.task((first + tile) * splits);
        for (int row = 0; row < task.rows; ++row) writer.write(task.query(row), parts.merge(tile * rows + row, merged));
      }
    });
  }
}

}  // namespace

void attend(const AttentionCall& call, const AttentionResults& results) {
  if (call.packed) return attend_packed(call, results);
  const Shape shape(call);
  const Schedule schedule(call, shape, at::get_num_threads(), Pass::forward);
  if (call.fixed_splits) {
    const SplitResults<float> parts{floats_of(results.row_max), floats_of(call.fixed_splits->sums),
                                    floats_of(results.out), schedule.splits(), shape.dims.value};
    return run_tiles(call, shape, schedule, 0, schedule.all_tiles(), [&](const Task& task, int row, Partial part) {
      parts.store(shape.index_of(task.query(row)), task.split, part);
    });
  }
  const Writer writer(shape, call.scoring.sinks, results);
  if (schedule.splits() > 1) return run_and_merge(call, shape, schedule, writer);
  run_tiles(call, shape, schedule, 0, schedule.all_tiles(),
            [&](const Task& task, int row, Partial whole) { writer.write(task.query(row), whole); });
}

at::Tensor summarize(const at::Tensor& mask) { return summary_of(mask); }

void reduce(const ReduceCall& call) {
  const int dim = int(call.split_out.size(2));
  const SplitResults<const float> parts{elements_of<float>(call.split_max), elements_of<float>(call.split_sum),
                                        elements_of<float>(call.split_out), int(call.split_out.size(1)), dim};
  float* const out = call.out.mutable_data_ptr<float>();
  const int64_t head_stride = call.out.stride(0), dim_stride = call.out.stride(1);
  at::parallel_for(0, call.out.size(0), parts.merge_grain(), [&](int64_t begin, int64_t end) {
    float* const merged = thread_scratch(dim);
    for (int64_t head = begin; head < end; ++head) {
      parts.merge(head, merged).normalize(dim);
      for (int d = 0; d < dim; ++d) out[head * head_stride + d * dim_stride] = merged[d];
    }
  });
}

}  // namespace fm::cpu
