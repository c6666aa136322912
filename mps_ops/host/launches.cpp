#include "host/launches.h"

#include <algorithm>

namespace fm {
namespace {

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
  return Span{lengths.begin - params.reach.back, lengths.end + last_token + params.reach.ahead + 1}.counted_from(
      params.tokens + params.later_tokens);
}

}  // namespace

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
  variant.constant(FM_CONSTANT_DROPOUT) = problem.features.has_dropout;
  variant.constant(FM_CONSTANT_GRAD_LOGITS) = problem.features.wants_grad_logits;
  variant.constant(FM_CONSTANT_PAGE_SIZE) = problem.features.page_size;
  return variant;
}

decltype(Launch::bindings) bindings_of(Kernel kernel, const AttentionProblem& problem) {
  const AttentionParams& params = problem.params;
  const Features& features = problem.features;
  const bool has_keys = params.key_limit > 0 && params.paging.pool_size > 0;
  decltype(Launch::bindings) bindings = {
      {FM_SLOT_Q, Operand::q},
      bind_if(has_keys, FM_SLOT_K, Operand::k),
      bind_if(has_keys, FM_SLOT_V, Operand::v),
      bind_if(params.kv_len.words, FM_SLOT_KV_LEN, Operand::kv_len),
      bind_if(params.kv_start.words, FM_SLOT_KV_START, Operand::kv_start),
      bind_if(features.is_packed, FM_SLOT_QUERY_STARTS, Operand::query_starts),
      bind_if(params.packing.key_starts.words, FM_SLOT_KEY_STARTS, Operand::key_starts),
      bind_if(features.mask, FM_SLOT_MASK, Operand::mask),
      {FM_SLOT_LABELS, Operand::none},
      bind_if(features.sinks, FM_SLOT_SINKS, Operand::sinks),
      bind_if(features.slopes, FM_SLOT_SLOPES, Operand::slopes),
      bind_if(features.has_dropout, FM_SLOT_SEED, Operand::seed),
      bind_if(features.page_size, FM_SLOT_BLOCK_TABLE, Operand::block_table),
      bind_if(has_keys && problem.is_quantised, FM_SLOT_K_EXPONENTS, Operand::k_exponents),
      bind_if(has_keys && problem.is_quantised, FM_SLOT_V_EXPONENTS, Operand::v_exponents)};
  if (kernel == Kernel::decode || kernel == Kernel::prefill) {
    bindings.append({{FM_SLOT_OUT, Operand::out},
                     bind_if(params.writes_stats, FM_SLOT_ROW_MAX, Operand::row_max),
                     bind_if(params.writes_stats, FM_SLOT_ROW_SUM, Operand::row_sum)});
    return bindings;
  }
  bindings.append({{FM_SLOT_GRAD_OUT, Operand::grad_out}, {FM_SLOT_RECORDS, Operand::records}});
  if (kernel == Kernel::backward_rows) {
    bindings.append({{FM_SLOT_SAVED_OUT, Operand::out},
                     {FM_SLOT_SAVED_MAX, Operand::row_max},
                     {FM_SLOT_SAVED_SUM, Operand::row_sum},
                     bind_if(params.has_grad_lse, FM_SLOT_GRAD_LSE, Operand::grad_lse),
                     {FM_SLOT_ROW_DELTA, Operand::row_delta}});
  } else {
    bindings.append({{FM_SLOT_GRAD_KEYLIKE, Operand::grad_keylike},
                     bind_if(kernel == Kernel::backward_dkv || features.wants_grad_logits, FM_SLOT_GRAD_OTHER,
                             Operand::grad_other)});
  }
  return bindings;
}

Strides split_strides(int heads, int tokens, int splits, int columns) {
  const int64_t token = int64_t(splits) * columns;
  return {token * tokens * heads, token * tokens, token, 1};
}

// What the mask broadcasts over shares its labels.
Launch label_mask(Plan& plan, Launch& attend, const AttentionProblem& problem, const Target& target) {
  auto& params = std::get<AttentionParams>(attend.params);
  const Strides& mask = params.mask;
  int tile_rows = attend.variant.library.rows, tile_keys = keys_per_step(attend.variant.library);
  if (attend.variant.library.kernel == Kernel::backward_dkv) std::swap(tile_rows, tile_keys);
  const Library library = label_library(problem.element, tile_keys);
  const int64_t batch = mask.batch ? problem.batch : 1;
  const int64_t row_tiles = mask.token ? ceil_div(params.tokens * group_size(problem), tile_rows) : 1;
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

Launch merge_through_scratch(Plan& plan, Launch& attend, const AttentionProblem& problem) {
  const AttentionParams& whole = problem.params;
  const int64_t states = int64_t(problem.batch) * whole.heads * whole.tokens * plan.splits;
  const int64_t out_offset = reserve_scratch(plan, states * problem.value_dim * kFloatBytes);
  const int64_t max_offset = reserve_scratch(plan, states * kFloatBytes);
  const int64_t sum_offset = reserve_scratch(plan, states * kFloatBytes);

  auto& params = std::get<AttentionParams>(attend.params);
  params.out = split_strides(whole.heads, whole.tokens, plan.splits, problem.value_dim);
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

}  // namespace fm
