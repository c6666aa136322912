// Runs a backward call's tiles on PyTorch's threads.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include "cpu/cpu.h"
#include "cpu/gradient_worker.h"

namespace fm::cpu {

void differentiate(const BackwardCall& call, const Gradients& gradients) {
  if (call.forward.packed) return differentiate_packed(call, gradients);
  const Shape shape(call.forward);
  const Schedule schedule(call.forward, shape, at::get_num_threads(), Pass::backward);
  const int64_t heads = shape.batch * shape.kv_heads;
  const int64_t threads = schedule.is_worth_threads() ? min_of<int64_t>(at::get_num_threads(), schedule.tasks()) : 1;

  KeySums sums{nullptr, call.forward.kv.k.data.size(2), shape.dims};
  const at::Tensor memory = gradients.k.defined() ? at::empty({min_of(threads, heads), sums.floats_per_buffer()},
                                                              gradients.row_delta.options())
                                                  : at::Tensor();
  sums.first = floats_of(memory);

  TileOrder order(heads, schedule.tiles());
  at::parallel_for(0, threads, 1, [&](int64_t, int64_t) {
    with_dtype_of(call.forward.q, [&](auto element) {
      GradientWorker<decltype(element)> worker(call, gradients, shape, schedule, sums);
      order.take_turns([&](const TileOrder::Turn& turn) { worker.run(schedule.task(turn.task), turn); });
    });
  });
}

}  // namespace fm::cpu
