// Labels a mask's tiles, so that attention skips the hidden ones and does not read the clear ones. A threadgroup takes
// one pair of label words. Adjacent threads read adjacent keys, and each collects the bits of the tiles that it meets.
#include "kernels/common/mask.h"

FM_CONST int kTileKeys = FM_STEP_KEYS;
FM_CONST int kTurns = (kTilesPerLabel * kTileKeys + kThreads - 1) / kThreads;

struct LabelArea {
  uint shown[kSimdgroups];
  uint mixed[kSimdgroups];
};

static_assert(sizeof(LabelArea) == FM_THREADGROUP_BYTES, "the planner counts threadgroup memory differently");

FM_FUNC uint bits_of_any_lane(uint bits) {
  FM_EACH (bit, 5) bits |= simd_shuffle_xor(bits, ushort(1 << bit));
  return bits;
}

// The grid is (pair of words, row tile, batch row and key/value head).
[[kernel, max_total_threads_per_threadgroup(FM_THREAD_BOUND)]] void mask_blocks(FM_THREAD_POSITION,
                                                                                const constant LabelParams& params,
                                                                                const device uchar* mask,
                                                                                device uint* labels) {
  FM_THREADGROUP_STORAGE(LabelArea, area);
  const Group group = place_in_grid(params.origin, group_in_dispatch);
  const int batch = group.z / params.kv_heads;
  const int kv_head = group.z - batch * params.kv_heads;
  const int first_row = group.y * params.tile_rows;
  const int own_key = int(simdgroup * uint(kSimdWidth) + lane);
  const int first_key = group.x * kTilesPerLabel * kTileKeys;
  const int keys = min(params.keys - first_key, kTilesPerLabel * kTileKeys);
  // A token that can see none of these keys has no say, and its part of the mask is not read.
  const Span seeing = Span{first_key - params.visible.end + 1, first_key + keys - params.visible.begin};
  const int end_token = ceil_div(first_row + params.tile_rows, int(params.group_size));
  const Span tokens = overlap(seeing, Span{first_row / params.group_size, min(end_token, int(params.tokens))});

  uint shown = 0;
  uint mixed = 0;
  for (int head = kv_head * params.mask_heads; head < (kv_head + 1) * params.mask_heads; ++head) {
    for (int token = tokens.begin; token < tokens.end; ++token) {
      const MaskRow row(mask, params.mask, batch, head, token, first_key + own_key);
      float biases[kTurns];  // read first, so that the loads are in flight together
      FM_EACH (turn, kTurns) biases[turn] = own_key + turn * kThreads < keys ? row.bias_at(turn * kThreads) : 0.0f;
      FM_EACH (turn, kTurns) {
        const int key = own_key + turn * kThreads;
        const uint bit = key < keys ? 1u << (uint(key) / uint(kTileKeys)) : 0u;
        if (biases[turn] != FM_HIDDEN) shown |= bit;
        if (biases[turn] != 0.0f) mixed |= bit;
      }
    }
  }

  shown = bits_of_any_lane(shown);
  mixed = bits_of_any_lane(mixed);
  if (lane == 0) {
    area.shown[simdgroup] = shown;
    area.mixed[simdgroup] = mixed;
  }
  sync_threadgroup();
  if (own_key != 0) return;
  FM_EACH (part, kSimdgroups) {
    shown |= area.shown[part];
    mixed |= area.mixed[part];
  }
  device uint* pair =
      labels + batch * params.labels.batch + kv_head * params.labels.head + group.y * params.labels.token + 2 * group.x;
  pair[0] = shown;
  pair[1] = mixed;
}
