// Pure functions from a problem and a target to a plan. They touch no tensor and no GPU.
#pragma once

#include "host/plan/plan.h"
#include "host/plan/profile.h"

namespace fm {

struct AttentionProblem {
  Type element;
  int batch;
  int kv_heads;
  int live_keys;  // a bound on the keys between a sequence's start and end
  Constants constants;
  Formats formats;
  bool values_in_keys;                          // v is a view of k's first columns
  std::optional<Kernel> kernel = std::nullopt;  // decode or prefill, where the profile is not to choose
  int wanted_splits;                            // 0 leaves it to the planner
  bool returns_splits;     // the caller has set `splits` and `split_length`, and wants each split's state
  int program;             // see Library
  int mask_misalignment;   // see LabelParams
  AttentionParams params;  // the planner sets `row_tiles`, the labels, and `splits` unless the caller has
};

struct ReduceProblem {
  Type element;  // of the output
  int batch;
  ReduceParams params;  // the planner sets `column_blocks`
};

struct AppendProblem {
  Type unit;  // what the new rows' strides and columns count
  Formats formats;
  int page_size;
  int batch;
  int kv_heads;
  AppendParams params;
};

// Its launches follow those that `plan` already has.
Plan plan_attention(const AttentionProblem& problem, const Target& target, Plan plan = {});

// The backward takes three plans. With several splits, a gradient's operand is dense float32 [B, heads, tokens, splits,
// columns], for the caller to add up.
Plan plan_backward_rows(const AttentionProblem& problem);
Plan plan_gradient(Kernel kernel, const AttentionProblem& problem, const Target& target);

Plan plan_reduce(const ReduceProblem& problem, Variants on_trial = {});
Plan plan_append(const AppendProblem& problem);
Plan plan_probe();

// Where the attention does not commit the new lengths, a second launch of kv_append does.
Plan with_commit(Plan appending);

}  // namespace fm
