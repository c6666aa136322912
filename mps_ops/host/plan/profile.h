// A profile is the table of tiles, split targets and thresholds for one GPU family.
#pragma once

#include <algorithm>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "host/plan/variant.h"

namespace fm {

struct Tiling {
  int simdgroup_rows;  // query rows that a SIMD-group holds in registers
  int simdgroups;
  int keys;     // prefill: per tile. decode: per lane group and step.
  int buffers;  // a saved profile's field, which tiling.h reads as `merge_rows`, `shared_buffer` or `fetches_ahead`
  int registers;
  double threadgroups_per_core;  // keys are split until the GPU has this many
  int min_split_keys;
  // These two are for simdgroup_matrix. A SIMD-group keeps its rows in registers, and not in threadgroup memory.
  // Several may then share the same rows, each with a slice of the head's columns.
  bool rows_in_registers = false;
  int head_slices = 1;
};

constexpr int kAny = std::numeric_limits<int>::max();

// Applies to calls within all its bounds.
struct TilingRule {
  int element_bytes;
  int head_size;
  int rows;  // query rows per key/value head: G x T
  Tiling tiling;
  bool only_quantized = false;
  Span heads = {0, kAny};  // key/value heads in the whole batch, counted once for each wave: see `waves_of`
  int max_keys = kAny;
  bool uses_wgmma = false;    // in place of the profile's own lowering. Such a rule is never for a quantized cache.
  bool uses_tensors = false;  // likewise, for the matrix units of an M5
  int min_rows = 0;
  int min_keys = 0;
  int value_size = kAny;  // a bound on the values' head size alone
  int min_head_size = 0;
  int max_rows_per_core = kAny;  // of all the call's query rows
};

// Calls `visit(name, field)` for each field of a rule, under its name in a saved profile.
template <typename Rule, typename Visit>
void for_each_field(Rule& rule, Visit visit) {
  visit("element_bytes", rule.element_bytes);
  visit("head_size", rule.head_size);
  visit("rows", rule.rows);
  visit("only_quantised", rule.only_quantized);
  visit("heads_from", rule.heads.begin);
  visit("heads_below", rule.heads.end);
  visit("most_keys", rule.max_keys);
  visit("uses_wgmma", rule.uses_wgmma);
  visit("uses_tensors", rule.uses_tensors);
  visit("min_rows", rule.min_rows);
  visit("min_keys", rule.min_keys);
  visit("value_size", rule.value_size);
  visit("min_head_size", rule.min_head_size);
  visit("max_rows_per_core", rule.max_rows_per_core);
  visit("simdgroup_rows", rule.tiling.simdgroup_rows);
  visit("simdgroups", rule.tiling.simdgroups);
  visit("keys", rule.tiling.keys);
  visit("buffers", rule.tiling.buffers);
  visit("rows_in_registers", rule.tiling.rows_in_registers);
  visit("head_slices", rule.tiling.head_slices);
  visit("registers", rule.tiling.registers);
  visit("min_split_keys", rule.tiling.min_split_keys);
  visit("threadgroups_per_core", rule.tiling.threadgroups_per_core);
}

struct Profile {
  std::string name;
  Lowering lowering;
  int threadgroup_bytes;
  int core_registers;
  int core_threadgroup_bytes;
  double thinnest_wave;      // a last wave below this fraction of the split target takes as long as one at it
  double products_per_core;  // multiply-adds in one command buffer
  int min_keys_to_split;     // fewer take less time than the launch that would merge their splits
  // Up to this many rows take decode, and more prefill: in 16 bits, in 32, and in 16 on a quantized cache.
  std::array<int, 3> decode_rows;
  // A kernel follows the first of its rules that applies. Where none of prefill's does, decode serves any number of
  // rows. The tilings of backward_dkv count keys as rows, and query rows as keys.
  std::map<Kernel, std::vector<TilingRule>> rules;
  std::optional<int> splits = std::nullopt;  // forces the split count
};

// The threadgroups that a core holds at once.
inline int resident_per_core(const Library& library, const Profile& profile) {
  return std::min(profile.core_registers / (library.threads * library.registers),
                  profile.core_threadgroup_bytes / library.threadgroup_bytes);
}

// What the planner knows of a GPU.
struct Target {
  const Profile& profile;
  int cores;
  std::shared_ptr<const Profile> owner = {};  // of a profile that is not built in
  Variants on_trial = {};                     // in the check on first use, the plan must launch these very variants
  bool allows_tensors = false;                // otherwise the rules that use them are passed over
};

const Profile& apple_profile();
const Profile& m5_profile();
const Profile& nvidia_profile();
const Profile& hopper_profile();

}  // namespace fm
