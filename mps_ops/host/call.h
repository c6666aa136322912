// Checked requests, as every back end receives them. All tensors of a call are on one device.
//
// B batch, H query heads, Hkv key/value heads, T queries, S keys, D and Dv head sizes.
#pragma once

#include <ATen/core/Tensor.h>

#include "host/program/program.h"
#include "kernels/abi/interface.h"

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

  // These two are for a `per_row` on the CPU.
  int64_t entry_of(int64_t batch) const {
    if (!per_row.defined()) return 0;
    const int64_t nth = per_row.numel() == 1 ? 0 : batch * per_row.stride(0);
    return per_row.scalar_type() == at::kInt ? elements_of<int32_t>(per_row)[nth] : elements_of<int64_t>(per_row)[nth];
  }

  // Gives -1 for an invalid entry. A huge one stays huge, but leaves room to add a count of tokens.
  int64_t of(int64_t batch) const {
    return entry_of(batch) < 0 ? -1 : offset + min_of<int64_t>(entry_of(batch), INT64_MAX / 2);
  }
};

// Splits that the caller chose and wants back unmerged.
struct FixedSplits {
  int count;
  int length;
  at::Tensor sums;  // contiguous float32 [B, H, splits], for each split's sum of exp(score - max)
};

// Sequences that lie end to end along the tokens of a call's one batch row. Per-row lengths and slopes then have an
// entry for each sequence, and `len`, if given, counts from the sequence's own first key.
struct PackedSequences {
  Length query_starts;  // one entry more than there are sequences
  Length key_starts;    // likewise; absent with pages, where each sequence's keys count from 0
  int max_queries;      // a longer sequence is invalid
  int max_keys;
  bool has_kv_len;

  int count() const { return int(query_starts.per_row.numel()) - 1; }
};

// FlexAttention's score and mask functions, with what they captured.
struct Functions {
  const Program& program;
  std::array<at::Tensor, kMaxCaptured> captured = {};
  ProgramParams params = {};
  int first_query = 0;  // q_idx of token 0, in a part of a larger call
};

struct BlockSize {
  int tokens;
  int keys;
};

// What makes a logit of q.k. The tensors are undefined when absent, and otherwise float32 or in q's dtype.
struct Scoring {
  ScoreParams params;
  int transform;           // see kernels/abi/interface.h
  at::Tensor mask = {};    // [B, H, T, S] with any strides; it may also be bool
  at::Tensor sinks = {};   // [H]
  at::Tensor slopes = {};  // [B, H]
  // With these there is no softcap, and `mask` can only be a block mask: [B, H, query blocks, key blocks].
  std::shared_ptr<const Functions> functions = {};
  BlockSize block = {0, 0};
  at::Tensor mask_summary = {};  // of a prepared mask on the CPU; see cpu/labels.h

  int first_query() const { return functions ? functions->first_query : 0; }
};

// Of 4-D rows in any number format.
inline int64_t columns_of(const at::Tensor& rows) { return rows.size(3) * (rows.scalar_type() == at::kByte ? 2 : 1); }

// K or V in its number format. See kernels/abi/formats.h.
struct Stored {
  at::Tensor data;            // [B, Hkv, S, D], or a pool [pages, Hkv, page size, D]
  at::Tensor exponents = {};  // uint8, if `data` is int8, or uint8 for int4. Both then have a last stride of 1.

  int format() const { return !exponents.defined() ? kPlain : data.scalar_type() == at::kByte ? kInt4 : kInt8; }
  int64_t columns() const { return columns_of(data); }
};

// Where key j of batch row b lies.
enum class Storage {
  dense,  // in slot j
  ring,   // in slot j % S. Only the last S positions are held, and the length has no limit.
  pages,  // in slot j % page size of page block_table[b, j / page size]
};

// A call's keys and values: their storage, their number formats, and the slots of each row that count.
struct KVView {
  Stored k;
  Stored v;
  Storage storage = Storage::dense;
  // int32 [batch rows or sequences, pages per row], with a last stride of 1. On the CPU, the entries that the call
  // needs have been checked.
  at::Tensor block_table = {};
  int slots = 0;  // of a row. Outside a ring, a longer `len` is invalid, and its batch row gives NaN.
  Length start = {};
  Length len = {};
  std::optional<int64_t> expected_len = std::nullopt;  // of a `len` on the device; any value gives right results

  bool is_paged() const { return storage == Storage::pages; }
  bool is_ring() const { return storage == Storage::ring; }
  Formats formats() const { return {k.format(), v.format()}; }
};

// See kernels/abi/dropout.h.
struct Dropout {
  at::Tensor seed = {};  // an int64 scalar; undefined for no dropout
  DropoutParams params = {.threshold = 0, .first_batch = 0, .boost = 1};
};

struct AttentionCall {
  at::Tensor q;  // [B, H, T, D]
  KVView kv;
  Window window;
  Scoring scoring;
  Dropout dropout = {};
  int wanted_splits = 0;  // of the keys; 0 leaves it to the back end
  int later_tokens = 0;   // queries that follow q's own, for a part of a larger call
  std::optional<PackedSequences> packed = std::nullopt;
  std::optional<FixedSplits> fixed_splits = std::nullopt;
  // Undefined, or int32 or int64 [B]. Only that many of a row's first queries are real, and the others see no key.
  at::Tensor counts = {};
  // In a step on a GPU, `kv.len` is a contiguous int32 [B], and is committed to these. See AppendCall.
  at::Tensor committed_length = {};
  at::Tensor committed_lags = {};
};

// Without fixed splits: `out` is [B, H, T, Dv] in q's dtype with any strides, and the statistics are each row's
// largest scaled score and the log of its sum of exp(score - max). A row that sees no key gives zeros, -inf and -inf.
//
// With them, T is 1, `out` is contiguous float32 [B, H, splits, Dv] and not normalized, and the sums go to FixedSplits.
// An empty split gives zeros, -inf and 0.
struct AttentionResults {
  at::Tensor out;
  at::Tensor row_max = {};      // contiguous float32 [B, H, T] or [B, H, splits]; undefined when not wanted
  at::Tensor row_log_sum = {};  // likewise
};

// The call has dense, plain storage and no fixed splits, and its head sizes are at most kMaxGradientHeadSize.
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
  // Of the logits, only with q: contiguous float32 [B, H, T, width] that arrives as zeros. Its columns are the keys
  // from `Visibility::first_of_band` on, and hold all that the tokens see. With a score function they are multiplied by
  // the program's derivative.
  at::Tensor scores = {};
};

// Merges the results of fixed splits. All four are float32, though a GPU takes any dtype of output.
struct ReduceCall {
  at::Tensor split_out;  // contiguous [H, splits, Dv]
  at::Tensor split_max;  // contiguous [H, splits]
  at::Tensor split_sum;  // likewise
  at::Tensor out;        // [H, Dv], any strides
};

// Turns pairs of columns (x, y) into (x cos - y sin, y cos + x sin), in float32, by the angles of a token's position.
// The result is rounded to the rows' dtype, also before quantizing. Columns past the pairs stay as they are. A position
// outside the tables turns the pairs into NaN.
struct Rotary {
  at::Tensor cosines = {};  // [positions, pairs] with any strides, float32 or in the rows' dtype; undefined for none
  at::Tensor sines = {};    // likewise, and of the same shape and dtype
  bool is_interleaved = false;  // pair i is columns 2i and 2i + 1; otherwise i and pairs + i
  int step = 1;                 // token t has the angles of position + t * step
};

// The tensors have any strides, and the new rows do not overlap the caches.
struct AppendCall {
  at::Tensor k_new;        // [B, Hkv, T, D]. In a ring the latest tokens win.
  at::Tensor v_new;        // [B, Hkv, T, Dv]. Without it and the cache's values, token t is only rotated, into slot t.
  KVView cache;            // token t goes to position len + t, and a batch row with an invalid `len` is dropped
  Rotary rotary = {};      // of the keys
  at::Tensor counts = {};  // as in AttentionCall. A row with a count out of range is dropped, and its end is invalid.
  at::Tensor lags = {};    // undefined, or contiguous int32 [B]: how far each row's position lies before `len`
  at::Tensor oldest = {};  // in a ring with `lags`: the first position that each row holds, which is kept up to date
  at::Tensor end = {};     // undefined, or contiguous int32 that gets the first rows' positions after their new tokens
  at::Tensor committed_length = {};  // an int32 scalar that then gets the largest end, and `lags` each row's distance

  Length real_tokens() const { return {counts.defined() ? 0 : int(k_new.size(2)), counts}; }

  int placement() const { return !v_new.defined() ? kSlotOfToken : cache.is_ring() ? kSlotInRing : kSlotOfPosition; }
};

// A cache's step: it appends, commits the new lengths, and attends if there are queries.
struct StepCall {
  AppendCall append;
  std::optional<AttentionCall> attend;
};

}  // namespace fm
