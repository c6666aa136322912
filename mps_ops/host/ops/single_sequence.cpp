// The single-sequence ops view their tensors as a batch of one and take the batched path.
#include "host/ops/ops.h"

namespace fm {
namespace {

void check_cache_ranks(const at::Tensor& k_cache, const at::Tensor& v_cache) {
  check_rank({"k_cache", k_cache}, 3, "[Hkv, max_seq, D]");
  check_rank({"v_cache", v_cache}, 3, "[Hkv, max_seq, Dv]");
}

// `q` is already batched. The lengths are left for the caller to set.
AttentionCall checked_on_caches(const at::Tensor& q, const at::Tensor& k_cache, const at::Tensor& v_cache, bool causal,
                                std::optional<double> scale) {
  check_cache_ranks(k_cache, v_cache);
  const at::Tensor k = k_cache.unsqueeze(0), v = v_cache.unsqueeze(0);
  KVView kv = checked_kv({"q", q}, {{"k_cache", k}}, {{"v_cache", v}});
  check_attention_inputs({"q", q}, {"k_cache", k}, {"v_cache", v});
  return checked_call(q, std::move(kv), 1, {.causal = causal, .scale = scale, .window_left = -1, .window_right = -1});
}

}  // namespace

void kv_append(const at::Tensor& k_new, const at::Tensor& v_new, const at::Tensor& k_cache, const at::Tensor& v_cache,
               int64_t pos0, const OptionalTensor& pos0_tensor) {
  check_rank({"k_new", k_new}, 3, "[n, Hkv, D]");
  check_rank({"v_new", v_new}, 3, "[n, Hkv, Dv]");
  check_cache_ranks(k_cache, v_cache);
  AppendCall call =
      checked_append({"k_new", batched_tokens(k_new)}, {"v_new", batched_tokens(v_new)},
                     {{"k_cache", k_cache.unsqueeze(0)}}, {{"v_cache", v_cache.unsqueeze(0)}}, /*ring=*/true);
  call.cache.len.per_row = checked_length("pos0", pos0, pos0_tensor, {"k_cache", k_cache}, 1, {}).per_row;
  if (k_new.size(0) == 0) return;

  call.cache.len.offset += int(pos0 % k_cache.size(1));
  mark_written({&k_cache, &v_cache});
  execute(call);
}

void flash_decode(const at::Tensor& q, const at::Tensor& k_cache, const at::Tensor& v_cache, const at::Tensor& m,
                  const at::Tensor& l, const at::Tensor& acc, int64_t n_splits, int64_t split_len, int64_t seq_len,
                  const OptionalTensor& seq_len_tensor, std::optional<double> scale) {
  check_rank({"q", q}, 2, "[H, D]");
  AttentionCall call = checked_on_caches(q.unsqueeze(0).unsqueeze(2), k_cache, v_cache, /*causal=*/false, scale);
  TORCH_CHECK_VALUE(n_splits >= 1 && n_splits <= kMaxTokens, "n_splits is ", n_splits, ", but it must be from 1 to ",
                    kMaxTokens);
  TORCH_CHECK_VALUE(split_len >= 1, "split_len is ", split_len, ", but it must be at least 1");
  call.fixed_splits = {int(n_splits), int(std::min<int64_t>(split_len, kMaxTokens)), l.unsqueeze(0)};

  const int64_t covered = n_splits * call.fixed_splits->length;
  const LengthRange range = covered < call.kv.slots
                                ? LengthRange{covered, "the keys that the plan covers (n_splits x split_len)"}
                                : LengthRange{call.kv.slots, "the cache's max_seq"};
  call.kv.len = checked_length("seq_len", seq_len, seq_len_tensor, {"q", q}, 1, range);
  call.kv.slots = int(range.max);

  check_shape({"m", m}, {q.size(0), n_splits});
  check_shape({"l", l}, {q.size(0), n_splits});
  check_shape({"acc", acc}, {q.size(0), n_splits, v_cache.size(2)});
  for (const Argument& state : {Argument{"m", m}, Argument{"l", l}, Argument{"acc", acc}}) {
    check_float32(state, {"q", q});
    check_contiguous(state);
    check_writable(state, {{"q", q}, {"k_cache", k_cache}, {"v_cache", v_cache}});
  }
  check_writable({"m", m}, {{"l", l}, {"acc", acc}});
  check_writable({"l", l}, {{"acc", acc}});
  mark_written({&m, &l, &acc});
  execute(std::move(call), {acc.unsqueeze(0), m.unsqueeze(0)});
}

void flash_decode_reduce(const at::Tensor& m, const at::Tensor& l, const at::Tensor& acc, const at::Tensor& out) {
  check_rank({"acc", acc}, 3, "[H, n_splits, Dv]");
  check_shape({"m", m}, acc.sizes().slice(0, 2));
  check_shape({"l", l}, acc.sizes().slice(0, 2));
  check_shape({"out", out}, {acc.size(0), acc.size(2)});
  for (const Argument& argument : {Argument{"acc", acc}, Argument{"m", m}, Argument{"l", l}, Argument{"out", out}}) {
    check_float32(argument, {"acc", acc});
  }
  for (const int64_t size : acc.sizes()) {
    TORCH_CHECK_VALUE(size <= kMaxTokens, "acc has shape ", acc.sizes(), ", but the limit on each size is ",
                      kMaxTokens);
  }
  check_writable({"out", out}, {{"m", m}, {"l", l}, {"acc", acc}});
  mark_written({&out});
  if (acc.size(1) == 0) {
    out.zero_();
    return;
  }
  execute(ReduceCall{acc.contiguous(), m.contiguous(), l.contiguous(), out});
}

void flash_prefill(const at::Tensor& q, const at::Tensor& k_cache, const at::Tensor& v_cache, const at::Tensor& out,
                   int64_t pos0, const OptionalTensor& pos0_tensor, std::optional<double> scale) {
  check_rank({"q", q}, 3, "[n, H, D]");
  AttentionCall call = checked_on_caches(batched_tokens(q), k_cache, v_cache, /*causal=*/true, scale);
  const int64_t tokens = q.size(0);
  TORCH_CHECK_VALUE(tokens <= call.kv.slots, "q has ", tokens,
                    " tokens, but pos0 + n must be at most the cache's max_seq, ", call.kv.slots);
  const LengthRange range{call.kv.slots - tokens, "so that pos0 + n fits in the cache's max_seq"};
  call.kv.len = checked_length("pos0", pos0, pos0_tensor, {"q", q}, 1, range);
  call.kv.len.offset += int(tokens);
  call.wanted_splits = 1;  // more would need scratch memory

  check_alike({{"q", q}, {"out", out}});
  check_shape({"out", out}, {tokens, q.size(1), v_cache.size(2)});
  check_writable({"out", out}, {{"q", q}, {"k_cache", k_cache}, {"v_cache", v_cache}});
  mark_written({&out});
  execute(std::move(call), {batched_tokens(out)});
}

TORCH_LIBRARY_FRAGMENT(fm_attn, library) {
  define_for_inference<kv_append>(library, "kv_append",
                                  "(Tensor k_new, Tensor v_new, Tensor(a!) k_cache, Tensor(b!) v_cache, SymInt pos0=0, "
                                  "Tensor? pos0_tensor=None) -> ()");
  define_for_inference<flash_decode>(
      library, "flash_decode",
      "(Tensor q, Tensor k_cache, Tensor v_cache, Tensor(a!) m, Tensor(b!) l, Tensor(c!) acc, SymInt n_splits, "
      "SymInt split_len, SymInt seq_len=0, Tensor? seq_len_tensor=None, float? scale=None) -> ()");
  define_for_inference<flash_decode_reduce>(library, "flash_decode_reduce",
                                            "(Tensor m, Tensor l, Tensor acc, Tensor(a!) out) -> ()");
  define_for_inference<flash_prefill>(
      library, "flash_prefill",
      "(Tensor q, Tensor k_cache, Tensor v_cache, Tensor(a!) out, SymInt pos0=0, Tensor? pos0_tensor=None, "
      "float? scale=None) -> ()");
}

}  // namespace fm
