// Pure functions from a problem and a target to a plan. They touch no tensor and no GPU.
#pragma once

#include "host/plan.h"
#include "host/profile.h"

// A parameter that an initialiser leaves out is zero, or is set later by the planner.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

namespace fm {

struct AttentionProblem {
  Type element;
  int batch;
  int kv_heads;
  int key_dim;
  int value_dim;
  int scale_sign;
  int live_keys;  // a bound on how many keys a query sees
  bool may_split;
  bool returns_splits;     // the caller has set `splits` and `split_length`, and wants each split's state
  bool aligned_output;     // four adjacent output elements can be written as one
  AttentionParams params;  // the planner sets `row_tiles`, and `splits` unless the caller has
};

struct ReduceProblem {
  Type element;  // of the output
  int batch;
  ReduceParams params;  // the planner sets `column_blocks`
};

struct AppendProblem {
  Type unit;  // what the strides and columns count
  int batch;
  int kv_heads;
  AppendParams params;
};

Plan plan_attention(const AttentionProblem& problem, const Target& target);
Plan plan_reduce(const ReduceProblem& problem);
Plan plan_append(const AppendProblem& problem);
Plan plan_probe();

}  // namespace fm
