// A plan is plain data: the launches that carry out one call, in order.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <optional>
#include <variant>

#include "host/variant.h"

namespace fm {

// The tensors that a launch can name. `none` marks a slot that the kernel declares but will not touch.
enum class Operand {
  none,
  q,
  k,
  v,
  kv_len,
  kv_start,
  out,
  row_max,
  row_sum,
  split_out,
  split_max,
  split_sum,
  query_starts,
  key_starts,
  mask,
  sinks,
  slopes,
  seed,
  grad_out,
  grad_lse,
  records,
  row_delta,
  grad_keylike,
  grad_other,
  scratch,
  k_new,
  v_new,
  position,
  block_table,
  k_exponents,
  v_exponents,
  cosines,
  sines,
  count
};

struct Binding {
  int slot;
  Operand operand;
  int64_t byte_offset = 0;
};

// Counted in threadgroups.
struct Grid {
  int64_t x;
  int64_t y;
  int64_t z;
};

struct Launch {
  Variant variant;
  Grid grid;
  std::variant<AttentionParams, LabelParams, ReduceParams, AppendParams, ProbeParams> params;
  c10::SmallVector<Binding, FM_SLOT_COUNT> bindings;  // every slot but the parameters'
  std::optional<Grid> command_buffer = std::nullopt;  // for long work: each piece of this size ends a command buffer

  int64_t command_buffers() const;
};

// Cuts the grid into pieces within both `largest` and the launch's command buffer, each with its own parameters.
void for_each_piece(const Launch& launch, Grid largest,
                    c10::function_ref<void(Grid size, std::string_view params)> visit);

struct Plan {
  c10::SmallVector<Launch, 3> launches;
  int splits = 1;
  int64_t scratch_bytes = 0;
};

}  // namespace fm
