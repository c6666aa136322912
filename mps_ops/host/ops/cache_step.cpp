// A KVCache's ops. `cache_step` appends k and v, and attends q causally if it is given. `cache_attend` only attends,
// and is an op of its own since tracing would take the other to write the cache.
//
// The length on the device is the truth. `known_length` is the host's copy, absent in a graph, and only sizes the work.
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/where.h>

#include "host/ops/ops.h"

namespace fm {
namespace {

struct Step {
  Arguments& given;
  OptionalTensor q = given.take<OptionalTensor>();
  at::Tensor keys = given.take<at::Tensor>(), values = given.take<at::Tensor>();
  OptionalTensor k_exponents = given.take<OptionalTensor>(), v_exponents = given.take<OptionalTensor>();
  at::Tensor length = given.take<at::Tensor>();
  std::optional<int64_t> known_length = given.take<std::optional<int64_t>>();
  int64_t sliding_window = given.take<int64_t>();  // 0 unless it is a ring

  StoredArgument stored_k() const { return {{"the cache", keys}, k_exponents}; }
  StoredArgument stored_v() const { return {{"the value cache", values}, v_exponents}; }
};

void check_counter(const Step& step, Argument counter) {
  check_same_device(counter, step.stored_k().data);
  check_dtype(counter, at::kInt, "int32");
  check_shape(counter, {});
}

void check_state(const Step& step) {
  check_rank(step.stored_k().data, 4, "[B, Hkv, S, D]");
  check_rank(step.stored_v().data, 4, "[B, Hkv, S, Dv]");
  check_counter(step, {"length", step.length});
  check_length("known_length", step.known_length.value_or(0), {kMaxRingPosition, "as the length is an int32"});
  check_length("sliding_window", step.sliding_window, {step.keys.size(2), "the ring's capacity"});
}

// A mask need only cover the tokens so far, and the slots past it then count as absent.
void fit_mask(at::Tensor& mask, KVView& kv) {
  if (mask.dim() == 0 || mask.size(-1) == 1) return;
  TORCH_CHECK_VALUE(mask.size(-1) >= kv.expected_len.value_or(0), "mask covers ", mask.size(-1),
                    " keys, but it must cover the ", *kv.expected_len, " tokens so far");
  kv.slots = int(std::min<int64_t>(mask.size(-1), kv.slots));
  if (mask.size(-1) > kv.slots) mask = mask.narrow(-1, 0, kv.slots);
}

// `end` holds the length once the `new_tokens` have been appended.
AttentionCall checked_attention(const Step& step, Options options, const at::Tensor& end, int64_t new_tokens) {
  const Argument q{"q", step.q.value()}, keys = step.stored_k().data;
  check_rank(q, 4, "[B, H, T, D]");
  KVView kv = checked_kv(q, step.stored_k(), step.stored_v(), step.sliding_window);
  check_same_size(q, keys, 0, "batch size");
  check_same_head_size(q, keys);
  check_attention_inputs(q, keys, step.stored_v().data);
  kv.len.per_row = end;
  if (step.known_length) kv.expected_len = *step.known_length + new_tokens;
  kv.start = checked_kv_start(options, q.tensor);
  if (kv.start.per_row.defined() && kv.start.per_row.is_alias_of(step.length)) {
    kv.start.per_row = kv.start.per_row.clone();  // the step is about to write it
  }

  options.causal = true;
  if (step.sliding_window) {
    TORCH_CHECK_VALUE(!options.mask && options.window_left == -1 && options.window_right == -1,
                      options.mask ? "mask" : "window_size", " is given, but a cache with a sliding_window takes none");
    options.window_left = step.sliding_window - 1;
  }
  if (options.mask) fit_mask(*options.mask, kv);
  return checked_call(q.tensor, std::move(kv), q.tensor.size(0), options);
}

// A dense copy of the ring's window, oldest first, followed by the new tokens.
KVView window_with_new_tokens(const Step& step, const KVView& ring, const at::Tensor& k, const at::Tensor& v) {
  const int64_t whole = step.sliding_window - 1, past = std::min(whole, step.known_length.value_or(whole));
  const int64_t slots = past + k.size(2);
  check_length("the window with the new tokens", slots, {kMaxTokens, "the limit on keys"});
  const at::Tensor length = step.length.to(at::kLong), first = length.sub(past);
  const at::Tensor places = at::arange(slots, first.options()).add_(first).remainder_(ring.slots);
  const auto gather = [&](const Stored& from) {
    return Stored{from.data.index_select(2, places),
                  from.exponents.defined() ? from.exponents.index_select(2, places) : at::Tensor()};
  };
  KVView copy{.k = gather(ring.k), .v = gather(ring.v), .slots = int(slots), .len = {int(past), {}}};
  execute(AppendCall{k, v, copy});

  // A length above the host's copy would need more of the ring than was gathered. Like a negative one, it gives NaN.
  const at::Tensor is_valid = length.ge(0).logical_and_(length.clamp_max(whole).le(past));
  copy.len = {0, at::where(is_valid, slots, int64_t(-1))};
  const at::Tensor start =
      ring.start.per_row.defined() ? ring.start.per_row.to(at::kLong) : at::empty_like(first).fill_(ring.start.offset);
  copy.start = {0, start.clamp_max(kMaxRingPosition).sub_(first).clamp_min_(0).where(start.ge(0), start)};
  return copy;
}

Results cache_step(Arguments& arguments) {
  const Step step{arguments};
  const auto k = arguments.take<at::Tensor>(), v = arguments.take<at::Tensor>();
  const auto next_length = arguments.take<at::Tensor>();  // takes the new length from the append to the attention
  const auto lse = arguments.take<OptionalTensor>();      // to be written, if given
  Options options = read_options(arguments, kCacheStep);
  check_state(step);
  check_counter(step, {"next_length", next_length});
  check_writable({"length", step.length}, {{"next_length", next_length}});
  AppendCall append = checked_append({"k", k}, {"v", v}, step.stored_k(), step.stored_v(), step.sliding_window);
  append.cache.len.per_row = step.length;
  append.end = next_length;
  const int64_t tokens = k.size(2), slots = append.cache.slots;
  std::optional<AttentionCall> attend;
  if (step.q) attend = checked_attention(step, std::move(options), next_length, tokens);
  AttentionResults results{attend ? empty_rows(*step.q, columns_of(step.values))
                                  : at::empty({0}, k.options().dtype(at::kFloat))};
  if (attend && lse) {
    check_float32({"lse", *lse}, {"q", *step.q});
    check_shape({"lse", *lse}, step.q->sizes().slice(0, 3));
    TORCH_CHECK_VALUE(lse->is_contiguous(), "lse has strides ", lse->strides(), ", but it must be contiguous");
    results = {results.out, *lse, at::empty_like(*lse)};
  }
  mark_written(append);
  mark_written({&step.length, &results.row_max});

  // Writing a long chunk into a ring may overwrite keys that its first queries see.
  const int64_t queries = attend ? step.q->size(2) : 0;
  if (step.sliding_window && queries <= tokens && queries > slots - step.sliding_window + 1) {
    if (attend->kv.expected_len.value_or(INT64_MAX) <= slots) {
      attend->kv.storage = Storage::dense;  // it has not wrapped; if the device knows better, the result is NaN
    } else {
      attend->kv = window_with_new_tokens(step, attend->kv, k, v);
      execute(*std::exchange(attend, std::nullopt), results);
    }
  }
  execute(StepCall{std::move(append), std::move(attend), step.length}, results);
  if (results.row_max.defined()) results.row_max.add_(results.row_log_sum);
  return {std::move(results.out)};
}

Results cache_attend(Arguments& arguments) {
  const Step step{arguments};
  check_state(step);
  return attend_with_statistics(checked_attention(step, read_options(arguments, kCacheStep), step.length, 0));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fm_attn, library) {
  const std::string step =
      "(Tensor? q, Tensor(a!) keys, Tensor(b!) values, Tensor(c!)? k_exponents, Tensor(d!)? v_exponents, "
      "Tensor(e!) length, SymInt? known_length, int sliding_window, Tensor k, Tensor v, Tensor(f!) next_length, "
      "Tensor(g!)? lse";
  define_for_inference<cache_step>(library, "cache_step", step + options_schema(kCacheStep) + ") -> Tensor");
  const std::string attend =
      "(Tensor q, Tensor keys, Tensor values, Tensor? k_exponents, Tensor? v_exponents, Tensor length, "
      "SymInt? known_length, int sliding_window";
  define_for_inference<cache_attend>(library, "cache_attend",
                                     attend + options_schema(kCacheStep) + ")" + kAttentionResults);
}

}  // namespace fm
