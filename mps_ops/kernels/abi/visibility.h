// Which keys a query sees, and how a range of keys is cut into splits. Every back end takes both from here.
#pragma once

#include "kernels/abi/portable.h"

namespace fm {

FM_CONST int kMaxTokens = 1 << 24;
FM_CONST int kMaxHeadSize = 576;
FM_CONST int kMaxGradientHeadSize = 256;

FM_CONST int kMaxRingPosition = 0x7fffffff;

// A side of a window that excludes no key, yet cannot overflow when added to a position.
FM_CONST int kOpenWindow = 2 * kMaxTokens;

// A split's length is a multiple of this, unless the caller fixes it.
FM_CONST int kSplitAlignment = 16;

// The half-open range [begin, end). It is empty whenever end <= begin.
struct Span {
  int begin;
  int end;

  FM_FUNC int size() const { return max_of(end - begin, 0); }
  FM_FUNC bool holds(int index) const { return begin <= index && index < end; }
  FM_FUNC Span counted_from(int origin) const { return Span{begin - origin, end - origin}; }
  FM_FUNC bool covers(Span other) const { return begin <= other.begin && other.end <= end; }
};

FM_FUNC Span overlap(Span a, Span b) { return Span{max_of(a.begin, b.begin), min_of(a.end, b.end)}; }

// How many positions a query sees on each side of its own. Causal attention sees none on the right.
struct Window {
  int left;
  int right;
};

// The rule for one batch row. The queries are the last tokens of the sequence.
struct Visibility {
  Span stored;         // keys outside may hold anything, NaN included, and must not be read
  int first_position;  // of query token 0; negative when there are more queries than keys
  Window window;
  int rotation;    // the slot of key 0, in a ring
  bool valid;      // false for lengths out of range: then nothing is visible, and the results must be NaN
  bool is_padded;  // only the first `real_tokens` queries are tokens of the sequence, and the others see nothing
  int real_tokens;

  FM_FUNC int position_of(int token) const { return first_position + token; }

  FM_FUNC Span keys_of(int token) const {
    if (is_padded && token >= real_tokens) return Span{0, 0};
    return overlap(stored, Span{position_of(token) - window.left, position_of(token) + window.right + 1});
  }

  // Both edges move forward with the token, so the outer tokens of a range decide for all of it.
  FM_FUNC Span keys_of_any(Span tokens) const {
    const int last = is_padded ? max_of(min_of(tokens.end, real_tokens) - 1, tokens.begin) : tokens.end - 1;
    return Span{keys_of(tokens.begin).begin, keys_of(last).end};
  }
  FM_FUNC Span keys_of_all(Span tokens) const {
    if (is_padded && tokens.end > real_tokens) return Span{0, 0};
    return Span{keys_of(tokens.end - 1).begin, keys_of(tokens.begin).end};
  }

  // The first of `width` slots that hold every key which the tokens see, given that they see no more than that many.
  FM_FUNC int first_of_band(int width, int slots) const {
    return max_of(min_of(first_position - window.left, slots - width), 0);
  }

  // The other way round, for stored keys. The results may extend past the sequence's tokens.
  FM_FUNC Span tokens_seeing(int key) const {
    return Span{key - window.right, key + window.left + 1}.counted_from(first_position);
  }
  FM_FUNC Span tokens_seeing_any(Span keys) const {
    return keys.size() == 0 ? Span{0, 0} : Span{tokens_seeing(keys.begin).begin, tokens_seeing(keys.end - 1).end};
  }
  FM_FUNC Span tokens_seeing_all(Span keys) const {
    return stored.covers(keys) ? Span{tokens_seeing(keys.end - 1).begin, tokens_seeing(keys.begin).end} : Span{0, 0};
  }
};

// The lengths may come straight from device memory, so any value is possible.
FM_FUNC Visibility make_visibility(int64_t kv_start, int64_t kv_len, int key_limit, int tokens, Window window) {
  const bool valid = kv_start >= 0 && kv_len >= 0 && kv_len <= key_limit;
  const Span stored = valid ? Span{int(min_of(kv_start, kv_len)), int(kv_len)} : Span{0, 0};
  return Visibility{stored, stored.end - tokens, window, 0, valid, false, tokens};
}

// In a ring, position p lies in slot p % slots. Keys count from the oldest one held, which keeps their numbers small.
FM_FUNC Visibility make_ring_visibility(int64_t kv_start, int64_t kv_len, int slots, int tokens, Window window) {
  const int lost = slots < kv_len && kv_len <= kMaxRingPosition ? int(kv_len) - slots : 0;
  const int64_t start = kv_start < 0 ? kv_start : max_of(kv_start - lost, int64_t(0));
  Visibility visibility = make_visibility(start, kv_len - lost, slots, tokens, window);
  visibility.rotation = int(uint32_t(lost) % uint32_t(slots));
  return visibility;
}

// How many of `tokens` are real, or -1 for a count out of range.
FM_FUNC int checked_count(int64_t count, int tokens) { return 0 <= count && count <= tokens ? int(count) : -1; }

// `count` is as `checked_count` gives it.
FM_FUNC Visibility with_padding(Visibility whole, int count) {
  const Span stored = count < 0 ? Span{0, 0} : whole.stored;
  return Visibility{stored, stored.end - count, whole.window, whole.rotation, whole.valid && count >= 0, true, count};
}

// An invalid position stays invalid, however many tokens follow it. An invalid count makes it so.
FM_FUNC int position_after(int64_t position, int count) {
  return count >= 0 && 0 <= position && position <= kMaxRingPosition - count ? int(position) + count : -1;
}

// A cache keeps its longest row's length, and how far each row lags behind it. An invalid length is -1.
FM_FUNC int lag_of(int length, int longest) {
  return int(min_of(int64_t(longest) - length, int64_t(kMaxRingPosition)));
}

// The first position that a ring still holds, after an append from `position` to `end`. One at 0 starts it anew.
FM_FUNC int oldest_after(int oldest, int64_t position, int end, int slots) {
  return max_of(position == 0 ? 0 : oldest, end - slots);
}

// In a ring the latest tokens win, so that no two threads write one slot.
FM_FUNC Span tokens_kept(int count, int slots, bool wraps) { return Span{wraps ? max_of(count - slots, 0) : 0, count}; }

// `index` is below twice the slots.
FM_FUNC int wrap_once(int index, int slots) { return index < slots ? index : index - slots; }

// The shortest length, a multiple of `alignment`, at which `splits` splits cover `keys` keys.
FM_FUNC int even_split_length(int keys, int splits, int alignment) {
  return round_up(ceil_div(keys, splits), alignment);
}

// Split number `split` of `keys`. Trailing splits may be empty.
FM_FUNC Span split_of(Span keys, int split, int length) {
  const int skipped = int(min_of(int64_t(split) * length, int64_t(keys.size())));
  return Span{keys.begin + skipped, min_of(keys.begin + skipped + length, keys.end)};
}

}  // namespace fm
