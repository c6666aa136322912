#include "host/planner.h"

#include <algorithm>
#include <cmath>

#include "host/tiling.h"

namespace fm {
namespace {

// A mask over fewer keys than this is read in less time than a launch to label it takes.
constexpr int kFewestLabelledKeys = 256;

// The cost of reading a mask's entry, or a sequence's start, as so many multiply-adds.
constexpr double kProductsPerEntry = 64;

// How the work falls into threadgroups, before the keys are split.
struct Tiles {
  int across;    // key/value heads and slabs
  int rows;      // row tiles in the grid
  int64_t busy;  // threadgroups that have rows, roughly
  int keys;      // a bound on those that one of them takes
};

Tiles count_tiles(const AttentionProblem& problem, const Library& library) {
  const AttentionParams& params = problem.params;
  const int across = problem.kv_heads * ceil_div(problem.value_dim, library.value_width);
  const int rows = params.tokens * group_size(problem), sequences = params.packing.sequences;
  const int full_tiles = ceil_div(rows, library.rows);
  const int tile_tokens = std::min(tokens_of(problem), library.rows / group_size(problem) + 2);
  return {.across = across,
          .rows = problem.features.is_packed ? rows / library.rows + sequences + 1 : full_tiles,  // see sequence.h
          .busy = int64_t(across) * std::max(full_tiles, sequences) * problem.batch,
          .keys = std::min(problem.live_keys, params.reach.back + tile_tokens + params.reach.ahead)};
}

// Multiply-adds in one threadgroup. A few rows wait on memory as long as 16 would compute.
double products_of(const Library& library, int keys) {
  return double(std::max(library.rows, 16)) * (library.key_width + library.value_width) * keys;
}

int choose_splits(const AttentionProblem& problem, const ChosenKernel& kernel, Tiles tiles, const Target& target) {
  if (problem.returns_splits) return problem.params.splits;
  if (!problem.may_split) return 1;
  if (target.profile.splits) return *target.profile.splits;
  // Rounds down, since a few threadgroups more than the GPU holds at once would take a whole second wave.
  const int64_t to_fill = std::llround(kernel.tiling.threadgroups_per_core * target.cores) / tiles.busy;
  // A command buffer cannot end inside a threadgroup, and a lone one may get only a quarter of its core's speed.
  const int fewest = int(4 * products_of(kernel.library, tiles.keys) / target.profile.products_per_core) + 1;
  const int wanted = std::max(int(std::min<int64_t>(to_fill, tiles.keys / kernel.tiling.min_split_keys)), fewest);
  if (wanted == 1) return 1;
  const bool whole_steps = kernel.library.kernel == Kernel::prefill || problem.features.mask != kAbsent;
  return ceil_div(tiles.keys,
                  even_split_length(tiles.keys, wanted, whole_steps ? keys_per_step(kernel.library) : kSplitGranule));
}

// Work of an eighth of the limit already ends its command buffer, so that a run of such calls does not add up.
std::optional<Grid> command_buffer_for(Grid grid, double products_each, const Target& target) {
  const double fitting = target.profile.products_per_core * target.cores / products_each;
  if (8 * double(grid.x) * double(grid.y) * double(grid.z) <= fitting) return std::nullopt;
  const int64_t count = int64_t(fitting);
  return Grid{std::clamp<int64_t>(count, 1, grid.x), std::clamp<int64_t>(count / grid.x, 1, grid.y),
              std::clamp<int64_t>(count / grid.x / grid.y, 1, grid.z)};
}

Variant specialise(const Library& library, const AttentionProblem& problem) {
  Variant variant{library};
  variant.constant(FM_CONSTANT_GROUP_SIZE) = group_size(problem);
  variant.constant(FM_CONSTANT_KEY_DIM) = problem.key_dim;
  variant.constant(FM_CONSTANT_VALUE_DIM) = problem.value_dim;
  variant.constant(FM_CONSTANT_TRANSFORM) = problem.features.transform;
  variant.constant(FM_CONSTANT_ALIGNED_OUTPUT) = problem.aligned_output;
  variant.constant(FM_CONSTANT_MASK) = problem.features.mask;
  variant.constant(FM_CONSTANT_SINKS) = problem.features.sinks;
  variant.constant(FM_CONSTANT_SLOPES) = problem.features.slopes;
  variant.constant(FM_CONSTANT_RING) = problem.features.is_ring;
  variant.constant(FM_CONSTANT_PACKED) = problem.features.is_packed;
  return variant;
}

Binding bind_if(bool used, int slot, Operand operand) { return {slot, used ? operand : Operand::none}; }

decltype(Launch::bindings) attention_bindings(const AttentionProblem& problem) {
  const AttentionParams& params = problem.params;
  const Features& features = problem.features;
  return {{FM_SLOT_Q, Operand::q},
          bind_if(params.key_limit > 0, FM_SLOT_K, Operand::k),
          bind_if(params.key_limit > 0, FM_SLOT_V, Operand::v),
          bind_if(params.kv_len.words, FM_SLOT_KV_LEN, Operand::kv_len),
          bind_if(params.kv_start.words, FM_SLOT_KV_START, Operand::kv_start),
          {FM_SLOT_OUT, Operand::out},
          bind_if(params.writes_stats, FM_SLOT_ROW_MAX, Operand::row_max),
          bind_if(params.writes_stats, FM_SLOT_ROW_SUM, Operand::row_sum),
          bind_if(features.is_packed, FM_SLOT_QUERY_STARTS, Operand::query_starts),
          bind_if(features.is_packed, FM_SLOT_KEY_STARTS, Operand::key_starts),
          bind_if(features.mask, FM_SLOT_MASK, Operand::mask),
          {FM_SLOT_LABELS, Operand::none},
          bind_if(features.sinks, FM_SLOT_SINKS, Operand::sinks),
          bind_if(features.slopes, FM_SLOT_SLOPES, Operand::slopes)};
}

void rebind(Launch& launch, Binding replacement) {
  for (Binding& binding : launch.bindings) {
    if (binding.slot == replacement.slot) binding = replacement;
  }
}

// Gives the offset of `bytes` new bytes of the plan's scratch memory.
int64_t reserve_scratch(Plan& plan, int64_t bytes) {
  const int64_t offset = round_up<int64_t>(plan.scratch_bytes, kChunkBytes);
  plan.scratch_bytes = offset + bytes;
  return offset;
}

Span reachable_from_first_token(const AttentionParams& params) {
  const Span lengths =
      params.kv_len.words ? Span{0, params.key_limit} : Span{params.kv_len.offset, params.kv_len.offset};
  // One row of the mask may serve all tokens, and then it reaches as far as the last one does.
  const int last_token = params.mask.token ? 0 : params.tokens - 1;
  return {lengths.begin - params.tokens - params.reach.back,
          lengths.end - params.tokens + last_token + params.reach.ahead + 1};
}

// Gives the launch that labels the mask's tiles for `attend`. What the mask broadcasts over shares its labels.
Launch label_mask(Plan& plan, Launch& attend, const AttentionProblem& problem, const Target& target) {
  auto& params = std::get<AttentionParams>(attend.params);
  const Strides& mask = params.mask;
  const Library library = label_library(attend.variant.library);
  const int64_t batch = mask.batch ? problem.batch : 1, row_tiles = mask.token ? params.row_tiles : 1;
  const int kv_heads = mask.head ? problem.kv_heads : 1;
  params.label_pairs = ceil_div(problem.stored_keys, kTilesPerLabel * library.keys);
  const int64_t words = 2 * params.label_pairs;
  params.labels = {mask.batch ? kv_heads * row_tiles * words : 0, mask.head ? row_tiles * words : 0,
                   mask.token ? words : 0, 0};
  const int64_t offset = reserve_scratch(plan, batch * kv_heads * row_tiles * words * int64_t(sizeof(uint32_t)));
  rebind(attend, {FM_SLOT_LABELS, Operand::scratch, offset});

  Variant variant{library};
  variant.constant(FM_CONSTANT_MASK) = problem.features.mask;
  const Grid grid{params.label_pairs, row_tiles, batch * kv_heads};
  const int tile_rows = attend.variant.library.rows;
  return {variant,
          grid,
          LabelParams{.mask = mask,
                      .labels = params.labels,
                      .kv_heads = kv_heads,
                      .mask_heads = mask.head ? group_size(problem) : 1,
                      .tokens = mask.token ? params.tokens : 1,
                      .keys = problem.stored_keys,
                      .group_size = group_size(problem),
                      .tile_rows = tile_rows,
                      .reachable = reachable_from_first_token(params)},
          {{FM_SLOT_MASK_TO_LABEL, Operand::mask}, {FM_SLOT_NEW_LABELS, Operand::scratch, offset}},
          command_buffer_for(grid, kProductsPerEntry * kTilesPerLabel * library.keys * tile_rows, target)};
}

// Sends the results of `attend` to scratch memory, and gives the launch that merges the splits from there.
Launch merge_through_scratch(Plan& plan, Launch& attend, const AttentionProblem& problem) {
  const AttentionParams& whole = problem.params;
  const int64_t token_stride = int64_t(plan.splits) * problem.value_dim;
  const int64_t states = int64_t(problem.batch) * whole.heads * whole.tokens * plan.splits;
  const int64_t out_offset = reserve_scratch(plan, states * problem.value_dim * kFloatBytes);
  const int64_t max_offset = reserve_scratch(plan, states * kFloatBytes);
  const int64_t sum_offset = reserve_scratch(plan, states * kFloatBytes);

  auto& params = std::get<AttentionParams>(attend.params);
  params.out = {token_stride * whole.tokens * whole.heads, token_stride * whole.tokens, token_stride, 1};
  params.writes_stats = true;
  attend.variant.constant(FM_CONSTANT_ALIGNED_OUTPUT) = problem.value_dim % 4 == 0;
  rebind(attend, {FM_SLOT_OUT, Operand::scratch, out_offset});
  rebind(attend, {FM_SLOT_ROW_MAX, Operand::scratch, max_offset});
  rebind(attend, {FM_SLOT_ROW_SUM, Operand::scratch, sum_offset});

  const ReduceParams merged{.out = whole.out,
                            .heads = whole.heads,
                            .tokens = whole.tokens,
                            .splits = plan.splits,
                            .value_dim = problem.value_dim,
                            .writes_stats = whole.writes_stats};
  Launch merge = plan_reduce({problem.element, problem.batch, merged}).launches.front();
  rebind(merge, {FM_SLOT_SPLIT_OUT, Operand::scratch, out_offset});
  rebind(merge, {FM_SLOT_SPLIT_MAX, Operand::scratch, max_offset});
  rebind(merge, {FM_SLOT_SPLIT_SUM, Operand::scratch, sum_offset});
  return merge;
}

Plan plan_of(const Launch& launch) {
  Plan plan;
  plan.launches.push_back(launch);
  return plan;
}

}  // namespace

Plan plan_attention(const AttentionProblem& problem, const Target& target) {
  ChosenKernel kernel = choose_kernel(problem, target.profile);
  const Tiles tiles = count_tiles(problem, kernel.library);
  Plan plan;
  plan.splits = choose_splits(problem, kernel, tiles, target);
  kernel.library.partial = problem.returns_splits || plan.splits > 1;

  AttentionParams params = problem.params;
  params.row_tiles = tiles.rows;
  params.splits = plan.splits;
  Launch attend{specialise(kernel.library, problem),
                {tiles.across, int64_t(tiles.rows) * plan.splits, problem.batch},
                params,
                attention_bindings(problem)};
  const double products = products_of(kernel.library, ceil_div(std::max(tiles.keys, 1), plan.splits));
  attend.command_buffer =
      command_buffer_for(attend.grid, products + kProductsPerEntry * params.packing.sequences, target);

  const bool labels = problem.features.mask && params.mask.column != 0 && tiles.keys >= kFewestLabelledKeys;
  const bool merges = plan.splits > 1 && !problem.returns_splits;
  if (labels) plan.launches.push_back(label_mask(plan, attend, problem, target));
  const std::optional<Launch> merge =
      merges ? std::optional(merge_through_scratch(plan, attend, problem)) : std::nullopt;
  plan.launches.push_back(attend);
  if (merge) plan.launches.push_back(*merge);
  return plan;
}

Plan plan_reduce(const ReduceProblem& problem) {
  ReduceParams params = problem.params;
  params.column_blocks = ceil_div(params.value_dim, kSimdWidth);
  return plan_of({{reduce_library(problem.element, params.splits)},
                  {int64_t(params.column_blocks) * params.tokens, params.heads, problem.batch},
                  params,
                  {{FM_SLOT_SPLIT_OUT, Operand::split_out},
                   {FM_SLOT_SPLIT_MAX, Operand::split_max},
                   {FM_SLOT_SPLIT_SUM, Operand::split_sum},
                   {FM_SLOT_MERGED_OUT, Operand::out},
                   bind_if(params.writes_stats, FM_SLOT_MERGED_MAX, Operand::row_max),
                   bind_if(params.writes_stats, FM_SLOT_MERGED_SUM, Operand::row_sum)}});
}

Plan plan_append(const AppendProblem& problem) {
  const Library library = append_library(problem.unit);
  return plan_of({{library},
                  {ceil_div(problem.params.tokens, library.threads / kSimdWidth), problem.kv_heads, problem.batch},
                  problem.params,
                  {{FM_SLOT_K_NEW, Operand::k_new},
                   {FM_SLOT_V_NEW, Operand::v_new},
                   bind_if(problem.params.position.words, FM_SLOT_POSITION, Operand::position),
                   {FM_SLOT_K_CACHE, Operand::k},
                   {FM_SLOT_V_CACHE, Operand::v}}});
}

Plan plan_probe() { return plan_of({{probe_library()}, {1, 1, 1}, ProbeParams{}, {{FM_SLOT_ELEMENTS, Operand::out}}}); }

}  // namespace fm
