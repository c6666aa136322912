// Writes new keys and values into their cache slots, as kernels/kv/new_rows.h does: copied, or rotated and quantized.
#include <ATen/Parallel.h>

#include "cpu/cpu.h"
#include "cpu/scratch.h"
#include "cpu/strided_row.h"

namespace fm::cpu {
namespace {

// Copying less than this takes no longer than waking another thread.
constexpr int64_t kBytesPerThread = 128 << 10;

constexpr int64_t kDropped = -1;

int lag_at(const AppendCall& call, int64_t batch) {
  return call.lags.defined() ? elements_of<int32_t>(call.lags)[batch] : 0;
}

int64_t position_of(const AppendCall& call, int64_t batch) { return call.cache.len.of(batch) - lag_at(call, batch); }

int count_of(const AppendCall& call, int64_t batch) {
  return checked_count(call.real_tokens().of(batch), int(call.k_new.size(2)));
}

int64_t slot_of(const AppendCall& call, int64_t batch, int64_t token) {
  const int64_t position = position_of(call, batch), slots = call.cache.slots;
  if (!tokens_kept(count_of(call, batch), int(slots), call.cache.is_ring()).holds(int(token))) return kDropped;
  if (call.placement() == kSlotOfToken) return token;
  if (position < 0) return kDropped;
  // A ring takes any int64, so here a huge position must not be clamped.
  const Length& first = call.cache.len;
  if (call.placement() == kSlotInRing)
    return (first.entry_of(batch) % slots + first.offset - lag_at(call, batch) % slots + slots + token) % slots;
  return position + token < slots ? position + token : kDropped;
}

void write_ends(const AppendCall& call) {
  int* const ends = call.end.mutable_data_ptr<int>();
  for (int64_t row = 0; row < call.end.numel(); ++row) {
    ends[row] = position_after(position_of(call, row), count_of(call, row));
    if (!call.cache.is_ring() || !call.lags.defined()) continue;
    int& oldest = call.oldest.mutable_data_ptr<int>()[row];
    oldest = oldest_after(oldest, position_of(call, row), ends[row], call.cache.slots);
  }
}

void commit_lengths(const AppendCall& call) {
  const int32_t* const ends = elements_of<int32_t>(call.end);
  const int longest = *std::max_element(ends, ends + call.end.numel());
  std::transform(ends, ends + call.end.numel(), call.lags.mutable_data_ptr<int>(),
                 [=](int end) { return lag_of(end, longest); });
  *call.committed_length.mutable_data_ptr<int>() = longest;
}

// One token's cosines and sines.
class Angles {
 public:
  Angles(const Rotary& rotary, float* memory)
      : rotary_(rotary), pairs_(pairs_of(rotary)), cosines_(memory), sines_(memory + pairs_) {}

  static int pairs_of(const Rotary& rotary) { return rotary.cosines.defined() ? int(rotary.cosines.size(1)) : 0; }

  int columns() const { return 2 * pairs_; }

  void find(int64_t first_position, int64_t token) {
    if (pairs_ == 0) return;
    const int64_t position = first_position + token * rotary_.step;
    if (first_position < 0 || position >= rotary_.cosines.size(0)) {
      std::fill_n(cosines_, columns(), std::numeric_limits<float>::quiet_NaN());
      return;
    }
    read_row(rotary_.cosines, position, cosines_);
    read_row(rotary_.sines, position, sines_);
  }

  void turn(float* row) const { rotary_.is_interleaved ? turn<2>(row, row + 1) : turn<1>(row, row + pairs_); }

 private:
  void read_row(const at::Tensor& table, int64_t position, float* to) const {
    with_dtype_of(table, [&](auto element) {
      using T = decltype(element);
      StridedRow<const T>(elements_of<T>(table) + position * table.stride(0), table.stride(1)).read(to, pairs_);
    });
  }

  // The same product is fused as on a GPU, so that the bits agree.
  template <int kStride>
  void turn(float* xs, float* ys) const {
    for (int pair = 0; pair < pairs_; ++pair) {
      const float x = xs[pair * kStride], y = ys[pair * kStride], cosine = cosines_[pair], sine = sines_[pair];
      xs[pair * kStride] = std::fma(x, cosine, -y * sine);
      ys[pair * kStride] = std::fma(y, cosine, x * sine);
    }
  }

  const Rotary& rotary_;
  int pairs_;
  float *cosines_, *sines_;
};

template <typename T>
void append_rows(const AppendCall& call, const at::Tensor& rows, const Stored& stored, const Rotary& rotary) {
  const at::Tensor &cache = stored.data, &exponents = stored.exponents;
  const int64_t heads = rows.size(1), tokens = rows.size(2);
  const int dim = int(rows.size(3));
  const PageTable pages(call.cache);
  const int64_t grain = ceil_div<int64_t>(kBytesPerThread, heads * dim * sizeof(T));
  at::parallel_for(0, rows.size(0) * tokens, grain, [&](int64_t begin, int64_t end) {
    float* const numbers = thread_scratch(dim + 2 * Angles::pairs_of(rotary));
    Angles angles(rotary, numbers + dim);
    for (int64_t index = begin; index < end; ++index) {
      const int64_t batch = index / tokens, token = index % tokens, slot = slot_of(call, batch, token);
      if (slot == kDropped) continue;
      const Place place = pages.find(batch, uint32_t(slot));
      angles.find(position_of(call, batch), token);
      for (int64_t head = 0; head < heads; ++head) {
        const StridedRow<const T> from(rows, {batch, token}, head);
        from.read(numbers, exponents.defined() ? dim : angles.columns());
        angles.turn(numbers);
        for (int d = 0; exponents.defined() && d < angles.columns(); ++d) numbers[d] = float(T(numbers[d]));
        if (stored.format() == kInt4) {
          uint8_t* const nibbles = StridedRow<uint8_t>(cache, place, head).first;
          uint8_t* const grids = StridedRow<uint8_t>(exponents, place, head).first;
          for (int d = 0; d < dim; d += kGroupSize)
            quantize_to_int4(numbers + d, nibbles + d / 2, grids + 2 * d / kGroupSize);
        } else if (stored.format() == kInt8) {
          int8_t* const quantized = StridedRow<int8_t>(cache, place, head).first;
          uint8_t* const exponent = StridedRow<uint8_t>(exponents, place, head).first;
          for (int d = 0; d < dim; d += kGroupSize) exponent[d / kGroupSize] = quantize(numbers + d, quantized + d);
        } else {
          const StridedRow<T> to(cache, place, head);
          to.copy_from(from, dim);
          to.write(numbers, angles.columns());
        }
      }
    }
  });
}

}  // namespace

void append(const AppendCall& call) {
  if (call.end.defined()) write_ends(call);
  if (call.k_new.numel() > 0) {
    with_dtype_of(call.k_new, [&](auto element) {
      using T = decltype(element);
      append_rows<T>(call, call.k_new, call.cache.k, call.rotary);
      if (call.v_new.defined()) append_rows<T>(call, call.v_new, call.cache.v, {});
    });
  }
  if (call.committed_length.defined()) commit_lengths(call);
}

}  // namespace fm::cpu
