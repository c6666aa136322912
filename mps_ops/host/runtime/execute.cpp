#include "host/runtime/execute.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "cpu/cpu.h"
#include "host/plan/problem.h"
#include "host/plan/tiling.h"
#include "host/runtime/first_use.h"

namespace fm {
namespace {

void add_operands(Operands& operands, const KVView& kv) {
  operands.set(Operand::k, kv.k.data);
  operands.set(Operand::v, kv.v.data);
  operands.set(Operand::k_exponents, kv.k.exponents);
  operands.set(Operand::v_exponents, kv.v.exponents);
  operands.set(Operand::block_table, kv.block_table);
}

void add_operands(Operands& operands, const AppendCall& call) {
  add_operands(operands, call.cache);
  operands.set(Operand::k_new, call.k_new);
  operands.set(Operand::v_new, call.v_new);
  operands.set(Operand::position, call.cache.len.per_row);
  operands.set(Operand::cosines, call.rotary.cosines);
  operands.set(Operand::sines, call.rotary.sines);
  operands.set(Operand::counts, call.counts);
  operands.set(Operand::lags, call.lags);
  operands.set(Operand::end, call.end);
  operands.set(Operand::oldest, call.oldest);
  operands.set(Operand::committed_length, call.committed_length);
}

Operands operands_of(const AttentionCall& call, const AttentionResults& results) {
  Operands operands;
  add_operands(operands, call.kv);
  operands.set(Operand::q, call.q);
  operands.set(Operand::kv_len, call.kv.len.per_row);
  operands.set(Operand::kv_start, call.kv.start.per_row);
  operands.set(Operand::out, results.out);
  operands.set(Operand::row_max, results.row_max);
  operands.set(Operand::denominator, call.fixed_splits ? call.fixed_splits->sums : results.row_log_sum);
  operands.set(Operand::mask, call.scoring.mask);
  operands.set(Operand::sinks, call.scoring.sinks);
  operands.set(Operand::slopes, call.scoring.slopes);
  operands.set(Operand::seed, call.dropout.seed);
  operands.set(Operand::counts, call.counts);
  operands.set(Operand::committed_length, call.committed_length);
  operands.set(Operand::lags, call.committed_lags);
  for (int nth = 0; call.scoring.functions && nth < kMaxCaptured; ++nth) {
    operands.set(Operand(int(Operand::captured) + nth), call.scoring.functions->captured[nth]);
  }
  if (call.packed) {
    operands.set(Operand::query_starts, call.packed->query_starts.per_row);
    operands.set(Operand::key_starts, call.packed->key_starts.per_row);
  }
  return operands;
}

// Of a prepared mask. The plan then reads them, and has no launch to make them. Otherwise the result is undefined.
at::Tensor take_kept_labels(Plan& plan, Operands operands, at::Device device) {
  Launch* const labeling = std::find_if(plan.launches.begin(), plan.launches.end(),
                                        [](const Launch& launch) { return launch.label_bytes > 0; });
  if (labeling == plan.launches.end()) return {};
  const auto key = [&] {
    return c10::str(ByBytes::bytes_in(labeling->variant), ByBytes::bytes_in(std::get<LabelParams>(labeling->params)),
                    ByBytes::bytes_in(labeling->grid));
  };
  const auto make = [&] {
    const at::Tensor made = at::empty({labeling->label_bytes}, at::TensorOptions(device).dtype(at::kByte));
    Plan alone{{*labeling}};
    alone.launches[0].bindings.back() = Operand::labels;
    operands.set(Operand::labels, made);
    gpu_for(device).run(alone, operands, device);
    return made;
  };
  const at::Tensor labels =
      kept_labels(operands[Operand::mask], key, [&] { return gpu_for(device).current_queue(device); }, make);
  if (labels.defined()) plan.launches.erase(labeling)->bindings[int(Operand::labels)] = Operand::labels;
  return labels;
}

// A sample is too small to have some constants by itself, such as a large page size.
void run(Plan plan, Operands operands, at::Device device, Variants on_trial = {}) {
  for (Launch& launch : plan.launches) {
    if (const Variant* tried = find(on_trial, launch.variant.library.kernel))
      launch.variant.constants = tried->constants;
  }
  const at::Tensor labels = operands.has(Operand::mask) ? take_kept_labels(plan, operands, device) : at::Tensor();
  operands.set(Operand::labels, labels);
  // Freeing this once the launches are queued is safe: the allocator reuses it only for later work on the stream.
  const at::Tensor scratch =
      plan.scratch_bytes ? at::empty({plan.scratch_bytes}, at::TensorOptions(device).dtype(at::kByte)) : at::Tensor();
  operands.set(Operand::scratch, scratch);
  gpu_for(device).run(plan, operands, device);
}

void check_and_run(Plan plan, const Operands& operands, at::Device device, Variants on_trial = {}) {
  if (on_trial.empty()) refuse(fault_in(variants_of(plan), device));
  run(std::move(plan), operands, device, on_trial);
}

struct Gradient {
  Operand operand;
  const at::Tensor& tensor;
  at::Tensor terms = {};  // in float32, one for each split of a launch
  at::Tensor sum = {};
};

void run_and_sum_splits(Plan& plan, Operands operands, std::vector<Gradient> gradients, at::Device device,
                        Variants on_trial) {
  if (plan.launches.empty()) return;
  if (plan.splits == 1) {
    for (const Gradient& gradient : gradients) operands.set(gradient.operand, gradient.tensor);
    return run(std::move(plan), operands, device, on_trial);
  }
  auto& params = std::get<AttentionParams>(plan.launches.back().params);
  for (auto& [operand, tensor, terms, sum] : gradients) {
    const at::IntArrayRef sizes = tensor.sizes();
    terms = at::empty({sizes[0], sizes[1], sizes[2], params.splits, sizes[3]}, tensor.options().dtype(at::kFloat));
    operands.set(operand, terms);
  }
  for (; params.first_split < plan.splits; params.first_split += params.splits) {
    run(plan, operands, device, on_trial);
    for (auto& [operand, tensor, terms, sum] : gradients) sum = sum.defined() ? sum.add_(terms.sum(3)) : terms.sum(3);
  }
  for (const Gradient& gradient : gradients) gradient.tensor.copy_(gradient.sum);
}

// Decode, and tensor products that have since been given up, add up q.k in another order than the backward's tiles.
// Where scores are huge, that rounding would lose whole probabilities, so those rows are attended again.
void redo_forward_on_tiles(BackwardCall& call, const Target& target) {
  const Kernel kernel = choose_kernel(problem_of(call.forward, call.results), target).library.kernel;
  if (kernel != Kernel::decode && !have_tensors_failed()) return;
  const at::Device device = call.grad_out.device();
  for (at::Tensor* result : {&call.results.out, &call.results.row_max, &call.results.row_log_sum}) {
    *result = at::empty_like(*result, at::MemoryFormat::Contiguous);
  }
  AttentionProblem problem = problem_of(call.forward, call.results);
  problem.kernel = Kernel::prefill;
  Plan plan = plan_checked_attention(problem, device);
  run(plan, operands_of(call.forward, call.results), device);
  if (!is_readable_in_place(call.results.out)) call.results.out = readable_copy(call.results.out);
}

void differentiate_on_gpu(BackwardCall& call, const Gradients& gradients, Variants on_trial) {
  const at::Device device = call.grad_out.device();
  Target target = target_for(device);
  target.on_trial = on_trial;
  const auto plan_if = [&](bool is_wanted, Kernel kernel) {
    return is_wanted ? plan_gradient(kernel, problem_of(kernel, call, gradients), target) : Plan();
  };
  const auto plan_all = [&] {
    return std::array{plan_backward_rows(problem_of(Kernel::backward_rows, call, gradients)),
                      plan_if(gradients.q.defined(), Kernel::backward_dq),
                      plan_if(gradients.k.defined() && gradients.k.numel() > 0, Kernel::backward_dkv)};
  };
  if (on_trial.empty()) {
    if (target.allows_tensors) keeps_tensors(variants_of(plan_all()), device);
    redo_forward_on_tiles(call, target);
    target.allows_tensors = target.allows_tensors && !have_tensors_failed();
  }
  std::array plans = plan_all();
  if (on_trial.empty()) refuse(fault_in(variants_of(plans), device));
  auto& [rows, dq, dkv] = plans;

  const at::Tensor records = at::empty({gradients.row_delta.numel(), kChunkBytes / 4}, gradients.row_delta.options());
  Operands operands = operands_of(call.forward, call.results);
  operands.set(Operand::grad_out, call.grad_out);
  operands.set(Operand::grad_lse, call.grad_lse);
  operands.set(Operand::records, records);
  operands.set(Operand::row_delta, gradients.row_delta);
  run(rows, operands, device, on_trial);

  operands.set(Operand::grad_logits, gradients.scores);
  run_and_sum_splits(dq, operands, {{Operand::grad_q, gradients.q}}, device, on_trial);
  run_and_sum_splits(dkv, operands, {{Operand::grad_k, gradients.k}, {Operand::grad_v, gradients.v}}, device, on_trial);
}

void use_kept_summary(Scoring& scoring) {
  const at::Tensor& mask = scoring.mask;
  if (!mask.defined() || !mask.is_cpu() || mask.numel() == 0) return;
  scoring.mask_summary = kept_labels(
      mask, [&] { return c10::str(mask.sizes(), mask.strides()); }, [] { return Queue(nullptr); },
      [&] { return cpu::summarize(mask); });
}

Plan plan_trial(AttentionProblem problem, at::Device device, Variants on_trial) {
  Target target = target_for(device);
  target.on_trial = on_trial;
  problem.kernel = find(on_trial, Kernel::prefill) ? Kernel::prefill : Kernel::decode;
  return plan_attention(problem, target);
}

}  // namespace

void execute(AttentionCall call, const AttentionResults& results, Variants on_trial) {
  if (results.out.numel() == 0) return;
  if (!is_readable_in_place(call.q)) call.q = readable_copy(call.q);
  // A cache's free slots are not worth copying.
  const KVView& kv = call.kv;
  const bool knows_length = !kv.len.per_row.defined() && kv.storage == Storage::dense && !call.packed;
  for (at::Tensor* rows : {&call.kv.k.data, &call.kv.v.data}) {
    if (is_readable_in_place(*rows)) continue;
    *rows = readable_copy(knows_length ? rows->narrow(2, 0, std::max(kv.len.offset, 1)) : *rows);
  }
  const at::Device device = call.q.device();
  use_kept_summary(call.scoring);
  if (device.is_cpu()) return cpu::attend(call, results);

  const AttentionProblem problem = problem_of(call, results);
  Plan plan = on_trial.empty() ? plan_checked_attention(problem, device) : plan_trial(problem, device, on_trial);
  run(std::move(plan), operands_of(call, results), device, on_trial);
}

void execute(BackwardCall call, const Gradients& gradients, Variants on_trial) {
  if (call.grad_out.numel() == 0) {
    for (const at::Tensor& gradient : {gradients.k, gradients.v}) {
      if (gradient.defined()) gradient.zero_();
    }
    return;
  }
  for (at::Tensor* rows :
       {&call.forward.q, &call.forward.kv.k.data, &call.forward.kv.v.data, &call.grad_out, &call.results.out}) {
    if (!is_readable_in_place(*rows)) *rows = readable_copy(*rows);
  }
  use_kept_summary(call.forward.scoring);
  call.grad_out.is_cpu() ? cpu::differentiate(call, gradients) : differentiate_on_gpu(call, gradients, on_trial);
}

void execute(const ReduceCall& call, Variants on_trial) {
  if (call.out.numel() == 0) return;
  const at::Device device = call.out.device();
  if (device.is_cpu()) return cpu::reduce(call);

  Operands operands;
  operands.set(Operand::split_out, call.split_out);
  operands.set(Operand::split_max, call.split_max);
  operands.set(Operand::split_sum, call.split_sum);
  operands.set(Operand::out, call.out);
  check_and_run(plan_reduce(problem_of(call), on_trial), operands, device, on_trial);
}

void execute(const AppendCall& call, Variants on_trial) {
  const at::Device device = call.k_new.device();
  const bool has_rows_to_commit = call.committed_length.defined() && call.k_new.size(0) * call.k_new.size(1) > 0;
  if (call.k_new.numel() == 0 && !has_rows_to_commit) {  // it has nothing to write, but the tokens still count
    if (call.committed_length.defined()) call.committed_length.add_(call.k_new.size(2));
    if (call.end.defined()) call.end.fill_(call.cache.len.offset + call.k_new.size(2));
    return;
  }
  if (device.is_cpu()) return cpu::append(call);
  Operands operands;
  add_operands(operands, call);
  const Plan plan = plan_append(problem_of(call));
  check_and_run(call.committed_length.defined() ? with_commit(plan) : plan, operands, device, on_trial);
}

// A step happens whole or not at all. A GPU gets it as one plan, so whatever can fail does so before the first launch.
// Otherwise the new tokens count from the moment that they are written.
void execute(StepCall call, const AttentionResults& results) {
  const AppendCall& append = call.append;
  std::optional<AttentionCall>& attend = call.attend;
  const at::Device device = append.k_new.device();
  if (attend && !is_readable_in_place(attend->q)) attend->q = readable_copy(attend->q);
  const bool is_one_plan = attend && !device.is_cpu() && results.out.numel() > 0 &&
                           is_readable_in_place(attend->kv.k.data) && is_readable_in_place(attend->kv.v.data);
  if (!is_one_plan) {
    execute(append);
    if (attend) execute(std::move(*attend), results);
    return;
  }
  attend->committed_length = append.committed_length;
  attend->committed_lags = append.lags;
  Operands operands = operands_of(*attend, results);
  add_operands(operands, append);
  Plan plan = plan_checked_attention(problem_of(*attend, results), device, plan_append(problem_of(append)));
  run(std::move(plan), operands, device);
}

}  // namespace fm
