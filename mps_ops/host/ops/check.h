// Argument checks. Each raises ValueError or TypeError with the argument's name, what arrived and what is allowed.
#pragma once

#include <initializer_list>

#include "host/call.h"
#include "host/ops/overlap.h"

namespace fm {

using OptionalTensor = std::optional<at::Tensor>;

struct Argument {
  const char* name;
  const at::Tensor& tensor;
};

// The values that a length may take, and the words that explain the upper one.
struct LengthRange {
  int64_t max = INT64_MAX;
  const char* because = "";
};

constexpr int64_t kMaxRows = 1 << 30;  // leaves room to round up to a tile in 32 bits

inline void check_token_count(Argument argument) {
  TORCH_CHECK_VALUE(argument.tensor.size(2) <= kMaxTokens, argument.name, " has ", argument.tensor.size(2),
                    " tokens, but the limit is ", kMaxTokens);
}

inline void check_head_size(std::string_view name, int64_t size) {
  TORCH_CHECK_VALUE(size > 0 && size <= kMaxHeadSize, name, " is ", size, ", but it must be from 1 to ", kMaxHeadSize);
}

inline void check_contiguous(Argument argument) {
  TORCH_CHECK_VALUE(argument.tensor.is_contiguous(), argument.name, " has strides ", argument.tensor.strides(),
                    ", but it must be contiguous");
}

// As Python spells it.
inline std::string dtype_of(const at::Tensor& tensor) {
  return c10::str("torch.", c10::getDtypeNames(tensor.scalar_type()).first);
}

// `layout` names the dimensions, such as "[H, D]".
inline void check_rank(Argument argument, int rank, const char* layout) {
  TORCH_CHECK_VALUE(argument.tensor.dim() == rank, argument.name, " has shape ", argument.tensor.sizes(),
                    ", but it must have the ", rank, " dimensions ", layout);
}

inline void check_shape(Argument argument, at::IntArrayRef shape) {
  TORCH_CHECK_VALUE(argument.tensor.sizes() == shape, argument.name, " has shape ", argument.tensor.sizes(),
                    ", but it must be ", shape);
}

// `what` names the dimension, such as "head count".
inline void check_same_size(Argument argument, Argument reference, int dim, const char* what) {
  TORCH_CHECK_VALUE(argument.tensor.size(dim) == reference.tensor.size(dim), argument.name, " has ", what, " ",
                    argument.tensor.size(dim), ", but it must match ", reference.name, "'s, ",
                    reference.tensor.size(dim));
}

inline void check_same_head_size(Argument argument, Argument reference) {
  TORCH_CHECK_VALUE(columns_of(argument.tensor) == columns_of(reference.tensor), argument.name, " has head size ",
                    columns_of(argument.tensor), ", but it must match ", reference.name, "'s, ",
                    columns_of(reference.tensor));
}

inline void check_same_device(Argument argument, Argument reference) {
  TORCH_CHECK_VALUE(argument.tensor.device() == reference.tensor.device(), argument.name, " is on ",
                    argument.tensor.device(), ", but it must be on ", reference.name, "'s device, ",
                    reference.tensor.device());
}

// All have the first one's device and dtype, which is one that the kernels take.
inline void check_alike(std::initializer_list<Argument> arguments) {
  const Argument& first = *arguments.begin();
  const at::ScalarType dtype = first.tensor.scalar_type();
  TORCH_CHECK_TYPE(dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16, first.name, " has dtype ",
                   dtype_of(first.tensor), ", but it must be float32, float16 or bfloat16");
  for (const Argument& argument : arguments) {
    check_same_device(argument, first);
    TORCH_CHECK_TYPE(argument.tensor.scalar_type() == dtype, argument.name, " has dtype ", dtype_of(argument.tensor),
                     ", but it must match ", first.name, "'s, ", dtype_of(first.tensor));
  }
}

inline void check_dtype(Argument argument, at::ScalarType dtype, const char* name) {
  TORCH_CHECK_TYPE(argument.tensor.scalar_type() == dtype, argument.name, " has dtype ", dtype_of(argument.tensor),
                   ", but it must be ", name);
}

// It is also on the reference's device.
inline void check_float32(Argument argument, Argument reference) {
  check_same_device(argument, reference);
  check_dtype(argument, at::kFloat, "float32");
}

// Checks a tensor that an op is about to write, against those that it reads or also writes.
inline void check_writable(Argument target, std::initializer_list<Argument> others) {
  TORCH_CHECK_VALUE(!overlaps_itself(target.tensor), target.name, " has strides ", target.tensor.strides(),
                    ", but it is written, so its elements must not share memory");
  for (const Argument& other : others) {
    TORCH_CHECK_VALUE(!share_memory(target.tensor, other.tensor), target.name, " overlaps ", other.name,
                      ", but it is written, so it must have memory of its own");
  }
}

// Checks that 4-D k and v fit each other.
inline void check_key_value_pair(Argument k, Argument v) {
  check_same_size(v, k, 0, "batch size");
  check_same_size(v, k, 1, "head count");
  check_same_size(v, k, 2, "token count");
  check_token_count(k);
}

// Checks that the heads of 4-D q, k and v fit each other and the kernels' limits. `checked_kv` has the rest.
inline void check_attention_inputs(Argument q, Argument k, Argument v) {
  check_same_head_size(k, q);
  check_head_size("the head size of queries and keys", q.tensor.size(3));
  check_head_size("the head size of values", columns_of(v.tensor));
  check_token_count(q);
  const int64_t heads = q.tensor.size(1);
  const int64_t kv_heads = k.tensor.size(1);
  TORCH_CHECK_VALUE(kv_heads > 0 && heads % kv_heads == 0, q.name, " has ", heads,
                    " heads, but that must be a multiple of ", k.name, "'s head count, ", kv_heads,
                    ", which must be at least 1");
  const int64_t rows = q.tensor.numel() / q.tensor.size(3);
  TORCH_CHECK_VALUE(rows <= kMaxRows, q.name, " has ", rows, " rows in all, but the limit is ", kMaxRows);
}

inline void check_length(const char* name, int64_t value, LengthRange range) {
  TORCH_CHECK_VALUE(value >= 0, name, " is ", value, ", but it must not be negative");
  TORCH_CHECK_VALUE(value <= range.max, name, " is ", value, ", but it must be at most ", range.max, ", ",
                    range.because);
}

// Checks a tensor of one length, or one for each of `batch` rows, and returns it as int32 or int64. It reads the
// values only on the CPU, and only if given a range.
inline at::Tensor checked_lengths(Argument lengths, Argument reference, int64_t batch,
                                  std::optional<LengthRange> range) {
  const at::Tensor& given = lengths.tensor;
  check_same_device(lengths, reference);
  TORCH_CHECK_TYPE(at::isIntegralType(given.scalar_type(), /*includeBool=*/false), lengths.name, " has dtype ",
                   dtype_of(given), ", but it must be an integer tensor");
  TORCH_CHECK_VALUE(given.dim() == 0 || (given.dim() == 1 && (given.size(0) == batch || given.size(0) == 1)),
                    lengths.name, " has shape ", given.sizes(), ", but it must be a scalar or [", batch, "]");
  if (range && given.is_cpu()) {
    const at::Tensor values = given.to(at::kLong).contiguous();
    for (int64_t row = 0; row < values.numel(); ++row) {
      check_length(lengths.name, elements_of<int64_t>(values)[row], *range);
    }
  }
  return given.scalar_type() == at::kInt || given.scalar_type() == at::kLong ? given : given.to(at::kLong);
}

}  // namespace fm
