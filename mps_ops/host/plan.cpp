#include "host/plan.h"

namespace fm {
namespace {

Grid within(Grid a, Grid b) { return {least(a.x, b.x), least(a.y, b.y), least(a.z, b.z)}; }

}  // namespace

int64_t Launch::command_buffers() const {
  const Grid piece = command_buffer.value_or(grid);
  return ceil_div(grid.x, piece.x) * ceil_div(grid.y, piece.y) * ceil_div(grid.z, piece.z);
}

void for_each_piece(const Launch& launch, Grid largest, c10::function_ref<void(Grid, std::string_view)> visit) {
  const Grid grid = launch.grid, piece = within(largest, launch.command_buffer.value_or(grid));
  const auto visit_pieces = [&](auto params) {
    for (int64_t z = 0; z < grid.z; z += piece.z) {
      for (int64_t y = 0; y < grid.y; y += piece.y) {
        for (int64_t x = 0; x < grid.x; x += piece.x) {
          params.origin = {int(x), int(y), int(z)};
          visit(within(piece, {grid.x - x, grid.y - y, grid.z - z}),
                {reinterpret_cast<const char*>(&params), sizeof params});
        }
      }
    }
  };
  std::visit(visit_pieces, launch.params);
}

}  // namespace fm
