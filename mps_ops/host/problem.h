// Describes a checked call's tensors as the plain numbers that the planner takes.
#pragma once

#include "host/call.h"
#include "host/planner.h"

namespace fm {

// Whether the device's kernels can read q, k or v where it lies. Otherwise it is copied first.
bool is_readable_in_place(const at::Tensor& rows);

// On a GPU, zeros follow each row up to a whole chunk.
at::Tensor readable_copy(const at::Tensor& rows);

AttentionProblem problem_of(const AttentionCall& call, const AttentionResults& results);
AttentionProblem problem_of(Kernel kernel, const BackwardCall& call, const Gradients& gradients);
ReduceProblem problem_of(const ReduceCall& call);
AppendProblem problem_of(const AppendCall& call);

}  // namespace fm
