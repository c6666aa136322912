// Carries out a checked call on the device that holds its tensors.
#pragma once

#include "host/call.h"
#include "host/plan/variant.h"

namespace fm {

// Only the check on first use gives `on_trial`: the variants that it is trying, which the plan must then launch.
void execute(AttentionCall call, const AttentionResults& results, Variants on_trial = {});
void execute(BackwardCall call, const Gradients& gradients, Variants on_trial = {});
void execute(const ReduceCall& call, Variants on_trial = {});
void execute(const AppendCall& call, Variants on_trial = {});
void execute(StepCall call, const AttentionResults& results);

}  // namespace fm
