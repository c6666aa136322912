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
  const int64_t threads = schedule.is_worth_threads() ? least<int64_t>(at::get_num_threads(), schedule.tasks()) : 1;

  KeySums sums{nullptr, call.forward.k.size(2), shape.dims};
  const at::Tensor memory = gradients.k.defined() ? at::empty({least(threads, heads), sums.floats_per_buffer()},
                                                              gradients.row_delta.options())
                                                  : at::Tensor();
  sums.first = floats_of(memory);

  Relay relay(heads, schedule.tiles());
  at::parallel_for(0, threads, 1, [&](int64_t, int64_t) {
    with_dtype_of(call.forward.q, [&](auto element) {
      GradientWorker<decltype(element)> worker(call, gradients, shape, schedule, sums);
      relay.take_part([&](const Relay::Leg& leg) { worker.run(schedule.task(leg.task), leg); });
    });
  });
}

}  // namespace fm::cpu
