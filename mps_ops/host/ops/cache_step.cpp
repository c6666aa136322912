// A KVCache's step: it appends k and v, and attends q causally. Either half may be left out.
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
  OptionalTensor q = given.take<OptionalTensor>(), k = given.take<OptionalTensor>(), v = given.take<OptionalTensor>();
  at::Tensor keys = given.take<at::Tensor>(), values = given.take<at::Tensor>();
  OptionalTensor k_exponents = given.take<OptionalTensor>(), v_exponents = given.take<OptionalTensor>();
  at::Tensor length = given.take<at::Tensor>();
  at::Tensor next_length = given.take<at::Tensor>();  // takes the new length from the append to the attention
  std::optional<int64_t> known_length = given.take<std::optional<int64_t>>();
  int64_t sliding_window = given.take<int64_t>();     // 0 unless it is a ring
  OptionalTensor lse = given.take<OptionalTensor>();  // to be written, if given
  Options options = read_options(given, kCacheStep);

  StoredArgument stored_k() const { return {{"the cache", keys}, k_exponents}; }
  StoredArgument stored_v() const { return {{"the value cache", values}, v_exponents}; }
  int64_t new_tokens() const { return k ? k->size(2) : 0; }
};

void check_state(const Step& step) {
  check_rank(step.stored_k().data, 4, "[B, Hkv, S, D]");
  check_rank(step.stored_v().data, 4, "[B, Hkv, S, Dv]");
  for (const Argument& counter : {Argument{"length", step.length}, Argument{"next_length", step.next_length}}) {
    check_same_device(counter, step.stored_k().data);
    check_dtype(counter, at::kInt, "int32");
    check_shape(counter, {});
  }
  check_writable({"length", step.length}, {{"next_length", step.next_length}});
  check_length("known_length", step.known_length.value_or(0), {kMaxRingPosition, "as the length is an int32"});
  check_length("sliding_window", step.sliding_window, {step.keys.size(2), "the ring's capacity"});
  TORCH_CHECK_VALUE(step.k.has_value() == step.v.has_value() && (step.q || step.k),
                    "k and v go together, and without them q must be given");
}

AppendCall checked_step_append(const Step& step) {
  AppendCall call =
      checked_append({"k", *step.k}, {"v", *step.v}, step.stored_k(), step.stored_v(), step.sliding_window);
  call.cache.len.per_row = step.length;
  call.end = step.next_length;
  return call;
}

// A mask need only cover the tokens so far, and the slots past it then count as absent.
void fit_mask(at::Tensor& mask, KVView& kv) {
  if (mask.dim() == 0 || mask.size(-1) == 1) return;
  TORCH_CHECK_VALUE(mask.size(-1) >= kv.expected_len.value_or(0), "mask covers ", mask.size(-1),
                    " keys, but it must cover the ", *kv.expected_len, " tokens so far");
  kv.slots = int(std::min<int64_t>(mask.size(-1), kv.slots));
  if (mask.size(-1) > kv.slots) mask = mask.narrow(-1, 0, kv.slots);
}

AttentionCall checked_step_attention(Step& step) {
  const Argument q{"q", *step.q}, keys = step.stored_k().data;
  Options& options = step.options;
  check_rank(q, 4, "[B, H, T, D]");
  KVView kv = checked_kv(q, step.stored_k(), step.stored_v(), step.sliding_window);
  check_same_size(q, keys, 0, "batch size");
  check_same_size(q, keys, 3, "head size");
  check_attention_inputs(q, keys, step.stored_v().data);
  kv.len.per_row = step.k ? step.next_length : step.length;
  if (step.known_length) kv.expected_len = *step.known_length + step.new_tokens();
  kv.start = checked_kv_start(options, q.tensor);
  if (kv.start.per_row.defined() && kv.start.per_row.is_alias_of(step.length)) {
    kv.start.per_row = kv.start.per_row.clone();  // the step is about to write it
  }
  if (step.lse) {
    check_float32({"lse", *step.lse}, q);
    check_shape({"lse", *step.lse}, q.tensor.sizes().slice(0, 3));
    TORCH_CHECK_VALUE(step.lse->is_contiguous(), "lse has strides ", step.lse->strides(),
                      ", but it must be contiguous");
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

// Whether writing the new tokens into the ring may overwrite keys that the first queries see.
bool may_overwrite_own_window(const Step& step) {
  const int64_t queries = step.q->size(2);
  return step.sliding_window && queries <= step.new_tokens() && queries > step.keys.size(2) - step.sliding_window + 1;
}

// A dense copy of the ring's window, oldest first, followed by the new tokens.
KVView window_with_new_tokens(const Step& step, const KVView& ring) {
  const int64_t whole = step.sliding_window - 1, past = std::min(whole, step.known_length.value_or(whole));
  const int64_t slots = past + step.new_tokens();
  check_length("the window with the new tokens", slots, {kMaxTokens, "the limit on keys"});
  const at::Tensor length = step.length.to(at::kLong), first = length.sub(past);
  const at::Tensor places = at::arange(slots, first.options()).add_(first).remainder_(ring.slots);
  const auto gather = [&](const Stored& from) {
    return Stored{from.data.index_select(2, places),
                  from.exponents.defined() ? from.exponents.index_select(2, places) : at::Tensor()};
  };
  KVView copy{.k = gather(ring.k), .v = gather(ring.v), .slots = int(slots), .len = {int(past), {}}};
  execute(AppendCall{*step.k, *step.v, copy});

  // A length above the host's copy would need more of the ring than was gathered, so it gives NaN as a negative one
  // does.
  const at::Tensor is_valid = length.ge(0).logical_and_(length.clamp_max(whole).le(past));
  copy.len = {0, at::where(is_valid, slots, int64_t(-1))};
  const at::Tensor start =
      ring.start.per_row.defined() ? ring.start.per_row.to(at::kLong) : at::empty_like(first).fill_(ring.start.offset);
  copy.start = {0, start.clamp_max(kMaxRingPosition).sub_(first).clamp_min_(0).where(start.ge(0), start)};
  return copy;
}

}  // namespace

Results cache_step(Arguments& arguments) {
  arguments.refuse_derivatives("cache_step");
  Step step{arguments};
  check_state(step);
  const std::optional<AppendCall> append = step.k ? std::optional(checked_step_append(step)) : std::nullopt;
  std::optional<AttentionCall> attend = step.q ? std::optional(checked_step_attention(step)) : std::nullopt;
  AttentionResults results{attend ? empty_rows(*step.q, step.values.size(3)) : at::empty({0}, step.k->options())};
  if (attend && step.lse) results = {results.out, *step.lse, at::empty_like(*step.lse)};
  if (append) mark_written(*append), mark_written({&step.length});
  mark_written({&results.row_max});

  if (attend && may_overwrite_own_window(step)) {
    attend->kv = window_with_new_tokens(step, attend->kv);
    execute(*std::exchange(attend, std::nullopt), results);
  }
  if (append) {
    execute(StepCall{*append, std::move(attend), step.length}, results);
  } else {
    execute(std::move(*attend), results);
  }
  if (results.row_max.defined()) results.row_max.add_(results.row_log_sum);
  return {std::move(results.out)};
}

TORCH_LIBRARY_FRAGMENT(fm_attn, library) {
  const std::string step =
      "(Tensor? q, Tensor? k, Tensor? v, Tensor(a!) keys, Tensor(b!) values, Tensor(c!)? k_exponents, "
      "Tensor(d!)? v_exponents, Tensor(e!) length, Tensor(f!) next_length, SymInt? known_length, int sliding_window, "
      "Tensor(g!)? lse";
  define<cache_step>(library, "cache_step", step + options_schema(kCacheStep) + ") -> Tensor");
  library.impl("cache_step", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

}  // namespace fm
