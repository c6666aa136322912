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
  for (at::Tensor* rows : {&call.q, &call.k, &call.v}) {
    if (!is_readable_in_place(*rows)) *rows = rows->clone(at::MemoryFormat::Contiguous);
  }
  const at::Device device = call.q.device();
  if (device.is_cpu()) return cpu::attend(call, results);

  const Plan plan = plan_attention(problem_of(call, results), TunedTarget(device).get());
  if (plan.launches.front().variant.library.lowering == Lowering::apple) require_apple_lane_layout(device);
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
  operands.set(Operand::scratch, scratch);
  gpu_for(device).run(plan, operands, device);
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
