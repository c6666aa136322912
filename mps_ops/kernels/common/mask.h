// Reads a mask, and the labels that say which of its tiles need no reading.
#pragma once

#include "kernels/common/softmax.h"

// One query row's mask, from some key on.
struct MaskRow {
  const device uchar* mask;
  int64_t key_stride;  // where it is known to be 1, a lane's loads share one address
  int64_t first;

  FM_FUNC MaskRow(const device uchar* whole, const constant Strides& strides, int batch, int head, int token, int key)
      : mask(whole),
        key_stride(mask_keys_are_adjacent != 0 ? 1 : strides.column),
        first(batch * strides.batch + head * strides.head + token * strides.token + key * key_stride) {}

  FM_FUNC float bias_at(int ahead) const { return read_number(mask, first + ahead * key_stride, mask_storage); }
};

// One row tile's labels; see kTilesPerLabel. Without any, each tile counts as shown and mixed.
struct Labels {
  const device uint* words;
  int pairs;

  FM_FUNC uint shown(int pair) const { return pairs == 0 ? ~0u : words[2 * pair]; }
  FM_FUNC bool is_shown(uint tile) const { return (shown(pair_of(tile)) >> bit_of(tile) & 1u) != 0; }
  FM_FUNC bool is_mixed(uint tile) const {
    return pairs == 0 || (words[2 * pair_of(tile) + 1] >> bit_of(tile) & 1u) != 0;
  }

  // The first shown tile from `tile` on, or one from `end` on.
  FM_FUNC uint next_shown(uint tile, uint end) const {
    while (tile < end) {
      const uint ahead = shown(pair_of(tile)) >> bit_of(tile);
      if (ahead != 0) return tile + ctz(ahead);
      tile += uint(kTilesPerLabel) - bit_of(tile);
    }
    return tile;
  }

  // From the first shown tile to the last. The whole SIMD-group calls this together.
  FM_FUNC Span shown_tiles(uint lane) const {
    Span tiles = Span{pairs * kTilesPerLabel, 0};
    for (int pair = int(lane); pair < pairs; pair += kSimdWidth) {
      const uint bits = shown(pair);
      if (bits == 0) continue;
      tiles.begin = min(tiles.begin, pair * kTilesPerLabel + int(ctz(bits)));
      tiles.end = (pair + 1) * kTilesPerLabel - int(clz(bits));
    }
    return Span{simd_min(tiles.begin), simd_max(tiles.end)};
  }

  FM_FUNC int pair_of(uint tile) const { return int(tile / uint(kTilesPerLabel)); }
  FM_FUNC uint bit_of(uint tile) const { return tile & uint(kTilesPerLabel - 1); }
};
