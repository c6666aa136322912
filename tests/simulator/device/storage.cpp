#include "device/storage.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>

#include "frameworks/gpu.h"

namespace simulator {
namespace {

std::atomic<size_t> allocated, peak;

// Also serves a host storage when a CPU kernel grows it.
struct PoisoningAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    if (data) {
      std::memset(data, 0xff, bytes);  // NaN in every floating-point type
    }
    return {data, data, c10::free_cpu, c10::Device(c10::kCPU)};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

c10::Storage new_host_storage(size_t bytes) {
  static auto* allocator = new PoisoningAllocator;
  return c10::Storage(c10::Storage::use_byte_size_t(), bytes, allocator, /*resizable=*/true);
}

class HostMemory final : public Memory {
 public:
  explicit HostMemory(c10::Storage host) : storage_(std::move(host)), size_(storage_.nbytes()) {
    peak = std::max(peak.load(), allocated += size_);
  }
  ~HostMemory() override { allocated -= size_; }

  std::byte* data() const override { return static_cast<std::byte*>(storage_.mutable_data()); }
  size_t size() const override { return size_; }
  const c10::Storage& storage() const { return storage_; }

 private:
  c10::Storage storage_;
  size_t size_;
};

// An empty allocation has a null buffer, as on a Mac.
c10::DataPtr buffer_over(const c10::Storage& host) {
  if (host.nbytes() == 0) {
    return {nullptr, kMps};
  }
  void* buffer = new_buffer(std::make_unique<HostMemory>(host));
  return {buffer, buffer, release_buffer, kMps};
}

struct MpsAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override { return buffer_over(new_host_storage(bytes)); }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    if (bytes > 0) {
      synchronize();
      std::memcpy(memory_of(target).data(), memory_of(source).data(), bytes);
    }
  }

  // Behind torch.accelerator's statistics, as on a Mac from torch 2.13 on.
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    auto& bytes = stats.allocated_bytes[size_t(c10::CachingAllocator::StatType::AGGREGATE)];
    bytes.current = allocated;
    bytes.peak = peak;
    return stats;
  }
  void resetPeakStats(c10::DeviceIndex) override { peak = allocated.load(); }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override { synchronize(); }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
};

}  // namespace

c10::Allocator* mps_allocator() {
  static auto* allocator = new MpsAllocator;
  return allocator;
}

c10::Storage host_storage(const c10::Storage& mps_storage) {
  const void* buffer = mps_storage.data();
  return buffer ? static_cast<HostMemory&>(memory_of(buffer)).storage() : new_host_storage(0);
}

void adopt_host_storage(const c10::Storage& mps_storage, const c10::Storage& host) {
  mps_storage.set_data_ptr_noswap(buffer_over(host));
  mps_storage.set_nbytes(host.nbytes());
}

size_t allocated_bytes() { return allocated; }

}  // namespace simulator
