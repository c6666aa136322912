// A profile is the table of tiles, split targets and thresholds for one GPU family.
#pragma once

#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "host/variant.h"

namespace fm {

struct Tiling {
  int simdgroup_rows;  // query rows that a SIMD-group holds in registers
  int simdgroups;
  int keys;  // prefill: per tile. decode: per team and step.
  // prefill and backward: 2 stages K and V apart, and 1 in turn. 4 also fetches a step ahead: the backward into
  // threadgroup memory, and prefill, on NVIDIA alone, into the GPU's cache.
  int buffers;  // decode: rows that one merge round takes from a lane
  int registers;
  double threadgroups_per_core;  // keys are split until the GPU has this many
  int min_split_keys;
};

constexpr int kAny = std::numeric_limits<int>::max();

// Applies to calls within all its bounds.
struct TilingRule {
  int element_bytes;
  int head_size;
  int rows;  // query rows per key/value head: G x T
  Tiling tiling;
  bool only_quantised = false;
  Span heads = {0, kAny};  // key/value heads in the whole batch
  int most_keys = kAny;
};

struct Profile {
  std::string name;
  Lowering lowering;
  int threadgroup_bytes;
  // These two bound the threadgroups that a core holds at once. Where they are 0, the split target stands for that.
  int core_registers;
  int core_threadgroup_bytes;
  double thinnest_wave;      // a last wave below this share of the split target takes as long as one at it
  double products_per_core;  // multiply-adds in one command buffer
  int fewest_split_keys;     // fewer take less time than the launch that would merge their splits
  // Up to this many rows take decode, and more prefill: in 16 bits, in 32, and in 16 on a quantised cache.
  std::array<int, 3> decode_rows;
  std::vector<TilingRule> decode;   // the first rule that applies is used
  std::vector<TilingRule> prefill;  // where none applies, decode serves any number of rows
  std::vector<TilingRule> backward_dq;
  std::vector<TilingRule> backward_dkv;      // its tilings count keys as rows, and query rows as keys
  std::optional<int> splits = std::nullopt;  // forces the split count
};

// What the planner knows of a GPU.
struct Target {
  const Profile& profile;
  int cores;
};

const Profile& apple_profile();
const Profile& nvidia_profile();

}  // namespace fm
