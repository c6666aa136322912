// Appending to a batch of caches, and RoPE. The kv_append kernel does both.
#include "host/ops/ops.h"

namespace fm {
namespace {

LengthRange range_of(const Rotary& rotary, int64_t tokens) {
  return {rotary.cosines.size(0) - 1 - (tokens - 1) * rotary.step, "so that rotary_cos has every token's position"};
}

}  // namespace

Rotary checked_rotary(Argument rows, const OptionalTensor& rotary_cos, const OptionalTensor& rotary_sin,
                      bool is_interleaved, int step) {
  TORCH_CHECK_VALUE(rotary_cos.has_value() == rotary_sin.has_value(),
                    "only one of rotary_cos and rotary_sin is given, but they go together");
  if (!rotary_cos) return {};
  const at::Tensor &cosines = *rotary_cos, &sines = *rotary_sin;
  check_rank({"rotary_cos", cosines}, 2, "[positions, pairs]");
  check_shape({"rotary_sin", sines}, cosines.sizes());
  check_alike({{"rotary_cos", cosines}, {"rotary_sin", sines}});
  check_same_device({"rotary_cos", cosines}, rows);
  TORCH_CHECK_TYPE(cosines.scalar_type() == at::kFloat || cosines.scalar_type() == rows.tensor.scalar_type(),
                   "rotary_cos has dtype ", dtype_of(cosines), ", but it must be float32 or ", rows.name, "'s, ",
                   dtype_of(rows.tensor));
  TORCH_CHECK_VALUE(
      cosines.numel() > 0 && 2 * cosines.size(1) <= rows.tensor.size(3) && cosines.size(0) <= kMaxRingPosition,
      "rotary_cos has shape ", cosines.sizes(), ", but it must be [positions, pairs], with a position and from 1 to ",
      rows.tensor.size(3) / 2, " pairs for ", rows.name,
      "'s head size. Of a table that holds each angle twice, pass half");
  return {cosines, sines, is_interleaved, step};
}

AppendCall checked_append(Argument k_new, Argument v_new, StoredArgument k_cache, StoredArgument v_cache, bool ring,
                          const OptionalTensor& block_table) {
  const Argument keys = k_cache.data, values = v_cache.data;
  check_rank(k_new, 4, "[B, Hkv, T, D]");
  check_rank(v_new, 4, "[B, Hkv, T, Dv]");
  check_rank(keys, 4, "[B, Hkv, S, D]");
  check_rank(values, 4, "[B, Hkv, S, Dv]");
  if (!block_table) check_same_size(k_new, keys, 0, "batch size");
  KVView cache = checked_kv(k_new, k_cache, v_cache, ring, block_table, k_new.tensor.size(0));
  check_alike({k_new, v_new});
  check_key_value_pair(k_new, v_new);
  check_same_size(k_new, keys, 1, "head count");
  check_same_head_size(k_new, keys);
  check_same_head_size(v_new, values);
  TORCH_CHECK_VALUE(keys.tensor.size(3) > 0 && values.tensor.size(3) > 0, keys.name, " and ", values.name,
                    " have head sizes ", keys.tensor.size(3), " and ", values.tensor.size(3),
                    ", but both must be at least 1");
  const int64_t tokens = k_new.tensor.size(2);
  TORCH_CHECK_VALUE((cache.slots > 0 && keys.tensor.size(0) > 0) || k_new.tensor.numel() == 0, keys.name,
                    " has no slots, so there is no room for ", tokens, " new tokens");
  check_writable(keys, {values});
  check_writable(values, {});
  const Argument k_exponents{"k_exponents", cache.k.exponents}, v_exponents{"v_exponents", cache.v.exponents};
  if (k_cache.exponents) check_writable(k_exponents, {keys, values});
  if (v_cache.exponents) check_writable(v_exponents, {keys, values});
  if (k_cache.exponents && v_cache.exponents) check_writable(k_exponents, {v_exponents});

  const auto apart = [&](const at::Tensor& rows) {
    return share_memory(rows, keys.tensor) || share_memory(rows, values.tensor) ? rows.clone() : rows;
  };
  return {apart(k_new.tensor), apart(v_new.tensor), std::move(cache)};
}

at::Tensor rotated(const at::Tensor& rows, const Rotary& rotary, const Length& position, const at::Tensor& lags) {
  const at::Tensor result = empty_rows(rows, rows.size(3));
  execute(AppendCall{.k_new = rows,
                     .cache = {.k = {result}, .slots = int(rows.size(2)), .len = position},
                     .rotary = rotary,
                     .lags = lags});
  return result;
}

void cache_append(const at::Tensor& k_new, const at::Tensor& v_new, const at::Tensor& k_cache,
                  const at::Tensor& v_cache, int64_t position, const OptionalTensor& position_tensor, bool ring,
                  const OptionalTensor& length, const OptionalTensor& k_exponents, const OptionalTensor& v_exponents,
                  const OptionalTensor& block_table, const OptionalTensor& rotary_cos, const OptionalTensor& rotary_sin,
                  bool rotary_interleaved, bool check_position) {
  AppendCall call = checked_append({"k", k_new}, {"v", v_new}, {{"k_cache", k_cache}, k_exponents},
                                   {{"v_cache", v_cache}, v_exponents}, ring, block_table);
  const int64_t tokens = k_new.size(2);
  LengthRange range = ring ? LengthRange{kMaxRingPosition - tokens, "so that a ring can count the new tokens"}
                           : LengthRange{call.cache.slots - tokens, "so that the new tokens fit in k_cache"};
  call.rotary = checked_rotary({"k", k_new}, rotary_cos, rotary_sin, rotary_interleaved, 1);
  if (rotary_cos) {
    for (const Argument& cache : {Argument{"k_cache", k_cache}, Argument{"v_cache", v_cache}}) {
      check_writable(cache, {{"rotary_cos", *rotary_cos}, {"rotary_sin", *rotary_sin}});
    }
    if (range_of(call.rotary, tokens).max < range.max) range = range_of(call.rotary, tokens);
  }
  const Length start = checked_length("position", position, position_tensor, {"k", k_new}, k_new.size(0), range,
                                      check_position || block_table || rotary_cos);
  call.cache.len = start;
  check_pages(call.cache, start, {start.offset + int(tokens), start.per_row});
  if (length) {
    check_same_device({"length", *length}, {"k", k_new});
    TORCH_CHECK_VALUE(!position_tensor && length->dim() == 0 && length->scalar_type() == at::kInt,
                      "length is given, so it must be an int32 scalar, and position an int");
    call.end = *length;
  }
  mark_written(call);
  execute(call);
}

// Rotates queries as cache_append does keys. Without `advances`, all tokens have the first one's position.
at::Tensor rotate(const at::Tensor& rows, const at::Tensor& rotary_cos, const at::Tensor& rotary_sin, int64_t position,
                  const OptionalTensor& position_tensor, bool rotary_interleaved, bool advances) {
  check_rank({"q", rows}, 4, "[B, H, T, D]");
  check_alike({{"q", rows}});
  check_key_value_pair({"q", rows}, {"q", rows});
  const Rotary rotary = checked_rotary({"q", rows}, rotary_cos, rotary_sin, rotary_interleaved, advances);
  const Length start =
      checked_length("position", position, position_tensor, {"q", rows}, rows.size(0), range_of(rotary, rows.size(2)));
  return rotated(rows, rotary, start);
}

TORCH_LIBRARY_FRAGMENT(fm_attn, library) {
  // With an int position, `length` gets position + T. `check_position` has the CPU check a position_tensor too.
  define_for_inference<cache_append>(
      library, "cache_append",
      "(Tensor k_new, Tensor v_new, Tensor(a!) k_cache, Tensor(b!) v_cache, SymInt position=0, "
      "Tensor? position_tensor=None, bool ring=False, Tensor(c!)? length=None, Tensor(d!)? k_exponents=None, "
      "Tensor(e!)? v_exponents=None, Tensor? block_table=None, Tensor? rotary_cos=None, Tensor? rotary_sin=None, "
      "bool rotary_interleaved=False, bool check_position=False) -> ()");
  define_for_inference<rotate>(
      library, "rotate",
      "(Tensor q, Tensor rotary_cos, Tensor rotary_sin, SymInt position=0, Tensor? position_tensor=None, "
      "bool rotary_interleaved=False, bool advances=True) -> Tensor");
}

}  // namespace fm
