#include "host/execute.h"

#include <ATen/ops/empty.h>

#include "cpu/cpu.h"
#include "host/gpu.h"
#include "host/probe.h"
#include "host/problem.h"
#include "host/tuning.h"

namespace fm {

void execute(AttentionCall call, const AttentionResults& results) {
  if (results.out.numel() == 0) return;
  if (!is_readable_in_place(call.q)) call.q = readable_copy(call.q);
  // A cache's free slots are not worth copying.
  const bool knows_length = !call.kv_len.per_row.defined() && !call.is_ring && !call.packed;
  for (at::Tensor* rows : {&call.k, &call.v}) {
    if (is_readable_in_place(*rows)) continue;
    *rows = readable_copy(knows_length ? rows->narrow(2, 0, std::max(call.kv_len.offset, 1)) : *rows);
  }
  const at::Device device = call.q.device();
  if (device.is_cpu()) return cpu::attend(call, results);

  const Plan plan = plan_attention(problem_of(call, results), TunedTarget(device).get());
  for (const Launch& launch : plan.launches) {
    if (launch.variant.library.lowering == Lowering::apple) require_apple_lane_layout(device);
  }
  // Freeing this once the launches are queued is safe: the allocator reuses it only for later work on the stream.
  const at::Tensor scratch =
      plan.scratch_bytes ? at::empty({plan.scratch_bytes}, call.q.options().dtype(at::kByte)) : at::Tensor();
  Operands operands;
  operands.set(Operand::q, call.q);
  operands.set(Operand::k, call.k);
  operands.set(Operand::v, call.v);
  operands.set(Operand::kv_len, call.kv_len.per_row);
  operands.set(Operand::kv_start, call.kv_start.per_row);
  operands.set(Operand::out, results.out);
  operands.set(Operand::row_max, results.row_max);
  operands.set(Operand::row_sum, results.row_sum);
  operands.set(Operand::mask, call.scoring.mask);
  operands.set(Operand::sinks, call.scoring.sinks);
  operands.set(Operand::slopes, call.scoring.slopes);
  operands.set(Operand::scratch, scratch);
  if (call.packed) {
    operands.set(Operand::query_starts, call.packed->query_starts.per_row);
    operands.set(Operand::key_starts, call.packed->key_starts.per_row);
  }
  gpu_for(device).run(plan, operands, device);
}

void execute(BackwardCall call, const Gradients& gradients) {
  if (call.grad_out.numel() == 0) {
    if (gradients.k.defined()) gradients.k.zero_(), gradients.v.zero_();
    return;
  }
  for (at::Tensor* rows : {&call.forward.q, &call.forward.k, &call.forward.v, &call.grad_out, &call.results.out}) {
    if (!is_readable_in_place(*rows)) *rows = readable_copy(*rows);
  }
  TORCH_CHECK_NOT_IMPLEMENTED(call.grad_out.is_cpu(), "no GPU backward");
  cpu::differentiate(call, gradients);
}

void execute(const ReduceCall& call) {
  if (call.out.numel() == 0) return;
  const at::Device device = call.out.device();
  if (device.is_cpu()) return cpu::reduce(call);

  Operands operands;
  operands.set(Operand::split_out, call.split_out);
  operands.set(Operand::split_max, call.split_max);
  operands.set(Operand::split_sum, call.split_sum);
  operands.set(Operand::out, call.out);
  gpu_for(device).run(plan_reduce(problem_of(call)), operands, device);
}

void execute(const AppendCall& call) {
  if (call.k_new.numel() == 0) return;
  const at::Device device = call.k_new.device();
  if (device.is_cpu()) return cpu::append(call);

  Operands operands;
  operands.set(Operand::k_new, call.k_new);
  operands.set(Operand::v_new, call.v_new);
  operands.set(Operand::position, call.position.per_row);
  operands.set(Operand::k, call.k_cache);
  operands.set(Operand::v, call.v_cache);
  gpu_for(device).run(plan_append(problem_of(call)), operands, device);
}

}  // namespace fm
