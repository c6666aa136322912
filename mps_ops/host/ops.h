// The functions behind torch.ops.fm_attn; library.cpp has their schemas.
//
// A length that may be a Python int or a tensor comes as two arguments, `x` and `x_tensor`.
#pragma once

#include <tuple>

#include "host/check.h"

namespace fm {

using Outputs = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

// `After<check, then>::call` has the parameters of `check`, and hands its result to `then`. It spares each use of a
// long list of arguments from spelling it out.
template <auto check, auto then>
struct After;

template <typename... Arguments, AttentionCall (*check)(Arguments...), auto then>
struct After<check, then> {
  static auto call(Arguments... arguments) { return then(check(arguments...)); }
};

// What a backward op takes before its forward op's arguments. `mask_shape` asks for the gradient of the mask.
constexpr char kSavedSchema[] =
    "Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor row_max, Tensor row_log_sum, SymInt[]? mask_shape, ";

struct Saved {
  const at::Tensor& grad_out;
  const OptionalTensor& grad_lse;
  const at::Tensor& out;
  const at::Tensor& row_max;
  const at::Tensor& row_log_sum;
  at::OptionalIntArrayRef mask_shape;
};

// Like `After`, with those arguments first.
template <auto check, auto then>
struct AfterSaved;

template <typename... Arguments, AttentionCall (*check)(Arguments...), auto then>
struct AfterSaved<check, then> {
  static auto call(const at::Tensor& grad_out, const OptionalTensor& grad_lse, const at::Tensor& out,
                   const at::Tensor& row_max, const at::Tensor& row_log_sum, at::OptionalIntArrayRef mask_shape,
                   Arguments... arguments) {
    return then({grad_out, grad_lse, out, row_max, row_log_sum, mask_shape}, check(arguments...));
  }
};

// Batched, in batched_ops.cpp.

// With check_kv_len off, a kv_len_tensor out of range gives NaN on the CPU too, as it always does on a GPU. With ring
// on, position p lies in slot p % S, and only the last S positions count.
constexpr char kAttentionSchema[] =
    "Tensor q, Tensor k, Tensor v, bool causal=False, float? scale=None, SymInt? kv_len=None, "
    "Tensor? kv_len_tensor=None, SymInt kv_start=0, Tensor? kv_start_tensor=None, Tensor? mask=None, "
    "SymInt window_left=-1, SymInt window_right=-1, float? softcap=None, Tensor? sinks=None, "
    "Tensor? alibi_slopes=None, bool check_kv_len=True, bool ring=False, float dropout_p=0., "
    "Tensor? dropout_seed=None, Tensor? block_table=None, Tensor? k_exponents=None, Tensor? v_exponents=None, "
    "int num_splits=0";

AttentionCall checked_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, bool causal,
                                std::optional<double> scale, std::optional<int64_t> kv_len,
                                const OptionalTensor& kv_len_tensor, int64_t kv_start,
                                const OptionalTensor& kv_start_tensor, const OptionalTensor& mask, int64_t window_left,
                                int64_t window_right, std::optional<double> softcap, const OptionalTensor& sinks,
                                const OptionalTensor& alibi_slopes, bool check_kv_len, bool ring, double dropout_p,
                                const OptionalTensor& dropout_seed, const OptionalTensor& block_table,
                                const OptionalTensor& k_exponents, const OptionalTensor& v_exponents,
                                int64_t num_splits);

// Checks the tensor, for `rows` batch rows, or else the number.
Length checked_kv_len(int64_t kv_len, const OptionalTensor& kv_len_tensor, const at::Tensor& q, int64_t rows,
                      LengthRange range, bool reads_tensor);

// Dense, with `columns` in each row, and with the heads and tokens of `like` in the same order in memory. The fake
// implementations must give the same strides.
at::Tensor empty_rows(const at::Tensor& like, int64_t columns, at::Device device);

AttentionResults empty_results(const AttentionCall& call, at::Device device);

Outputs attention(AttentionCall call);
at::Tensor attention_output(AttentionCall call);

// Writes to caches, in append_ops.cpp.

// With an int position, `length` gets position + T, which spares a cache a launch of its own for that.
constexpr char kAppendSchema[] =
    "Tensor k_new, Tensor v_new, Tensor(a!) k_cache, Tensor(b!) v_cache, SymInt position=0, "
    "Tensor? position_tensor=None, bool ring=False, Tensor(c!)? length=None, Tensor(d!)? k_exponents=None, "
    "Tensor(e!)? v_exponents=None, Tensor? block_table=None, Tensor? rotary_cos=None, Tensor? rotary_sin=None, "
    "bool rotary_interleaved=False";

// Checks 4-D new rows against their caches, and gives the call for position 0. In a ring the latest rows win.
AppendCall checked_append(const at::Tensor& k_new, const at::Tensor& v_new, const at::Tensor& k_cache,
                          const at::Tensor& v_cache, bool ring, const OptionalTensor& block_table = {},
                          const OptionalTensor& k_exponents = {}, const OptionalTensor& v_exponents = {});

void cache_append(const at::Tensor& k_new, const at::Tensor& v_new, const at::Tensor& k_cache,
                  const at::Tensor& v_cache, int64_t position, const OptionalTensor& position_tensor, bool ring,
                  const OptionalTensor& length, const OptionalTensor& k_exponents, const OptionalTensor& v_exponents,
                  const OptionalTensor& block_table, const OptionalTensor& rotary_cos, const OptionalTensor& rotary_sin,
                  bool rotary_interleaved);

// Rotates queries [B, H, T, D] as cache_append does keys. Without `advances`, all tokens have the first one's position.
at::Tensor rotate(const at::Tensor& rows, const at::Tensor& rotary_cos, const at::Tensor& rotary_sin, int64_t position,
                  const OptionalTensor& position_tensor, bool rotary_interleaved, bool advances);

// Packed, in packed_ops.cpp.

constexpr char kVarlenSchema[] =
    "Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor? cu_seqlens_k, SymInt max_seqlen_q, "
    "SymInt max_seqlen_k, bool causal=False, float? scale=None, SymInt? kv_len=None, Tensor? kv_len_tensor=None, "
    "SymInt window_left=-1, SymInt window_right=-1, float? softcap=None, Tensor? sinks=None, "
    "Tensor? alibi_slopes=None, float dropout_p=0., Tensor? dropout_seed=None, Tensor? block_table=None";

AttentionCall checked_varlen(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                             const at::Tensor& cu_seqlens_q, const OptionalTensor& cu_seqlens_k, int64_t max_seqlen_q,
                             int64_t max_seqlen_k, bool causal, std::optional<double> scale,
                             std::optional<int64_t> kv_len, const OptionalTensor& kv_len_tensor, int64_t window_left,
                             int64_t window_right, std::optional<double> softcap, const OptionalTensor& sinks,
                             const OptionalTensor& alibi_slopes, double dropout_p, const OptionalTensor& dropout_seed,
                             const OptionalTensor& block_table);

Outputs varlen_attention(AttentionCall call);

// Gradients, in backward_ops.cpp. The fourth result is each row's grad_out . out - grad_lse, from which the sinks'
// gradient follows. The last is empty unless the mask's was asked for.

using BackwardOutputs = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

BackwardOutputs attention_backward(const Saved& saved, AttentionCall forward);
BackwardOutputs varlen_attention_backward(const Saved& saved, AttentionCall forward);

// Single-sequence, in sequence_ops.cpp.

void kv_append(const at::Tensor& k_new, const at::Tensor& v_new, const at::Tensor& k_cache, const at::Tensor& v_cache,
               int64_t pos0, const OptionalTensor& pos0_tensor);

void flash_decode(const at::Tensor& q, const at::Tensor& k_cache, const at::Tensor& v_cache, const at::Tensor& m,
                  const at::Tensor& l, const at::Tensor& acc, int64_t n_splits, int64_t split_len, int64_t seq_len,
                  const OptionalTensor& seq_len_tensor, std::optional<double> scale);

void flash_decode_reduce(const at::Tensor& m, const at::Tensor& l, const at::Tensor& acc, const at::Tensor& out);

void flash_prefill(const at::Tensor& q, const at::Tensor& k_cache, const at::Tensor& v_cache, const at::Tensor& out,
                   int64_t pos0, const OptionalTensor& pos0_tensor, std::optional<double> scale);

// [n, H, D] as [1, H, n, D].
inline at::Tensor batched_tokens(const at::Tensor& tokens) { return tokens.transpose(0, 1).unsqueeze(0); }

// A native write must tell autograd itself. This raises for an inference tensor outside inference mode, so it goes
// before the write.
inline void mark_written(const at::Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); }

}  // namespace fm
