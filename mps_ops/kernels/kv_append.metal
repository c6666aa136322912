// Copies new key and value rows into their cache slots, one SIMD-group to a token. `Element` only carries bits here: it
// is a whole chunk where all four tensors allow.
#include "length.h"

FM_FUNC int64_t row_offset(const constant Strides& strides, Group group, int token) {
  return group.z * strides.batch + group.y * strides.head + token * strides.token;
}

FM_FUNC void copy_row(device Element* to, int64_t to_stride, const device Element* from, int64_t from_stride,
                      int columns, uint lane) {
  for (int column = int(lane); column < columns; column += kSimdWidth) {
    to[column * to_stride] = from[column * from_stride];
  }
}

// Negative for a token that has no place.
FM_FUNC int slot_of(const constant AppendParams& params, int64_t position, int token) {
  if (position < 0) return -1;
  if (params.wraps == 0) return position < params.capacity - token ? int(position) + token : -1;
  const int slot = int(position % params.capacity) + token;  // the host keeps token below the capacity
  return slot < params.capacity ? slot : slot - params.capacity;
}

// The grid is (tokens, key/value head, batch row).
// clang-format off
[[kernel, max_total_threads_per_threadgroup(FM_THREADS)]] void kv_append(
    FM_THREAD_POSITION,
    const constant AppendParams& params [[buffer(FM_SLOT_PARAMS)]],
    const device Element* k_new [[buffer(FM_SLOT_K_NEW)]],
    const device Element* v_new [[buffer(FM_SLOT_V_NEW)]],
    const device int* position [[buffer(FM_SLOT_POSITION)]],
    device Element* k_cache [[buffer(FM_SLOT_K_CACHE)]],
    device Element* v_cache [[buffer(FM_SLOT_V_CACHE)]]) {
  // clang-format on
  const Group group = place_in_grid(params.origin, group_in_piece);
  const int token = group.x * kSimdgroups + int(simdgroup);
  if (token >= params.tokens) return;
  const int slot = slot_of(params, read_length(params.position, position, group.z), token);
  if (slot < 0) return;

  copy_row(k_cache + row_offset(params.k_cache, group, slot), params.k_cache.column,
           k_new + row_offset(params.k_new, group, token), params.k_new.column, params.key_columns, lane);
  copy_row(v_cache + row_offset(params.v_cache, group, slot), params.v_cache.column,
           v_new + row_offset(params.v_new, group, token), params.v_new.column, params.value_columns, lane);
}
