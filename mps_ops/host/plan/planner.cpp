#include "host/plan/planner.h"

#include <algorithm>
#include <cmath>

#include "host/plan/launches.h"

namespace fm {
namespace {

// A mask over fewer keys than this is read in less time than a launch to label it takes.
constexpr int kMinLabeledKeys = 256;

// Fitted to decode on an H100, over several shapes, with 56 to 800 key/value heads in the batch.
constexpr double kKeysThatASplitCosts = 20;
constexpr int kMaxEvenedSplits = 8, kMinEvenedKeys = 256;

constexpr int64_t kMaxPlaces = 1 << 30;  // persistent threadgroups count them in 32 bits

// How the work falls into threadgroups, before their steps are split. In backward_dkv, keys and query rows swap roles.
struct Tiles {
  int across;    // key/value heads and column splits
  int rows;      // row tiles in the grid
  int64_t busy;  // threadgroups that have rows, roughly
  int keys;      // a bound on those that one of them takes
};

Tiles count_tiles(const AttentionProblem& problem, const Library& library) {
  const AttentionParams& params = problem.params;
  const bool owns_keys = library.kernel == Kernel::backward_dkv;
  const int across = problem.kv_heads * std::max(library.column_splits, 1) *
                     ceil_div(problem.constants.value_dim, library.value_width);
  const int group = problem.constants.group_size, sequences = params.packing.sequences;
  const int rows = owns_keys ? problem.params.key_limit : params.tokens * group;
  const int full_tiles = ceil_div(rows, library.rows);
  const int tile_tokens = owns_keys ? library.rows : std::min(tokens_of(problem), library.rows / group + 2);
  const int span = params.window.left + tile_tokens + params.window.right;
  return {.across = across,
          .rows = problem.constants.is_packed ? rows / library.rows + sequences + 1 : full_tiles,  // see sequence.h
          .busy = int64_t(across) * std::max(full_tiles, sequences) * problem.batch,
          .keys = owns_keys ? group * std::min(tokens_of(problem), span) : std::min(problem.live_keys, span)};
}

// Multiply-adds in one threadgroup. A few rows wait on memory as long as 16 would compute, and a gradient takes up to
// twice the forward's products. Matrix units count as twice as fast, which is half of what is reported.
double products_of(const Library& library, int keys) {
  const double rate = library.lowering == Lowering::tensor ? 2 : 1;
  return (is_forward(library.kernel) ? 1.0 : 2.0) / rate * std::max(library.rows, 16) *
         (library.key_width + library.value_width) * keys;
}

int64_t resident_threadgroups(const Library& library, const Target& target) {
  return int64_t(target.cores) * resident_per_core(library, target.profile);
}

int64_t saturating_threadgroups(const Tiling& tiling, const Target& target) {
  return std::max<int64_t>(std::llround(tiling.threadgroups_per_core * target.cores), 1);
}

// Threadgroups run in waves of as many as the GPU holds, though `saturating` of them already use all its bandwidth. A
// last wave of far fewer waits on latency, which more and shorter splits make up for.
int splits_for_even_waves(int min_splits, Tiles tiles, int64_t saturating, const Library& library,
                          const Target& target) {
  const int64_t wave = std::max(resident_threadgroups(library, target), saturating);
  const auto cost = [&](int splits) {
    const int64_t threadgroups = splits * tiles.busy, last_wave = (threadgroups - 1) % wave + 1;
    const double idle = std::max(target.profile.thinnest_wave * double(saturating) - double(last_wave), 0.0);
    return idle / double(threadgroups) + kKeysThatASplitCosts * splits / tiles.keys;
  };
  int best = min_splits;
  for (int splits = min_splits + 1; splits <= std::min(tiles.keys / kMinEvenedKeys, kMaxEvenedSplits); ++splits) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return best;
}

int choose_splits(const AttentionProblem& problem, const ChosenKernel& kernel, Tiles tiles, const Target& target) {
  if (problem.returns_splits) return problem.params.splits;
  if (problem.wanted_splits) return problem.wanted_splits;
  if (target.profile.splits) return *target.profile.splits;
  if (tiles.keys < target.profile.min_keys_to_split) return 1;
  const int64_t saturating = saturating_threadgroups(kernel.tiling, target);
  int64_t to_fill = saturating / tiles.busy;
  if (tiles.rows == 1 && to_fill < kMaxEvenedSplits) {
    to_fill = splits_for_even_waves(std::max(int(to_fill), 1), tiles, saturating, kernel.library, target);
  }
  if (tiles.rows == 1 && waves_of(problem) > 1) {
    const int64_t for_all_waves = waves_of(problem) * saturating / tiles.busy;
    to_fill = std::max(to_fill, min_of<int64_t>(for_all_waves, tiles.keys / kMinKeysOfAWave));
  }
  // A command buffer cannot end inside a threadgroup, and a lone one may get only a quarter of its core's speed.
  const int min_splits = int(4 * products_of(kernel.library, tiles.keys) / target.profile.products_per_core) + 1;
  const int wanted = std::max(int(std::min<int64_t>(to_fill, tiles.keys / kernel.tiling.min_split_keys)), min_splits);
  if (wanted == 1) return 1;
  // For decode, this is `steps_are_aligned` in loaders.h.
  const bool whole_steps = kernel.library.kernel != Kernel::decode || problem.constants.mask_storage != kAbsent ||
                           problem.constants.page_size > 0;
  return ceil_div(tiles.keys,
                  even_split_length(tiles.keys, wanted, whole_steps ? keys_per_step(kernel.library) : kSplitAlignment));
}

// Only on wgmma is that worth a variant: it makes a prefill 5% faster.
bool can_skip_sums(const Library& library, const AttentionProblem& problem) {
  const bool needs_sums =
      library.partial || problem.params.writes_stats || problem.constants.has_dropout || problem.constants.sink_storage;
  return library.kernel == Kernel::prefill && library.lowering == Lowering::hopper && !needs_sums;
}

// Threadgroups claim unequal tiles one by one. They take equal ones in rotation, which saves zeroing a count: 2 us.
void make_persistent(Plan& plan, Launch& launch, const AttentionProblem& problem, const Target& target) {
  const AttentionParams& params = problem.params;
  const int64_t places = launch.grid.x * launch.grid.y * launch.grid.z;
  TORCH_CHECK_VALUE(places <= kMaxPlaces, "fm_attn: the call has ", places, " tiles, but the limit is ", kMaxPlaces);
  const bool sees_all = params.window.left >= params.key_limit && params.window.right >= params.tokens - 1;
  const bool are_equal = sees_all && !problem.constants.mask_storage && !problem.constants.is_packed &&
                         params.kv_len.stride == 0 && params.kv_start.stride == 0;
  // A trial is small, but each threadgroup should still take several tiles.
  launch.threadgroups = target.on_trial.empty() ? resident_threadgroups(launch.variant.library, target) : 2;
  if (!are_equal && places > *launch.threadgroups) launch.claims_at = reserve_scratch(plan, sizeof(uint32_t));
}

// The launch of a kernel that walks steps. One that labels its mask goes into the plan first.
Launch main_launch(Plan& plan, ChosenKernel kernel, const AttentionProblem& problem, const Target& target) {
  const Variant* on_trial = find(target.on_trial, kernel.library.kernel);
  if (on_trial) kernel.library = on_trial->library;
  const Tiles tiles = count_tiles(problem, kernel.library);
  plan.splits = on_trial ? 1 + on_trial->library.partial : choose_splits(problem, kernel, tiles, target);
  kernel.library.formats = problem.formats;
  kernel.library.program = problem.program;
  kernel.library.partial = problem.returns_splits || plan.splits > 1;
  if (!on_trial) kernel.library.skips_sums = can_skip_sums(kernel.library, problem);
  // On a full GPU, splits only keep threadgroups short. A partial gradient for each would take quadratic memory.
  const bool splits_take_turns = !is_forward(kernel.library.kernel) && !on_trial && tiles.rows > 1 &&
                                 tiles.busy >= saturating_threadgroups(kernel.tiling, target);

  AttentionParams params = problem.params;
  params.row_tiles = tiles.rows;
  params.splits = splits_take_turns ? 1 : plan.splits;
  params.all_splits = plan.splits;
  Launch launch{{kernel.library, problem.constants},
                {tiles.across, int64_t(tiles.rows) * params.splits, problem.batch},
                params,
                bindings_of(kernel.library)};
  launch.rule = kernel.rule;
  if (loading_simdgroups(kernel.library)) make_persistent(plan, launch, problem, target);
  const double products = products_of(kernel.library, ceil_div(std::max(tiles.keys, 1), plan.splits));
  launch.command_buffer =
      command_buffer_for(launch.grid, products + kProductsPerEntry * params.packing.sequences, target);
  const bool is_worth_labels = problem.constants.mask_storage &&
                               (params.mask.column != 0 || problem.constants.block_keys) &&
                               tiles.keys >= kMinLabeledKeys;
  if (on_trial ? find(target.on_trial, Kernel::mask_blocks) != nullptr : is_worth_labels) {
    plan.launches.push_back(label_mask(plan, launch, problem, target));
  }
  return launch;
}

}  // namespace

Plan plan_attention(const AttentionProblem& problem, const Target& target, Plan plan) {
  Launch attend = main_launch(plan, choose_kernel(problem, target), problem, target);
  if (problem.constants.commits_length && loading_simdgroups(attend.variant.library)) {  // it has no register to spare
    attend.variant.constants.commits_length = false;
    plan = with_commit(std::move(plan));
  }
  const bool merges = plan.splits > 1 && !problem.returns_splits;
  const std::optional<Launch> merge =
      merges ? std::optional(merge_through_scratch(plan, attend, problem, target)) : std::nullopt;
  plan.launches.push_back(attend);
  if (merge) plan.launches.push_back(*merge);
  return plan;
}

Plan plan_backward_rows(const AttentionProblem& problem) {
  const Library library = backward_rows_library(problem);
  AttentionParams params = problem.params;
  params.row_tiles = count_tiles(problem, library).rows;
  return {{Launch{{library, problem.constants},
                  {problem.kv_heads, params.row_tiles, problem.batch},
                  params,
                  bindings_of(library)}}};
}

Plan plan_gradient(Kernel kernel, const AttentionProblem& problem, const Target& target) {
  Plan plan;
  Launch launch = main_launch(plan, choose_tiling(kernel, problem, target), problem, target);
  auto& params = std::get<AttentionParams>(launch.params);
  if (plan.splits > 1 && kernel == Kernel::backward_dq) {
    params.out = split_strides(params.heads, params.tokens, params.splits, problem.constants.key_dim);
  } else if (plan.splits > 1) {
    params.out = split_strides(problem.kv_heads, problem.params.key_limit, params.splits, problem.constants.key_dim);
    params.grad_v =
        split_strides(problem.kv_heads, problem.params.key_limit, params.splits, problem.constants.value_dim);
  }
  plan.launches.push_back(launch);
  return plan;
}

Plan plan_reduce(const ReduceProblem& problem, Variants on_trial) {
  using enum Operand;
  ReduceParams params = problem.params;
  const Variant* given = find(on_trial, Kernel::reduce);
  const Library library = given ? given->library : reduce_library(problem);
  params.column_blocks = ceil_div(params.value_dim, library.value_width);
  return {{Launch{{library},
                  {int64_t(params.column_blocks) * params.tokens, params.heads, problem.batch},
                  params,
                  {split_out, split_max, split_sum, out, row_max, denominator}}}};
}

Plan plan_append(const AppendProblem& problem) {
  using enum Operand;
  const Library library = append_library(problem);
  return {{Launch{
      {library, {.page_size = problem.page_size}},
      {ceil_div(std::max(problem.params.tokens, 1), library.threads / kSimdWidth), problem.kv_heads, problem.batch},
      problem.params,
      {k_new, v_new, position, lags, counts, k, v, k_exponents, v_exponents, block_table, cosines, sines, end,
       oldest}}}};
}

Plan with_commit(Plan appending) {
  Launch commit = appending.launches.front();
  commit.params = AppendParams{.committed_rows = int(commit.grid.z)};
  commit.grid = {1, 1, 1};
  for (Binding& binding : commit.bindings) {
    if (binding.operand == Operand::end) binding = Operand::committed_length;
    if (binding.operand == Operand::position) binding = Operand::end;
  }
  appending.launches.push_back(commit);
  return appending;
}

Plan plan_probe() { return {{Launch{{probe_library()}, {1, 1, 1}, ProbeParams{}, {Operand::out}}}}; }

}  // namespace fm
