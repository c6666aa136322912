#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "host/execute.h"
#include "host/ops.h"
#include "host/options.h"

namespace fm {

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
                                const OptionalTensor& dropout_seed) {
  check_rank({"q", q}, 4, "[B, H, T, D]");
  check_rank({"k", k}, 4, "[B, Hkv, S, D]");
  check_rank({"v", v}, 4, "[B, Hkv, S, Dv]");
  check_attention_inputs({"q", q}, {"k", k}, {"v", v});
  TORCH_CHECK_VALUE(!(kv_len && kv_len_tensor), "kv_len and kv_len_tensor are both given, but only one may be");
  TORCH_CHECK_VALUE(!(kv_start && kv_start_tensor), "kv_start and kv_start_tensor are both given, but only one may be");
  const int64_t batch = q.size(0), keys = k.size(2);
  TORCH_CHECK_VALUE(!(ring && (mask || dropout_p > 0 || keys == 0)),
                    "ring is set, so k must have a slot and there can be no mask or dropout");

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
                     .is_ring = ring};
  if (mask) call.scoring.mask = checked_mask(*mask, q, keys);
  if (kv_start_tensor) {
    call.kv_start.per_row = checked_lengths({"kv_start", *kv_start_tensor}, {"q", q}, batch, LengthRange{});
  } else {
    check_length("kv_start", kv_start, {});
    call.kv_start.offset = int(std::min(kv_start, range.most));
  }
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

Outputs attention(AttentionCall call) {
  AttentionResults results = empty_results(call, call.q.device());
  execute(std::move(call), results);
  return {std::move(results.out), std::move(results.row_max), std::move(results.row_sum)};
}

AppendCall checked_append(const at::Tensor& k_new, const at::Tensor& v_new, const at::Tensor& k_cache,
                          const at::Tensor& v_cache, bool wraps) {
  check_alike({{"k_cache", k_cache}, {"v_cache", v_cache}, {"k_new", k_new}, {"v_new", v_new}});
  check_key_value_pair({"k_cache", k_cache}, {"v_cache", v_cache});
  check_key_value_pair({"k_new", k_new}, {"v_new", v_new});
  check_same_size({"k_new", k_new}, {"k_cache", k_cache}, 0, "batch size");
  check_same_size({"k_new", k_new}, {"k_cache", k_cache}, 1, "head count");
  check_same_size({"k_new", k_new}, {"k_cache", k_cache}, 3, "head size");
  check_same_size({"v_new", v_new}, {"v_cache", v_cache}, 3, "head size");
  TORCH_CHECK_VALUE(k_cache.size(3) > 0 && v_cache.size(3) > 0, "k_cache and v_cache have head sizes ", k_cache.size(3),
                    " and ", v_cache.size(3), ", but both must be at least 1");
  TORCH_CHECK_VALUE(k_cache.size(2) > 0 || k_new.size(2) == 0, "k_cache has no slots, so there is no room for ",
                    k_new.size(2), " new tokens");
  check_writable({"k_cache", k_cache}, {{"v_cache", v_cache}});
  check_writable({"v_cache", v_cache}, {});

  // Rows that the same call would overwrite are skipped, so that no two threads write one slot.
  const int64_t skipped = wraps ? std::max<int64_t>(k_new.size(2) - k_cache.size(2), 0) : 0;
  const auto kept = [&](const at::Tensor& rows) {
    const at::Tensor latest = skipped ? rows.narrow(2, skipped, k_cache.size(2)) : rows;
    return may_overlap(latest, k_cache) || may_overlap(latest, v_cache) ? latest.clone() : latest;
  };
  return {kept(k_new), kept(v_new), k_cache, v_cache, {int(skipped), {}}, wraps};
}

void cache_append(const at::Tensor& k_new, const at::Tensor& v_new, const at::Tensor& k_cache,
                  const at::Tensor& v_cache, int64_t position, const OptionalTensor& position_tensor, bool ring) {
  check_rank({"k_new", k_new}, 4, "[B, Hkv, T, D]");
  check_rank({"v_new", v_new}, 4, "[B, Hkv, T, Dv]");
  check_rank({"k_cache", k_cache}, 4, "[B, Hkv, S, D]");
  check_rank({"v_cache", v_cache}, 4, "[B, Hkv, S, Dv]");
  AppendCall call = checked_append(k_new, v_new, k_cache, v_cache, ring);
  const int64_t slots = k_cache.size(2);
  if (position_tensor) {
    TORCH_CHECK_VALUE(position == 0, "position and position_tensor are both given, but only one may be");
    call.position.per_row =
        checked_lengths({"position", *position_tensor}, {"k_cache", k_cache}, k_cache.size(0), std::nullopt);
  } else {
    check_length("position", position,
                 ring ? LengthRange{} : LengthRange{slots - k_new.size(2), "so that the new tokens fit in k_cache"});
    call.position.offset += int(position % std::max<int64_t>(slots, 1));
  }
  mark_written(k_cache);
  mark_written(v_cache);
  execute(call);
}

}  // namespace fm
