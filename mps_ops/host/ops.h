// The functions behind torch.ops.fm_attn; library.cpp has their schemas.
//
// A length that may be a Python int or a tensor comes as two arguments, `x` and `x_tensor`.
#pragma once

#include <tuple>

#include "host/call.h"

namespace fm {

using OptionalTensor = std::optional<at::Tensor>;

// Batched, in batched_ops.cpp.

AttentionCall checked_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, bool causal,
                                std::optional<double> scale, std::optional<int64_t> kv_len,
                                const OptionalTensor& kv_len_tensor, int64_t kv_start,
                                const OptionalTensor& kv_start_tensor, bool check_kv_len);

AttentionResults empty_results(const AttentionCall& call, at::Device device);

std::tuple<at::Tensor, at::Tensor, at::Tensor> attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                                         bool causal, std::optional<double> scale,
                                                         std::optional<int64_t> kv_len,
                                                         const OptionalTensor& kv_len_tensor, int64_t kv_start,
                                                         const OptionalTensor& kv_start_tensor, bool check_kv_len);

// Checks 4-D new rows against their caches, and gives the call for position 0.
AppendCall checked_append(const at::Tensor& k_new, const at::Tensor& v_new, const at::Tensor& k_cache,
                          const at::Tensor& v_cache, bool wraps);

void cache_append(const at::Tensor& k_new, const at::Tensor& v_new, const at::Tensor& k_cache,
                  const at::Tensor& v_cache, const at::Tensor& position);

// Single-sequence, in sequence_ops.cpp.

void kv_append(const at::Tensor& k_new, const at::Tensor& v_new, const at::Tensor& k_cache, const at::Tensor& v_cache,
               int64_t pos0, const OptionalTensor& pos0_tensor);

void flash_decode(const at::Tensor& q, const at::Tensor& k_cache, const at::Tensor& v_cache, const at::Tensor& m,
                  const at::Tensor& l, const at::Tensor& acc, int64_t n_splits, int64_t split_len, int64_t seq_len,
                  const OptionalTensor& seq_len_tensor, std::optional<double> scale);

void flash_decode_reduce(const at::Tensor& m, const at::Tensor& l, const at::Tensor& acc, const at::Tensor& out);

void flash_prefill(const at::Tensor& q, const at::Tensor& k_cache, const at::Tensor& v_cache, const at::Tensor& out,
                   int64_t pos0, const OptionalTensor& pos0_tensor, std::optional<double> scale);

// A native write must tell autograd itself. This raises for an inference tensor outside inference mode, so it goes
// before the write.
inline void mark_written(const at::Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); }

}  // namespace fm
