// The simulated GPU as plain C++: what the PyTorch device and the Python module need of the stand-in frameworks.
#pragma once

#include <atomic>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace simulator {

constexpr unsigned kGpuCores = 10;

struct Chip {
  const char* name;
  int apple_family;  // the highest N of MTLGPUFamilyAppleN that it supports
};

struct Version {
  unsigned major, minor = 0, patch = 0;
  auto operator<=>(const Version&) const = default;
  std::string text() const;
};

// The environment variables that __init__.py describes. Each is read anew at every use.
Chip chip();
Version macos_version();
unsigned pipeline_thread_limit();
unsigned reported_simd_width();
bool has_other_matrix_layout();
bool has_m5_tensor_layout();
bool has_broken_tensor_header();

// Mirrored by `Counters` in __init__.py.
struct Counters {
  std::atomic<int64_t> live_objects;  // other than buffers
  std::atomic<int64_t> live_buffers;
  std::atomic<int64_t> libraries;
  std::atomic<int64_t> pipelines;
  std::atomic<int64_t> dispatches;
  std::atomic<int64_t> synchronizations;
  std::atomic<int64_t> commits;
};
extern "C" Counters simulator_counters;

// The bytes behind an MTLBuffer.
class Memory {
 public:
  virtual ~Memory() = default;
  virtual std::byte* data() const = 0;
  virtual std::size_t size() const = 0;
};

// Buffers travel as the `void*` that PyTorch keeps in a storage, which is the id<MTLBuffer> itself.
void* new_buffer(std::unique_ptr<Memory> memory);
void release_buffer(void* buffer);
Memory& memory_of(const void* buffer);

// Runs all that has been encoded. It enters the stream's queue, as PyTorch's own ops do on a Mac.
void synchronize();

}  // namespace simulator
