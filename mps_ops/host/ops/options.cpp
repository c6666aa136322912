#include "host/ops/options.h"

#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <cmath>

namespace fm {
namespace {

// Beyond these a softcap's inverse would leave float32's normal range, and the result no longer changes.
constexpr double kMinSoftcap = 1e-30, kMaxSoftcap = 1e30;

constexpr int kMaxWantedSplits = 128;

int checked_side(const char* side, int64_t size) {
  TORCH_CHECK_VALUE(size >= -1, "window_size's ", side, " side is ", size,
                    ", but it must be at least 0, or -1 for open");
  return size < 0 ? kOpenWindow : int(std::min<int64_t>(size, kOpenWindow));
}

Window checked_window(const Options& options) {
  const Window window{checked_side("left", options.window_left), checked_side("right", options.window_right)};
  return {window.left, options.causal ? 0 : window.right};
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

at::Tensor checked_mask(const at::Tensor& mask, const at::Tensor& q, int64_t keys) {
  check_same_device({"mask", mask}, {"q", q});
  TORCH_CHECK_TYPE(mask.scalar_type() == at::kBool || is_float32_or_like(mask, q), "mask has dtype ", dtype_of(mask),
                   ", but it must be bool, float32 or q's, ", dtype_of(q));
  const std::array<int64_t, 4> scores = {q.size(0), q.size(1), q.size(2), keys};
  TORCH_CHECK_VALUE(at::is_expandable_to(mask.sizes(), scores), "mask has shape ", mask.sizes(),
                    ", but it must broadcast to [B, H, T, S], ", at::IntArrayRef(scores));
  return mask.expand(scores);
}

int transform_of(const Scoring& scoring) {
  if (scoring.params.softcap > 0) return kCapProduct;
  const bool has_bias = (scoring.mask.defined() && scoring.mask.is_floating_point()) || scoring.slopes.defined();
  // GPUs flush a subnormal unit to zero, and zero times the -inf of a hidden score would be NaN.
  return has_bias || scoring.params.scale < std::numeric_limits<float>::min() ? kScaleProduct : kKeepProduct;
}

Scoring checked_scoring(const at::Tensor& q, int64_t sequences, int64_t keys, const Options& options) {
  const int64_t heads = q.size(1);
  Scoring scoring = {};
  ScoreParams& params = scoring.params;
  const double scale = options.scale.value_or(1 / std::sqrt(double(q.size(3))));
  TORCH_CHECK_VALUE(std::abs(scale) <= std::numeric_limits<float>::max(), "scale is ", scale,
                    ", but it must be finite in float32");
  params.scale = float(scale);
  if (const auto& softcap = options.softcap) {
    TORCH_CHECK_VALUE(*softcap > 0, "softcap is ", *softcap, ", but it must be above 0, or None");
    params.softcap = float(std::clamp(*softcap, kMinSoftcap, kMaxSoftcap));
    params.inverse_softcap = 1 / params.softcap;
  }
  if (options.mask) scoring.mask = checked_mask(*options.mask, q, keys);
  if (const auto& sinks = options.sinks) {
    check_shape({"sinks", *sinks}, {heads});
    scoring.sinks = checked_per_head({"sinks", *sinks}, q);
  }
  if (const auto& slopes = options.alibi_slopes) {
    TORCH_CHECK_VALUE(slopes->sizes().equals({heads}) || slopes->sizes().equals({sequences, heads}),
                      "alibi_slopes has shape ", slopes->sizes(), ", but it must be [", heads, "] or [", sequences,
                      ", ", heads, "]");
    scoring.slopes = checked_per_head({"alibi_slopes", *slopes}, q).expand({sequences, heads});
  }
  set_transform(scoring, transform_of(scoring));
  return scoring;
}

Dropout checked_dropout(double chance, const OptionalTensor& seed, const at::Tensor& q) {
  TORCH_CHECK_VALUE(0 <= chance && chance < 1, "dropout_p is ", chance, ", but it must be at least 0 and below 1");
  if (chance == 0) return {};
  TORCH_CHECK_TYPE(seed && seed->scalar_type() == at::kLong && seed->dim() == 0, "dropout_p is ", chance,
                   ", so dropout_seed must be an int64 scalar tensor");
  check_same_device({"dropout_seed", *seed}, {"q", q});
  return {*seed, {.threshold = uint32_t(std::ldexp(chance, 32)), .first_batch = 0, .boost = 1 / float(1 - chance)}};
}

}  // namespace

void set_transform(Scoring& scoring, int transform) {
  ScoreParams& params = scoring.params;
  scoring.transform = transform;
  params.unit = transform == kKeepProduct ? params.scale : 1;
  params.unit_log2 = float(std::min<double>(params.unit * M_LOG2E, std::numeric_limits<float>::max()));
}

std::string options_schema(OptionUsers op) {
  std::string schema;
#define FM_DESCRIBE(Type, name, type, fallback, users) \
  if ((users) & op) schema += ", " type " " #name "=" fallback;
  FM_FOR_EACH_OPTION(FM_DESCRIBE)
#undef FM_DESCRIBE
  return schema;
}

Options read_options(Arguments& arguments, OptionUsers op) {
  Options options;
#define FM_READ(Type, name, type, fallback, users) \
  if ((users) & op) options.name = arguments.take<Type>();
  FM_FOR_EACH_OPTION(FM_READ)
#undef FM_READ
  return options;
}

AttentionCall checked_call(const at::Tensor& q, KVView kv, int64_t sequences, const Options& options) {
  TORCH_CHECK_VALUE(0 <= options.num_splits && options.num_splits <= kMaxWantedSplits, "num_splits is ",
                    options.num_splits, ", but it must be from 0 to ", kMaxWantedSplits);
  const int keys = kv.slots;
  return {.q = q,
          .kv = std::move(kv),
          .window = checked_window(options),
          .scoring = checked_scoring(q, sequences, keys, options),
          .dropout = checked_dropout(options.dropout_p, options.dropout_seed, q),
          .wanted_splits = int(options.num_splits)};
}

}  // namespace fm
