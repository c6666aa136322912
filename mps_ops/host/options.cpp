#include "host/options.h"

#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <cmath>

namespace fm {
namespace {

// Beyond these a softcap's inverse would leave float32's normal range, and the result no longer changes.
constexpr double kLeastSoftcap = 1e-30, kMostSoftcap = 1e30;

int checked_side(const char* side, int64_t size) {
  TORCH_CHECK_VALUE(size >= -1, "window_size's ", side, " side is ", size,
                    ", but it must be at least 0, or -1 for open");
  return size < 0 ? kUnlimitedReach : int(std::min<int64_t>(size, kUnlimitedReach));
}

bool is_float32_or_like(const at::Tensor& numbers, const at::Tensor& q) {
  return numbers.scalar_type() == at::kFloat || numbers.scalar_type() == q.scalar_type();
}

at::Tensor checked_per_head(Argument numbers, const at::Tensor& q) {
  check_same_device(numbers, {"q", q});
  TORCH_CHECK_TYPE(numbers.tensor.is_floating_point(), numbers.name, " has dtype ", dtype_of(numbers.tensor),
                   ", but it must be a floating-point tensor");
  return is_float32_or_like(numbers.tensor, q) ? numbers.tensor : numbers.tensor.to(at::kFloat);
}

}  // namespace

float checked_scale(std::optional<double> scale, const at::Tensor& q) {
  if (!scale) return float(1 / std::sqrt(double(q.size(-1))));
  TORCH_CHECK_VALUE(std::abs(*scale) <= std::numeric_limits<float>::max(), "scale is ", *scale,
                    ", but it must be finite in float32");
  return float(*scale);
}

Reach checked_reach(bool causal, int64_t window_left, int64_t window_right) {
  const Reach window{checked_side("left", window_left), checked_side("right", window_right)};
  return {window.back, causal ? 0 : window.ahead};
}

Scoring checked_scoring(const at::Tensor& q, int64_t sequences, std::optional<double> scale,
                        std::optional<double> softcap, const OptionalTensor& sinks, const OptionalTensor& slopes) {
  const int64_t heads = q.size(1);
  Scoring scoring{checked_scale(scale, q)};
  if (softcap) {
    TORCH_CHECK_VALUE(*softcap > 0, "softcap is ", *softcap, ", but it must be above 0, or None");
    scoring.softcap = float(std::clamp(*softcap, kLeastSoftcap, kMostSoftcap));
  }
  if (sinks) {
    check_shape({"sinks", *sinks}, {heads});
    scoring.sinks = checked_per_head({"sinks", *sinks}, q);
  }
  if (slopes) {
    TORCH_CHECK_VALUE(slopes->sizes().equals({heads}) || slopes->sizes().equals({sequences, heads}),
                      "alibi_slopes has shape ", slopes->sizes(), ", but it must be [", heads, "] or [", sequences,
                      ", ", heads, "]");
    scoring.slopes = checked_per_head({"alibi_slopes", *slopes}, q).expand({sequences, heads});
  }
  return scoring;
}

Dropout checked_dropout(double chance, const OptionalTensor& seed, const at::Tensor& q) {
  TORCH_CHECK_VALUE(0 <= chance && chance < 1, "dropout_p is ", chance, ", but it must be at least 0 and below 1");
  if (chance == 0) return {};
  TORCH_CHECK_TYPE(seed && seed->scalar_type() == at::kLong && seed->dim() == 0, "dropout_p is ", chance,
                   ", so dropout_seed must be an int64 scalar tensor");
  check_same_device({"dropout_seed", *seed}, {"q", q});
  return {*seed, uint32_t(std::ldexp(chance, 32)), float(1 - chance)};
}

at::Tensor checked_mask(const at::Tensor& mask, const at::Tensor& q, int64_t keys) {
  check_same_device({"mask", mask}, {"q", q});
  TORCH_CHECK_TYPE(mask.scalar_type() == at::kBool || is_float32_or_like(mask, q), "mask has dtype ", dtype_of(mask),
                   ", but it must be bool, float32 or q's, ", dtype_of(q));
  const std::array<int64_t, 4> scores = {q.size(0), q.size(1), q.size(2), keys};
  TORCH_CHECK_VALUE(at::is_expandable_to(mask.sizes(), scores), "mask has shape ", mask.sizes(),
                    ", but it must broadcast to [B, H, T, S], ", at::IntArrayRef(scores));
  return mask.expand(scores);
}

}  // namespace fm
