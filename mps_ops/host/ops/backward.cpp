// The gradients of attention, flex_attention and varlen_attention.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "host/ops/ops.h"

namespace fm {
namespace {

// What a backward op takes before its forward op's arguments.
struct Saved {
  Arguments& given;
  at::Tensor grad_out = given.take<at::Tensor>();
  OptionalTensor grad_lse = given.take<OptionalTensor>();
  at::Tensor out = given.take<at::Tensor>(), row_max = given.take<at::Tensor>(), row_log_sum = given.take<at::Tensor>();
  std::optional<std::vector<int64_t>> mask_shape = given.take<std::optional<std::vector<int64_t>>>();
};

// The scores' gradients reach a mask through a float32 temporary of this many, or of one token's if that is more.
constexpr int64_t kMaxScoreGradients = 1 << 24;

// Tokens in a part, under a window. Their band of keys is this much wider than the window, so more would waste work.
constexpr int kBandTokens = 512;

// `rows` is the shape of the output.
void check_saved(const Saved& saved, const AttentionCall& call, at::IntArrayRef rows, at::IntArrayRef statistics) {
  const int64_t dim = std::max(call.q.size(3), call.kv.v.data.size(3));
  TORCH_CHECK_NOT_IMPLEMENTED(dim <= kMaxGradientHeadSize, "a head size is ", dim,
                              ", but torch_fm_attn has gradients only up to ", kMaxGradientHeadSize);
  TORCH_CHECK_NOT_IMPLEMENTED(call.kv.storage == Storage::dense && !call.kv.formats().is_quantized(),
                              "torch_fm_attn has no gradients through a ring, a paged cache or a quantized one");
  check_alike({{"q", call.q}, {"grad_out", saved.grad_out}, {"out", saved.out}});
  check_shape({"grad_out", saved.grad_out}, rows);
  check_shape({"out", saved.out}, rows);
  const at::Tensor grad_lse = saved.grad_lse.value_or(saved.row_max);
  for (const Argument& argument : {Argument{"row_max", saved.row_max}, Argument{"row_log_sum", saved.row_log_sum},
                                   Argument{"grad_lse", grad_lse}}) {
    check_float32(argument, {"q", call.q});
    check_shape(argument, statistics);
  }
}

at::Tensor dense_or_absent(const at::Tensor& tensor) { return tensor.defined() ? tensor.contiguous() : tensor; }

// Some batch rows and tokens of a call.
struct Part {
  Span batch;
  Span tokens;

  // A dimension that the tensor broadcasts over stays whole.
  static at::Tensor cut(const at::Tensor& tensor, int dim, Span span) {
    if (!tensor.defined() || tensor.dim() <= dim || tensor.size(dim) == 1) return tensor;
    return tensor.narrow(dim, span.begin, span.size());
  }

  at::Tensor rows_of(const at::Tensor& tensor) const { return cut(cut(tensor, 0, batch), 2, tokens); }

  BackwardCall of(BackwardCall call) const {
    AttentionCall& forward = call.forward;
    forward.later_tokens = int(forward.q.size(2)) - tokens.end;
    forward.dropout.params.first_batch = batch.begin;
    for (at::Tensor* rows : {&forward.q, &forward.scoring.mask, &call.results.out, &call.grad_out}) {
      *rows = rows_of(*rows);
    }
    for (at::Tensor* numbers : {&call.results.row_max, &call.results.row_log_sum, &call.grad_lse}) {
      *numbers = dense_or_absent(rows_of(*numbers));
    }
    for (at::Tensor* batched : {&forward.kv.k.data, &forward.kv.v.data, &forward.kv.len.per_row,
                                &forward.kv.start.per_row, &forward.scoring.slopes}) {
      *batched = cut(*batched, 0, batch);
    }
    return call;
  }
};

// The keys of `Visibility::first_of_band`, as indices [B or 1, 1, 1, width]. The lengths may be on a GPU.
at::Tensor keys_of_band(const AttentionCall& call, int width) {
  const Length& len = call.kv.len;
  const at::TensorOptions longs = call.q.options().dtype(at::kLong);
  const at::Tensor lengths = len.per_row.defined() ? len.per_row.to(at::kLong) : at::zeros({1}, longs);
  const int64_t before_end = call.q.size(2) + call.later_tokens + call.window.left;
  const at::Tensor first = lengths.add(len.offset - before_end).clamp(0, call.kv.slots - width);
  return first.view({-1, 1, 1, 1}).add(at::arange(width, longs));
}

// Fills `grad_q` too, since one kernel makes both. A mask that all tokens share takes time in proportion to the window.
at::Tensor mask_gradient(const BackwardCall& call, const at::Tensor& grad_q, at::IntArrayRef shape) {
  const at::Tensor& mask = call.forward.scoring.mask;
  const int batch = int(mask.size(0)), heads = int(mask.size(1)), tokens = int(mask.size(2)), keys = int(mask.size(3));
  at::DimVector sizes(4 - shape.size(), 1);
  sizes.append(shape.begin(), shape.end());
  const int band = call.forward.window.left + kBandTokens + call.forward.window.right;
  const bool is_banded = sizes[2] == 1 && band < keys;
  const int width = is_banded ? band : keys;
  const int fitting = int(std::max<int64_t>(kMaxScoreGradients / std::max<int64_t>(int64_t(heads) * width, 1), 1));
  const int token_step = is_banded ? min_of(fitting, kBandTokens) : fitting;
  const int batch_step = max_of(fitting / std::clamp(tokens, 1, token_step), 1);

  const at::TensorOptions floats = mask.options().dtype(at::kFloat);
  const bool is_added_up = sizes[0] < batch || sizes[2] < tokens;  // over several parts, which takes float32
  // Each batch row's band lies elsewhere, so the rows are added up last.
  const at::Tensor total =
      is_banded ? at::zeros({batch, heads, 1, keys}, floats) : at::zeros(sizes, is_added_up ? floats : mask.options());
  for (int row = 0; row < batch; row += batch_step) {
    for (int token = 0; token < tokens; token += token_step) {
      const Part part{{row, min_of(row + batch_step, batch)}, {token, min_of(token + token_step, tokens)}};
      const BackwardCall own = part.of(call);
      const at::Tensor scores = at::zeros({part.batch.size(), heads, part.tokens.size(), width}, floats);
      const at::Tensor row_delta = at::empty(scores.sizes().slice(0, 3), floats), sums = part.rows_of(total);
      execute(own, {.row_delta = row_delta, .q = part.rows_of(grad_q), .scores = scores});
      if (is_banded) {
        const at::Tensor places = keys_of_band(own.forward, width).expand({part.batch.size(), heads, 1, width});
        sums.scatter_(3, places, sums.gather(3, places).add_(scores.sum(2, /*keepdim=*/true)));
      } else {
        sums.add_(at::sum_to(scores, sums.sizes()));
      }
    }
  }
  return at::sum_to(total, sizes).to(mask.scalar_type()).view(shape);
}

BackwardCall checked_backward(const Saved& saved, AttentionCall forward) {
  const at::Tensor q = forward.q, mask = forward.scoring.functions ? at::Tensor() : forward.scoring.mask;
  check_saved(saved, forward, {q.size(0), q.size(1), q.size(2), forward.kv.v.data.size(3)}, q.sizes().slice(0, 3));
  TORCH_CHECK_VALUE(!saved.mask_shape || (mask.defined() && mask.is_floating_point() &&
                                          at::is_expandable_to(*saved.mask_shape, mask.sizes())),
                    "mask_shape is ", at::IntArrayRef(*saved.mask_shape), ", but there is no float mask of that shape");
  return {std::move(forward),
          {saved.out, saved.row_max.contiguous(), saved.row_log_sum.contiguous()},
          saved.grad_out,
          dense_or_absent(saved.grad_lse.value_or(at::Tensor()))};
}

Results batched_gradients(const Saved& saved, AttentionCall forward) {
  const BackwardCall call = checked_backward(saved, std::move(forward));
  const at::Tensor& q = call.forward.q;
  const auto empty_like = [](const at::Tensor& rows) { return empty_rows(rows, rows.size(3)); };
  const at::Tensor grad_q = empty_like(q);
  const Gradients gradients{.row_delta = at::empty(saved.row_max.sizes(), saved.row_max.options()),
                            .q = saved.mask_shape ? at::Tensor() : grad_q,
                            .k = empty_like(call.forward.kv.k.data),
                            .v = empty_like(call.forward.kv.v.data)};
  execute(call, gradients);
  return {grad_q, gradients.k, gradients.v, gradients.row_delta,
          saved.mask_shape ? mask_gradient(call, grad_q, *saved.mask_shape) : at::empty({0}, q.options())};
}

}  // namespace

Results attention_backward(Arguments& arguments) {
  const Saved saved{arguments};
  return batched_gradients(saved, read_attention(arguments));
}

Results flex_attention_backward(Arguments& arguments) {
  const Saved saved{arguments};
  return batched_gradients(saved, read_flex(arguments));
}

// For each of some queries and each key, writes the gradient of what one line of the program loads. `gradients` is
// [B, H, T, at least S], and arrives as zeros.
Results flex_load_gradients(Arguments& arguments) {
  const auto gradients = arguments.take<at::Tensor>();
  const auto first_query = arguments.take<int64_t>(), line = arguments.take<int64_t>();
  check_length("first_query", first_query, {kMaxTokens, "the limit on tokens"});
  check_length("line", line, {kMaxInstructions, "the limit on instructions"});
  const Saved saved{arguments};
  const BackwardCall call = checked_backward(saved, read_flex(arguments, {int(first_query), int(line)}));
  const at::Tensor& q = call.forward.q;
  check_float32({"gradients", gradients}, {"q", q});
  check_shape({"gradients", gradients},
              {q.size(0), q.size(1), q.size(2), std::max<int64_t>(gradients.size(-1), call.forward.kv.slots)});
  check_contiguous({"gradients", gradients});
  execute(call, {.row_delta = at::empty(saved.row_max.sizes(), saved.row_max.options()),
                 .q = empty_rows(q, q.size(3)),
                 .scores = gradients});
  return {};
}

Results varlen_attention_backward(Arguments& arguments) {
  const Saved saved{arguments};
  AttentionCall forward = read_varlen(arguments);
  const int64_t heads = forward.q.size(1), tokens = forward.q.size(2);
  check_saved(saved, forward, {tokens, heads, forward.kv.v.data.size(3)}, {heads, tokens});
  TORCH_CHECK_VALUE(!saved.mask_shape, "mask_shape is given, but varlen_attention has no mask");
  const auto batched = [](const at::Tensor& numbers) { return numbers.contiguous().unsqueeze(0); };
  const auto empty_like = [](const at::Tensor& rows) {
    return at::empty({rows.size(2), rows.size(1), rows.size(3)}, rows.options());
  };
  const at::Tensor q = empty_like(forward.q), k = empty_like(forward.kv.k.data), v = empty_like(forward.kv.v.data);
  const at::Tensor row_delta = at::empty({heads, tokens}, saved.row_max.options());
  execute({std::move(forward),
           {batched_tokens(saved.out), batched(saved.row_max), batched(saved.row_log_sum)},
           batched_tokens(saved.grad_out),
           saved.grad_lse ? batched(*saved.grad_lse) : at::Tensor()},
          {batched(row_delta), batched_tokens(q), batched_tokens(k), batched_tokens(v)});
  return {q, k, v, row_delta, at::empty({0}, q.options())};
}

// `mask_shape` asks for the mask's gradient. The sinks' follows from `row_delta`, each row's grad_out . out - grad_lse.
constexpr const char* kSaved =
    "Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor row_max, Tensor row_log_sum, SymInt[]? mask_shape, ";

TORCH_LIBRARY_FRAGMENT(fm_attn_internal, library) {
  const std::string part = "(Tensor(a!) gradients, int first_query, int line, ";
  define<flex_load_gradients>(library, "flex_load_gradients", part + kSaved + flex_schema() + ") -> ()");
  library.def("flex_backward_arguments() -> str", [] { return kSaved + flex_schema(); });
}

TORCH_LIBRARY_FRAGMENT(fm_attn, library) {
  const std::string saved = c10::str("(", kSaved);
  const char* gradients = ") -> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor row_delta, Tensor grad_mask)";
  define<attention_backward>(library, "attention_backward", saved + attention_schema() + gradients);
  define<flex_attention_backward>(library, "flex_attention_backward", saved + flex_schema() + gradients);
  define<varlen_attention_backward>(library, "varlen_attention_backward", saved + varlen_schema() + gradients);
}

}  // namespace fm
