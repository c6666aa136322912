// Copies new keys and values into their cache slots.
#include <ATen/Parallel.h>

#include <cstring>

#include "cpu/cpu.h"
#include "cpu/length.h"
#include "kernels/portable.h"

namespace fm::cpu {
namespace {

// Copying less than this takes no longer than waking another thread.
constexpr int64_t kBytesPerThread = 128 << 10;

constexpr int64_t kDropped = -1;

int64_t slot_of(const AppendCall& call, int64_t batch, int64_t token, int64_t slots) {
  const int64_t position = value_of(call.position, batch);
  if (position < 0) return kDropped;
  if (call.placement == kSlotInRing)
    return (entry_of(call.position, batch) % slots + call.position.offset + token) % slots;
  return position + token < slots ? position + token : kDropped;
}

// `Bits` is an integer as wide as an element.
template <typename Bits>
void append_rows(const AppendCall& call, const at::Tensor& rows, const at::Tensor& cache) {
  const int64_t heads = rows.size(1), tokens = rows.size(2), dim = rows.size(3), slots = cache.size(2);
  const at::IntArrayRef from = rows.strides(), to = cache.strides();
  const auto* source = static_cast<const Bits*>(rows.const_data_ptr());
  auto* target = static_cast<Bits*>(cache.mutable_data_ptr());
  const int64_t grain = ceil_div<int64_t>(kBytesPerThread, heads * dim * sizeof(Bits));
  at::parallel_for(0, rows.size(0) * tokens, grain, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t batch = index / tokens, token = index % tokens;
      const int64_t slot = slot_of(call, batch, token, slots);
      if (slot == kDropped) continue;
      for (int64_t head = 0; head < heads; ++head) {
        const Bits* row = source + batch * from[0] + head * from[1] + token * from[2];
        Bits* place = target + batch * to[0] + head * to[1] + slot * to[2];
        if (from[3] == 1 && to[3] == 1) {
          std::memcpy(place, row, dim * sizeof(Bits));
        } else {
          for (int64_t d = 0; d < dim; ++d) std::memcpy(place + d * to[3], row + d * from[3], sizeof(Bits));
        }
      }
    }
  });
}

}  // namespace

void append(const AppendCall& call) {
  const auto copy = call.k_new.element_size() == 4 ? append_rows<uint32_t> : append_rows<uint16_t>;
  copy(call, call.k_new, call.k_cache);
  copy(call, call.v_new, call.v_cache);
}

}  // namespace fm::cpu
