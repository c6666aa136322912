// The parts that the planner puts a plan together from.
#pragma once

#include <algorithm>

#include "host/plan/tiling.h"

namespace fm {

// The cost of reading a mask's entry, or a sequence's start, as so many multiply-adds.
constexpr double kProductsPerEntry = 64;

inline void bind_to_scratch(Launch& launch, Operand operand, int64_t offset) {
  for (Binding& binding : launch.bindings) {
    if (binding.operand == operand) binding = {Operand::scratch, offset};
  }
}

// Gives the offset of `bytes` new bytes of the plan's scratch memory.
inline int64_t reserve_scratch(Plan& plan, int64_t bytes) {
  const int64_t offset = round_up<int64_t>(plan.scratch_bytes, kChunkBytes);
  plan.scratch_bytes = offset + bytes;
  return offset;
}

inline Span visible_to_first_token(const AttentionParams& params) {
  const Span lengths =
      params.kv_len.words ? Span{0, params.key_limit} : Span{params.kv_len.offset, params.kv_len.offset};
  // One row of the mask may serve all tokens, and then it is read as far as the last one sees.
  const int last_token = params.mask.token ? 0 : params.tokens - 1;
  const int padding = params.counts.words ? params.tokens : 0;  // which puts the real queries later
  return Span{lengths.begin - params.window.left, lengths.end + padding + last_token + params.window.right + 1}
      .counted_from(params.tokens + params.later_tokens);
}

// How to cut a grid of long work into command buffers, if at all. Work of an eighth of the limit already ends its
// command buffer, so that a run of such calls does not add up.
inline std::optional<Grid> command_buffer_for(Grid grid, double products_each, const Target& target) {
  const double fitting = target.profile.products_per_core * target.cores / products_each;
  if (8 * double(grid.x) * double(grid.y) * double(grid.z) <= fitting) return std::nullopt;
  const int64_t count = int64_t(fitting);
  return Grid{std::clamp<int64_t>(count, 1, grid.x), std::clamp<int64_t>(count / grid.x, 1, grid.y),
              std::clamp<int64_t>(count / grid.x / grid.y, 1, grid.z)};
}

// Of decode, prefill or a backward kernel.
inline Bindings bindings_of(const Library& library) {
  using enum Operand;
  const Kernel kernel = library.kernel;
  Bindings bindings;
  for (int input = int(q); input <= int(library.program ? last_captured : v_exponents); ++input)
    bindings.push_back(Operand(input));
  bindings.append(is_forward(kernel) ? Bindings{out, row_max, denominator, committed_length, lags}
                                     : Bindings{grad_out, records});
  if (kernel == Kernel::backward_rows) bindings.append({out, row_max, denominator, grad_lse, row_delta});
  if (kernel == Kernel::backward_dq) bindings.append({grad_q, grad_logits});
  if (kernel == Kernel::backward_dkv) bindings.append({grad_k, grad_v});
  return bindings;
}

// Of a dense [batch, head, token, split, column] tensor.
inline Strides split_strides(int heads, int tokens, int splits, int columns) {
  const int64_t token = int64_t(splits) * columns;
  return {token * tokens * heads, token * tokens, token, 1};
}

// Gives the launch that labels the mask's tiles for `attend`. What the mask broadcasts over shares its labels.
inline Launch label_mask(Plan& plan, Launch& attend, const AttentionProblem& problem, const Target& target) {
  auto& params = std::get<AttentionParams>(attend.params);
  const Strides& mask = params.mask;
  int tile_rows = attend.variant.library.rows, tile_keys = keys_per_step(attend.variant.library);
  if (attend.variant.library.kernel == Kernel::backward_dkv) std::swap(tile_rows, tile_keys);
  const Library library = label_library(problem.element, tile_keys);
  const int64_t batch = mask.batch ? problem.batch : 1;
  const int64_t row_tiles = mask.token ? ceil_div(params.tokens * problem.constants.group_size, tile_rows) : 1;
  const int kv_heads = mask.head ? problem.kv_heads : 1;
  params.label_pairs = ceil_div(problem.params.key_limit, kTilesPerLabel * library.keys);
  const int64_t words = 2 * params.label_pairs;
  params.labels = {mask.batch ? kv_heads * row_tiles * words : 0, mask.head ? row_tiles * words : 0,
                   mask.token ? words : 0, 0};
  const int64_t bytes = batch * kv_heads * row_tiles * words * int64_t(sizeof(uint32_t));
  const int64_t offset = reserve_scratch(plan, bytes);
  bind_to_scratch(attend, Operand::labels, offset);

  const Grid grid{params.label_pairs, row_tiles, batch * kv_heads};
  return {{library,
           {.mask_storage = problem.constants.mask_storage,
            .block_tokens = problem.constants.block_tokens,
            .block_keys = problem.constants.block_keys}},
          grid,
          LabelParams{.misalignment = problem.mask_misalignment,
                      .mask = mask,
                      .labels = params.labels,
                      .kv_heads = kv_heads,
                      .mask_heads = mask.head ? problem.constants.group_size : 1,
                      .tokens = mask.token ? params.tokens : 1,
                      .keys = problem.params.key_limit,
                      .group_size = problem.constants.group_size,
                      .tile_rows = tile_rows,
                      .visible = visible_to_first_token(params),
                      .first_query = params.first_query},
          {Operand::mask, {Operand::scratch, offset}},
          command_buffer_for(grid, kProductsPerEntry * kTilesPerLabel * library.keys * tile_rows, target),
          bytes};
}

// Sends the results of `attend` to scratch memory, and gives the launch that merges the splits from there.
inline Launch merge_through_scratch(Plan& plan, Launch& attend, const AttentionProblem& problem, const Target& target) {
  const AttentionParams& whole = problem.params;
  const int64_t states = int64_t(problem.batch) * whole.heads * whole.tokens * plan.splits;
  const int64_t out_offset = reserve_scratch(plan, states * problem.constants.value_dim * kFloatBytes);
  const int64_t max_offset = reserve_scratch(plan, states * kFloatBytes);
  const int64_t sum_offset = reserve_scratch(plan, states * kFloatBytes);

  auto& params = std::get<AttentionParams>(attend.params);
  params.out = split_strides(whole.heads, whole.tokens, plan.splits, problem.constants.value_dim);
  params.writes_stats = true;
  attend.variant.constants.aligned_output = problem.constants.value_dim % 4 == 0;
  bind_to_scratch(attend, Operand::out, out_offset);
  bind_to_scratch(attend, Operand::row_max, max_offset);
  bind_to_scratch(attend, Operand::denominator, sum_offset);

  const ReduceParams merged{.out = whole.out,
                            .heads = whole.heads,
                            .tokens = whole.tokens,
                            .splits = plan.splits,
                            .value_dim = problem.constants.value_dim,
                            .writes_stats = whole.writes_stats};
  Launch merge = plan_reduce({problem.element, problem.batch, merged}, target.on_trial).launches.front();
  bind_to_scratch(merge, Operand::split_out, out_offset);
  bind_to_scratch(merge, Operand::split_max, max_offset);
  bind_to_scratch(merge, Operand::split_sum, sum_offset);
  return merge;
}

}  // namespace fm
