#include "host/problem.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace fm {
namespace {

Type type_of(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat) return Type::float32;
  return tensor.scalar_type() == at::kHalf ? Type::float16 : Type::bfloat16;
}

// PyTorch leaves the stride of a dimension of size 1 arbitrary.
int64_t byte_stride(const at::Tensor& tensor, int dim) {
  return tensor.size(dim) > 1 ? tensor.stride(dim) * tensor.element_size() : 0;
}

// Whether each row of a 4-D tensor is a dense run of whole, aligned units.
bool is_made_of(const at::Tensor& tensor, int64_t unit_bytes) {
  // An MPS tensor's data pointer is no address, and its buffer starts aligned. Other storage may be borrowed memory.
  const int64_t start = tensor.is_cuda() ? int64_t(reinterpret_cast<uintptr_t>(tensor.const_data_ptr()))
                                         : tensor.storage_offset() * tensor.element_size();
  const int64_t byte_counts = start | byte_stride(tensor, 0) | byte_stride(tensor, 1) | byte_stride(tensor, 2) |
                              tensor.size(3) * tensor.element_size();
  return (tensor.stride(3) == 1 || tensor.size(3) == 1) && byte_counts % unit_bytes == 0;
}

Strides strides_in(const at::Tensor& tensor, int64_t unit_bytes) {
  return {byte_stride(tensor, 0) / unit_bytes, byte_stride(tensor, 1) / unit_bytes, byte_stride(tensor, 2) / unit_bytes,
          tensor.stride(3)};
}

LengthSource source_of(const Length& length) {
  if (!length.per_row.defined() || length.per_row.numel() == 0) return {0, length.offset, 0};
  const int words = int(length.per_row.element_size() / sizeof(int));
  return {length.per_row.numel() > 1 ? length.per_row.stride(0) * words : 0, length.offset, words};
}

int live_keys_of(const AttentionCall& call) {
  if (call.packed) return call.packed->most_keys;
  const int end =
      call.kv_len.per_row.defined() ? (call.is_ring ? kMaxRingPosition : call.key_limit) : call.kv_len.offset;
  return std::clamp(end - call.kv_start.offset, 0, call.key_limit);
}

int storage_of(const at::Tensor& numbers) {
  if (!numbers.defined() || numbers.numel() == 0) return kAbsent;
  return numbers.scalar_type() == at::kBool ? kBools : numbers.scalar_type() == at::kFloat ? kFloats : kElements;
}

// In elements. The tensor's dimensions are those of a [batch, head, token, column] tensor from `first` on.
Strides strides_of(const at::Tensor& numbers, int first) {
  std::array<int64_t, 4> strides = {};
  for (int dim = 0; numbers.defined() && dim < numbers.dim(); ++dim) {
    strides[first + dim] = byte_stride(numbers, dim) / numbers.element_size();
  }
  return {strides[0], strides[1], strides[2], strides[3]};
}

int transform_of(const Scoring& scoring) {
  if (scoring.softcap > 0) return kCapProduct;
  const bool has_bias = storage_of(scoring.mask) > kBools || scoring.slopes.defined();
  // GPUs flush a subnormal unit to zero, and zero times the -inf of a hidden score would be NaN.
  return has_bias || scoring.scale < std::numeric_limits<float>::min() ? kScaleProduct : kKeepProduct;
}

// An empty table leaves no key to look up.
int page_size_of(const Storage& storage, const at::Tensor& pool) {
  if (!storage.is_paged() || storage.block_table.numel() == 0) return 0;
  return storage.block_table.size(1) == 1 ? kOnePage : int(pool.size(2));
}

Paging paging_of(const Storage& storage, const at::Tensor& pool) {
  return {storage.is_paged() ? storage.block_table.stride(0) : 0, int(pool.size(0))};
}

RotaryParams rotary_of(const Rotary& rotary) {
  if (!rotary.cosines.defined()) return {};
  return {int(rotary.cosines.size(1)), int(rotary.cosines.size(0)), storage_of(rotary.cosines), rotary.is_interleaved,
          rotary.step};
}

Packing packing_of(const std::optional<PackedSequences>& packed) {
  if (!packed) return {};
  return {source_of(packed->query_starts),
          source_of(packed->key_starts),
          packed->count(),
          packed->most_queries,
          packed->most_keys,
          packed->has_kv_len};
}

}  // namespace

bool is_readable_in_place(const at::Tensor& rows) {
  if (rows.numel() == 0 || rows.scalar_type() == at::kChar) return true;  // codes have been checked
  if (rows.is_cpu()) return rows.stride(3) == 1 || rows.size(3) == 1;
  // Within a head, kernels count chunks in 32 bits: a 64-bit multiply is four times the cost on an Apple GPU.
  return is_made_of(rows, kChunkBytes) && byte_stride(rows, 2) / kChunkBytes * rows.size(2) <= UINT32_MAX;
}

at::Tensor readable_copy(const at::Tensor& rows) {
  const int64_t dim = rows.size(3);
  const int64_t padded = rows.is_cpu() ? dim : round_up<int64_t>(dim, kChunkBytes / rows.element_size());
  if (padded == dim) return rows.clone(at::MemoryFormat::Contiguous);
  return at::zeros({rows.size(0), rows.size(1), rows.size(2), padded}, rows.options()).narrow(3, 0, dim).copy_(rows);
}

AttentionProblem problem_of(const AttentionCall& call, const AttentionResults& results) {
  const Scoring& scoring = call.scoring;
  const int transform = transform_of(scoring);
  const double unit = transform == kKeepProduct ? scoring.scale : 1;
  const int64_t out_bytes = results.out.element_size();
  const int64_t stored_chunk_bytes = kChunkBytes / call.q.element_size() * call.k.element_size();
  return {.element = type_of(call.q),
          .batch = int(call.q.size(0)),
          .kv_heads = int(call.k.size(1)),
          .key_dim = int(call.k.size(3)),
          .value_dim = int(call.v.size(3)),
          .stored_keys = call.key_limit,
          .live_keys = live_keys_of(call),
          .features = {.transform = transform,
                       .mask = storage_of(scoring.mask),
                       .sinks = storage_of(scoring.sinks),
                       .slopes = storage_of(scoring.slopes),
                       .is_ring = call.is_ring,
                       .is_packed = call.packed.has_value(),
                       .has_dropout = call.dropout.seed.defined(),
                       .page_size = page_size_of(call.storage, call.k)},
          .is_quantised = call.storage.is_quantised(),
          .wanted_splits = call.wanted_splits,
          .returns_splits = call.fixed_splits.has_value(),
          .aligned_output = is_made_of(results.out, 4 * out_bytes),
          .params = {.q = strides_in(call.q, kChunkBytes),
                     .k = strides_in(call.k, stored_chunk_bytes),
                     .v = strides_in(call.v, stored_chunk_bytes),
                     .k_exponents = strides_of(call.storage.k_exponents, 0),
                     .v_exponents = strides_of(call.storage.v_exponents, 0),
                     .out = strides_in(results.out, out_bytes),
                     .mask = strides_of(scoring.mask, 0),
                     .sinks = strides_of(scoring.sinks, 1),
                     .slopes = strides_of(scoring.slopes, 0),
                     .kv_len = source_of(call.kv_len),
                     .kv_start = source_of(call.kv_start),
                     .packing = packing_of(call.packed),
                     .paging = paging_of(call.storage, call.k),
                     .reach = call.reach,
                     .dropout = {call.dropout.threshold, call.dropout.first_batch, 1 / call.dropout.kept_share},
                     .heads = int(call.q.size(1)),
                     .tokens = int(call.q.size(2)),
                     .later_tokens = call.later_tokens,
                     .key_limit = call.key_limit,
                     .splits = call.fixed_splits ? call.fixed_splits->count : 0,
                     .split_length = call.fixed_splits ? call.fixed_splits->length : 0,
                     .writes_stats = results.row_max.defined(),
                     .scale = scoring.scale,
                     .softcap = scoring.softcap,
                     .inverse_softcap = scoring.softcap > 0 ? 1 / scoring.softcap : 0,
                     .score_unit = float(unit),
                     .score_unit_log2 = float(std::min<double>(unit * M_LOG2E, std::numeric_limits<float>::max()))}};
}

AttentionProblem problem_of(Kernel kernel, const BackwardCall& call, const Gradients& gradients) {
  AttentionProblem problem = problem_of(call.forward, call.results);
  AttentionParams& params = problem.params;
  params.grad_out = strides_in(call.grad_out, kChunkBytes);
  params.has_grad_lse = call.grad_lse.defined();
  if (kernel == Kernel::backward_rows) {
    params.out = strides_in(call.results.out, kChunkBytes);
  } else if (kernel == Kernel::backward_dq) {
    params.out = strides_of(gradients.q, 0);
    problem.features.wants_grad_logits = gradients.scores.defined() && gradients.scores.numel() > 0;
  } else {
    params.out = strides_of(gradients.k, 0);
    params.grad_v = strides_of(gradients.v, 0);
  }
  problem.aligned_output = problem.key_dim % 4 == 0 && problem.value_dim % 4 == 0;  // gradients are dense
  return problem;
}

ReduceProblem problem_of(const ReduceCall& call) {
  return {.element = Type::float32,
          .batch = 1,
          .params = {.out = {0, call.out.stride(0), 0, call.out.stride(1)},
                     .heads = int(call.split_out.size(0)),
                     .tokens = 1,
                     .splits = int(call.split_out.size(1)),
                     .value_dim = int(call.split_out.size(2)),
                     .writes_stats = false}};
}

AppendProblem problem_of(const AppendCall& call) {
  const Storage& storage = call.storage;
  const bool in_chunks = !storage.is_quantised() && !call.rotary.cosines.defined() &&
                         is_made_of(call.k_new, kChunkBytes) && is_made_of(call.v_new, kChunkBytes) &&
                         is_made_of(call.k_cache, kChunkBytes) && is_made_of(call.v_cache, kChunkBytes);
  const auto strides = [&](const at::Tensor& rows) {
    return in_chunks ? strides_in(rows, kChunkBytes) : strides_of(rows, 0);
  };
  const auto columns = [&](const at::Tensor& rows) {
    return rows.defined() ? int(rows.size(3) / (in_chunks ? kChunkBytes / rows.element_size() : 1)) : 0;
  };
  return {.unit = in_chunks ? Type::chunk : type_of(call.k_new),
          .is_quantised = storage.is_quantised(),
          .page_size = page_size_of(storage, call.k_cache),
          .batch = int(call.k_new.size(0)),
          .kv_heads = int(call.k_new.size(1)),
          .params = {.placement = call.placement,
                     .k_new = strides(call.k_new),
                     .v_new = strides(call.v_new),
                     .k_cache = strides(call.k_cache),
                     .v_cache = strides(call.v_cache),
                     .k_exponents = strides_of(storage.k_exponents, 0),
                     .v_exponents = strides_of(storage.v_exponents, 0),
                     .position = source_of(call.position),
                     .paging = paging_of(storage, call.k_cache),
                     .rotary = rotary_of(call.rotary),
                     .tokens = int(call.k_new.size(2)),
                     .capacity = int(storage.slots_in(call.k_cache)),
                     .key_columns = columns(call.k_new),
                     .value_columns = columns(call.v_new),
                     .new_length = call.new_length}};
}

}  // namespace fm
