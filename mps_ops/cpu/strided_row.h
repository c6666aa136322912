// A row whose own elements need not be adjacent.
#pragma once

#include <cstring>

#include "cpu/loader.h"

namespace fm::cpu {

template <typename T>
struct StridedRow {
  T* first;
  int64_t stride;

  StridedRow(T* start, int64_t step) : first(start), stride(step) {}

  // The tensor is [batch or page, head, token, dim].
  StridedRow(const at::Tensor& tensor, Place place, int64_t head) {
    const at::IntArrayRef strides = tensor.strides();
    first =
        static_cast<T*>(std::is_const_v<T> ? const_cast<void*>(tensor.const_data_ptr()) : tensor.mutable_data_ptr());
    first += place.page * strides[0] + head * strides[1] + place.slot * strides[2];
    stride = strides[3];
  }

  void copy_from(StridedRow<const T> from, int count) const {
    if (stride == 1 && from.stride == 1) {
      std::memcpy(first, from.first, count * sizeof(T));
    } else {
      for (int d = 0; d < count; ++d) std::memcpy(first + d * stride, from.first + d * from.stride, sizeof(T));
    }
  }

  void read(float* to, int count) const {
    if (stride == 1) return widen(first, to, count);
    for (int d = 0; d < count; ++d) to[d] = float(first[d * stride]);
  }

  void write(const float* from, int count) const {
    if (stride == 1) return at::vec::convert(from, first, count);
    for (int d = 0; d < count; ++d) first[d * stride] = T(from[d]);
  }
};

}  // namespace fm::cpu
