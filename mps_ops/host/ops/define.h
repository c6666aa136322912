// How an op is defined. Exported programs name the ops of fm_attn, so a released schema only grows, by arguments with
// defaults at its end. One with many arguments is a boxed kernel: it reads them off the dispatcher's stack.
#pragma once

#include <ATen/core/stack.h>
#include <torch/library.h>

#include "host/ops/guards.h"

namespace fm {

// A call's arguments, to be taken once each, in the schema's order.
class Arguments {
 public:
  Arguments(c10::IValue* first, size_t count) : next_(first), end_(first + count) {}

  template <typename T>
  T take() {
    return std::move(*next_++).to<T>();
  }

  bool are_all_taken() const { return next_ == end_; }

 private:
  c10::IValue *next_, *end_;
};

using Results = c10::SmallVector<c10::IValue, 5>;

template <Results (*run)(Arguments&)>
void run_boxed(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  Arguments arguments(stack->data() + stack->size() - count, count);
  Results results = run(arguments);
  TORCH_INTERNAL_ASSERT(arguments.are_all_taken(), op.schema(), " has an unread argument");
  torch::jit::drop(*stack, count);
  for (c10::IValue& result : results) stack->push_back(std::move(result));
}

template <auto run>
torch::CppFunction kernel_of() {
  if constexpr (std::is_invocable_v<decltype(run), Arguments&>) {
    return torch::CppFunction::makeFromBoxedFunction<&run_boxed<run>>();
  } else {
    return torch::CppFunction(TORCH_FN(run));
  }
}

// One function serves every device, so that tensors on mixed devices get its error and not the dispatcher's.
template <auto run>
void define(torch::Library& library, const char* name, const std::string& signature) {
  library.set_python_module("torch_fm_attn._dispatch.fakes");
  library.def((name + signature).c_str(), {at::Tag::pt2_compliant_tag});
  for (const c10::DispatchKey device : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::MPS}) {
    library.impl(name, device, kernel_of<run>());
  }
}

// An op that writes a cache or a result in place, or that serves only a cache.
template <auto run>
void define_for_inference(torch::Library& library, const char* name, const std::string& signature) {
  define<run>(library, name, signature);
  library.impl(name, c10::DispatchKey::Autograd, torch::CppFunction::makeFromBoxedFunction<&run_without_derivative>());
  for (const c10::DispatchKey lazy : {c10::DispatchKey::Negative, c10::DispatchKey::Conjugate}) {
    library.impl(name, lazy, torch::CppFunction::makeFromBoxedFunction<&resolve_lazy_views>());
  }
}

}  // namespace fm
