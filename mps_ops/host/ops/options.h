// The options of the attention ops. This table is their only list in C++: the record, the schemas and the reading of a
// call's arguments all follow from it. Python's side is torch_fm_attn/_dispatch/options.py.
#pragma once

#include "host/ops/check.h"
#include "host/ops/define.h"

namespace fm {

// The ops that take an option.
enum OptionUsers { kAttention = 1, kVarlen = 2, kCacheStep = 4, kEveryOp = 7 };

// Exported programs name these, so a new one goes at the end. A length that may be an int or a tensor comes as two.
// clang-format off
#define FM_FOR_EACH_OPTION(OPTION)                                                               \
  /*     C++ type                name             schema     default  ops */                     \
  OPTION(bool,                   causal,          "bool",    "False", kAttention | kVarlen)      \
  OPTION(std::optional<double>,  scale,           "float?",  "None",  kEveryOp)                  \
  OPTION(std::optional<int64_t>, kv_len,          "SymInt?", "None",  kAttention | kVarlen)      \
  OPTION(OptionalTensor,         kv_len_tensor,   "Tensor?", "None",  kAttention | kVarlen)      \
  OPTION(int64_t,                kv_start,        "SymInt",  "0",     kAttention | kCacheStep)   \
  OPTION(OptionalTensor,         kv_start_tensor, "Tensor?", "None",  kAttention | kCacheStep)   \
  OPTION(OptionalTensor,         mask,            "Tensor?", "None",  kAttention | kCacheStep)   \
  OPTION(int64_t,                window_left,     "SymInt",  "-1",    kEveryOp)                  \
  OPTION(int64_t,                window_right,    "SymInt",  "-1",    kEveryOp)                  \
  OPTION(std::optional<double>,  softcap,         "float?",  "None",  kEveryOp)                  \
  OPTION(OptionalTensor,         sinks,           "Tensor?", "None",  kEveryOp)                  \
  OPTION(OptionalTensor,         alibi_slopes,    "Tensor?", "None",  kEveryOp)                  \
  OPTION(bool,                   check_kv_len,    "bool",    "True",  kAttention)                \
  OPTION(bool,                   ring,            "bool",    "False", kAttention)                \
  OPTION(double,                 dropout_p,       "float",   "0.",    kAttention | kVarlen)      \
  OPTION(OptionalTensor,         dropout_seed,    "Tensor?", "None",  kAttention | kVarlen)      \
  OPTION(OptionalTensor,         block_table,     "Tensor?", "None",  kAttention | kVarlen)      \
  OPTION(OptionalTensor,         k_exponents,     "Tensor?", "None",  kAttention)                \
  OPTION(OptionalTensor,         v_exponents,     "Tensor?", "None",  kAttention)                \
  OPTION(int64_t,                num_splits,      "int",     "0",     kAttention)                \
  OPTION(OptionalTensor,         counts,          "Tensor?", "None",  kCacheStep)                \
  OPTION(OptionalTensor,         rotary_cos,      "Tensor?", "None",  kCacheStep)                \
  OPTION(OptionalTensor,         rotary_sin,      "Tensor?", "None",  kCacheStep)                \
  OPTION(bool,                   rotary_interleaved, "bool", "False", kCacheStep)
// clang-format on

// As the caller gave them. One that the op does not take is zero or absent.
struct Options {
#define FM_DECLARE(Type, name, ...) Type name = {};
  FM_FOR_EACH_OPTION(FM_DECLARE)
#undef FM_DECLARE
};

// The end of the op's schema, from the comma before its first option.
std::string options_schema(OptionUsers op);

Options read_options(Arguments& arguments, OptionUsers op);

void set_transform(Scoring& scoring, int transform);

// Checks the options that decide what a query sees and how it scores it. `q` is 4-D, and holds `sequences` sequences.
AttentionCall checked_call(const at::Tensor& q, KVView kv, int64_t sequences, const Options& options);

}  // namespace fm
