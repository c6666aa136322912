// Carries out a checked call on the device that holds its tensors.
#pragma once

#include "host/call.h"

namespace fm {

void execute(AttentionCall call, const AttentionResults& results);
void execute(BackwardCall call, const Gradients& gradients);
void execute(const ReduceCall& call);
void execute(const AppendCall& call);
void execute(StepCall call, const AttentionResults& results);

}  // namespace fm
