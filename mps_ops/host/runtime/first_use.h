// The check on first use. A GPU's compiler may be wrong, so no plan runs on a Mac until its variants have matched the
// CPU back end on a small problem.
#pragma once

#include "host/plan/planner.h"
#include "host/runtime/gpu.h"

namespace fm {

// The first time, it runs the trial and waits for the GPU. A pass is remembered on disk, and a fault for the process.
Fault fault_in(Variants variants, at::Device device);

// Raises NotImplementedError for a fault, on which `activate()` falls back to stock.
void refuse(const Fault& fault);

// A plan without a fault, after the launches of `before`. Faulty tiles step down to decode, with one warning.
Plan plan_checked_attention(const AttentionProblem& problem, at::Device device, const Plan& before = {});

// The same, by what earlier calls found. It runs nothing but the first trial of the tensor products.
Plan predict_attention(const AttentionProblem& problem, at::Device device);

using FindFault = Fault (*)(Variants, at::Device);

// False if the variants use the M5's tensor products and do not work. That warns, and rules them out for the process.
bool keeps_tensors(Variants variants, at::Device device, FindFault find_fault = fault_in);

// Earlier calls of this process may then have used them, and later ones do not.
bool have_tensors_failed();

}  // namespace fm
