// FlexAttention: attention with a program's score function, and with its mask function within a block mask.
#include <ATen/ExpandUtils.h>

#include <bit>

#include "host/ops/ops.h"

namespace fm {
namespace {

CapturedLayout checked_layout(const at::Tensor& tensor, CapturedType type, const at::Tensor& q) {
  const Argument captured{"a captured tensor", tensor};
  check_same_device(captured, {"q", q});
  check_dtype(captured, type.dtype, "the one that the program names");
  check_rank(captured, type.rank, "that the program indexes");
  TORCH_CHECK_VALUE(tensor.numel() > 0, captured.name, " has shape ", tensor.sizes(), ", so no index is in range");
  CapturedLayout layout = {};
  int64_t last_offset = 0;
  for (int dim = 0; dim < type.rank; ++dim) {
    last_offset += (tensor.size(dim) - 1) * tensor.stride(dim);
    TORCH_CHECK_VALUE(tensor.size(dim) <= INT32_MAX && last_offset <= UINT32_MAX, captured.name, " has shape ",
                      tensor.sizes(), ", but the limits are 2^31 - 1 along a dimension, and 2^32 elements in all");
    layout.sizes[dim] = int(tensor.size(dim));
    layout.strides[dim] = uint32_t(tensor.stride(dim));
  }
  return layout;
}

void set_numbers(Functions& functions, const c10::List<int64_t>& integers, const c10::List<double>& reals) {
  const Program& program = functions.program;
  TORCH_CHECK_VALUE(int(integers.size()) == program.integers && int(reals.size()) == program.reals, "there are ",
                    integers.size(), " integers and ", reals.size(), " reals, but the program takes ", program.integers,
                    " and ", program.reals);
  uint32_t* slot = functions.params.numbers;
  for (const int64_t integer : integers) {
    TORCH_CHECK_VALUE(integer == int32_t(integer), "integers holds ", integer, ", but each must fit in 32 bits");
    *slot++ = uint32_t(integer);
  }
  for (const double real : reals) *slot++ = std::bit_cast<uint32_t>(float(real));
}

// `queries` counts those of the whole call, up to this part's last.
void set_block_mask(AttentionCall& call, const at::Tensor& blocks, const c10::List<int64_t>& size, int64_t queries) {
  TORCH_CHECK_VALUE(size.size() == 2 && size[0] > 0 && size[1] > 0, "block_size is ", at::IntArrayRef(size.vec()),
                    ", but it must be two numbers above 0");
  const BlockSize block{int(std::min<int64_t>(size[0], kMaxTokens)), int(std::min<int64_t>(size[1], kMaxTokens))};
  check_float32({"blocks", blocks}, {"q", call.q});
  check_rank({"blocks", blocks}, 4, "[B, H, query blocks, key blocks]");
  const std::array<int64_t, 4> shape = {call.q.size(0), call.q.size(1),
                                        std::max(ceil_div<int64_t>(queries, block.tokens), blocks.size(2)),
                                        ceil_div(call.kv.slots, block.keys)};
  TORCH_CHECK_VALUE(at::is_expandable_to(blocks.sizes(), shape), "the block mask has ", blocks.sizes(),
                    " blocks, but they must broadcast to [B, H, query blocks, key blocks], ", at::IntArrayRef(shape));
  call.scoring.mask = blocks.expand(shape);
  call.scoring.block = block;
}

Results flex_attention(Arguments& arguments) { return attend_with_statistics(read_flex(arguments)); }

Results flex_output(Arguments& arguments) { return attend_without_statistics(read_flex(arguments)); }

}  // namespace

std::string flex_schema() {
  std::string schema =
      "Tensor q, Tensor k, Tensor v, float? scale, str program, SymInt[] integers, float[] reals, Tensor? blocks, "
      "int[] block_size";
  for (int nth = 0; nth < kMaxCaptured; ++nth) schema += c10::str(", Tensor? captured_", nth, "=None");
  return schema;
}

AttentionCall read_flex(Arguments& arguments, FlexPart part) {
  const auto q = arguments.take<at::Tensor>(), k = arguments.take<at::Tensor>(), v = arguments.take<at::Tensor>();
  AttentionCall call = checked_attention(
      q, k, v, {.scale = arguments.take<std::optional<double>>(), .window_left = -1, .window_right = -1});
  const Program& program = program_of(arguments.take<std::string>(), part.differentiated_line);
  const auto functions = std::make_shared<Functions>(Functions{.program = program, .first_query = part.first_query});
  const auto integers = arguments.take<c10::List<int64_t>>();
  set_numbers(*functions, integers, arguments.take<c10::List<double>>());

  const auto blocks = arguments.take<OptionalTensor>();
  const auto block_size = arguments.take<c10::List<int64_t>>();
  TORCH_CHECK_VALUE(blocks.has_value() == (program.mask_mod >= 0),
                    "blocks must be given exactly if the program has a mask_mod");
  if (blocks) set_block_mask(call, *blocks, block_size, part.first_query + q.size(2));

  for (size_t nth = 0; nth < kMaxCaptured; ++nth) {
    const auto tensor = arguments.take<OptionalTensor>();
    TORCH_CHECK_VALUE(tensor.has_value() == (nth < program.captured.size()), "the program reads ",
                      program.captured.size(), " captured tensors, and exactly those must be given");
    if (!tensor) continue;
    functions->params.captured[nth] = checked_layout(*tensor, program.captured[nth], q);
    functions->captured[nth] = *tensor;
  }
  if (program.score_mod >= 0) set_transform(call.scoring, kModifyProduct);
  if (program.score_mod >= 0 || blocks) call.scoring.functions = functions;
  return call;
}

TORCH_LIBRARY_FRAGMENT(fm_attn, library) {
  define<flex_attention>(library, "flex_attention", "(" + flex_schema() + ")" + kAttentionResults);
}

// As fm_attn_internal::attention is to its public op.
TORCH_LIBRARY_FRAGMENT(fm_attn_internal, library) {
  define<flex_output>(library, "flex_attention", "(" + flex_schema() + ") -> Tensor");
  library.impl("flex_attention", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

}  // namespace fm
