// Chooses the kernel for a problem, and sizes each kernel's library.
#pragma once

#include <c10/util/Exception.h>

#include <algorithm>
#include <bit>

#include "host/plan/planner.h"

namespace fm {

constexpr int kFloatBytes = sizeof(float);

// Of one sequence, at most.
inline int tokens_of(const AttentionProblem& problem) {
  return problem.constants.is_packed ? problem.params.packing.max_queries : problem.params.tokens;
}

struct ChosenKernel {
  Library library;
  const Tiling& tiling;
  int rule;  // its number among the kernel's rules
};

constexpr int kStateBytes = 2 * kFloatBytes;  // a row's maximum and sum
constexpr int kMaxDecodeRows = 8;             // per threadgroup; a larger query group is cut into chunks
constexpr int kManyMergedRows = 256;
constexpr int kSmallKernelRegisters = 128, kRoomyDecodeRegisters = 168;
constexpr int kThreadgroupRegisters = 64 * 1024;
constexpr int kQueueBytes = 64, kProgressBytes = 96, kOnesBytes = 128;  // parts of Hopper's StagingAreas
constexpr int kMaxOutputColumns = 256;    // of a prefill's output, which stays in registers
constexpr int kMaxGradientColumns = 128;  // of each of backward_dkv's two outputs
constexpr int kWidthStep = 16;            // the depth of NVIDIA's mma

inline int next_power_of_two(int value) { return int(std::bit_ceil(unsigned(value))); }
inline int query_rows(const AttentionProblem& problem) {
  return problem.constants.group_size * std::max(tokens_of(problem), 1);
}
inline int head_size(const AttentionProblem& problem) {
  return std::max(problem.constants.key_dim, problem.constants.value_dim);
}

inline int precision_of(const AttentionProblem& problem) {
  return problem.element == Type::float32 ? 1 : problem.formats.is_quantized() ? 2 : 0;
}

constexpr int kMinKeysOfAWave = 512;

// Where each batch row has its own length, a second wave of threadgroups takes the cores that short rows leave.
inline int waves_of(const AttentionProblem& problem) {
  return problem.params.kv_len.stride != 0 && problem.live_keys >= 2 * kMinKeysOfAWave ? 2 : 1;
}

// The number of the first rule that applies, or -1.
inline int find_rule(const std::vector<TilingRule>& rules, const AttentionProblem& problem, const Target& target) {
  const int64_t call_rows = int64_t(problem.batch) * problem.params.heads * problem.params.tokens;
  const auto rule = std::find_if(rules.begin(), rules.end(), [&](const TilingRule& rule) {
    const bool takes_format = problem.formats.is_quantized() ? !rule.uses_wgmma : !rule.only_quantized;
    const bool takes_heads = rule.min_head_size <= head_size(problem) && head_size(problem) <= rule.head_size &&
                             problem.constants.value_dim <= rule.value_size &&
                             rule.heads.holds(problem.batch * problem.kv_heads * waves_of(problem));
    const bool takes_lengths = rule.min_rows <= query_rows(problem) && query_rows(problem) <= rule.rows &&
                               rule.min_keys <= problem.live_keys && problem.live_keys <= rule.max_keys;
    return bytes_of(problem.element) <= rule.element_bytes && takes_format && takes_heads && takes_lengths &&
           call_rows <= int64_t(rule.max_rows_per_core) * target.cores && (target.allows_tensors || !rule.uses_tensors);
  });
  return rule == rules.end() ? -1 : int(rule - rules.begin());
}

// A lane group is a power of two of lanes, and each of them holds whole chunks.
inline int decode_width(int head_size) {
  const int widest_narrow = kSimdWidth * lane_columns(0);
  return head_size <= widest_narrow ? next_power_of_two(std::max(head_size, 32)) : round_up(head_size, widest_narrow);
}

// Finding a key in pages or a ring takes more registers. With too few, ptxas makes each step wait for memory twice.
// Several waves gain by them too.
inline int decode_registers(const AttentionProblem& problem, const Tiling& tiling, Lowering lowering) {
  const bool wants_more = problem.constants.page_size > 0 || problem.constants.is_ring || waves_of(problem) > 1;
  return lowering == Lowering::nvidia && wants_more ? std::max(tiling.registers, kRoomyDecodeRegisters)
                                                    : tiling.registers;
}

inline Library decode_library(const AttentionProblem& problem, const Tiling& tiling, Lowering lowering) {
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
          .registers = decode_registers(problem, tiling, lowering),
          .key_width = width,
          .value_width = width,
          .rows = rows,
          .simdgroup_rows = simdgroup_rows,
          .keys = tiling.keys,
          .merge_rows = merged_rows};
}

// See StagedRows: wgmma's are whole blocks of 128 bytes, and the others have a chunk of padding.
inline int staged_bytes(const Library& library, int rows, int width) {
  const int bytes = width * bytes_of(library.element);
  return rows * (library.lowering == Lowering::hopper ? round_up(bytes, 128) : bytes + kChunkBytes);
}

// What the kernels on matrix tiles have in common.
inline Library tiled_library(Kernel kernel, const AttentionProblem& problem, const Tiling& tiling, Lowering lowering) {
  const int head_slices = std::min({tiling.head_slices, tiling.simdgroups, score_parts(head_size(problem))});
  Library library{.kernel = kernel,
                  .element = problem.element,
                  .lowering = lowering,
                  .threads = tiling.simdgroups * kSimdWidth,
                  .registers = tiling.registers,
                  .rows = tiling.simdgroups / head_slices * tiling.simdgroup_rows,
                  .simdgroup_rows = tiling.simdgroup_rows,
                  .keys = tiling.keys,
                  .shared_buffer = tiling.buffers == 1,
                  .fetches_ahead = tiling.buffers == 4,
                  .rows_in_registers = tiling.rows_in_registers,
                  .head_slices = head_slices};
  if (loading_simdgroups(library)) {
    library.threads += loading_simdgroups(library) * kSimdWidth;
    // Registers are handed over in eights, from all that the threadgroup starts with.
    library.registers = std::min(library.registers, kThreadgroupRegisters / library.threads) / 8 * 8;
  }
  return library;
}

// What a head size is padded to a multiple of.
inline int width_step(const AttentionProblem& problem, Lowering lowering) {
  return lowering == Lowering::apple ? std::max(kWidthStep, kBlock * score_parts(head_size(problem))) : kWidthStep;
}

// See OwnRowsArea.
inline int own_rows_bytes(const Library& library, int width) {
  if (!library.rows_in_registers) return staged_bytes(library, library.rows, width);
  return library.head_slices > 1 ? library.head_slices * library.rows * library.keys * kFloatBytes : kChunkBytes;
}

// Of one step.
inline int staged_pair_bytes(const Library& library) {
  const int key_bytes = staged_bytes(library, library.keys, library.key_width);
  const int value_bytes = staged_bytes(library, library.keys, library.value_width);
  return library.shared_buffer ? std::max(key_bytes, value_bytes) : key_bytes + value_bytes;
}

// A prefill on wgmma, as cuda/device_hopper_stream.h lays it out.
inline Library with_loaders(Library library, const AttentionProblem& problem) {
  const int own_bytes =
      staged_bytes(library, library.rows, library.key_width) + kOnesBytes + 2 * kQueueBytes + kProgressBytes;
  const int key_bytes = staged_bytes(library, library.keys, library.key_width);
  const bool splits_start_blocks = problem.constants.value_dim <= library.value_width || library.value_width % 64 == 0;
  library.values_in_keys =
      problem.values_in_keys && splits_start_blocks && own_bytes + 4 * key_bytes <= hopper_profile().threadgroup_bytes;
  library.ones_in_values = !library.values_in_keys && head_size(problem) <= 128;
  const int value_bytes = staged_bytes(library, library.keys, library.value_width + library.ones_in_values * kBlock);
  library.threadgroup_bytes = own_bytes + (library.values_in_keys ? 4 * key_bytes : 2 * (key_bytes + value_bytes));
  return library;
}

// Tensor products stage nothing. A SIMD-group has 16 rows, so it keeps only 128 columns of sums in all.
inline Library tensor_library(Kernel kernel, const AttentionProblem& problem, const Tiling& tiling) {
  constexpr int kMaxColumns = 128;
  const Constants& sizes = problem.constants;
  Library library = tiled_library(kernel, problem, tiling, Lowering::tensor);
  const int value_splits = kernel == Kernel::prefill ? ceil_div(sizes.value_dim, kMaxColumns) : 1;
  library.column_splits = kernel == Kernel::backward_dkv  ? ceil_div(2 * head_size(problem), kMaxColumns)
                          : kernel == Kernel::backward_dq ? ceil_div(sizes.key_dim, kMaxColumns)
                                                          : 1;
  const int step = library.column_splits * kTensorColumns;
  library.key_width = round_up(sizes.key_dim, step);
  library.value_width =
      round_up(ceil_div(sizes.value_dim, value_splits), kernel == Kernel::backward_dkv ? step : kTensorColumns);
  library.threadgroup_bytes = kChunkBytes;
  return library;
}

inline Library prefill_library(const AttentionProblem& problem, const Tiling& tiling, Lowering lowering) {
  Library library = tiled_library(Kernel::prefill, problem, tiling, lowering);
  const int column_splits = ceil_div(problem.constants.value_dim, library.head_slices * kMaxOutputColumns);
  const int step = width_step(problem, lowering);
  library.key_width = round_up(problem.constants.key_dim, step);
  library.value_width = round_up(ceil_div(problem.constants.value_dim, column_splits), step);
  if (loading_simdgroups(library)) return with_loaders(library, problem);
  library.threadgroup_bytes = own_rows_bytes(library, library.key_width) + staged_pair_bytes(library);
  return library;
}

inline Library gradient_library(Kernel kernel, const AttentionProblem& problem, const Tiling& tiling,
                                Lowering lowering) {
  Library library = tiled_library(kernel, problem, tiling, lowering);
  library.column_splits =
      kernel == Kernel::backward_dkv ? ceil_div(head_size(problem), library.head_slices * kMaxGradientColumns) : 1;
  // In wgmma's staged rows, a column split must start a block.
  const int split_step = library.column_splits > 1 && lowering == Lowering::hopper ? 64 : kWidthStep;
  const int step = std::max(library.column_splits * split_step, width_step(problem, lowering));
  library.key_width = round_up(problem.constants.key_dim, step);
  library.value_width = round_up(problem.constants.value_dim, step);
  const int own_bytes = own_rows_bytes(library, library.key_width) + own_rows_bytes(library, library.value_width);
  const int record_bytes = library.keys * kChunkBytes;
  const int pair_bytes = staged_pair_bytes(library);
  const int turns = library.fetches_ahead ? 2 : 1;
  library.threadgroup_bytes = own_bytes + turns * (pair_bytes + record_bytes);
  if (loading_simdgroups(library)) {  // as cuda/device_hopper_pair_stream.h lays it out
    const int records = kernel == Kernel::backward_dkv ? 2 * turns * record_bytes : kChunkBytes;
    library.threadgroup_bytes = own_bytes + 2 * turns * pair_bytes + records + kQueueBytes + kProgressBytes;
  }
  return library;
}

inline Library library_of(Kernel kernel, const AttentionProblem& problem, const TilingRule& rule,
                          const Profile& profile) {
  const Tiling& tiling = rule.tiling;
  const Lowering lowering = rule.uses_wgmma ? Lowering::hopper : profile.lowering;
  if (kernel == Kernel::decode) return decode_library(problem, tiling, lowering);
  if (rule.uses_tensors) return tensor_library(kernel, problem, tiling);
  if (kernel == Kernel::prefill) return prefill_library(problem, tiling, lowering);
  return gradient_library(kernel, problem, tiling, lowering);
}

// The kernel must have a rule for the problem.
inline ChosenKernel choose_tiling(Kernel kernel, const AttentionProblem& problem, const Target& target) {
  const Profile& profile = target.profile;
  const std::vector<TilingRule>& rules = profile.rules.at(kernel);
  const int rule = find_rule(rules, problem, target);
  TORCH_INTERNAL_ASSERT(rule >= 0, "the profile has no tiling for this call");
  const Library library = library_of(kernel, problem, rules[rule], profile);
  TORCH_CHECK(library.threadgroup_bytes <= profile.threadgroup_bytes, "fm_attn: this tiling takes ",
              library.threadgroup_bytes, " bytes of threadgroup memory, and the ", profile.name, " profile allows ",
              profile.threadgroup_bytes);
  return {library, rules[rule].tiling, rule};
}

// Decode or prefill. The library is not yet marked as partial.
inline ChosenKernel choose_kernel(const AttentionProblem& problem, const Target& target) {
  const Profile& profile = target.profile;
  // Returned splits promise float32 throughout, and matrix tiles may round the weights.
  const bool has_many_rows =
      !problem.returns_splits && query_rows(problem) > profile.decode_rows[precision_of(problem)];
  const bool wants_tiles = problem.kernel ? problem.kernel == Kernel::prefill : has_many_rows;
  const bool takes_tiles = wants_tiles && find_rule(profile.rules.at(Kernel::prefill), problem, target) >= 0;
  return choose_tiling(takes_tiles ? Kernel::prefill : Kernel::decode, problem, target);
}

// Raises ValueError unless the kernel can follow the rule for every call within its bounds.
inline void check_rule(Kernel kernel, const TilingRule& rule, const Profile& profile) {
  const Tiling& tiling = rule.tiling;
  const auto require = [&](bool holds, const char* what) {
    TORCH_CHECK_VALUE(holds, "a rule of ", name_of(kernel), " has a value out of range in ", what);
  };
  const auto is_power = [](int value, int low, int high) {
    return low <= value && value <= high && value == next_power_of_two(value);
  };
  const bool is_decode = kernel == Kernel::decode, is_apple = profile.lowering == Lowering::apple;
  const int min_side = is_decode ? 1 : is_apple ? kBlock : kWidthStep;
  const bool is_prefill = kernel == Kernel::prefill;
  require((rule.element_bytes == 2 || rule.element_bytes == 4) && 0 < rule.head_size &&
              rule.head_size <= kMaxHeadSize && rule.rows > 0 && rule.value_size > 0,
          "its bounds");
  require(is_power(tiling.simdgroup_rows, min_side, is_decode ? kMaxDecodeRows : 32), "simdgroup_rows");
  // Decode's rows must find SIMD-groups even where a lane group has only four lanes.
  const int min_simdgroups = is_decode
                                 ? ceil_div(std::min(rule.rows, kMaxDecodeRows), std::min(tiling.simdgroup_rows, 4))
                             : rule.uses_wgmma ? 4
                                               : 1;
  require(is_power(tiling.simdgroups, min_simdgroups, 8) || (rule.uses_wgmma && tiling.simdgroups == 12), "simdgroups");
  if (rule.uses_wgmma) {
    require(profile.lowering == Lowering::nvidia && !is_decode && rule.element_bytes == 2, "uses_wgmma");
    require(tiling.simdgroup_rows == 16 && tiling.keys >= 32 && tiling.buffers >= 2, "the tile for wgmma");
    require(tiling.registers >= 80 && (!is_prefill || tiling.buffers == 2), "the loaders' registers or buffers");
  }
  if (rule.uses_tensors) {
    require(is_apple && !is_decode && rule.element_bytes == 2, "uses_tensors");
    require(tiling.simdgroup_rows == 16 && tiling.keys >= 32 && tiling.buffers == 2, "the tile for tensor products");
  }
  require(!tiling.rows_in_registers || (is_apple && !is_decode && !rule.uses_tensors), "rows_in_registers");
  require(is_power(tiling.head_slices, 1, tiling.rows_in_registers ? score_parts(rule.head_size) : 1), "head_slices");
  const int max_buffers = is_decode ? kMaxDecodeRows : is_prefill && is_apple ? 2 : 4;
  require(is_power(tiling.keys, min_side, is_decode ? 16 : 128), "keys");
  require(is_power(tiling.buffers, is_prefill && !is_apple ? 2 : 1, max_buffers), "buffers");
  require(32 <= tiling.registers && tiling.registers <= 255, "registers");
  require(0 < tiling.threadgroups_per_core && tiling.threadgroups_per_core <= 64 &&
              tiling.min_split_keys >= kSplitAlignment,
          "its split target");

  // Wider values are cut into column splits, which may be narrower than this.
  const int value_dim =
      std::min({rule.head_size, rule.value_size, is_prefill ? tiling.head_slices * kMaxOutputColumns : kAny});
  const AttentionProblem widest{
      .element = rule.element_bytes == 2 ? Type::float16 : Type::float32,
      .constants = {.group_size = rule.rows, .key_dim = rule.head_size, .value_dim = value_dim}};
  const Library library = library_of(kernel, widest, rule, profile);
  require(library.threadgroup_bytes <= (rule.uses_wgmma ? hopper_profile() : profile).threadgroup_bytes,
          "its threadgroup memory");
}

// It stages nothing, so one library serves every head size.
inline Library backward_rows_library(const AttentionProblem& problem) {
  return {.kernel = Kernel::backward_rows,
          .element = problem.element,
          .threads = 8 * kSimdWidth,
          .registers = kSmallKernelRegisters,
          .value_width = kMaxOutputColumns,
          .rows = 64,
          .keys = kSplitAlignment};
}

inline Library label_library(Type element, int keys) {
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
inline Library reduce_library(const ReduceProblem& problem) {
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

inline Library append_library(const AppendProblem& problem) {
  return {.kernel = Kernel::kv_append,
          .element = problem.unit,
          .formats = problem.formats,
          .threads = 4 * kSimdWidth,
          .registers = kSmallKernelRegisters};
}

inline Library probe_library() {
  return {.kernel = Kernel::probe,
          .element = Type::float32,
          .threads = kSimdWidth,
          .threadgroup_bytes = kBlock * kBlock * kFloatBytes,
          .registers = kSmallKernelRegisters};
}

}  // namespace fm
