// A plan is plain data: the launches that carry out one call, in order.
#pragma once

#include <c10/util/SmallVector.h>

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
  scratch,
  k_new,
  v_new,
  position,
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
  std::variant<AttentionParams, ReduceParams, AppendParams> params;
  c10::SmallVector<Binding, FM_SLOT_COUNT> bindings;  // every slot but the parameters'

  std::string_view param_bytes() const {
    const auto bytes = [](const auto& held) {
      return std::string_view(reinterpret_cast<const char*>(&held), sizeof held);
    };
    return std::visit(bytes, params);
  }
};

struct Plan {
  c10::SmallVector<Launch, 2> launches;
  int splits = 1;
  int64_t scratch_bytes = 0;
};

}  // namespace fm
