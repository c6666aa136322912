// What the ops of this folder share. Each op's schema stands at the end of its own file.
#pragma once

#include "host/ops/kv_view.h"
#include "host/runtime/execute.h"

namespace fm {

// The arguments of the forward ops, which their backward ops take too.
inline std::string attention_schema() { return "Tensor q, Tensor k, Tensor v" + options_schema(kAttention); }
AttentionCall read_attention(Arguments& arguments);
AttentionCall checked_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const Options& options);
std::string varlen_schema();
AttentionCall read_varlen(Arguments& arguments);

// For a captured tensor's gradient, which takes some queries at a time, and the derivative by one line of the program.
struct FlexPart {
  int first_query;
  int differentiated_line;
};

std::string flex_schema();
AttentionCall read_flex(Arguments& arguments, FlexPart part = {0, -1});

constexpr const char* kAttentionResults = " -> (Tensor out, Tensor row_max, Tensor row_log_sum)";
Results attend_with_statistics(AttentionCall call);
Results attend_without_statistics(AttentionCall call);

// Dense, with `columns` in each row, and with the heads and tokens of `like` in the same order in memory. The fake
// implementations call it too, so it takes symbolic sizes.
at::Tensor empty_rows(const at::Tensor& like, c10::SymInt columns);

// Checks 4-D new rows against a cache, and gives the call for position 0.
AppendCall checked_append(Argument k_new, Argument v_new, StoredArgument k_cache, StoredArgument v_cache, bool ring,
                          const OptionalTensor& block_table = {});

// Without tables it rotates nothing.
Rotary checked_rotary(Argument rows, const OptionalTensor& rotary_cos, const OptionalTensor& rotary_sin,
                      bool is_interleaved, int step);

// A copy of queries or keys with RoPE applied, as an append at that position would apply it.
at::Tensor rotated(const at::Tensor& rows, const Rotary& rotary, const Length& position, const at::Tensor& lags = {});

// [n, H, D] as [1, H, n, D].
inline at::Tensor batched_tokens(const at::Tensor& tokens) { return tokens.transpose(0, 1).unsqueeze(0); }

// A native write must tell autograd itself. This raises for an inference tensor outside inference mode, so it goes
// before the write.
inline void mark_written(std::initializer_list<const at::Tensor*> tensors) {
  for (const at::Tensor* tensor : tensors) {
    if (tensor->defined()) tensor->unsafeGetTensorImpl()->bump_version();
  }
}

inline void mark_written(const AppendCall& call) {
  const KVView& cache = call.cache;
  mark_written(
      {&cache.k.data, &cache.v.data, &cache.k.exponents, &cache.v.exponents, &call.end, &call.committed_length});
}

}  // namespace fm
