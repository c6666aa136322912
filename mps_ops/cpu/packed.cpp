// Packed sequences: the host can read their starts, so each becomes a call of its own.
#include <ATen/ops/empty.h>

#include "cpu/cpu.h"

namespace fm::cpu {
namespace {

at::Tensor tokens_in(const at::Tensor& tensor, Span tokens) {
  return tensor.defined() ? tensor.narrow(2, tokens.begin, tokens.size()) : tensor;
}

// Calls `visit(sequence's call, tokens, keys)` for each sequence that has a token. The tokens past the last sequence
// make one more, which has no keys.
template <typename Visit>
void for_each_sequence(const AttentionCall& call, const Visit& visit) {
  AttentionCall one = call;
  one.packed.reset();
  const bool is_paged = call.kv.is_paged();
  const auto visit_part = [&](Span tokens, Span keys) {
    if (tokens.size() == 0) return;
    one.q = tokens_in(call.q, tokens);
    if (!is_paged) one.kv.k.data = tokens_in(call.kv.k.data, keys), one.kv.v.data = tokens_in(call.kv.v.data, keys);
    one.kv.slots = keys.size();
    one.kv.len = {keys.size(), {}};
    visit(one, tokens, keys);
  };
  const PackedSequences& packed = *call.packed;
  const auto start = [](const Length& starts, int sequence) { return int(starts.of(sequence)); };
  for (int sequence = 0; sequence < packed.count(); ++sequence) {
    const int first_key = is_paged ? 0 : start(packed.key_starts, sequence);
    const int end =
        packed.has_kv_len ? first_key + int(call.kv.len.of(sequence)) : start(packed.key_starts, sequence + 1);
    if (call.scoring.slopes.defined()) one.scoring.slopes = call.scoring.slopes.narrow(0, sequence, 1);
    if (is_paged) one.kv.block_table = call.kv.block_table.narrow(0, sequence, 1);
    one.dropout.params.first_batch = call.dropout.params.first_batch + sequence;
    visit_part({start(packed.query_starts, sequence), start(packed.query_starts, sequence + 1)}, {first_key, end});
  }
  visit_part({start(packed.query_starts, packed.count()), int(call.q.size(2))}, {0, 0});
}

}  // namespace

void attend_packed(const AttentionCall& call, const AttentionResults& results) {
  for_each_sequence(call, [&](const AttentionCall& one, Span tokens, Span) {
    const at::Tensor stats = at::empty({2, 1, call.q.size(1), tokens.size()}, results.row_max.options());
    attend(one, {tokens_in(results.out, tokens), stats[0], stats[1]});
    tokens_in(results.row_max, tokens).copy_(stats[0]);
    tokens_in(results.row_log_sum, tokens).copy_(stats[1]);
  });
}

void differentiate_packed(const BackwardCall& call, const Gradients& gradients) {
  // Some slots may belong to no sequence, or to one without a token.
  if (gradients.k.defined()) gradients.k.zero_(), gradients.v.zero_();
  for_each_sequence(call.forward, [&](const AttentionCall& one, Span tokens, Span keys) {
    const auto dense = [&](const at::Tensor& numbers) {
      return numbers.defined() ? tokens_in(numbers, tokens).contiguous() : numbers;
    };
    const at::Tensor row_delta = at::empty(one.q.sizes().slice(0, 3), gradients.row_delta.options());
    differentiate(
        {one,
         {tokens_in(call.results.out, tokens), dense(call.results.row_max), dense(call.results.row_log_sum)},
         tokens_in(call.grad_out, tokens),
         dense(call.grad_lse)},
        {row_delta, tokens_in(gradients.q, tokens), tokens_in(gradients.k, keys), tokens_in(gradients.v, keys)});
    tokens_in(gradients.row_delta, tokens).copy_(row_delta);
  });
}

}  // namespace fm::cpu
