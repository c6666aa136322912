// Chooses the kernel for a problem, and sizes each kernel's library.
#pragma once

#include "host/planner.h"

namespace fm {

constexpr int kFloatBytes = sizeof(float);

inline int group_size(const AttentionProblem& problem) { return problem.params.heads / problem.kv_heads; }

// Of one sequence, at most.
inline int tokens_of(const AttentionProblem& problem) {
  return problem.features.is_packed ? problem.params.packing.most_queries : problem.params.tokens;
}

struct ChosenKernel {
  Library library;
  const Tiling& tiling;
};

// Decode or prefill. The library is not yet marked as partial.
ChosenKernel choose_kernel(const AttentionProblem& problem, const Profile& profile);

// Of backward_dq or backward_dkv.
ChosenKernel choose_tiles(Kernel kernel, const AttentionProblem& problem, const Profile& profile);

// Raises ValueError unless the kernel can follow the rule for every call within its bounds.
void check_rule(Kernel kernel, const TilingRule& rule, const Profile& profile);

Library backward_rows_library(const AttentionProblem& problem);
Library label_library(Type element, int keys);
Library reduce_library(const ReduceProblem& problem);
Library append_library(const AppendProblem& problem);
Library probe_library();

}  // namespace fm
