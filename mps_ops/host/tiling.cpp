#include "host/tiling.h"

#include <c10/util/Exception.h>

#include <algorithm>

namespace fm {
namespace {

constexpr int kStateBytes = 2 * kFloatBytes;  // a row's maximum and sum
constexpr int kMaxDecodeRows = 8;             // per threadgroup; a larger query group is cut into chunks
constexpr int kManyMergedRows = 256;
constexpr int kSmallKernelRegisters = 128;
constexpr int kWidestSlab = 256;      // of a prefill's output, which stays in registers
constexpr int kWidestPairSlab = 128;  // of each of backward_dkv's two outputs
constexpr int kWidthStep = 16;        // the depth of NVIDIA's mma

int next_power_of_two(int value) {
  int power = 1;
  while (power < value) power *= 2;
  return power;
}

int query_rows(const AttentionProblem& problem) { return group_size(problem) * std::max(tokens_of(problem), 1); }
int head_size(const AttentionProblem& problem) { return std::max(problem.key_dim, problem.value_dim); }

int precision_of(const AttentionProblem& problem) {
  return problem.element == Type::float32 ? 1 : problem.is_quantised ? 2 : 0;
}

const Tiling* find_tiling(const std::vector<TilingRule>& rules, const AttentionProblem& problem) {
  const auto rule = std::find_if(rules.begin(), rules.end(), [&](const TilingRule& rule) {
    return bytes_of(problem.element) <= rule.element_bytes && head_size(problem) <= rule.head_size &&
           query_rows(problem) <= rule.rows && (problem.is_quantised || !rule.only_quantised) &&
           rule.heads.holds(problem.batch * problem.kv_heads) && problem.live_keys <= rule.most_keys;
  });
  return rule == rules.end() ? nullptr : &rule->tiling;
}

// A team is a power of two of lanes, and each of them holds whole chunks.
int decode_width(int head_size) {
  const int widest_narrow = kSimdWidth * lane_columns(0);
  return head_size <= widest_narrow ? next_power_of_two(std::max(head_size, 32)) : round_up(head_size, widest_narrow);
}

Library decode_library(const AttentionProblem& problem, const Tiling& tiling) {
  const int width = decode_width(head_size(problem));
  const int rows = next_power_of_two(std::min(query_rows(problem), kMaxDecodeRows));
  const int simdgroup_rows = std::min({rows, tiling.simdgroup_rows, width / lane_columns(width)});
  const int merged_rows = std::min(tiling.buffers, simdgroup_rows);
  const int threads = tiling.simdgroups * kSimdWidth;
  return {.kernel = Kernel::decode,
          .element = problem.element,
          .threads = threads,
          .threadgroup_bytes = threads * merged_rows * lane_columns(width) * kFloatBytes +
                               round_up(tiling.simdgroups * simdgroup_rows * kStateBytes, kChunkBytes),
          .registers = tiling.registers,
          .key_width = width,
          .value_width = width,
          .rows = rows,
          .simdgroup_rows = simdgroup_rows,
          .keys = tiling.keys,
          .buffers = merged_rows};
}

int staged_bytes(const AttentionProblem& problem, int rows, int width) {
  return rows * (width * bytes_of(problem.element) + kChunkBytes);
}

Library prefill_library(const AttentionProblem& problem, const Tiling& tiling, Lowering lowering) {
  const int rows = tiling.simdgroups * tiling.simdgroup_rows;
  const int key_width = round_up(problem.key_dim, kWidthStep);
  const int value_width = round_up(ceil_div(problem.value_dim, ceil_div(problem.value_dim, kWidestSlab)), kWidthStep);
  const int key_bytes = staged_bytes(problem, tiling.keys, key_width);
  const int value_bytes = staged_bytes(problem, tiling.keys, value_width);
  return {.kernel = Kernel::prefill,
          .element = problem.element,
          .lowering = lowering,
          .threads = tiling.simdgroups * kSimdWidth,
          .threadgroup_bytes = staged_bytes(problem, rows, key_width) +
                               (tiling.buffers == 1 ? std::max(key_bytes, value_bytes) : key_bytes + value_bytes),
          .registers = tiling.registers,
          .key_width = key_width,
          .value_width = value_width,
          .rows = rows,
          .simdgroup_rows = tiling.simdgroup_rows,
          .keys = tiling.keys,
          .buffers = tiling.buffers};
}

Library gradient_library(Kernel kernel, const AttentionProblem& problem, const Tiling& tiling, Lowering lowering) {
  const int slabs = kernel == Kernel::backward_dkv ? ceil_div(head_size(problem), kWidestPairSlab) : 1;
  const int key_width = round_up(problem.key_dim, slabs * kWidthStep);
  const int value_width = round_up(problem.value_dim, slabs * kWidthStep);
  const auto pair_bytes = [&](int rows) {
    return staged_bytes(problem, rows, key_width) + staged_bytes(problem, rows, value_width);
  };
  const int rows = tiling.simdgroups * tiling.simdgroup_rows;
  const int record_bytes = tiling.keys * 2 * kChunkBytes;
  const int step_bytes = tiling.buffers == 1 ? staged_bytes(problem, tiling.keys, std::max(key_width, value_width))
                                             : pair_bytes(tiling.keys);
  return {.kernel = kernel,
          .element = problem.element,
          .lowering = lowering,
          .threads = tiling.simdgroups * kSimdWidth,
          .threadgroup_bytes = pair_bytes(rows) + (tiling.buffers == 4 ? 2 : 1) * (step_bytes + record_bytes),
          .registers = tiling.registers,
          .key_width = key_width,
          .value_width = value_width,
          .rows = rows,
          .simdgroup_rows = tiling.simdgroup_rows,
          .keys = tiling.keys,
          .buffers = tiling.buffers,
          .slabs = slabs};
}

ChosenKernel within_limit(const Library& library, const Tiling& tiling, const Profile& profile) {
  TORCH_CHECK(library.threadgroup_bytes <= profile.threadgroup_bytes, "fm_attn: this tiling takes ",
              library.threadgroup_bytes, " bytes of threadgroup memory, and the ", profile.name, " profile allows ",
              profile.threadgroup_bytes);
  return {library, tiling};
}

}  // namespace

ChosenKernel choose_kernel(const AttentionProblem& problem, const Profile& profile) {
  // Returned splits promise float32 throughout, and matrix tiles may round the weights.
  const bool wants_tiles = problem.needs_tiles || (!problem.returns_splits &&
                                                   query_rows(problem) > profile.decode_rows[precision_of(problem)]);
  const Tiling* const tiles = wants_tiles ? find_tiling(profile.prefill, problem) : nullptr;
  const Tiling* const tiling = tiles ? tiles : find_tiling(profile.decode, problem);
  TORCH_INTERNAL_ASSERT(tiling, "the profile has no tiling for this call");
  return within_limit(tiles ? prefill_library(problem, *tiling, profile.lowering) : decode_library(problem, *tiling),
                      *tiling, profile);
}

ChosenKernel choose_tiles(Kernel kernel, const AttentionProblem& problem, const Profile& profile) {
  const Tiling* const tiling =
      find_tiling(kernel == Kernel::backward_dq ? profile.backward_dq : profile.backward_dkv, problem);
  TORCH_INTERNAL_ASSERT(tiling, "the profile has no tiling for this call");
  return within_limit(gradient_library(kernel, problem, *tiling, profile.lowering), *tiling, profile);
}

void check_rule(Kernel kernel, const TilingRule& rule, const Profile& profile) {
  const Tiling& tiling = rule.tiling;
  const auto require = [&](bool holds, const char* what) {
    TORCH_CHECK_VALUE(holds, "a rule of ", name_of(kernel), " has a value out of range in ", what);
  };
  const auto is_power = [](int value, int low, int high) {
    return low <= value && value <= high && value == next_power_of_two(value);
  };
  const bool is_decode = kernel == Kernel::decode, is_apple = profile.lowering == Lowering::apple;
  const int least_side = is_decode ? 1 : is_apple ? kBlock : kWidthStep;
  const bool is_prefill = kernel == Kernel::prefill;
  require((rule.element_bytes == 2 || rule.element_bytes == 4) && 0 < rule.head_size &&
              rule.head_size <= kMaxHeadSize && rule.rows > 0,
          "its bounds");
  require(is_power(tiling.simdgroup_rows, least_side, is_decode ? kMaxDecodeRows : 32), "simdgroup_rows");
  // Decode's rows must find SIMD-groups even where a team has only four lanes.
  require(
      is_power(tiling.simdgroups,
               is_decode ? ceil_div(std::min(rule.rows, kMaxDecodeRows), std::min(tiling.simdgroup_rows, 4)) : 1, 8),
      "simdgroups");
  const int most_buffers = is_decode ? kMaxDecodeRows : is_prefill && is_apple ? 2 : 4;
  require(is_power(tiling.keys, least_side, is_decode ? 16 : 128), "keys");
  require(is_power(tiling.buffers, is_prefill && !is_apple ? 2 : 1, most_buffers), "buffers");
  require(32 <= tiling.registers && tiling.registers <= 255, "registers");
  require(
      0 < tiling.threadgroups_per_core && tiling.threadgroups_per_core <= 64 && tiling.min_split_keys >= kSplitGranule,
      "its split target");

  const AttentionProblem widest{.element = rule.element_bytes == 2 ? Type::float16 : Type::float32,
                                .kv_heads = 1,
                                .key_dim = rule.head_size,
                                // Wider values are cut into slabs, which may be narrower than this.
                                .value_dim = is_prefill ? std::min(rule.head_size, kWidestSlab) : rule.head_size,
                                .params = {.heads = rule.rows, .tokens = 1}};
  const Library library = is_decode    ? decode_library(widest, tiling)
                          : is_prefill ? prefill_library(widest, tiling, profile.lowering)
                                       : gradient_library(kernel, widest, tiling, profile.lowering);
  require(library.threadgroup_bytes <= profile.threadgroup_bytes, "its threadgroup memory");
}

// It stages nothing, so one library serves every head size.
Library backward_rows_library(const AttentionProblem& problem) {
  return {.kernel = Kernel::backward_rows,
          .element = problem.element,
          .threads = 8 * kSimdWidth,
          .registers = kSmallKernelRegisters,
          .value_width = kWidestSlab,
          .rows = 64,
          .keys = kSplitGranule};
}

// Each thread has about 8 loads in flight.
Library label_library(Type element, int keys) {
  const int simdgroups = std::clamp(keys / 8, 1, 8);
  return {.kernel = Kernel::mask_blocks,
          .element = element,
          .threads = simdgroups * kSimdWidth,
          .threadgroup_bytes = simdgroups * 2 * int(sizeof(uint32_t)),
          .registers = kSmallKernelRegisters,
          .keys = keys};
}

// The work is a wait for memory. Few rows are spread thin, to have all their loads in flight at once. Many would then
// take longer to start than to merge.
Library reduce_library(const ReduceProblem& problem) {
  const ReduceParams& params = problem.params;
  const bool has_many_rows = int64_t(problem.batch) * params.heads * params.tokens >= kManyMergedRows;
  const int lane_columns = has_many_rows ? (params.value_dim > 2 * kSimdWidth ? 4 : 2) : 1;
  const int simdgroups = params.splits <= 8 ? 1 : has_many_rows ? 4 : 8;
  return {.kernel = Kernel::reduce,
          .element = problem.element,
          .threads = simdgroups * kSimdWidth,
          .threadgroup_bytes = simdgroups * (lane_columns * kSimdWidth * kFloatBytes + kStateBytes),
          .registers = kSmallKernelRegisters,
          .value_width = lane_columns * kSimdWidth};
}

Library append_library(const AppendProblem& problem) {
  return {.kernel = Kernel::kv_append,
          .element = problem.unit,
          .quantised = problem.is_quantised,
          .threads = 4 * kSimdWidth,
          .registers = kSmallKernelRegisters};
}

Library probe_library() {
  return {.kernel = Kernel::probe,
          .element = Type::float32,
          .threads = kSimdWidth,
          .threadgroup_bytes = kBlock * kBlock * kFloatBytes,
          .registers = kSmallKernelRegisters};
}

}  // namespace fm
