// A KVCache's ops. `cache_step` appends k and v, and attends q causally if it is given. `cache_attend` only attends,
// and is an op of its own since tracing would take the other to write the cache.
//
// The lengths on the device are the truth. `known_length` is the host's bound on the longest row's after the call. It
// is absent in a graph, and sizes the work. `cache_step` takes the longest row's length, and each row's lag behind it.
// `cache_attend` takes one length for all rows, or one for each.
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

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

  // The step writes `length` while its kernels still read their other arguments.
  at::Tensor apart_from_length(const at::Tensor& tensor) const {
    return tensor.defined() && tensor.is_alias_of(length) ? tensor.clone() : tensor;
  }

  StoredArgument stored_k() const { return {{"the cache", keys}, k_exponents}; }
  StoredArgument stored_v() const { return {{"the value cache", values}, v_exponents}; }
};

void check_counter(const Step& step, Argument counter, bool is_per_row) {
  check_same_device(counter, step.stored_k().data);
  check_dtype(counter, at::kInt, "int32");
  check_shape(counter, step.keys.sizes().slice(0, is_per_row));
  check_contiguous(counter);
}

void check_state(const Step& step) {
  check_rank(step.stored_k().data, 4, "[B, Hkv, S, D]");
  check_rank(step.stored_v().data, 4, "[B, Hkv, S, Dv]");
  check_length("known_length", step.known_length.value_or(0), {kMaxRingPosition, "as the length is an int32"});
  check_length("sliding_window", step.sliding_window, {step.keys.size(2), "the ring's capacity"});
}

// Their values are left to the caller where it knows them, and otherwise to the kernels.
at::Tensor checked_counts(const Options& options, Argument rows) {
  if (!options.counts) return {};
  check_shape({"counts", *options.counts}, {rows.tensor.size(0)});
  return checked_lengths({"counts", *options.counts}, rows, rows.tensor.size(0), std::nullopt);
}

Rotary checked_tables(const Step& step, const Options& options, Argument rows) {
  const Rotary rotary = checked_rotary(rows, options.rotary_cos, options.rotary_sin, options.rotary_interleaved, 1);
  TORCH_CHECK_VALUE(options.rotary_cos || !options.rotary_interleaved,
                    "rotary_interleaved is given, but rotary_cos and rotary_sin are not");
  TORCH_CHECK_VALUE(!options.rotary_cos || step.known_length.value_or(0) <= rotary.cosines.size(0), "rotary_cos has ",
                    rotary.cosines.size(0), " positions, but it must cover the ", *step.known_length, " tokens so far");
  return rotary;
}

// A mask need only cover the tokens so far, and the slots past it then count as absent.
void fit_mask(at::Tensor& mask, KVView& kv) {
  if (mask.dim() == 0 || mask.size(-1) == 1) return;
  TORCH_CHECK_VALUE(mask.size(-1) >= kv.expected_len.value_or(0), "mask covers ", mask.size(-1),
                    " keys, but it must cover the ", *kv.expected_len, " tokens so far");
  kv.slots = int(std::min<int64_t>(mask.size(-1), kv.slots));
  if (mask.size(-1) > kv.slots) mask = mask.narrow(-1, 0, kv.slots);
}

// `end` holds the lengths once any new tokens have been appended.
AttentionCall checked_attention(const Step& step, Options options, const at::Tensor& end) {
  const Argument q{"q", step.q.value()}, keys = step.stored_k().data;
  check_rank(q, 4, "[B, H, T, D]");
  KVView kv = checked_kv(q, step.stored_k(), step.stored_v(), step.sliding_window);
  check_same_size(q, keys, 0, "batch size");
  check_same_head_size(q, keys);
  check_attention_inputs(q, keys, step.stored_v().data);
  kv.len.per_row = end;
  kv.expected_len = step.known_length;
  kv.start = checked_kv_start(options, q.tensor);
  kv.start.per_row = step.apart_from_length(kv.start.per_row);

  options.causal = true;
  if (step.sliding_window) {
    TORCH_CHECK_VALUE(!options.mask && options.window_left == -1 && options.window_right == -1,
                      options.mask ? "mask" : "window_size", " is given, but a cache with a sliding_window takes none");
    options.window_left = step.sliding_window - 1;
  }
  if (options.mask) fit_mask(*options.mask, kv);
  return checked_call(q.tensor, std::move(kv), q.tensor.size(0), options);
}

// A dense copy of each row's window in the ring, oldest first, followed by the new tokens.
KVView window_with_new_tokens(const Step& step, const KVView& ring, AppendCall append) {
  const int64_t past = step.sliding_window - 1, slots = past + append.k_new.size(2);
  check_length("the window with the new tokens", slots, {kMaxTokens, "the limit on keys"});
  const at::Tensor lengths = step.length.to(at::kLong).sub(append.lags), first = lengths.sub(past);
  const at::Tensor batch_rows = at::arange(lengths.size(0), first.options()).unsqueeze(1);
  const at::Tensor places = at::arange(slots, first.options()).add(first.unsqueeze(1)).remainder_(ring.slots);
  const auto gather = [&](const at::Tensor& from) {
    return from.defined() ? from.transpose(1, 2).index({batch_rows, places}).contiguous().transpose(1, 2) : from;
  };
  KVView copy{.k = {gather(ring.k.data), gather(ring.k.exponents)},
              .v = {gather(ring.v.data), gather(ring.v.exponents)},
              .slots = int(slots),
              .len = {0, at::empty_like(lengths).fill_(past).masked_fill_(lengths.lt(0), -1)}};
  // The copy's slots are not the positions that RoPE needs.
  const at::Tensor k =
      append.rotary.cosines.defined() ? rotated(append.k_new, append.rotary, {0, lengths}) : append.k_new;
  const at::Tensor end = at::empty_like(append.end);
  execute(AppendCall{.k_new = k, .v_new = append.v_new, .cache = copy, .counts = append.counts, .end = end});

  copy.len = {0, end};
  const at::Tensor start =
      ring.start.per_row.defined() ? ring.start.per_row.to(at::kLong) : at::empty_like(first).fill_(ring.start.offset);
  copy.start = {0, start.clamp_max(kMaxRingPosition).sub(first).clamp_min_(0).where(start.ge(0), start)};
  return copy;
}

Results cache_step(Arguments& arguments) {
  const Step step{arguments};
  const auto k = arguments.take<at::Tensor>(), v = arguments.take<at::Tensor>(), lags = arguments.take<at::Tensor>();
  const auto oldest = arguments.take<at::Tensor>();
  const auto next_length = arguments.take<at::Tensor>();  // takes the new lengths from the append to the attention
  const auto lse = arguments.take<OptionalTensor>();      // to be written, if given
  Options options = read_options(arguments, kCacheStep);
  check_state(step);
  check_counter(step, {"length", step.length}, false);
  check_counter(step, {"lags", lags}, true);
  check_counter(step, {"oldest", oldest}, true);
  check_counter(step, {"next_length", next_length}, true);
  check_writable({"next_length", next_length}, {{"length", step.length}, {"lags", lags}});
  AppendCall append = checked_append({"k", k}, {"v", v}, step.stored_k(), step.stored_v(), step.sliding_window);
  append.cache.len.per_row = append.committed_length = step.length;
  append.rotary = checked_tables(step, options, {"k", k});
  append.counts = step.apart_from_length(checked_counts(options, {"k", k}));
  append.lags = lags;
  append.oldest = oldest;
  append.end = next_length;
  const int64_t tokens = k.size(2), slots = append.cache.slots;
  std::optional<AttentionCall> attend;
  if (step.q) attend = checked_attention(step, std::move(options), next_length);
  const int64_t queries = attend ? step.q->size(2) : 0;
  if (attend && (append.counts.defined() || append.rotary.cosines.defined())) {
    TORCH_CHECK_VALUE(append.counts.defined() ? queries == tokens : queries <= tokens, "q has ", queries,
                      " tokens and k has ", tokens, ", but ",
                      append.counts.defined() ? "with counts they must have the same number"
                                              : "with rotary_cos q must not have more");
    attend->counts = append.counts;
    if (append.rotary.cosines.defined())
      attend->q = rotated(attend->q, append.rotary, {int(tokens - queries), step.length}, lags);
  }
  AttentionResults results{attend ? empty_rows(*step.q, columns_of(step.values))
                                  : at::empty({0}, k.options().dtype(at::kFloat))};
  if (attend && lse) {
    check_float32({"lse", *lse}, {"q", *step.q});
    check_shape({"lse", *lse}, step.q->sizes().slice(0, 3));
    check_contiguous({"lse", *lse});
    results = {results.out, *lse, at::empty_like(*lse)};
  }
  mark_written(append);
  mark_written({&lags, &oldest, &results.row_max});

  // Writing a long chunk into a ring may overwrite keys that its first queries see.
  if (step.sliding_window && queries <= tokens && queries > slots - step.sliding_window + 1) {
    if (attend->kv.expected_len.value_or(INT64_MAX) <= slots) {
      attend->kv.storage = Storage::dense;  // it has not wrapped; if the device knows better, the result is NaN
    } else {
      attend->kv = window_with_new_tokens(step, attend->kv, append);
      execute(*std::exchange(attend, std::nullopt), results);
    }
  }
  execute(StepCall{std::move(append), std::move(attend)}, results);
  if (results.row_max.defined()) results.row_max.add_(results.row_log_sum);
  return {std::move(results.out)};
}

Results cache_attend(Arguments& arguments) {
  const Step step{arguments};
  check_state(step);
  check_counter(step, {"length", step.length}, step.length.dim() > 0);
  const Options options = read_options(arguments, kCacheStep);
  AttentionCall call = checked_attention(step, options, step.length);
  call.counts = checked_counts(options, {"q", call.q});
  if (const Rotary rotary = checked_tables(step, options, {"q", call.q}); rotary.cosines.defined()) {
    call.q = rotated(call.q, rotary,
                     {0, call.counts.defined() ? step.length.sub(call.counts) : step.length.sub(call.q.size(2))});
  }
  return attend_with_statistics(std::move(call));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fm_attn, library) {
  const std::string step =
      "(Tensor? q, Tensor(a!) keys, Tensor(b!) values, Tensor(c!)? k_exponents, Tensor(d!)? v_exponents, "
      "Tensor(e!) length, SymInt? known_length, int sliding_window, Tensor k, Tensor v, Tensor(f!) lags, "
      "Tensor(g!) oldest, Tensor(h!) next_length, Tensor(i!)? lse";
  define_for_inference<cache_step>(library, "cache_step", step + options_schema(kCacheStep) + ") -> Tensor");
  const std::string attend =
      "(Tensor q, Tensor keys, Tensor values, Tensor? k_exponents, Tensor? v_exponents, Tensor length, "
      "SymInt? known_length, int sliding_window";
  define_for_inference<cache_attend>(library, "cache_attend",
                                     attend + options_schema(kCacheStep) + ")" + kAttentionResults);
}

}  // namespace fm
