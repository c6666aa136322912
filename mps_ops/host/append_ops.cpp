// The ops that kv_append carries out for batches.
#include "host/execute.h"
#include "host/ops.h"
#include "host/storage.h"

namespace fm {
namespace {

// A tensor is read only on the CPU, and only if `reads_tensor`.
Length checked_start(int64_t position, const OptionalTensor& tensor, Argument rows, LengthRange range,
                     bool reads_tensor) {
  if (!tensor) {
    check_length("position", position, range);
    return {int(position), {}};
  }
  TORCH_CHECK_VALUE(position == 0, "position and position_tensor are both given, but only one may be");
  return {0, checked_lengths({"position", *tensor}, rows, rows.tensor.size(0),
                             reads_tensor ? std::optional(range) : std::nullopt)};
}

Rotary checked_rotary(Argument rows, const at::Tensor& cosines, const at::Tensor& sines, bool is_interleaved,
                      int step) {
  check_rank({"rotary_cos", cosines}, 2, "[positions, pairs]");
  check_shape({"rotary_sin", sines}, cosines.sizes());
  check_alike({{"rotary_cos", cosines}, {"rotary_sin", sines}});
  check_same_device({"rotary_cos", cosines}, rows);
  TORCH_CHECK_TYPE(cosines.scalar_type() == at::kFloat || cosines.scalar_type() == rows.tensor.scalar_type(),
                   "rotary_cos has dtype ", dtype_of(cosines), ", but it must be float32 or ", rows.name, "'s, ",
                   dtype_of(rows.tensor));
  TORCH_CHECK_VALUE(
      cosines.numel() > 0 && 2 * cosines.size(1) <= rows.tensor.size(3) && cosines.size(0) <= kMaxRingPosition,
      "rotary_cos has shape ", cosines.sizes(), ", but it must have a position, and from 1 to ",
      rows.tensor.size(3) / 2, " pairs for ", rows.name, "'s head size");
  return {cosines.contiguous(), sines.contiguous(), is_interleaved, step};
}

LengthRange range_of(const Rotary& rotary, int64_t tokens) {
  return {rotary.cosines.size(0) - 1 - (tokens - 1) * rotary.step, "so that rotary_cos has every token's position"};
}

}  // namespace

AppendCall checked_append(const at::Tensor& k_new, const at::Tensor& v_new, const at::Tensor& k_cache,
                          const at::Tensor& v_cache, bool ring, const OptionalTensor& block_table,
                          const OptionalTensor& k_exponents, const OptionalTensor& v_exponents) {
  if (!block_table) check_same_size({"k_new", k_new}, {"k_cache", k_cache}, 0, "batch size");
  const Storage storage = checked_storage({"k_new", k_new}, {"k_cache", k_cache}, {"v_cache", v_cache}, k_new.size(0),
                                          block_table, k_exponents, v_exponents);
  check_alike({{"k_new", k_new}, {"v_new", v_new}});
  check_key_value_pair({"k_new", k_new}, {"v_new", v_new});
  check_same_size({"k_new", k_new}, {"k_cache", k_cache}, 1, "head count");
  check_same_size({"k_new", k_new}, {"k_cache", k_cache}, 3, "head size");
  check_same_size({"v_new", v_new}, {"v_cache", v_cache}, 3, "head size");
  TORCH_CHECK_VALUE(k_cache.size(3) > 0 && v_cache.size(3) > 0, "k_cache and v_cache have head sizes ", k_cache.size(3),
                    " and ", v_cache.size(3), ", but both must be at least 1");
  TORCH_CHECK_VALUE((storage.slots_in(k_cache) > 0 && k_cache.size(0) > 0) || k_new.numel() == 0,
                    "k_cache has no slots, so there is no room for ", k_new.size(2), " new tokens");
  TORCH_CHECK_VALUE(!(ring && block_table), "ring and block_table are both given, but only one may be");
  check_writable({"k_cache", k_cache}, {{"v_cache", v_cache}});
  check_writable({"v_cache", v_cache}, {});
  if (k_exponents) {
    check_writable({"k_exponents", *k_exponents},
                   {{"v_exponents", *v_exponents}, {"k_cache", k_cache}, {"v_cache", v_cache}});
    check_writable({"v_exponents", *v_exponents}, {{"k_cache", k_cache}, {"v_cache", v_cache}});
  }

  // Rows that the same call would overwrite are skipped, so that no two threads write one slot.
  const int64_t skipped = ring ? std::max<int64_t>(k_new.size(2) - k_cache.size(2), 0) : 0;
  const auto kept = [&](const at::Tensor& rows) {
    const at::Tensor latest = skipped ? rows.narrow(2, skipped, k_cache.size(2)) : rows;
    return may_overlap(latest, k_cache) || may_overlap(latest, v_cache) ? latest.clone() : latest;
  };
  return {kept(k_new), kept(v_new), k_cache, v_cache, {int(skipped), {}}, ring ? kSlotInRing : kSlotOfPosition,
          storage};
}

void cache_append(const at::Tensor& k_new, const at::Tensor& v_new, const at::Tensor& k_cache,
                  const at::Tensor& v_cache, int64_t position, const OptionalTensor& position_tensor, bool ring,
                  const OptionalTensor& length, const OptionalTensor& k_exponents, const OptionalTensor& v_exponents,
                  const OptionalTensor& block_table, const OptionalTensor& rotary_cos, const OptionalTensor& rotary_sin,
                  bool rotary_interleaved) {
  check_rank({"k_new", k_new}, 4, "[B, Hkv, T, D]");
  check_rank({"v_new", v_new}, 4, "[B, Hkv, T, Dv]");
  check_rank({"k_cache", k_cache}, 4, "[B, Hkv, S, D]");
  check_rank({"v_cache", v_cache}, 4, "[B, Hkv, S, Dv]");
  AppendCall call = checked_append(k_new, v_new, k_cache, v_cache, ring, block_table, k_exponents, v_exponents);
  const int64_t tokens = k_new.size(2);
  LengthRange range =
      ring ? LengthRange{kMaxRingPosition - tokens, "so that a ring can count the new tokens"}
           : LengthRange{call.storage.slots_in(k_cache) - tokens, "so that the new tokens fit in k_cache"};
  TORCH_CHECK_VALUE(rotary_cos.has_value() == rotary_sin.has_value(),
                    "only one of rotary_cos and rotary_sin is given, but they go together");
  if (rotary_cos) {
    call.rotary = checked_rotary({"k_new", k_new}, *rotary_cos, *rotary_sin, rotary_interleaved, 1);
    if (range_of(call.rotary, tokens).most < range.most) range = range_of(call.rotary, tokens);
  }
  // A compiled cache counts on its excess tokens being dropped, so only pages and angles make a tensor's value an
  // error.
  const Length start = checked_start(position, position_tensor, {"k_new", k_new}, range, block_table || rotary_cos);
  call.position = {call.position.offset + start.offset, start.per_row};
  check_pages(call.storage, k_cache, start, {start.offset + int(tokens), start.per_row});
  if (length) {
    check_same_device({"length", *length}, {"k_new", k_new});
    TORCH_CHECK_VALUE(!position_tensor && length->dim() == 0 && length->scalar_type() == at::kInt,
                      "length is given, so it must be an int32 scalar, and position an int");
    call.length = *length;
    call.new_length = int(position + tokens);
  }
  for (const at::Tensor* written :
       {&call.k_cache, &call.v_cache, &call.storage.k_exponents, &call.storage.v_exponents, &call.length}) {
    if (written->defined()) mark_written(*written);
  }
  execute(call);
}

at::Tensor rotate(const at::Tensor& rows, const at::Tensor& rotary_cos, const at::Tensor& rotary_sin, int64_t position,
                  const OptionalTensor& position_tensor, bool rotary_interleaved, bool advances) {
  check_rank({"q", rows}, 4, "[B, H, T, D]");
  check_alike({{"q", rows}});
  check_key_value_pair({"q", rows}, {"q", rows});
  const Rotary rotary = checked_rotary({"q", rows}, rotary_cos, rotary_sin, rotary_interleaved, advances);
  const Length start = checked_start(position, position_tensor, {"q", rows}, range_of(rotary, rows.size(2)), true);
  const at::Tensor rotated = empty_rows(rows, rows.size(3), rows.device());
  execute(AppendCall{rows, {}, rotated, {}, start, kSlotOfToken, {}, rotary});
  return rotated;
}

}  // namespace fm
