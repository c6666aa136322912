// Pure functions from a problem and a target to a plan. They touch no tensor and no GPU.
#pragma once

#include "host/plan.h"
#include "host/profile.h"

// A parameter that an initialiser leaves out is zero, or is set later by the planner.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

namespace fm {

// The function constants that a call's options decide. See interface.h for their values.
struct Features {
  int transform;
  int mask;
  int sinks;
  int slopes;
  bool is_ring;
  bool is_packed;
  bool has_dropout;
  bool wants_grad_logits;
  int page_size;
};

struct AttentionProblem {
  Type element;
  int batch;
  int kv_heads;
  int key_dim;
  int value_dim;
  int stored_keys;  // S
  int live_keys;    // a bound on how many of them lie between a sequence's start and end
  Features features;
  bool is_quantised;
  bool needs_tiles = false;  // rules out decode
  int wanted_splits;         // 0 leaves it to the planner
  bool returns_splits;       // the caller has set `splits` and `split_length`, and wants each split's state
  bool aligned_output;       // four adjacent output elements can be written as one
  AttentionParams params;    // the planner sets `row_tiles`, the labels, and `splits` unless the caller has
};

struct ReduceProblem {
  Type element;  // of the output
  int batch;
  ReduceParams params;  // the planner sets `column_blocks`
};

struct AppendProblem {
  Type unit;  // what the new rows' strides and columns count
  bool is_quantised;
  int page_size;
  int batch;
  int kv_heads;
  AppendParams params;
};

Plan plan_attention(const AttentionProblem& problem, const Target& target);

// The backward takes three plans. With several splits, a gradient's operand is dense float32 [B, heads, tokens, splits,
// columns], for the caller to add up.
Plan plan_backward_rows(const AttentionProblem& problem);
Plan plan_gradient(Kernel kernel, const AttentionProblem& problem, const Target& target);

Plan plan_reduce(const ReduceProblem& problem);
Plan plan_append(const AppendProblem& problem);
Plan plan_probe();

}  // namespace fm
