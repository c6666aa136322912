// Checks the options that decide what a query sees and how it scores it, and gives them in a call's form.
#pragma once

#include "host/check.h"

namespace fm {

// 1/sqrt(D) if none is given.
float checked_scale(std::optional<double> scale, const at::Tensor& q);

// A side of the window is open at -1.
Reach checked_reach(bool causal, int64_t window_left, int64_t window_right);

// `q` is 4-D. Slopes may have a row for each of `sequences`.
Scoring checked_scoring(const at::Tensor& q, int64_t sequences, std::optional<double> scale,
                        std::optional<double> softcap, const OptionalTensor& sinks, const OptionalTensor& slopes);

// A view of the mask as [B, H, T, S].
at::Tensor checked_mask(const at::Tensor& mask, const at::Tensor& q, int64_t keys);

Dropout checked_dropout(double chance, const OptionalTensor& seed, const at::Tensor& q);

}  // namespace fm
