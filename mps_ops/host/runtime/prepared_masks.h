// The masks that `prepare_mask` made, and their labels. Nothing writes to such a mask, so its labels stay true.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <optional>

namespace fm {

// Where work is queued on a device. There is none while a graph is being captured, as nothing runs then.
using Queue = std::optional<const void*>;

// Gives the labels that `make` queued at the first call with this mask, key and queue. The key holds whatever else they
// depend on. The result is undefined if the mask is not prepared, or its labels cannot be kept.
at::Tensor kept_labels(const at::Tensor& mask, c10::function_ref<std::string()> key, c10::function_ref<Queue()> queue,
                       c10::function_ref<at::Tensor()> make);

}  // namespace fm
