// Merges the results of fixed splits.
#include <ATen/Parallel.h>

#include <vector>

#include "cpu/cpu.h"
#include "cpu/partial.h"

namespace fm::cpu {

void reduce(const ReduceCall& call) {
  const int dim = int(call.split_out.size(2));
  const SplitResults<const float> parts{elements_of<float>(call.split_max), elements_of<float>(call.split_sum),
                                        elements_of<float>(call.split_out), int(call.split_out.size(1)), dim};
  float* const out = call.out.mutable_data_ptr<float>();
  const int64_t head_stride = call.out.stride(0), dim_stride = call.out.stride(1);
  at::parallel_for(0, call.out.size(0), parts.merge_grain(), [&](int64_t begin, int64_t end) {
    std::vector<float> merged(dim);
    for (int64_t head = begin; head < end; ++head) {
      parts.merge(head, merged.data()).normalise(dim);
      for (int d = 0; d < dim; ++d) out[head * head_stride + d * dim_stride] = merged[d];
    }
  });
}

}  // namespace fm::cpu
