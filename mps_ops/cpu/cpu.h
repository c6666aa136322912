// The CPU back end. No attention that arrives here has an empty result.
#pragma once

#include "host/call.h"

namespace fm::cpu {

// The last stride of q, k and v is 1.
void attend(const AttentionCall& call, const AttentionResults& results);

// Takes the sequences one at a time. Their starts and lengths have been checked.
void attend_packed(const AttentionCall& call, const AttentionResults& results);

// The last stride of q, k, v, `out` and `grad_out` is 1. There may be no keys.
void differentiate(const BackwardCall& call, const Gradients& gradients);

void differentiate_packed(const BackwardCall& call, const Gradients& gradients);

// For `Scoring::mask_summary`.
at::Tensor summarize(const at::Tensor& mask);

void reduce(const ReduceCall& call);

void append(const AppendCall& call);

}  // namespace fm::cpu
