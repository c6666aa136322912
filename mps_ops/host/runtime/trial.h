// Runs kernel variants on their samples, and compares their results with the CPU back end's.
#pragma once

#include <ATen/ops/zeros.h>

#include "host/runtime/execute.h"
#include "host/runtime/gpu.h"
#include "host/runtime/samples.h"

namespace fm {

// By name, and on the CPU. An undefined one was not computed.
using TrialResults = std::vector<std::pair<const char*, at::Tensor>>;

inline AttentionResults attend_sample(const AttentionCall& call, Variants variants, Samples& samples) {
  const at::IntArrayRef rows = call.q.sizes().slice(0, 3);
  AttentionResults results{samples.unwritten({rows[0], rows[1], rows[2], call.kv.v.columns()}, call.q.scalar_type()),
                           samples.unwritten(rows, at::kFloat), samples.unwritten(rows, at::kFloat)};
  execute(call, results, variants);
  return results;
}

inline TrialResults try_forward(const Variant& variant, Variants variants, Form form, at::Device device) {
  Samples samples(form, device);
  AttentionCall call = samples.attention(variant, variants);
  if (variant.constants.commits_length) {
    // The CPU back end's attention commits nothing, so there these start as the kernel should leave them.
    const at::Tensor lengths = call.kv.len.per_row.cpu();
    call.committed_length = lengths.max().mul(device.is_cpu()).to(device);
    call.committed_lags = lengths.max().sub(lengths).mul(device.is_cpu()).to(device);
  }
  const AttentionResults results = attend_sample(call, variants, samples);
  return {{"the output", results.out},
          {"the lse", variant.library.skips_sums ? at::Tensor() : results.row_max.cpu().add(results.row_log_sum.cpu())},
          {"the new length", call.committed_length},
          {"the new lags", call.committed_lags}};
}

// The forward's results come from the CPU, so that only the backward kernels are on trial.
inline TrialResults try_backward(const Variant& variant, Variants variants, Form form, at::Device device) {
  Samples on_cpu(form, at::kCPU), samples(form, device);
  const AttentionResults saved = attend_sample(on_cpu.attention(variant, variants), {}, on_cpu);
  const AttentionCall forward = samples.attention(variant, variants);
  const at::ScalarType dtype = forward.q.scalar_type();
  const at::IntArrayRef rows = saved.row_max.sizes();
  Gradients gradients{samples.unwritten(rows, at::kFloat)};
  if (const Variant* dq = find(variants, Kernel::backward_dq)) {
    gradients.q = samples.unwritten(forward.q.sizes(), dtype);
    const int64_t band = std::min<int64_t>(forward.window.left + rows[2] + forward.window.right, forward.kv.slots);
    if (dq->constants.stores_grad_logits)
      gradients.scores = at::zeros({rows[0], rows[1], rows[2], band}, at::kFloat).to(device);
  }
  if (find(variants, Kernel::backward_dkv)) {
    gradients.k = samples.unwritten(forward.kv.k.data.sizes(), dtype);
    gradients.v = samples.unwritten(forward.kv.v.data.sizes(), dtype);
  }
  const BackwardCall call{forward,
                          {saved.out.to(device), saved.row_max.to(device), saved.row_log_sum.to(device)},
                          samples.grad_out(saved.out.sizes(), dtype),
                          form == Form::ragged ? samples.numbers(rows, at::kFloat) : at::Tensor()};
  execute(call, gradients, variants);
  return {{"grad_out . out", gradients.row_delta},
          {"the gradient of q", gradients.q},
          {"the gradient of k", gradients.k},
          {"the gradient of v", gradients.v},
          {"the mask's gradient", gradients.scores}};
}

inline TrialResults try_append(const Variant& variant, Variants variants, Form form, at::Device device) {
  Samples samples(form, device);
  const AppendCall call = samples.append(variant);
  const KVView& kv = call.cache;
  execute(call, variants);
  at::Tensor rotated;
  if (call.rotary.cosines.defined() && !kv.is_paged() && !kv.formats().is_quantized()) {  // it rotates queries too
    rotated = samples.unwritten(call.k_new.sizes(), call.k_new.scalar_type());
    execute(AppendCall{call.k_new, {}, {.k = {rotated}, .slots = int(rotated.size(2)), .len = kv.len}, call.rotary},
            variants);
  }
  return {{"the keys", kv.k.data},
          {"the values", kv.v.data},
          {"the keys' exponents", kv.k.exponents},
          {"the values' exponents", kv.v.exponents},
          {"the new lengths", call.end},
          {"the longest length", call.committed_length},
          {"the new lags", call.lags},
          {"the oldest positions", call.oldest},
          {"the rotated queries", rotated}};
}

inline TrialResults try_reduce(const Variant& variant, Variants variants, Form form, at::Device device) {
  Samples samples(form, device);
  ReduceCall call = samples.reduce(variant.library);
  const at::ScalarType dtype = device.is_cpu() ? at::kFloat : Samples::scalar_type_of(variant.library.element);
  call.out = samples.unwritten({call.split_out.size(0), call.split_out.size(2)}, dtype);
  execute(call, variants);
  return {{"the output", call.out}};
}

// mask_blocks, backward_dq and backward_dkv need no trial of their own, as they run in the others'.
inline TrialResults try_variant(const Variant& variant, Variants variants, Form form, at::Device device) {
  switch (variant.library.kernel) {
    case Kernel::decode:
    case Kernel::prefill:
      return try_forward(variant, variants, form, device);
    case Kernel::backward_rows:
      return try_backward(variant, variants, form, device);
    case Kernel::kv_append:
      return try_append(variant, variants, form, device);
    case Kernel::reduce:
      return try_reduce(variant, variants, form, device);
    default:
      return {};
  }
}

// As a share of a result's largest value: two roundings to its dtype, and float32 sums in any order. Integers are
// exact.
inline double tolerance_of(const at::Tensor& result) {
  if (!result.is_floating_point()) return 0;
  return 1e-4 + (result.scalar_type() == at::kBFloat16 ? 0x1p-6 : result.scalar_type() == at::kHalf ? 0x1p-9 : 0);
}

inline Fault first_difference(const TrialResults& found, const TrialResults& expected) {
  for (size_t nth = 0; nth < found.size(); ++nth) {
    const auto& [name, result] = found[nth];
    if (!result.defined()) continue;
    const at::Tensor actual = result.cpu().to(at::kFloat), wanted = expected[nth].second.to(at::kFloat);
    const double allowed = tolerance_of(result) * wanted.nan_to_num(0, 0, 0).abs().max().item().toDouble();
    const int64_t wrong = actual.isclose(wanted, 0, allowed).logical_not().sum().item().toLong();
    if (wrong > 0) return c10::str("this GPU got ", wrong, " of the ", actual.numel(), " elements of ", name, " wrong");
  }
  return {};
}

// It waits for the GPU.
inline Fault fault_in_trials(Variants variants, at::Device device) {
  for (const Variant& variant : variants) {
    for (const Form form : {Form::ragged, Form::causal}) {
      const TrialResults expected = try_variant(variant, variants, form, at::kCPU);
      const Fault fault = first_difference(try_variant(variant, variants, form, device), expected);
      if (!fault) continue;
      std::vector<std::string> kernels;
      for (const Variant& each : variants) kernels.push_back(describe(each));
      return c10::str(*fault, " in the trial of ", name_of(variant.library.kernel), " (the call takes ",
                      c10::Join(", ", kernels), ")");
    }
  }
  return {};
}

}  // namespace fm
