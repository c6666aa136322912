// Labels a mask's tiles, so that attention skips the hidden ones and does not read the clear ones. A threadgroup takes
// one pair of label words. Its threads read the mask in chunks, and each collects the bits of the tiles that it meets.
#include "kernels/common/mask.h"
#include "kernels/kv/chunk.h"

FM_CONST int kTileKeys = FM_STEP_KEYS;
FM_CONST int kLabelKeys = kTilesPerLabel * kTileKeys;
FM_CONST int kChunksAtOnce = 4;  // that a thread has in flight

struct LabelArea {
  uint shown[kSimdgroups];
  uint mixed[kSimdgroups];
};

static_assert(sizeof(LabelArea) == FM_THREADGROUP_BYTES, "the planner counts threadgroup memory differently");

FM_FUNC int entry_bytes() { return mask_storage == kBools ? 1 : mask_storage == kFloats ? 4 : int(sizeof(Element)); }
FM_FUNC int chunk_entries() { return kChunkBytes / entry_bytes(); }

// An entry of a block mask stands for a block of tokens and keys.
FM_FUNC Span entries_of(Span range, int block) {
  return block == 0 ? range : Span{range.begin / block, ceil_div(range.end, block)};
}

// The bits of the tiles that hold these entries.
FM_FUNC uint tiles_of(Span entries, int first_key) {
  const int width = max(int(block_keys), 1);
  const Span keys =
      overlap(Span{entries.begin * width, entries.end * width}.counted_from(first_key), Span{0, kLabelKeys});
  const uint first = uint(keys.begin) / uint(kTileKeys), last = uint(keys.end - 1) / uint(kTileKeys);
  return (2u << last) - (1u << first);
}

// A word that is filled with hidden entries, or with clear ones.
FM_FUNC uint hidden_word() {
  if (mask_storage == kBools) return 0u;
  return mask_storage == kFloats ? as_type<uint>(FM_HIDDEN) : word_of<Element>(FM_HIDDEN, FM_HIDDEN);
}
FM_FUNC uint clear_word() { return mask_storage == kBools ? 0x01010101u : 0u; }

FM_FUNC bool differs_from(Chunk chunk, uint word) {
  return ((chunk[0] ^ word) | (chunk[1] ^ word) | (chunk[2] ^ word) | (chunk[3] ^ word)) != 0;
}

// The entries of a row that lie in one aligned chunk of memory. It is read whole, unless the row starts or ends within
// it or is not dense.
struct MaskChunk {
  int64_t row_start;
  Span entries;
  bool is_whole;
  Chunk words;
};

struct TileBits {
  uint shown;
  uint mixed;

  FM_FUNC void add(uint tiles, bool is_shown, bool is_mixed) {
    if (is_shown) shown |= tiles;
    if (is_mixed) mixed |= tiles;
  }

  FM_FUNC void add_chunk(MaskChunk chunk, const device uchar* mask, int64_t stride, int first_key) {
    if (chunk.is_whole) {
      const uint tiles = tiles_of(chunk.entries, first_key);
      const bool is_shown = differs_from(chunk.words, hidden_word());
      const bool is_mixed = differs_from(chunk.words, clear_word());
      const bool is_one_tile = (tiles & (tiles - 1)) == 0;
      if (is_one_tile || !is_shown || !is_mixed) return add(tiles, is_shown, is_mixed);
    }
    for (int entry = chunk.entries.begin; entry < chunk.entries.end; ++entry) {
      const float bias = read_number(mask, chunk.row_start + entry * stride, mask_storage);
      add(tiles_of(Span{entry, entry + 1}, first_key), bias != FM_HIDDEN, bias != 0.0f);
    }
  }
};

// Chunk number `nth` of some entries of a row.
FM_FUNC MaskChunk load_chunk(const constant LabelParams& params, const device uchar* mask, int64_t row_start,
                             Span entries, int nth) {
  const uint place = uint(params.misalignment) + uint(row_start) + uint(entries.begin);
  const int first = entries.begin + nth * chunk_entries() - int(place & uint(chunk_entries() - 1));
  const Span own = overlap(entries, Span{first, first + chunk_entries()});
  MaskChunk chunk = MaskChunk{row_start, own, params.mask.column == 1 && own.size() == chunk_entries(), Chunk(0u)};
  if (chunk.is_whole) chunk.words = *reinterpret_cast<const device Chunk*>(mask + (row_start + first) * entry_bytes());
  return chunk;
}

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
  const int thread_index = int(simdgroup * uint(kSimdWidth) + lane);
  const int first_key = group.x * kLabelKeys;
  const int end_key = min(first_key + kLabelKeys, int(params.keys));
  // A token that can see none of these keys has no say, and its part of the mask is not read.
  const Span seeing = Span{first_key - params.visible.end + 1, end_key - params.visible.begin};
  const int end_token = ceil_div(first_row + params.tile_rows, int(params.group_size));
  const Span tokens = overlap(seeing, Span{first_row / params.group_size, min(end_token, int(params.tokens))});
  const Span rows = tokens.size() == 0 ? tokens : entries_of(tokens.counted_from(-params.first_query), block_tokens);
  const Span entries = entries_of(Span{first_key, end_key}, block_keys);
  // One more, for a row that starts within a chunk.
  const int row_chunks = ceil_div(entries_of(Span{0, kLabelKeys}, block_keys).end, chunk_entries()) + 1;

  TileBits bits = TileBits{0u, 0u};
  for (int head = kv_head * params.mask_heads; head < (kv_head + 1) * params.mask_heads; ++head) {
    const int64_t head_start = batch * params.mask.batch + head * params.mask.head;
    for (int first = thread_index; first < rows.size() * row_chunks; first += kChunksAtOnce * kThreads) {
      MaskChunk chunks[kChunksAtOnce];
      FM_EACH (turn, kChunksAtOnce) {
        const int position = first + turn * kThreads;
        const int row = int(uint(position) / uint(row_chunks));
        chunks[turn] = load_chunk(params, mask, head_start + (rows.begin + row) * params.mask.token,
                                  row < rows.size() ? entries : Span{0, 0}, position - row * row_chunks);
      }
      FM_EACH (turn, kChunksAtOnce) bits.add_chunk(chunks[turn], mask, params.mask.column, first_key);
    }
  }

  bits = TileBits{bits_of_any_lane(bits.shown), bits_of_any_lane(bits.mixed)};
  if (lane == 0) {
    area.shown[simdgroup] = bits.shown;
    area.mixed[simdgroup] = bits.mixed;
  }
  sync_threadgroup();
  if (thread_index != 0) return;
  FM_EACH (part, kSimdgroups) {
    bits.shown |= area.shown[part];
    bits.mixed |= area.mixed[part];
  }
  device uint* pair =
      labels + batch * params.labels.batch + kv_head * params.labels.head + group.y * params.labels.token + 2 * group.x;
  pair[0] = bits.shown;
  pair[1] = bits.mixed;
}
