#include "host/execute.h"

#include <ATen/ops/empty.h>

#include "cpu/cpu.h"
#include "host/gpu.h"
#include "host/ops.h"
#include "host/probe.h"
#include "host/problem.h"
#include "host/tiling.h"
#include "host/tuning.h"

namespace fm {
namespace {

Operands operands_of(const Storage& storage) {
  Operands operands;
  operands.set(Operand::block_table, storage.block_table);
  operands.set(Operand::k_exponents, storage.k_exponents);
  operands.set(Operand::v_exponents, storage.v_exponents);
  return operands;
}

Operands operands_of(const AttentionCall& call, const AttentionResults& results) {
  Operands operands = operands_of(call.storage);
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
  operands.set(Operand::seed, call.dropout.seed);
  if (call.packed) {
    operands.set(Operand::query_starts, call.packed->query_starts.per_row);
    operands.set(Operand::key_starts, call.packed->key_starts.per_row);
  }
  return operands;
}

void run_with_scratch(const Plan& plan, Operands operands, at::Device device) {
  for (const Launch& launch : plan.launches) {
    if (launch.variant.library.lowering == Lowering::apple) require_apple_lane_layout(device);
  }
  // Freeing this once the launches are queued is safe: the allocator reuses it only for later work on the stream.
  const at::Tensor scratch =
      plan.scratch_bytes ? at::empty({plan.scratch_bytes}, at::TensorOptions(device).dtype(at::kByte)) : at::Tensor();
  operands.set(Operand::scratch, scratch);
  gpu_for(device).run(plan, operands, device);
}

// Where a plan writes a gradient: to the gradient itself, or to a share for each split.
class Shares {
 public:
  Shares(const at::Tensor& gradient, int splits) : gradient_(gradient), written_(gradient) {
    if (splits == 1) return;
    const at::IntArrayRef sizes = gradient.sizes();
    written_ = at::empty({sizes[0], sizes[1], sizes[2], splits, sizes[3]}, gradient.options().dtype(at::kFloat));
  }

  const at::Tensor& written() const { return written_; }
  void add_up() const {
    if (!written_.is_same(gradient_)) gradient_.copy_(written_.sum(3));
  }

 private:
  at::Tensor gradient_, written_;
};

// Decode adds up q.k in another order than tiles do. Where scores are huge, that rounding would lose whole
// probabilities, so its few rows are attended again.
void redo_decode_on_tiles(BackwardCall& call, const Target& target) {
  if (choose_kernel(problem_of(call.forward, call.results), target.profile).library.kernel != Kernel::decode) return;
  const at::Device device = call.grad_out.device();
  call.results = empty_results(call.forward, device);
  AttentionProblem problem = problem_of(call.forward, call.results);
  problem.needs_tiles = true;
  run_with_scratch(plan_attention(problem, target), operands_of(call.forward, call.results), device);
  if (!is_readable_in_place(call.results.out)) call.results.out = readable_copy(call.results.out);
}

void differentiate_on_gpu(BackwardCall& call, const Gradients& gradients) {
  const at::Device device = call.grad_out.device();
  const TunedTarget target(device);
  redo_decode_on_tiles(call, target.get());
  const auto problem = [&](Kernel kernel) { return problem_of(kernel, call, gradients); };
  const at::Tensor records = at::empty({gradients.row_delta.numel(), kChunkBytes / 4}, gradients.row_delta.options());
  Operands operands = operands_of(call.forward, call.results);
  operands.set(Operand::grad_out, call.grad_out);
  operands.set(Operand::grad_lse, call.grad_lse);
  operands.set(Operand::records, records);
  operands.set(Operand::row_delta, gradients.row_delta);
  run_with_scratch(plan_backward_rows(problem(Kernel::backward_rows)), operands, device);

  if (gradients.q.defined()) {
    const Plan plan = plan_gradient(Kernel::backward_dq, problem(Kernel::backward_dq), target.get());
    const Shares q(gradients.q, plan.splits);
    operands.set(Operand::grad_keylike, q.written());
    operands.set(Operand::grad_other, gradients.scores);
    run_with_scratch(plan, operands, device);
    q.add_up();
  }
  if (gradients.k.defined() && gradients.k.numel() > 0) {
    const Plan plan = plan_gradient(Kernel::backward_dkv, problem(Kernel::backward_dkv), target.get());
    const Shares k(gradients.k, plan.splits), v(gradients.v, plan.splits);
    operands.set(Operand::grad_keylike, k.written());
    operands.set(Operand::grad_other, v.written());
    run_with_scratch(plan, operands, device);
    k.add_up();
    v.add_up();
  }
}

}  // namespace

void execute(AttentionCall call, const AttentionResults& results) {
  if (results.out.numel() == 0) return;
  if (!is_readable_in_place(call.q)) call.q = readable_copy(call.q);
  // A cache's free slots are not worth copying.
  const bool knows_length = !call.kv_len.per_row.defined() && !call.is_ring && !call.packed && !call.storage.is_paged();
  for (at::Tensor* rows : {&call.k, &call.v}) {
    if (is_readable_in_place(*rows)) continue;
    *rows = readable_copy(knows_length ? rows->narrow(2, 0, std::max(call.kv_len.offset, 1)) : *rows);
  }
  const at::Device device = call.q.device();
  if (device.is_cpu()) return cpu::attend(call, results);

  run_with_scratch(plan_attention(problem_of(call, results), TunedTarget(device).get()), operands_of(call, results),
                   device);
}

void execute(BackwardCall call, const Gradients& gradients) {
  if (call.grad_out.numel() == 0) {
    for (const at::Tensor& gradient : {gradients.k, gradients.v}) {
      if (gradient.defined()) gradient.zero_();
    }
    return;
  }
  for (at::Tensor* rows : {&call.forward.q, &call.forward.k, &call.forward.v, &call.grad_out, &call.results.out}) {
    if (!is_readable_in_place(*rows)) *rows = readable_copy(*rows);
  }
  call.grad_out.is_cpu() ? cpu::differentiate(call, gradients) : differentiate_on_gpu(call, gradients);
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
  const bool writes_rows = call.k_new.numel() > 0;
  if (call.length.defined() && call.length.is_cpu()) *call.length.mutable_data_ptr<int>() = call.new_length;
  if (call.length.defined() && !writes_rows) call.length.fill_(call.new_length);
  if (!writes_rows) return;
  const at::Device device = call.k_new.device();
  if (device.is_cpu()) return cpu::append(call);

  Operands operands = operands_of(call.storage);
  operands.set(Operand::cosines, call.rotary.cosines);
  operands.set(Operand::sines, call.rotary.sines);
  operands.set(Operand::kv_len, call.length);
  operands.set(Operand::k_new, call.k_new);
  operands.set(Operand::v_new, call.v_new);
  operands.set(Operand::position, call.position.per_row);
  operands.set(Operand::k, call.k_cache);
  operands.set(Operand::v, call.v_cache);
  gpu_for(device).run(plan_append(problem_of(call)), operands, device);
}

}  // namespace fm
