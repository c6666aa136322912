// Checked requests, as every back end receives them. All tensors of a call are on one device.
//
// B batch, H query heads, Hkv key/value heads, T queries, S keys, D and Dv head sizes.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/interface.h"

namespace fm {

// Not `const_data_ptr<T>()`: newer clangs mangle that template to a name that torch 2.11 does not export.
template <typename T>
const T* elements_of(const at::Tensor& tensor) {
  return static_cast<const T*>(tensor.const_data_ptr());
}

// A length or position for each batch row: offset + per_row[b].
struct Length {
  int offset = 0;
  at::Tensor per_row;  // undefined, or int32 or int64 with one entry or B. A negative entry is invalid.
};

// Splits that the caller chose and wants back unmerged.
struct FixedSplits {
  int count;
  int length;
};

// Sequences that lie end to end along the tokens of a call's one batch row. Per-row lengths and slopes then have an
// entry for each sequence, and `kv_len`, if given, counts from the sequence's own first key.
struct PackedSequences {
  Length query_starts;  // one entry more than there are sequences
  Length key_starts;    // likewise; absent with pages, where each sequence's keys count from 0
  int most_queries;     // a longer sequence is invalid
  int most_keys;
  bool has_kv_len;

  int count() const { return int(query_starts.per_row.numel()) - 1; }
};

// What makes a logit of q.k. The tensors are undefined when absent, and otherwise float32 or in q's dtype.
struct Scoring {
  float scale;
  float softcap = 0;       // 0 for none
  at::Tensor mask = {};    // [B, H, T, S] with any strides; it may also be bool
  at::Tensor sinks = {};   // [H]
  at::Tensor slopes = {};  // [B, H]
};

// How the keys and values are stored, beyond dense rows in q's dtype. Each tensor may be undefined.
struct Storage {
  // int32 [batch rows or sequences, pages per row], with a last stride of 1. k and v are then pools, [pages, Hkv,
  // page size, D], and key j of row b lies in slot j % page size of page block_table[b, j / page size]. S is the pages
  // per row times the page size. On the CPU, the entries that the call needs have been checked.
  at::Tensor block_table = {};
  // uint8, shaped as k and v with an eighth of the columns. k and v are then int8, as in kernels/code_format.h. All
  // four have a last stride of 1.
  at::Tensor k_exponents = {};
  at::Tensor v_exponents = {};

  bool is_paged() const { return block_table.defined(); }
  bool is_quantised() const { return k_exponents.defined(); }
  int64_t slots_in(const at::Tensor& k) const { return k.size(2) * (is_paged() ? block_table.size(1) : 1); }
};

// See kernels/dropout.h.
struct Dropout {
  at::Tensor seed = {};    // an int64 scalar; undefined for no dropout
  uint32_t threshold = 0;  // see Lottery
  float kept_share = 1;    // 1 - dropout_p, which the kept probabilities are divided by
  int first_batch = 0;     // the number that batch row 0 has in the lottery, for a part of a larger call
};

struct AttentionCall {
  at::Tensor q;  // [B, H, T, D]
  at::Tensor k;  // [B, Hkv, S, D]
  at::Tensor v;  // [B, Hkv, S, Dv]
  Length kv_len;
  Length kv_start;
  int key_limit;  // the largest valid kv_len, at most S. A batch row with invalid lengths gives NaN.
  Reach reach;
  Scoring scoring;
  Dropout dropout = {};
  Storage storage = {};
  int wanted_splits = 0;  // of the keys; 0 leaves it to the back end
  int later_tokens = 0;   // queries that follow q's own, for a part of a larger call
  bool is_ring = false;   // position p lies in slot p % S, and kv_len has no limit
  std::optional<PackedSequences> packed = std::nullopt;
  std::optional<FixedSplits> fixed_splits = std::nullopt;
};

// Without fixed splits: `out` is [B, H, T, Dv] in q's dtype with any strides, and the statistics are each row's
// largest scaled score and the log of its sum of exp(score - max). A row that sees no key gives zeros, -inf and -inf.
//
// With them, T is 1 and all three are contiguous float32: `out` is [B, H, splits, Dv], not normalised, and `row_sum`
// is the sum itself. An empty split gives zeros, -inf and 0.
struct AttentionResults {
  at::Tensor out;
  at::Tensor row_max;  // contiguous float32 [B, H, T] or [B, H, splits]; undefined when not wanted
  at::Tensor row_sum;  // likewise
};

// The call is no ring, has dense storage and no fixed splits, and its head sizes are at most 256.
struct BackwardCall {
  AttentionCall forward;
  AttentionResults results;  // all three, as the forward call gave them
  at::Tensor grad_out;       // [B, H, T, Dv] in q's dtype
  at::Tensor grad_lse;       // contiguous float32 [B, H, T]; undefined for zeros
};

// An undefined one is not wanted. Those of q, k and v are shaped and typed as they are, with a last stride of 1, and
// every element is written: zeros for a slot that no query sees, and NaN for a batch row with invalid lengths.
struct Gradients {
  at::Tensor row_delta;  // contiguous float32 [B, H, T], always wanted: each row's grad_out . out - grad_lse
  at::Tensor q = {};
  at::Tensor k = {};  // both of k and v, or neither
  at::Tensor v = {};
  at::Tensor scores = {};  // of the logits, only with q: contiguous float32 [B, H, T, S] that arrives as zeros
};

// Merges the results of fixed splits. All four are float32.
struct ReduceCall {
  at::Tensor split_out;  // contiguous [H, splits, Dv]
  at::Tensor split_max;  // contiguous [H, splits]
  at::Tensor split_sum;  // likewise
  at::Tensor out;        // [H, Dv], any strides
};

// Turns pairs of columns (x, y) into (x cos - y sin, y cos + x sin), in float32, by the angles of a token's position.
// Columns past the pairs stay as they are. A position outside the tables turns the pairs into NaN.
struct Rotary {
  at::Tensor cosines = {};      // contiguous [positions, pairs], float32 or in the rows' dtype; undefined for none
  at::Tensor sines = {};        // likewise, and alike
  bool is_interleaved = false;  // pair i is columns 2i and 2i + 1; otherwise i and pairs + i
  int step = 1;                 // token t has the angles of position + t * step
};

// The tensors have any strides, and the new rows do not overlap the caches.
struct AppendCall {
  at::Tensor k_new;    // [B, Hkv, T, D]; T <= S in a ring
  at::Tensor v_new;    // [B, Hkv, T, Dv]; undefined, with `v_cache`, for kSlotOfToken
  at::Tensor k_cache;  // [B, Hkv, S, D], S >= 1
  at::Tensor v_cache;  // [B, Hkv, S, Dv]
  Length position;     // a batch row with an invalid position is dropped, except for kSlotOfToken
  int placement;       // see kernels/interface.h
  Storage storage = {};
  Rotary rotary = {};      // of the keys
  at::Tensor length = {};  // undefined, or an int32 scalar that gets `new_length`
  int new_length = -1;
};

}  // namespace fm
