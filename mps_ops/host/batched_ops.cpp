#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "host/execute.h"
#include "host/ops.h"
#include "host/options.h"
#include "host/storage.h"

namespace fm {

constexpr int kMostWantedSplits = 128;

Length checked_kv_len(int64_t kv_len, const OptionalTensor& kv_len_tensor, const at::Tensor& q, int64_t rows,
                      LengthRange range, bool reads_tensor) {
  if (kv_len_tensor) {
    return {0, checked_lengths({"kv_len", *kv_len_tensor}, {"q", q}, rows,
                               reads_tensor ? std::optional(range) : std::nullopt)};
  }
  check_length("kv_len", kv_len, range);
  return {int(kv_len), {}};
}

AttentionCall checked_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, bool causal,
                                std::optional<double> scale, std::optional<int64_t> kv_len,
                                const OptionalTensor& kv_len_tensor, int64_t kv_start,
                                const OptionalTensor& kv_start_tensor, const OptionalTensor& mask, int64_t window_left,
                                int64_t window_right, std::optional<double> softcap, const OptionalTensor& sinks,
                                const OptionalTensor& alibi_slopes, bool check_kv_len, bool ring, double dropout_p,
                                const OptionalTensor& dropout_seed, const OptionalTensor& block_table,
                                const OptionalTensor& k_exponents, const OptionalTensor& v_exponents,
                                int64_t num_splits) {
  check_rank({"q", q}, 4, "[B, H, T, D]");
  check_rank({"k", k}, 4, "[B, Hkv, S, D]");
  check_rank({"v", v}, 4, "[B, Hkv, S, Dv]");
  const Storage storage =
      checked_storage({"q", q}, {"k", k}, {"v", v}, q.size(0), block_table, k_exponents, v_exponents);
  check_attention_inputs({"q", q}, {"k", k}, {"v", v});
  TORCH_CHECK_VALUE(!(kv_len && kv_len_tensor), "kv_len and kv_len_tensor are both given, but only one may be");
  TORCH_CHECK_VALUE(!(kv_start && kv_start_tensor), "kv_start and kv_start_tensor are both given, but only one may be");
  const int64_t batch = q.size(0), keys = storage.slots_in(k);
  TORCH_CHECK_VALUE(!block_table || kv_len || kv_len_tensor, "block_table is given, so kv_len must be too");
  TORCH_CHECK_VALUE(0 <= num_splits && num_splits <= kMostWantedSplits, "num_splits is ", num_splits,
                    ", but it must be from 0 to ", kMostWantedSplits);
  TORCH_CHECK_VALUE(!(ring && (mask || dropout_p > 0 || block_table || keys == 0)),
                    "ring is set, so k must have a slot and there can be no mask, dropout or block_table");

  const LengthRange range = ring ? LengthRange{kMaxRingPosition, "the last position that a ring can count"}
                                 : LengthRange{keys, "the number of keys in k"};
  AttentionCall call{.q = q,
                     .k = k,
                     .v = v,
                     .kv_len = checked_kv_len(kv_len.value_or(keys), kv_len_tensor, q, batch, range, check_kv_len),
                     .kv_start = {},
                     .key_limit = int(keys),
                     .reach = checked_reach(causal, window_left, window_right),
                     .scoring = checked_scoring(q, batch, scale, softcap, sinks, alibi_slopes),
                     .dropout = checked_dropout(dropout_p, dropout_seed, q),
                     .storage = storage,
                     .wanted_splits = int(num_splits),
                     .is_ring = ring};
  if (mask) call.scoring.mask = checked_mask(*mask, q, keys);
  if (kv_start_tensor) {
    call.kv_start.per_row = checked_lengths({"kv_start", *kv_start_tensor}, {"q", q}, batch, LengthRange{});
  } else {
    check_length("kv_start", kv_start, {});
    call.kv_start.offset = int(std::min(kv_start, range.most));
  }
  check_pages(storage, k, call.kv_start, call.kv_len);
  return call;
}

at::Tensor empty_rows(const at::Tensor& like, int64_t columns, at::Device device) {
  const int64_t batch = like.size(0), heads = like.size(1), tokens = like.size(2);
  const at::TensorOptions options = like.options().device(device);
  if (!(0 < like.stride(1) && like.stride(1) < like.stride(2)))
    return at::empty({batch, heads, tokens, columns}, options);
  return at::empty_strided({batch, heads, tokens, columns}, {tokens * heads * columns, columns, heads * columns, 1},
                           options);
}

AttentionResults empty_results(const AttentionCall& call, at::Device device) {
  const at::IntArrayRef rows = call.q.sizes().slice(0, 3);
  const at::TensorOptions floats = at::TensorOptions(device).dtype(at::kFloat);
  return {empty_rows(call.q, call.v.size(3), device), at::empty(rows, floats), at::empty(rows, floats)};
}

at::Tensor attention_output(AttentionCall call) {
  const at::Tensor out = empty_rows(call.q, call.v.size(3), call.q.device());
  execute(std::move(call), {out, {}, {}});
  return out;
}

Outputs attention(AttentionCall call) {
  AttentionResults results = empty_results(call, call.q.device());
  execute(std::move(call), results);
  return {std::move(results.out), std::move(results.row_max), std::move(results.row_sum)};
}

}  // namespace fm
