// Batched attention.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "host/ops/ops.h"

namespace fm {

// With check_kv_len off, a kv_len_tensor out of range gives NaN on the CPU too, as it always does on a GPU.
AttentionCall checked_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const Options& options) {
  check_rank({"q", q}, 4, "[B, H, T, D]");
  check_rank({"k", k}, 4, "[B, Hkv, S, D]");
  check_rank({"v", v}, 4, "[B, Hkv, S, Dv]");
  const int64_t batch = q.size(0);
  KVView kv = checked_kv({"q", q}, {{"k", k}, options.k_exponents}, {{"v", v}, options.v_exponents}, options.ring,
                         options.block_table, batch);
  if (!options.block_table) check_same_size({"k", k}, {"q", q}, 0, "batch size");
  check_attention_inputs({"q", q}, {"k", k}, {"v", v});
  TORCH_CHECK_VALUE(!options.block_table || options.kv_len || options.kv_len_tensor,
                    "block_table is given, so kv_len must be too");
  TORCH_CHECK_VALUE(!(options.ring && (options.mask || options.dropout_p > 0 || kv.slots == 0)),
                    "ring is set, so k must have a slot and there can be no mask or dropout");

  const LengthRange range = options.ring ? LengthRange{kMaxRingPosition, "the last position that a ring can count"}
                                         : LengthRange{kv.slots, "the number of keys in k"};
  kv.len = checked_kv_len(options, kv.slots, q, batch, range, options.check_kv_len);
  kv.start = checked_kv_start(options, q);
  check_pages(kv, kv.start, kv.len);
  return checked_call(q, std::move(kv), batch, options);
}

AttentionCall read_attention(Arguments& arguments) {
  const auto q = arguments.take<at::Tensor>(), k = arguments.take<at::Tensor>(), v = arguments.take<at::Tensor>();
  return checked_attention(q, k, v, read_options(arguments, kAttention));
}

at::Tensor empty_rows(const at::Tensor& like, c10::SymInt columns) {
  const c10::SymIntArrayRef sizes = like.sym_sizes(), strides = like.sym_strides();
  const c10::SymInt &batch = sizes[0], &heads = sizes[1], &tokens = sizes[2];
  if (!(strides[1] > 0 && strides[1] < strides[2])) {
    return at::empty_symint({batch, heads, tokens, columns}, like.options());
  }
  return at::empty_strided_symint({batch, heads, tokens, columns},
                                  {tokens * heads * columns, columns, heads * columns, 1}, like.options());
}

Results attend_without_statistics(AttentionCall call) {
  const at::Tensor out = empty_rows(call.q, call.kv.v.columns());
  execute(std::move(call), {out});
  return {out};
}

Results attend_with_statistics(AttentionCall call) {
  const auto per_row = [&] { return at::empty(call.q.sizes().slice(0, 3), call.q.options().dtype(at::kFloat)); };
  const AttentionResults results{empty_rows(call.q, call.kv.v.columns()), per_row(), per_row()};
  execute(std::move(call), results);
  return {results.out, results.row_max, results.row_log_sum};
}

Results attention_output(Arguments& arguments) { return attend_without_statistics(read_attention(arguments)); }

Results attention(Arguments& arguments) { return attend_with_statistics(read_attention(arguments)); }

TORCH_LIBRARY_FRAGMENT(fm_attn, library) {
  define<attention>(library, "attention", "(" + attention_schema() + ")" + kAttentionResults);
}

// For eager calls that need neither a gradient nor the lse. The statistics and autograd are a third of their time.
TORCH_LIBRARY_FRAGMENT(fm_attn_internal, library) {
  define<attention_output>(library, "attention", "(" + attention_schema() + ") -> Tensor");
  library.impl("attention", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

}  // namespace fm
