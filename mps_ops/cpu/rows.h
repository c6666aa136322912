// Views of strided memory.
#pragma once

#include "host/call.h"

namespace fm::cpu {

// Calls `visit` with a value of the tensor's element type.
template <typename Visit>
auto with_dtype_of(const at::Tensor& tensor, const Visit& visit) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return visit(float());
    case at::kHalf:
      return visit(at::Half());
    case at::kBFloat16:
      return visit(at::BFloat16());
    default:
      TORCH_INTERNAL_ASSERT(false, "the CPU back end has no kernel for ", tensor.scalar_type());
  }
}

inline float* floats_of(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.mutable_data_ptr<float>() : nullptr;
}

// Rows whose own elements are adjacent.
template <typename T>
struct Rows {
  const T* first;
  int64_t stride;

  const T* operator[](int64_t row) const { return first + row * stride; }
  Rows from(int64_t row) const { return {(*this)[row], stride}; }
};

// A [batch, head, token, dim] tensor.
template <typename T>
class Heads {
 public:
  explicit Heads(const at::Tensor& tensor) : data_(elements_of<T>(tensor)), strides_(tensor.strides().data()) {}

  Rows<T> of(int64_t batch, int64_t head) const {
    return {data_ + batch * strides_[0] + head * strides_[1], strides_[2]};
  }

 private:
  const T* data_;
  const int64_t* strides_;
};

}  // namespace fm::cpu
