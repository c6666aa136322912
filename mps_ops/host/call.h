// Checked requests, as every back end receives them. All tensors of a call are on one device.
//
// B batch, H query heads, Hkv key/value heads, T queries, S keys, D and Dv head sizes.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/visibility.h"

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
  Length key_starts;    // likewise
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
  int later_tokens = 0;  // queries that follow q's own, for a part of a larger call
  bool is_ring = false;  // position p lies in slot p % S, and kv_len has no limit
  std::optional<PackedSequences> packed = std::nullopt;
  std::optional<FixedSplits> fixed_splits = std::nullopt;
  bool may_allocate = true;  // false rules out scratch tensors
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

// The call is no ring, has no fixed splits, and its head sizes are at most 256.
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

// Token t goes to slot position + t. The tensors have any strides, and the new rows do not overlap the caches.
struct AppendCall {
  at::Tensor k_new;    // [B, Hkv, T, D]; T <= S in a ring
  at::Tensor v_new;    // [B, Hkv, T, Dv]
  at::Tensor k_cache;  // [B, Hkv, S, D], S >= 1
  at::Tensor v_cache;  // [B, Hkv, S, Dv]
  Length position;     // a batch row with an invalid position is dropped
  bool wraps;          // slots count modulo S; otherwise tokens past S are dropped
};

}  // namespace fm
