// varlen_attention views its packed tensors as one batch row, and leaves it to the back end to find the sequences.
#include <ATen/ops/empty.h>

#include "host/ops/ops.h"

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
  check_pages(call.kv, {}, call.kv.len);
  if (!call.packed->has_kv_len || call.kv.is_paged()) return;
  const at::Tensor room = call.packed->key_starts.per_row.diff();
  const at::Tensor fits = call.kv.len.per_row.defined() ? room.ge(call.kv.len.per_row) : room.ge(call.kv.len.offset);
  TORCH_CHECK_VALUE(fits.all().item().toBool(), "kv_len exceeds a sequence's keys in cu_seqlens_k, but it must not");
}

}  // namespace

std::string varlen_schema() {
  return "Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor? cu_seqlens_k, SymInt max_seqlen_q, "
         "SymInt max_seqlen_k" +
         options_schema(kVarlen);
}

AttentionCall read_varlen(Arguments& arguments) {
  const auto q = arguments.take<at::Tensor>(), k = arguments.take<at::Tensor>(), v = arguments.take<at::Tensor>();
  const auto cu_seqlens_q = arguments.take<at::Tensor>();
  const auto cu_seqlens_k = arguments.take<OptionalTensor>();
  const auto max_seqlen_q = arguments.take<int64_t>(), max_seqlen_k = arguments.take<int64_t>();
  const Options options = read_options(arguments, kVarlen);
  check_rank({"q", q}, 3, "[tokens, H, D]");
  const bool is_paged = options.block_table.has_value(), has_kv_len = options.kv_len || options.kv_len_tensor;
  check_rank({"k", k}, 3 + is_paged, is_paged ? "[pages, Hkv, page size, D]" : "[tokens, Hkv, D]");
  check_rank({"v", v}, 3 + is_paged, is_paged ? "[pages, Hkv, page size, Dv]" : "[tokens, Hkv, Dv]");
  const at::Tensor queries = batched_tokens(q), keys = is_paged ? k : batched_tokens(k),
                   values = is_paged ? v : batched_tokens(v);
  TORCH_CHECK_TYPE(is_paged || cu_seqlens_k, "cu_seqlens_k is None, but without a block_table it must be a tensor");
  TORCH_CHECK_VALUE(!is_paged || (has_kv_len && !cu_seqlens_k),
                    "block_table is given, so kv_len must be too, and cu_seqlens_k must be None");
  const int64_t entries = cu_seqlens_q.numel(), sequences = entries - 1;
  TORCH_CHECK_VALUE(0 <= sequences && sequences <= kMaxSequences, "cu_seqlens_q has ", entries,
                    " entries, but it must have one more than there are sequences, and at most ", kMaxSequences + 1);

  KVView kv =
      checked_kv({"q", queries}, {{"k", keys}}, {{"v", values}}, /*ring=*/false, options.block_table, sequences);
  check_attention_inputs({"q", queries}, {"k", keys}, {"v", values});
  const int64_t slots = kv.slots;

  check_length("max_seqlen_q", max_seqlen_q, {});
  check_length("max_seqlen_k", max_seqlen_k, {});
  const int64_t max_slots = has_kv_len ? slots : max_seqlen_k;  // kv_len may leave some unused
  const PackedSequences packed{
      {0, checked_starts({{"cu_seqlens_q", cu_seqlens_q}, {"q", q}, "max_seqlen_q", max_seqlen_q}, entries)},
      {0, is_paged ? at::Tensor()
                   : checked_starts({{"cu_seqlens_k", *cu_seqlens_k}, {"k", k}, "max_seqlen_k", max_slots}, entries)},
      int(std::min(max_seqlen_q, q.size(0))),
      int(std::min(max_seqlen_k, slots)),
      has_kv_len};
  const LengthRange range{packed.max_keys, "the lesser of max_seqlen_k and the slots that k has for it"};
  kv.len = checked_kv_len(options, 0, q, sequences, range, /*reads_tensor=*/true);
  AttentionCall call = checked_call(queries, std::move(kv), sequences, options);
  call.packed = packed;
  if (q.is_cpu()) check_on_cpu(call);
  return call;
}

Results varlen_attention(Arguments& arguments) {
  AttentionCall call = read_varlen(arguments);
  const int64_t heads = call.q.size(1), tokens = call.q.size(2);
  const at::TensorOptions options = call.q.options();
  const at::Tensor out = at::empty({tokens, heads, call.kv.v.data.size(3)}, options);
  const at::Tensor row_max = at::empty({heads, tokens}, options.dtype(at::kFloat));
  const at::Tensor row_log_sum = at::empty({heads, tokens}, options.dtype(at::kFloat));
  execute(std::move(call), {batched_tokens(out), row_max.unsqueeze(0), row_log_sum.unsqueeze(0)});
  return {out, row_max, row_log_sum};
}

TORCH_LIBRARY_FRAGMENT(fm_attn, library) {
  define<varlen_attention>(library, "varlen_attention", "(" + varlen_schema() + ")" + kAttentionResults);
}

}  // namespace fm
