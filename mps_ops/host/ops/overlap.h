// Whether strided tensors have a byte in common. PyTorch's own test gives up on any view with gaps.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <numeric>

namespace fm {

// Decides whether some sum of multiples of strides, each at most so many times, is a given distance.
class StrideSums {
 public:
  void add(int64_t stride, int64_t max_times) {
    if (stride == 0 || max_times == 0) return;
    const auto place = std::find_if(terms_.begin(), terms_.end(), [&](Term term) { return term.stride <= stride; });
    if (place != terms_.end() && place->stride == stride) {
      place->max_times += max_times;
    } else {
      terms_.insert(place, {stride, max_times});
    }
  }

  // Nested strides leave only a few choices at each step. For others that take too long, the answer is yes.
  bool can_reach(int64_t distance, size_t first = 0) {
    if (first == terms_.size()) return distance == 0;
    int64_t rest = 0, divisor = 0;
    for (size_t nth = first; nth < terms_.size(); ++nth) {
      rest += nth > first ? terms_[nth].stride * terms_[nth].max_times : 0;
      divisor = std::gcd(divisor, terms_[nth].stride);
    }
    if (distance < 0 || distance % divisor != 0) return false;
    const auto [stride, max_times] = terms_[first];
    for (int64_t times = std::min(distance / stride, max_times); times >= 0 && distance - times * stride <= rest;
         --times) {
      if (--steps_left_ < 0 || can_reach(distance - times * stride, first + 1)) return true;
    }
    return false;
  }

 private:
  struct Term {
    int64_t stride;
    int64_t max_times;
  };

  c10::SmallVector<Term, 10> terms_;  // largest stride first
  int steps_left_ = 1 << 20;
};

inline bool share_memory(const at::Tensor& a, const at::Tensor& b) {
  // Two storages can wrap the same memory, except on mps, whose data pointers are no addresses.
  const bool has_addresses = a.is_cpu() || a.is_cuda();
  if (a.numel() == 0 || b.numel() == 0 || a.device() != b.device() || !(has_addresses || a.is_alias_of(b)))
    return false;
  const auto bytes_of = [&](const at::Tensor& tensor) {
    const int64_t base = has_addresses ? int64_t(reinterpret_cast<uintptr_t>(tensor.storage().data())) : 0;
    int64_t elements = 1;
    for (int dim = 0; dim < tensor.dim(); ++dim) elements += tensor.strides()[dim] * (tensor.sizes()[dim] - 1);
    const int64_t first = base + tensor.storage_offset() * tensor.element_size();
    return std::pair(first, first + elements * tensor.element_size() - 1);
  };
  const auto [a_first, a_last] = bytes_of(a);
  const auto [b_first, b_last] = bytes_of(b);
  if (a_last < b_first || b_last < a_first) return false;

  // Walking forward from a's first byte and backward from b's last, the two must meet.
  StrideSums sums;
  const int64_t unit = std::gcd(std::gcd(a.element_size(), b.element_size()), b_first - a_first);
  for (const at::Tensor* tensor : {&a, &b}) {
    const int64_t size = tensor->element_size();
    sums.add(unit, size / unit - 1);
    for (int dim = 0; dim < tensor->dim(); ++dim) sums.add(tensor->stride(dim) * size, tensor->size(dim) - 1);
  }
  return sums.can_reach(b_last + 1 - unit - a_first);
}

// Two elements that coincide first differ in some dimension. Only their distance matters, so one is at index 0 there.
inline bool overlaps_itself(const at::Tensor& tensor) {
  if (tensor.numel() == 0 || tensor.is_non_overlapping_and_dense()) return false;
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 1) continue;
    StrideSums sums;
    sums.add(strides[dim], sizes[dim] - 2);
    int64_t reach = 0;
    for (size_t later = dim + 1; later < sizes.size(); ++later) {
      sums.add(strides[later], 2 * (sizes[later] - 1));
      reach += strides[later] * (sizes[later] - 1);
    }
    if (sums.can_reach(reach - strides[dim])) return true;
  }
  return false;
}

}  // namespace fm
