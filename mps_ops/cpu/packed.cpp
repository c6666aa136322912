// Packed sequences: the host can read their starts, so each becomes a call of its own.
#include <ATen/ops/empty.h>

#include "cpu/cpu.h"
#include "cpu/length.h"

namespace fm::cpu {
namespace {

at::Tensor tokens_in(const at::Tensor& tensor, Span tokens) { return tensor.narrow(2, tokens.begin, tokens.size()); }

void attend_sequence(AttentionCall call, Span tokens, Span keys, const AttentionResults& results) {
  if (tokens.size() == 0) return;
  call.q = tokens_in(call.q, tokens);
  call.k = tokens_in(call.k, keys);
  call.v = tokens_in(call.v, keys);
  call.key_limit = keys.size();
  call.kv_len = {keys.size(), {}};
  call.packed.reset();
  const at::Tensor stats = at::empty({2, 1, call.q.size(1), tokens.size()}, results.row_max.options());
  attend(call, {tokens_in(results.out, tokens), stats[0], stats[1]});
  tokens_in(results.row_max, tokens).copy_(stats[0]);
  tokens_in(results.row_sum, tokens).copy_(stats[1]);
}

}  // namespace

void attend_packed(const AttentionCall& call, const AttentionResults& results) {
  const PackedSequences& packed = *call.packed;
  const auto start = [](const Length& starts, int sequence) { return int(value_of(starts, sequence)); };
  AttentionCall one = call;
  for (int sequence = 0; sequence < packed.count(); ++sequence) {
    const int first_key = start(packed.key_starts, sequence);
    const int end =
        packed.has_kv_len ? first_key + int(value_of(call.kv_len, sequence)) : start(packed.key_starts, sequence + 1);
    if (call.scoring.slopes.defined()) one.scoring.slopes = call.scoring.slopes.narrow(0, sequence, 1);
    attend_sequence(one, {start(packed.query_starts, sequence), start(packed.query_starts, sequence + 1)},
                    {first_key, end}, results);
  }
  attend_sequence(one, {start(packed.query_starts, packed.count()), int(call.q.size(2))}, {0, 0}, results);
}

}  // namespace fm::cpu
