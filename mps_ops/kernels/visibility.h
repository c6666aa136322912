// Which keys a query sees, and how a range of keys is cut into splits. Every back end takes both from here.
#pragma once

#include "portable.h"

namespace fm {

FM_CONST int kMaxTokens = 1 << 24;

// A reach that excludes no key, yet cannot overflow when added to a position.
FM_CONST int kUnlimitedReach = 2 * kMaxTokens;

// A split's length is a multiple of this, unless the caller fixes it.
FM_CONST int kSplitGranule = 16;

// The half-open range [begin, end). It is empty whenever end <= begin.
struct Span {
  int begin;
  int end;

  FM_FUNC int size() const { return most(end - begin, 0); }
  FM_FUNC bool holds(int index) const { return begin <= index && index < end; }
  FM_FUNC Span counted_from(int origin) const { return Span{begin - origin, end - origin}; }
  FM_FUNC bool covers(Span other) const { return begin <= other.begin && other.end <= end; }
};

// The rule for one batch row. The queries are the last tokens of the sequence.
struct Visibility {
  Span stored;         // slots outside may hold anything, NaN included, and must not be read
  int first_position;  // of query token 0; negative when there are more queries than keys
  int reach;           // how far past its own position a query sees: 0 when causal
  bool valid;          // false for lengths out of range: then nothing is visible, and the results must be NaN

  FM_FUNC Span keys_of(int token) const {
    return Span{stored.begin, least(stored.end, first_position + token + reach + 1)};
  }

  // Both edges move forward with the token, so the outer tokens of a range decide for all of it.
  FM_FUNC Span keys_of_any(Span tokens) const { return Span{keys_of(tokens.begin).begin, keys_of(tokens.end - 1).end}; }
  FM_FUNC Span keys_of_all(Span tokens) const { return Span{keys_of(tokens.end - 1).begin, keys_of(tokens.begin).end}; }
};

// The lengths may come straight from device memory, so any value is possible.
FM_FUNC Visibility make_visibility(int64_t kv_start, int64_t kv_len, int key_limit, int tokens, int reach) {
  const bool valid = kv_start >= 0 && kv_len >= 0 && kv_len <= key_limit;
  const Span stored = valid ? Span{int(least(kv_start, kv_len)), int(kv_len)} : Span{0, 0};
  return Visibility{stored, stored.end - tokens, reach, valid};
}

// The shortest length, a multiple of `granule`, at which `splits` splits cover `keys` keys.
FM_FUNC int even_split_length(int keys, int splits, int granule) { return round_up(ceil_div(keys, splits), granule); }

// Split number `split` of `keys`. Trailing splits may be empty.
FM_FUNC Span split_of(Span keys, int split, int length) {
  const int skipped = int(least(int64_t(split) * length, int64_t(keys.size())));
  return Span{keys.begin + skipped, least(keys.begin + skipped + length, keys.end)};
}

}  // namespace fm
