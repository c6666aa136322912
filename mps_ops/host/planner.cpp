#include "host/planner.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <cmath>

#include "kernels/visibility.h"

namespace fm {
namespace {

constexpr int kFloatBytes = sizeof(float);
constexpr int kStateBytes = 2 * kFloatBytes;  // a row's maximum and sum
constexpr int kMaxDecodeRows = 8;             // per threadgroup; a larger query group is cut into chunks
constexpr int kSmallKernelRegisters = 128;

int next_power_of_two(int value) {
  int power = 1;
  while (power < value) power *= 2;
  return power;
}

int group_size(const AttentionProblem& problem) { return problem.params.heads / problem.kv_heads; }
int query_rows(const AttentionProblem& problem) { return group_size(problem) * problem.params.tokens; }
int head_size(const AttentionProblem& problem) { return std::max(problem.key_dim, problem.value_dim); }

const Tiling& choose_tiling(const std::vector<TilingRule>& rules, const AttentionProblem& problem) {
  const auto rule = std::find_if(rules.begin(), rules.end(), [&](const TilingRule& rule) {
    return bytes_of(problem.element) <= rule.element_bytes && head_size(problem) <= rule.head_size &&
           query_rows(problem) <= rule.rows;
  });
  TORCH_INTERNAL_ASSERT(rule != rules.end(), "the profile has no tiling for this call");
  return rule->tiling;
}

Library decode_library(const AttentionProblem& problem, const Tiling& tiling) {
  const int width = next_power_of_two(head_size(problem));
  const int rows = next_power_of_two(std::min(query_rows(problem), kMaxDecodeRows));
  const int simdgroup_rows = std::min({rows, tiling.simdgroup_rows, width / kLaneColumns});
  const int merged_rows = std::min(tiling.buffers, simdgroup_rows);
  const int threads = tiling.simdgroups * kSimdWidth;
  return {.kernel = Kernel::decode,
          .element = problem.element,
          .threads = threads,
          .threadgroup_bytes = threads * merged_rows * kLaneColumns * kFloatBytes +
                               round_up(tiling.simdgroups * simdgroup_rows * kStateBytes, kChunkBytes),
          .registers = tiling.registers,
          .key_width = width,
          .value_width = width,
          .rows = rows,
          .simdgroup_rows = simdgroup_rows,
          .keys = tiling.keys,
          .buffers = merged_rows};
}

Library prefill_library(const AttentionProblem& problem, const Tiling& tiling, Lowering lowering) {
  const auto staged_bytes = [&](int rows, int dim) { return rows * (dim * bytes_of(problem.element) + kChunkBytes); };
  const int rows = tiling.simdgroups * tiling.simdgroup_rows;
  const int key_bytes = staged_bytes(tiling.keys, problem.key_dim);
  const int value_bytes = staged_bytes(tiling.keys, problem.value_dim);
  return {.kernel = Kernel::prefill,
          .element = problem.element,
          .lowering = lowering,
          .threads = tiling.simdgroups * kSimdWidth,
          .threadgroup_bytes = staged_bytes(rows, problem.key_dim) +
                               (tiling.buffers == 1 ? std::max(key_bytes, value_bytes) : key_bytes + value_bytes),
          .registers = tiling.registers,
          .key_width = problem.key_dim,
          .value_width = problem.value_dim,
          .rows = rows,
          .simdgroup_rows = tiling.simdgroup_rows,
          .keys = tiling.keys,
          .buffers = tiling.buffers};
}

// Multiply-adds for one key in one threadgroup. A few rows wait on memory as long as 16 would compute.
double products_per_key(const Library& library) {
  return double(std::max(library.rows, 16)) * (library.key_width + library.value_width);
}

// A command buffer cannot end inside a threadgroup, and a lone one may get only a quarter of its core's speed.
int fewest_splits(const AttentionProblem& problem, const Library& library, const Profile& profile) {
  return int(4 * products_per_key(library) * problem.live_keys / profile.products_per_core) + 1;
}

// Work of an eighth of the limit already ends its command buffer, so that a run of such calls does not add up.
std::optional<Grid> command_buffer_for(const Launch& launch, int keys, const Target& target) {
  const Grid grid = launch.grid;
  const double fitting =
      target.profile.products_per_core * target.cores / (products_per_key(launch.variant.library) * keys);
  if (8 * double(grid.x) * double(grid.y) * double(grid.z) <= fitting) return std::nullopt;
  const int64_t count = int64_t(fitting);
  return Grid{std::clamp<int64_t>(count, 1, grid.x), std::clamp<int64_t>(count / grid.x, 1, grid.y),
              std::clamp<int64_t>(count / grid.x / grid.y, 1, grid.z)};
}

// Rounds down, since a few threadgroups more than the GPU holds at once would take a whole second wave.
int choose_splits(const AttentionProblem& problem, const Library& library, const Tiling& tiling, const Target& target,
                  int row_tiles) {
  if (problem.returns_splits) return problem.params.splits;
  if (!problem.may_split) return 1;
  if (target.profile.splits) return *target.profile.splits;
  const int64_t threadgroups = int64_t(problem.batch) * problem.kv_heads * row_tiles;
  const int64_t to_fill = std::llround(tiling.threadgroups_per_core * target.cores) / threadgroups;
  const int wanted = std::max(int(std::min<int64_t>(to_fill, problem.live_keys / tiling.min_split_keys)),
                              fewest_splits(problem, library, target.profile));
  if (wanted <= 1) return 1;
  const int granule = library.kernel == Kernel::decode ? kSplitGranule : library.keys;
  return ceil_div(problem.live_keys, even_split_length(problem.live_keys, wanted, granule));
}

Variant specialise(const Library& library, const AttentionProblem& problem) {
  Variant variant{library};
  variant.constant(FM_CONSTANT_GROUP_SIZE) = group_size(problem);
  variant.constant(FM_CONSTANT_KEY_DIM) = problem.key_dim;
  variant.constant(FM_CONSTANT_VALUE_DIM) = problem.value_dim;
  variant.constant(FM_CONSTANT_SCALE_SIGN) = problem.scale_sign;
  variant.constant(FM_CONSTANT_ALIGNED_OUTPUT) = problem.aligned_output;
  return variant;
}

Binding bind_if(bool used, int slot, Operand operand) { return {slot, used ? operand : Operand::none}; }

void rebind(Launch& launch, Binding replacement) {
  for (Binding& binding : launch.bindings) {
    if (binding.slot == replacement.slot) binding = replacement;
  }
}

// Sends the plan's one launch to scratch memory, and adds the launch that merges the splits from there.
void merge_through_scratch(Plan& plan, const AttentionProblem& problem) {
  const AttentionParams& whole = problem.params;
  const int64_t token_stride = int64_t(plan.splits) * problem.value_dim;
  const int64_t states = int64_t(problem.batch) * whole.heads * whole.tokens * plan.splits;
  const int64_t max_offset = states * problem.value_dim * kFloatBytes;
  const int64_t sum_offset = max_offset + states * kFloatBytes;
  plan.scratch_bytes = sum_offset + states * kFloatBytes;

  Launch& attend = plan.launches.front();
  auto& params = std::get<AttentionParams>(attend.params);
  params.out = {token_stride * whole.tokens * whole.heads, token_stride * whole.tokens, token_stride, 1};
  params.writes_stats = true;
  attend.variant.constant(FM_CONSTANT_ALIGNED_OUTPUT) = true;
  rebind(attend, {FM_SLOT_OUT, Operand::scratch});
  rebind(attend, {FM_SLOT_ROW_MAX, Operand::scratch, max_offset});
  rebind(attend, {FM_SLOT_ROW_SUM, Operand::scratch, sum_offset});

  const ReduceParams merged{.out = whole.out,
                            .heads = whole.heads,
                            .tokens = whole.tokens,
                            .splits = plan.splits,
                            .value_dim = problem.value_dim,
                            .writes_stats = whole.writes_stats};
  Launch merge = plan_reduce({problem.element, problem.batch, merged}).launches.front();
  rebind(merge, {FM_SLOT_SPLIT_OUT, Operand::scratch});
  rebind(merge, {FM_SLOT_SPLIT_MAX, Operand::scratch, max_offset});
  rebind(merge, {FM_SLOT_SPLIT_SUM, Operand::scratch, sum_offset});
  plan.launches.push_back(merge);
}

}  // namespace

Plan plan_attention(const AttentionProblem& problem, const Target& target) {
  const Profile& profile = target.profile;
  // Returned splits promise float32 throughout, and matrix tiles may round the weights.
  const bool decodes =
      problem.returns_splits || query_rows(problem) <= profile.decode_rows[problem.element == Type::float32];
  const Tiling& tiling = choose_tiling(decodes ? profile.decode : profile.prefill, problem);
  Library library = decodes ? decode_library(problem, tiling) : prefill_library(problem, tiling, profile.lowering);
  TORCH_CHECK(library.threadgroup_bytes <= profile.threadgroup_bytes, "fm_attn: this tiling takes ",
              library.threadgroup_bytes, " bytes of threadgroup memory, and the ", profile.name, " profile allows ",
              profile.threadgroup_bytes);

  AttentionParams params = problem.params;
  params.row_tiles = ceil_div(query_rows(problem), library.rows);
  params.splits = choose_splits(problem, library, tiling, target, params.row_tiles);
  library.partial = problem.returns_splits || params.splits > 1;

  Plan plan;
  plan.splits = params.splits;
  plan.launches.push_back({specialise(library, problem),
                           {problem.kv_heads, int64_t(params.row_tiles) * params.splits, problem.batch},
                           params,
                           {{FM_SLOT_Q, Operand::q},
                            bind_if(params.key_limit > 0, FM_SLOT_K, Operand::k),
                            bind_if(params.key_limit > 0, FM_SLOT_V, Operand::v),
                            bind_if(params.kv_len.words, FM_SLOT_KV_LEN, Operand::kv_len),
                            bind_if(params.kv_start.words, FM_SLOT_KV_START, Operand::kv_start),
                            {FM_SLOT_OUT, Operand::out},
                            bind_if(params.writes_stats, FM_SLOT_ROW_MAX, Operand::row_max),
                            bind_if(params.writes_stats, FM_SLOT_ROW_SUM, Operand::row_sum)}});
  Launch& launch = plan.launches.front();
  launch.command_buffer = command_buffer_for(launch, ceil_div(std::max(problem.live_keys, 1), plan.splits), target);
  if (library.partial && !problem.returns_splits) merge_through_scratch(plan, problem);
  return plan;
}

Plan plan_reduce(const ReduceProblem& problem) {
  ReduceParams params = problem.params;
  params.column_blocks = ceil_div(params.value_dim, kSimdWidth);
  // The work is a wait for memory, so many splits are shared among SIMD-groups to have all loads in flight at once.
  const int simdgroups = params.splits <= 8 ? 1 : 8;
  const Library library{.kernel = Kernel::reduce,
                        .element = problem.element,
                        .threads = simdgroups * kSimdWidth,
                        .threadgroup_bytes = simdgroups * (kSimdWidth * kFloatBytes + kStateBytes),
                        .registers = kSmallKernelRegisters};
  Plan plan;
  plan.launches.push_back({{library},
                           {int64_t(params.column_blocks) * params.tokens, params.heads, problem.batch},
                           params,
                           {{FM_SLOT_SPLIT_OUT, Operand::split_out},
                            {FM_SLOT_SPLIT_MAX, Operand::split_max},
                            {FM_SLOT_SPLIT_SUM, Operand::split_sum},
                            {FM_SLOT_MERGED_OUT, Operand::out},
                            bind_if(params.writes_stats, FM_SLOT_MERGED_MAX, Operand::row_max),
                            bind_if(params.writes_stats, FM_SLOT_MERGED_SUM, Operand::row_sum)}});
  return plan;
}

Plan plan_append(const AppendProblem& problem) {
  constexpr int kTokensPerThreadgroup = 4;  // one for each SIMD-group
  const Library library{.kernel = Kernel::kv_append,
                        .element = problem.unit,
                        .threads = kTokensPerThreadgroup * kSimdWidth,
                        .registers = kSmallKernelRegisters};
  Plan plan;
  plan.launches.push_back({{library},
                           {ceil_div(problem.params.tokens, kTokensPerThreadgroup), problem.kv_heads, problem.batch},
                           problem.params,
                           {{FM_SLOT_K_NEW, Operand::k_new},
                            {FM_SLOT_V_NEW, Operand::v_new},
                            bind_if(problem.params.position.words, FM_SLOT_POSITION, Operand::position),
                            {FM_SLOT_K_CACHE, Operand::k},
                            {FM_SLOT_V_CACHE, Operand::v}}});
  return plan;
}

Plan plan_probe() {
  const Library library{.kernel = Kernel::probe,
                        .element = Type::float32,
                        .threads = kSimdWidth,
                        .threadgroup_bytes = kBlock * kBlock * kFloatBytes,
                        .registers = kSmallKernelRegisters};
  Plan plan;
  plan.launches.push_back({{library}, {1, 1, 1}, ProbeParams{}, {{FM_SLOT_ELEMENTS, Operand::out}}});
  return plan;
}

}  // namespace fm
