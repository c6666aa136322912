// A plan is plain data: the launches that carry out one call, in order.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <optional>
#include <variant>

#include "host/plan/variant.h"

namespace fm {

// The tensors that a launch can name.
// clang-format off
enum class Operand {
  // What decode, prefill and the backward kernels take first, in the order of FM_INPUT_ARGUMENTS
  q, k, v, kv_len, kv_start, counts, query_starts, key_starts, mask, labels, sinks, slopes, seed, block_table,
  k_exponents, v_exponents,
  // With a program, kMaxCaptured of these follow
  captured, last_captured = captured + kMaxCaptured - 1,
  // The forward
  out, row_max, denominator, committed_length, lags, split_out, split_max, split_sum,
  // The backward
  grad_out, records, grad_lse, row_delta, grad_q, grad_logits, grad_k, grad_v,
  // kv_append
  k_new, v_new, position, cosines, sines, end, oldest,
  scratch, count
};
// clang-format on

// One of a kernel's buffer arguments.
struct Binding {
  Operand operand;
  int64_t byte_offset = 0;

  Binding(Operand named, int64_t offset = 0) : operand(named), byte_offset(offset) {}
};

using Bindings = c10::SmallVector<Binding, kMaxBuffers>;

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
  Bindings bindings;                                  // the kernel's arguments after its parameter struct, in order
  std::optional<Grid> command_buffer = std::nullopt;  // for long work: each dispatch of this size ends a command buffer
  int64_t label_bytes = 0;                            // that mask_blocks writes
  int rule = -1;                                      // which of its kernel's rules in the profile it follows, if any
  // For persistent threadgroups: how many share the grid, and where in scratch they count the places that they claim.
  std::optional<int64_t> threadgroups = std::nullopt;
  std::optional<int64_t> claims_at = std::nullopt;

  int64_t command_buffers() const {
    const Grid dispatch = command_buffer.value_or(grid);
    return ceil_div(grid.x, dispatch.x) * ceil_div(grid.y, dispatch.y) * ceil_div(grid.z, dispatch.z);
  }
};

struct Plan {
  c10::SmallVector<Launch, 4> launches;
  int splits = 1;  // a backward's launch may take only one of them, and is then run for each in turn
  int64_t scratch_bytes = 0;
};

// A backward has the most: its three kernels, and two that label its mask.
constexpr int kMaxCallVariants = 5;

inline c10::SmallVector<Variant, kMaxCallVariants> variants_of(c10::ArrayRef<Plan> plans) {
  c10::SmallVector<Variant, kMaxCallVariants> variants;
  for (const Plan& plan : plans) {
    for (const Launch& launch : plan.launches) variants.push_back(launch.variant);
  }
  return variants;
}

inline Grid within(Grid a, Grid b) { return {min_of(a.x, b.x), min_of(a.y, b.y), min_of(a.z, b.z)}; }

// Cuts the grid into dispatches within both `largest` and the launch's command buffer, each with its own parameters.
inline void for_each_dispatch(const Launch& launch, Grid largest,
                              c10::function_ref<void(Grid size, std::string_view params)> visit) {
  const Grid grid = launch.grid, dispatch = within(largest, launch.command_buffer.value_or(grid));
  const auto visit_dispatches = [&](auto params) {
    for (int64_t z = 0; z < grid.z; z += dispatch.z) {
      for (int64_t y = 0; y < grid.y; y += dispatch.y) {
        for (int64_t x = 0; x < grid.x; x += dispatch.x) {
          params.origin = {int(x), int(y), int(z)};
          visit(within(dispatch, {grid.x - x, grid.y - y, grid.z - z}),
                {reinterpret_cast<const char*>(&params), sizeof params});
        }
      }
    }
  };
  std::visit(visit_dispatches, launch.params);
}

}  // namespace fm
