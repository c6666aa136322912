// The functions of c10::metal that Inductor's kernels call in our tests. Add one here when a test needs it.
#include <metal_stdlib>
using namespace metal;

struct Divisor {
  long value;
  explicit Divisor(long given) : value(given) {}
};

template <typename T>
T operator%(T x, Divisor divisor) {
  return T(x - x / divisor.value * divisor.value);
}

namespace c10 {
namespace metal {

// A report writes past the error buffer, which the simulator raises as a fault with the line.
using ErrorMessages = int;
#define TORCH_REPORT_ERROR(buffer, ...) buffer[1] = 0

inline long floor_divide(long a, long b) { return a / b - long(a / b * b != a && (a < 0) != (b < 0)); }

// Unlike Metal's own, these keep a NaN.
template <typename T>
T max(T a, T b) {
  return a != a || a > b ? a : b;
}

template <typename T>
T min(T a, T b) {
  return a != a || a < b ? a : b;
}

// Not PyTorch's numbers. It is enough that they follow the seed, which is itself random.
inline long randint64(long seed, long index, long low, long high) {
  return low + long(((ulong(seed) + ulong(index)) * 0x9e3779b97f4a7c15ul >> 1) % ulong(high - low));
}

// `partial` has an entry for each 32 of the `size` threads. They take turns, since the last SIMD-group may not be
// whole.
template <typename T>
T threadgroup_sum(threadgroup T* partial, T value, uint index, uint size) {
  for (uint turn = 0; turn < 32; ++turn) {
    if (index % 32 == turn) partial[index / 32] = turn == 0 ? value : partial[index / 32] + value;
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  T sum = 0;
  for (uint first = 0; first < size; first += 32) sum += partial[first / 32];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return sum;
}

}  // namespace metal
}  // namespace c10
