// Argument checks. Each raises ValueError or TypeError with the argument's name, what arrived and what is allowed.
#pragma once

#include <initializer_list>

#include "host/call.h"

namespace fm {

using OptionalTensor = std::optional<at::Tensor>;

struct Argument {
  const char* name;
  const at::Tensor& tensor;
};

// As Python spells it.
std::string dtype_of(const at::Tensor& tensor);

// `layout` names the dimensions, such as "[H, D]".
void check_rank(Argument argument, int rank, const char* layout);

void check_shape(Argument argument, at::IntArrayRef shape);

// `what` names the dimension, such as "head size".
void check_same_size(Argument argument, Argument reference, int dim, const char* what);

// All have the first one's device and dtype, which is one that the kernels take.
void check_alike(std::initializer_list<Argument> arguments);

void check_same_device(Argument argument, Argument reference);

// It is also on the reference's device.
void check_float32(Argument argument, Argument reference);

// False only if the two certainly share no memory.
bool may_overlap(const at::Tensor& a, const at::Tensor& b);

// Checks a tensor that an op is about to write, against those that it reads or also writes.
void check_writable(Argument target, std::initializer_list<Argument> others);

void check_head_size(std::string_view name, int64_t size);

// Checks that 4-D k and v fit each other.
void check_key_value_pair(Argument k, Argument v);

// Checks that the heads of 4-D q, k and v fit each other and the kernels' limits. `checked_storage` has the rest.
void check_attention_inputs(Argument q, Argument k, Argument v);

// The values that a length may take, and the words that explain the upper one.
struct LengthRange {
  int64_t most = INT64_MAX;
  const char* because = "";
};

void check_length(const char* name, int64_t value, LengthRange range);

// Checks a tensor of one length, or one for each of `batch` rows, and returns it as int32 or int64. It reads the
// values only on the CPU, and only if given a range.
at::Tensor checked_lengths(Argument lengths, Argument reference, int64_t batch, std::optional<LengthRange> range);

}  // namespace fm
