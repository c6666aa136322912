// Describes a checked call's tensors as the plain numbers that the planner takes.
#pragma once

#include <ATen/ops/zeros.h>

#include <algorithm>

#include "host/call.h"
#include "host/plan/planner.h"

namespace fm {

inline Type type_of(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat) return Type::float32;
  return tensor.scalar_type() == at::kHalf ? Type::float16 : Type::bfloat16;
}

// PyTorch leaves the stride of a dimension of size 1 arbitrary.
inline int64_t byte_stride(const at::Tensor& tensor, int dim) {
  return tensor.size(dim) > 1 ? tensor.stride(dim) * tensor.element_size() : 0;
}

// As far as alignment goes. An MPS tensor's data pointer is no address, and its buffer starts aligned. Other storage
// may be borrowed memory.
inline int64_t address_of(const at::Tensor& tensor) {
  return tensor.is_cuda() ? int64_t(reinterpret_cast<uintptr_t>(tensor.const_data_ptr()))
                          : tensor.storage_offset() * tensor.element_size();
}

inline int misalignment_of(const at::Tensor& tensor) {
  return tensor.defined() ? int(address_of(tensor) % kChunkBytes / tensor.element_size()) : 0;
}

// Whether each row of a 4-D tensor is a dense run of whole, aligned units.
inline bool is_made_of(const at::Tensor& tensor, int64_t unit_bytes) {
  const int64_t byte_counts = address_of(tensor) | byte_stride(tensor, 0) | byte_stride(tensor, 1) |
                              byte_stride(tensor, 2) | tensor.size(3) * tensor.element_size();
  return (tensor.stride(3) == 1 || tensor.size(3) == 1) && byte_counts % unit_bytes == 0;
}

inline Strides strides_in(const at::Tensor& tensor, int64_t unit_bytes) {
  return {byte_stride(tensor, 0) / unit_bytes, byte_stride(tensor, 1) / unit_bytes, byte_stride(tensor, 2) / unit_bytes,
          tensor.stride(3)};
}

inline LengthSource source_of(const Length& length) {
  if (!length.per_row.defined() || length.per_row.numel() == 0) return {0, length.offset, 0};
  const int words = int(length.per_row.element_size() / sizeof(int));
  return {length.per_row.numel() > 1 ? length.per_row.stride(0) * words : 0, length.offset, words};
}

inline int live_keys_of(const AttentionCall& call) {
  if (call.packed) return call.packed->max_keys;
  const KVView& kv = call.kv;
  const int64_t unknown = kv.is_ring() ? kMaxRingPosition : kv.slots;
  const int64_t end = kv.len.per_row.defined() ? kv.expected_len.value_or(unknown) : kv.len.offset;
  return int(std::clamp<int64_t>(end - kv.start.offset, 0, kv.slots));
}

inline int dtype_id_of(const at::Tensor& numbers) {
  if (!numbers.defined() || numbers.numel() == 0) return kAbsent;
  return numbers.scalar_type() == at::kBool ? kBools : numbers.scalar_type() == at::kFloat ? kFloats : kElements;
}

// In elements. The tensor's dimensions are those of a [batch, head, token, column] tensor from `first` on.
inline Strides strides_of(const at::Tensor& numbers, int first) {
  std::array<int64_t, 4> strides = {};
  for (int dim = 0; numbers.defined() && dim < numbers.dim(); ++dim) {
    strides[first + dim] = byte_stride(numbers, dim) / numbers.element_size();
  }
  return {strides[0], strides[1], strides[2], strides[3]};
}

// An empty table leaves no key to look up.
inline int page_size_of(const KVView& kv) {
  if (!kv.is_paged() || kv.block_table.numel() == 0) return 0;
  return kv.block_table.size(1) == 1 ? kOnePage : int(kv.k.data.size(2));
}

inline Paging paging_of(const KVView& kv) {
  return {kv.is_paged() ? kv.block_table.stride(0) : 0, int(kv.k.data.size(0))};
}

inline RotaryParams rotary_of(const Rotary& rotary) {
  if (!rotary.cosines.defined()) return {};
  return {int(rotary.cosines.size(1)), int(rotary.cosines.size(0)), dtype_id_of(rotary.cosines), rotary.is_interleaved,
          rotary.step};
}

inline Packing packing_of(const std::optional<PackedSequences>& packed) {
  if (!packed) return {};
  return {source_of(packed->query_starts),
          source_of(packed->key_starts),
          packed->count(),
          packed->max_queries,
          packed->max_keys,
          packed->has_kv_len};
}

// Whether the device's kernels can read q, k or v where it lies. Otherwise it is copied first.
inline bool is_readable_in_place(const at::Tensor& rows) {
  if (rows.numel() == 0 || !rows.is_floating_point()) return true;  // quantized rows have been checked
  if (rows.is_cpu()) return rows.stride(3) == 1 || rows.size(3) == 1;
  // Within a head, kernels count chunks in 32 bits: a 64-bit multiply is four times the cost on an Apple GPU.
  return is_made_of(rows, kChunkBytes) && byte_stride(rows, 2) / kChunkBytes * rows.size(2) <= UINT32_MAX;
}

// On a GPU, zeros follow each row up to a whole chunk.
inline at::Tensor readable_copy(const at::Tensor& rows) {
  const int64_t dim = rows.size(3);
  const int64_t padded = rows.is_cpu() ? dim : round_up<int64_t>(dim, kChunkBytes / rows.element_size());
  if (padded == dim) return rows.clone(at::MemoryFormat::Contiguous);
  return at::zeros({rows.size(0), rows.size(1), rows.size(2), padded}, rows.options()).narrow(3, 0, dim).copy_(rows);
}

// Whether v is a view of k's first columns, as in latent attention.
inline bool has_values_in_keys(const KVView& kv) {
  const at::Tensor &k = kv.k.data, &v = kv.v.data;
  return v.is_alias_of(k) && v.storage_offset() == k.storage_offset() && v.strides() == k.strides() &&
         v.size(3) <= k.size(3);
}

inline AttentionProblem problem_of(const AttentionCall& call, const AttentionResults& results) {
  const Scoring& scoring = call.scoring;
  const KVView& kv = call.kv;
  const int64_t out_bytes = results.out.element_size();
  const auto in_chunks = [&](const at::Tensor& rows) {
    const int64_t columns = kChunkBytes / call.q.element_size();
    return strides_in(rows, columns * rows.element_size() * rows.size(3) / columns_of(rows));
  };
  return {.element = type_of(call.q),
          .batch = int(call.q.size(0)),
          .kv_heads = int(kv.k.data.size(1)),
          .live_keys = live_keys_of(call),
          .constants = {.group_size = int(call.q.size(1) / kv.k.data.size(1)),
                        .key_dim = int(kv.k.columns()),
                        .value_dim = int(kv.v.columns()),
                        .score_transform = scoring.transform,
                        .aligned_output = is_made_of(results.out, 4 * out_bytes),
                        .mask_storage = dtype_id_of(scoring.mask),
                        .sink_storage = dtype_id_of(scoring.sinks),
                        .slope_storage = dtype_id_of(scoring.slopes),
                        .is_ring = kv.is_ring(),
                        .is_packed = call.packed.has_value(),
                        .has_dropout = call.dropout.seed.defined(),
                        .page_size = page_size_of(kv),
                        .commits_length = call.committed_length.defined(),
                        .has_counts = call.counts.defined(),
                        .block_tokens = scoring.block.tokens,
                        .block_keys = scoring.block.keys,
                        .mask_keys_are_adjacent = scoring.mask.defined() && scoring.mask.stride(3) == 1},
          .formats = kv.formats(),
          .values_in_keys = has_values_in_keys(kv),
          .wanted_splits = call.wanted_splits,
          .returns_splits = call.fixed_splits.has_value(),
          .program = scoring.functions ? scoring.functions->program.id : 0,
          .mask_misalignment = misalignment_of(scoring.mask),
          .params = {.q = in_chunks(call.q),
                     .k = in_chunks(kv.k.data),
                     .v = in_chunks(kv.v.data),
                     .k_exponents = strides_of(kv.k.exponents, 0),
                     .v_exponents = strides_of(kv.v.exponents, 0),
                     .out = strides_in(results.out, out_bytes),
                     .mask = strides_of(scoring.mask, 0),
                     .sinks = strides_of(scoring.sinks, 1),
                     .slopes = strides_of(scoring.slopes, 0),
                     .kv_len = source_of(kv.len),
                     .kv_start = source_of(kv.start),
                     .counts = source_of(Length{0, call.counts}),
                     .packing = packing_of(call.packed),
                     .paging = paging_of(kv),
                     .window = call.window,
                     .dropout = call.dropout.params,
                     .batch = int(call.q.size(0)),
                     .first_query = scoring.first_query(),
                     .heads = int(call.q.size(1)),
                     .tokens = int(call.q.size(2)),
                     .later_tokens = call.later_tokens,
                     .key_limit = kv.slots,
                     .splits = call.fixed_splits ? call.fixed_splits->count : 0,
                     .split_length = call.fixed_splits ? call.fixed_splits->length : 0,
                     .writes_stats = results.row_max.defined(),
                     .score = scoring.params,
                     .program = scoring.functions ? scoring.functions->params : ProgramParams{}}};
}

inline AttentionProblem problem_of(Kernel kernel, const BackwardCall& call, const Gradients& gradients) {
  AttentionProblem problem = problem_of(call.forward, call.results);
  AttentionParams& params = problem.params;
  params.grad_out = strides_in(call.grad_out, kChunkBytes);
  params.has_grad_lse = call.grad_lse.defined();
  if (kernel == Kernel::backward_rows) {
    params.out = strides_in(call.results.out, kChunkBytes);
  } else if (kernel == Kernel::backward_dq) {
    params.out = strides_of(gradients.q, 0);
    problem.constants.stores_grad_logits = gradients.scores.defined() && gradients.scores.numel() > 0;
    params.band_keys = gradients.scores.defined() ? int(gradients.scores.size(3)) : 0;
  } else {
    params.out = strides_of(gradients.k, 0);
    params.grad_v = strides_of(gradients.v, 0);
  }
  problem.constants.aligned_output =
      (problem.constants.key_dim | problem.constants.value_dim) % 4 == 0;  // gradients are dense
  return problem;
}

inline ReduceProblem problem_of(const ReduceCall& call) {
  return {.element = type_of(call.out),
          .batch = 1,
          .params = {.out = {0, call.out.stride(0), 0, call.out.stride(1)},
                     .heads = int(call.split_out.size(0)),
                     .tokens = 1,
                     .splits = int(call.split_out.size(1)),
                     .value_dim = int(call.split_out.size(2)),
                     .writes_stats = false}};
}

inline AppendProblem problem_of(const AppendCall& call) {
  const KVView& kv = call.cache;
  const bool in_chunks = !kv.formats().is_quantized() && !call.rotary.cosines.defined() &&
                         is_made_of(call.k_new, kChunkBytes) && is_made_of(call.v_new, kChunkBytes) &&
                         is_made_of(kv.k.data, kChunkBytes) && is_made_of(kv.v.data, kChunkBytes);
  const auto strides = [&](const at::Tensor& rows) {
    return in_chunks ? strides_in(rows, kChunkBytes) : strides_of(rows, 0);
  };
  const auto columns = [&](const at::Tensor& rows) {
    return rows.defined() ? int(rows.size(3) / (in_chunks ? kChunkBytes / rows.element_size() : 1)) : 0;
  };
  return {.unit = in_chunks ? Type::chunk : type_of(call.k_new),
          .formats = kv.formats(),
          .page_size = page_size_of(kv),
          .batch = int(call.k_new.size(0)),
          .kv_heads = int(call.k_new.size(1)),
          .params = {.placement = call.placement(),
                     .k_new = strides(call.k_new),
                     .v_new = strides(call.v_new),
                     .k_cache = strides(kv.k.data),
                     .v_cache = strides(kv.v.data),
                     .k_exponents = strides_of(kv.k.exponents, 0),
                     .v_exponents = strides_of(kv.v.exponents, 0),
                     .cosines = strides_of(call.rotary.cosines, 2),
                     .sines = strides_of(call.rotary.sines, 2),
                     .position = source_of(kv.len),
                     .counts = source_of(call.real_tokens()),
                     .paging = paging_of(kv),
                     .rotary = rotary_of(call.rotary),
                     .tokens = int(call.k_new.size(2)),
                     .capacity = kv.slots,
                     .key_columns = columns(call.k_new),
                     .value_columns = columns(call.v_new),
                     .has_lags = call.lags.defined(),
                     .ends = call.end.defined() ? int(call.end.numel()) : 0}};
}

}  // namespace fm
