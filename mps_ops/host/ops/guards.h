// Kernels that stand in front of an op, where PyTorch's default would give a wrong result or abort.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/grad_mode.h>
#include <ATen/core/stack.h>

namespace fm {

// Calls `visit(parameter, value)` for each argument that is a tensor.
template <typename Visit>
void for_each_tensor(const c10::OperatorHandle& op, torch::jit::Stack& stack, Visit visit) {
  const std::vector<c10::Argument>& parameters = op.schema().arguments();
  c10::IValue* value = stack.data() + stack.size() - parameters.size();
  for (const c10::Argument& parameter : parameters) {
    if (value->isTensor()) visit(parameter, *value);
    ++value;
  }
}

inline bool is_written(const c10::Argument& parameter) {
  return parameter.alias_info() && parameter.alias_info()->isWrite();
}

// For a view that is negated or conjugated lazily, such as `z.conj().imag`.
inline void resolve_lazy_views(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for_each_tensor(op, *stack, [](const c10::Argument& parameter, c10::IValue& value) {
    const at::Tensor tensor = value.toTensor();
    if (!tensor.is_neg() && !tensor.is_conj()) return;
    TORCH_CHECK_VALUE(!is_written(parameter), parameter.name(), " is a lazily negated or conjugated view, but it is ",
                      "written, so it must be an ordinary tensor: make one with resolve_neg() or resolve_conj()");
    value = tensor.resolve_conj().resolve_neg();
  });
  op.callBoxed(stack);
}

// See torch_fm_attn/_dispatch/inference_only.py.
inline at::Tensor forbid_gradient(const at::Tensor& result, const std::vector<at::Tensor>& sources) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow("fm_attn::forbid_gradient", "");
  torch::jit::Stack stack{result};
  for (const at::Tensor& source : sources) {
    stack.push_back(source);
    op.callBoxed(stack);
  }
  return stack.front().toTensor();
}

// The autograd kernel of an op that has no derivative. A tangent is refused at once, and a gradient when it is asked
// for, since a model's weights require one even where nobody trains them. A cache itself stays outside the graph.
inline void run_without_derivative(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  std::vector<at::Tensor> needing_gradient, written_results;
  for_each_tensor(op, *stack, [&](const c10::Argument& parameter, const c10::IValue& value) {
    const at::Tensor& tensor = value.toTensor();
    TORCH_CHECK_NOT_IMPLEMENTED(!tensor._fw_grad(0).defined(), parameter.name(),
                                " has a tangent, but torch_fm_attn has no forward-mode derivative");
    if (tensor.requires_grad() && at::GradMode::is_enabled()) needing_gradient.push_back(tensor);
  });
  if (!needing_gradient.empty()) {
    for_each_tensor(op, *stack, [&](const c10::Argument& parameter, const c10::IValue& value) {
      for (const char* name : {"out", "lse", "m", "l", "acc"}) {
        if (is_written(parameter) && parameter.name() == name) written_results.push_back(value.toTensor());
      }
    });
  }
  {
    const at::AutoDispatchBelowAutograd below;
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
  }
  if (needing_gradient.empty()) return;
  for (const at::Tensor& result : written_results) result.copy_(forbid_gradient(result, needing_gradient));
  for (auto result = stack->end() - op.schema().returns().size(); result != stack->end(); ++result) {
    *result = forbid_gradient(result->toTensor(), needing_gradient);
  }
}

}  // namespace fm
