// varlen_attention views its packed tensors as one batch row, and leaves it to the back end to find the sequences.
#include <ATen/ops/empty.h>

#include "host/execute.h"
#include "host/ops.h"
#include "host/options.h"
#include "host/storage.h"

namespace fm {
namespace {

// Each threadgroup reads all the starts, so the time for that grows with the square of their number.
constexpr int64_t kMaxSequences = 1 << 16;

// The starts of packed sequences, and the names of what bounds them.
struct Starts {
  Argument starts;
  Argument tokens;
  const char* longest_name;
  int64_t longest;
};

// Values on a GPU are left to the kernels.
at::Tensor checked_starts(const Starts& given, int64_t entries) {
  const char* name = given.starts.name;
  check_shape(given.starts, {entries});
  const at::Tensor starts = checked_lengths(given.starts, given.tokens, entries, std::nullopt);
  if (!starts.is_cpu()) return starts;

  const at::Tensor wide = starts.to(at::kLong).contiguous();
  const int64_t* values = elements_of<int64_t>(wide);
  for (int64_t nth = 0; nth < entries; ++nth) {
    const int64_t previous = nth ? values[nth - 1] : 0;
    TORCH_CHECK_VALUE(previous <= values[nth] && values[nth] <= given.tokens.tensor.size(0), name, "[", nth, "] is ",
                      values[nth], ", but it must be from ", previous, " to ", given.tokens.name, "'s token count, ",
                      given.tokens.tensor.size(0));
    TORCH_CHECK_VALUE(nth == 0 || values[nth] - previous <= given.longest, given.longest_name, " is ", given.longest,
                      ", but sequence ", nth - 1, " of ", name, " has ", values[nth] - previous, " tokens");
  }
  return starts;
}

void check_on_cpu(const AttentionCall& call) {
  const at::Tensor first = call.packed->query_starts.per_row[0];
  TORCH_CHECK_VALUE(first.item().toLong() == 0, "cu_seqlens_q starts at ", first.item().toLong(),
                    ", but it must start at 0");
  check_pages(call.storage, call.k, {}, call.kv_len);
  if (!call.packed->has_kv_len || call.storage.is_paged()) return;
  const at::Tensor room = call.packed->key_starts.per_row.diff();
  const at::Tensor fits = call.kv_len.per_row.defined() ? room.ge(call.kv_len.per_row) : room.ge(call.kv_len.offset);
  TORCH_CHECK_VALUE(fits.all().item().toBool(), "kv_len exceeds a sequence's keys in cu_seqlens_k, but it must not");
}

}  // namespace

AttentionCall checked_varlen(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                             const at::Tensor& cu_seqlens_q, const OptionalTensor& cu_seqlens_k, int64_t max_seqlen_q,
                             int64_t max_seqlen_k, bool causal, std::optional<double> scale,
                             std::optional<int64_t> kv_len, const OptionalTensor& kv_len_tensor, int64_t window_left,
                             int64_t window_right, std::optional<double> softcap, const OptionalTensor& sinks,
                             const OptionalTensor& alibi_slopes, double dropout_p, const OptionalTensor& dropout_seed,
                             const OptionalTensor& block_table) {
  check_rank({"q", q}, 3, "[tokens, H, D]");
  const bool is_paged = block_table.has_value(), has_kv_len = kv_len || kv_len_tensor;
  check_rank({"k", k}, 3 + is_paged, is_paged ? "[pages, Hkv, page size, D]" : "[tokens, Hkv, D]");
  check_rank({"v", v}, 3 + is_paged, is_paged ? "[pages, Hkv, page size, Dv]" : "[tokens, Hkv, Dv]");
  const at::Tensor queries = batched_tokens(q), keys = is_paged ? k : batched_tokens(k),
                   values = is_paged ? v : batched_tokens(v);
  TORCH_CHECK_TYPE(is_paged || cu_seqlens_k, "cu_seqlens_k is None, but without a block_table it must be a tensor");
  TORCH_CHECK_VALUE(!is_paged || (has_kv_len && !cu_seqlens_k),
                    "block_table is given, so kv_len must be too, and cu_seqlens_k must be None");
  TORCH_CHECK_VALUE(!(kv_len && kv_len_tensor), "kv_len and kv_len_tensor are both given, but only one may be");
  const int64_t entries = cu_seqlens_q.numel(), sequences = entries - 1;
  TORCH_CHECK_VALUE(0 <= sequences && sequences <= kMaxSequences, "cu_seqlens_q has ", entries,
                    " entries, but it must have one more than there are sequences, and at most ", kMaxSequences + 1);

  const Storage storage = checked_storage({"q", queries}, {"k", keys}, {"v", values}, sequences, block_table, {}, {});
  check_attention_inputs({"q", queries}, {"k", keys}, {"v", values});
  const int64_t slots = storage.slots_in(keys);

  check_length("max_seqlen_q", max_seqlen_q, {});
  check_length("max_seqlen_k", max_seqlen_k, {});
  const int64_t most_slots = has_kv_len ? slots : max_seqlen_k;  // kv_len may leave some unused
  const PackedSequences packed{
      {0, checked_starts({{"cu_seqlens_q", cu_seqlens_q}, {"q", q}, "max_seqlen_q", max_seqlen_q}, entries)},
      {0, is_paged ? at::Tensor()
                   : checked_starts({{"cu_seqlens_k", *cu_seqlens_k}, {"k", k}, "max_seqlen_k", most_slots}, entries)},
      int(std::min(max_seqlen_q, q.size(0))),
      int(std::min(max_seqlen_k, slots)),
      has_kv_len};
  const LengthRange range{packed.most_keys, "the lesser of max_seqlen_k and the slots that k has for it"};
  const AttentionCall call{.q = queries,
                           .k = keys,
                           .v = values,
                           .kv_len = checked_kv_len(kv_len.value_or(0), kv_len_tensor, q, sequences, range, true),
                           .kv_start = {},
                           .key_limit = int(slots),
                           .reach = checked_reach(causal, window_left, window_right),
                           .scoring = checked_scoring(queries, sequences, scale, softcap, sinks, alibi_slopes),
                           .dropout = checked_dropout(dropout_p, dropout_seed, q),
                           .storage = storage,
                           .packed = packed};
  if (q.is_cpu()) check_on_cpu(call);
  return call;
}

Outputs varlen_attention(AttentionCall call) {
  const int64_t heads = call.q.size(1), tokens = call.q.size(2);
  const at::TensorOptions options = call.q.options();
  const at::Tensor out = at::empty({tokens, heads, call.v.size(3)}, options);
  const at::Tensor row_max = at::empty({heads, tokens}, options.dtype(at::kFloat));
  const at::Tensor row_sum = at::empty({heads, tokens}, options.dtype(at::kFloat));
  execute(std::move(call), {batched_tokens(out), row_max.unsqueeze(0), row_sum.unsqueeze(0)});
  return {out, row_max, row_sum};
}

}  // namespace fm
