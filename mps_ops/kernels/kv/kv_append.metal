// Writes new key and value rows into their cache slots, one SIMD-group to a token.
#include "kernels/kv/commit.h"
#include "kernels/kv/new_rows.h"
#include "kernels/kv/pages.h"

using KeyWriter = Writer<kKeyFormat>;
using ValueWriter = Writer<kValueFormat>;
using StoredKey = KeyWriter::Stored;
using StoredValue = ValueWriter::Stored;

// A batch row of the caches, or a page, and a slot in it. The slot is negative for a token that has no place.
struct Destination {
  int batch;
  int slot;
};

FM_FUNC int slot_of(const constant AppendParams& params, int64_t position, int token) {
  if (params.placement == kSlotOfToken) return token;
  if (position < 0) return -1;
  if (params.placement == kSlotOfPosition) return position < params.capacity - token ? int(position) + token : -1;
  return int((uint(position % params.capacity) + uint(token)) % uint(params.capacity));
}

FM_FUNC Destination find_destination(const constant AppendParams& params, const device int* block_table, int batch,
                                     int slot) {
  if (page_size == 0 || slot < 0) return Destination{batch, slot};
  const Pages pages = pages_of(params.paging, block_table, batch);
  const int number = pages.number_of(slot);
  return Destination{number, pages.is_in_pool(number) ? pages.place_in_page(slot) : -1};
}

template <typename Pointer>
FM_FUNC Row<Pointer> row_in(Pointer tensor, const constant Strides& strides, int batch, int head, int token) {
  return Row<Pointer>{tensor + batch * strides.batch + head * strides.head + token * strides.token, strides.column};
}

// The grid is (tokens, key/value head, batch row).
[[kernel, max_total_threads_per_threadgroup(FM_THREAD_BOUND)]] void kv_append(
    FM_THREAD_POSITION, const constant AppendParams& params, const device Element* k_new, const device Element* v_new,
    const device int* position, device int* lags, const device int* counts, device StoredKey* k_cache,
    device StoredValue* v_cache, device uchar* k_exponents, device uchar* v_exponents, const device int* block_table,
    const device uchar* cosines, const device uchar* sines, device int* end, device int* oldest) {
  if (params.committed_rows != 0) {
    if (simdgroup == 0) commit_lengths(end, lags, position, params.committed_rows, lane);
    return;
  }
  const Group group = place_in_grid(params.origin, group_in_dispatch);
  const int token = group.x * kSimdgroups + int(simdgroup);
  const int head = group.y;
  const int64_t first = read_length(params.position, position, group.z) - (params.has_lags != 0 ? lags[group.z] : 0);
  const int count = checked_count(read_length(params.counts, counts, group.z), params.tokens);
  const bool wraps = params.placement == kSlotInRing;
  if (group.z < params.ends && token + head + int(lane) == 0) {
    const int after = position_after(first, count);
    end[group.z] = after;
    if (wraps && params.has_lags != 0) oldest[group.z] = oldest_after(oldest[group.z], first, after, params.capacity);
  }
  if (!tokens_kept(count, params.capacity, wraps).holds(token)) return;
  const Destination to = find_destination(params, block_table, group.z, slot_of(params, first, token));
  if (to.slot < 0) return;

  KeyWriter::write(row_in(k_cache, params.k_cache, to.batch, head, to.slot),
                   row_in(k_exponents, params.k_exponents, to.batch, head, to.slot),
                   row_in(k_new, params.k_new, group.z, head, token), params.key_columns,
                   find_angles(params, cosines, sines, first, token), lane);
  ValueWriter::write(row_in(v_cache, params.v_cache, to.batch, head, to.slot),
                     row_in(v_exponents, params.v_exponents, to.batch, head, to.slot),
                     row_in(v_new, params.v_new, group.z, head, token), params.value_columns, no_angles(cosines), lane);
}
