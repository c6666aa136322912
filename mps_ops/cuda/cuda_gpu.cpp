// The cuda back end: launches a plan's kernels on PyTorch's current stream, through the driver API.
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <mutex>
#include <unordered_map>

#include "cuda/compiler.h"
#include "cuda/shared_library.h"
#include "host/runtime/gpu.h"

namespace fm::cuda {
namespace {

using Handle = void*;  // a context, library, kernel, function or stream

constexpr int kAttributeCores = 16;
constexpr int kAttributeMajorVersion = 75;
constexpr int kAttributeMinorVersion = 76;
constexpr int kFunctionDynamicSharedBytes = 8;

constexpr int kOldestArchitecture = 80;  // the first with bfloat16 and asynchronous copies
constexpr Grid kLargestGrid = {INT32_MAX, 65535, 65535};

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

constexpr LaunchAttribute kMayStartEarly = {6, {1}};  // programmatic stream serialization
constexpr int kEarlyStartArchitecture = 90;

struct LaunchConfig {
  unsigned grid[3];
  unsigned threads[3];
  unsigned shared_bytes;
  Handle stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct Driver {
  SharedLibrary library{"libcuda.so.1"};
  int (*error_text)(int, const char**) = library["cuGetErrorString"];
  int (*get_device)(int*, int) = library["cuDeviceGet"];
  int (*get_name)(char*, int, int) = library["cuDeviceGetName"];
  int (*get_attribute)(int*, int, int) = library["cuDeviceGetAttribute"];
  int (*retain_primary_context)(Handle*, int) = library["cuDevicePrimaryCtxRetain"];
  int (*get_context)(Handle*) = library["cuCtxGetCurrent"];
  int (*set_context)(Handle) = library["cuCtxSetCurrent"];
  int (*load_library)(Handle*, const void*, void*, void*, unsigned, void*, void*,
                      unsigned) = library["cuLibraryLoadData"];
  int (*get_kernel)(Handle*, Handle, const char*) = library["cuLibraryGetKernel"];
  int (*get_function)(Handle*, Handle) = library["cuKernelGetFunction"];
  int (*set_kernel_attribute)(int, int, Handle, int) = library["cuKernelSetAttribute"];
  int (*launch)(const LaunchConfig*, Handle, void**, void**) = library["cuLaunchKernelEx"];
  int (*get_capture_status)(Handle, int*) = library["cuStreamIsCapturing"];
  int (*fill_words)(void*, unsigned, size_t, Handle) = library["cuMemsetD32Async"];

  // From PyTorch's stable C interface, which unlike its C++ one needs no CUDA header.
  int (*current_stream)(int32_t, Handle*) = SharedLibrary{"libtorch_cuda.so"}["aoti_torch_get_current_cuda_stream"];
};

const Driver& driver() {
  static const Driver api;
  return api;
}

void check_driver(int status) {
  if (status == 0) return;
  const char* text = nullptr;
  driver().error_text(status, &text);
  TORCH_CHECK(false, "fm_attn: CUDA error ", status, ": ", text ? text : "unknown");
}

class Card {
 public:
  explicit Card(int ordinal) {
    check_driver(driver().get_device(&device_, ordinal));
    architecture_ = attribute(kAttributeMajorVersion) * 10 + attribute(kAttributeMinorVersion);
    TORCH_CHECK(architecture_ >= kOldestArchitecture, "fm_attn: cuda:", ordinal, " has compute capability ",
                architecture_ / 10.0, ", but the kernels need ", kOldestArchitecture / 10, ".0 or later");
    cores_ = attribute(kAttributeCores);
    check_driver(driver().retain_primary_context(&primary_context_, device_));
  }

  std::string name() const {
    char text[256] = {};
    check_driver(driver().get_name(text, sizeof text - 1, device_));
    return text;
  }

  int cores() const { return cores_; }
  int architecture() const { return architecture_; }

  // PyTorch allocates and launches in the thread's context, which need not be the primary one. A thread that has made
  // no CUDA runtime call yet has none.
  void ensure_context() const {
    Handle current = nullptr;
    check_driver(driver().get_context(&current));
    if (!current) check_driver(driver().set_context(primary_context_));
  }

  // Unlike a module's function, a library's kernel can be launched in any context.
  Handle kernel_for(const Variant& variant) {
    const std::lock_guard lock(mutex_);
    if (const auto found = kernels_.find(variant); found != kernels_.end()) return found->second;
    const std::string image = image_for(variant, architecture_);
    Handle library = nullptr, kernel = nullptr, function = nullptr;
    check_driver(driver().load_library(&library, image.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0));
    check_driver(driver().get_kernel(&kernel, library, "entry"));
    check_driver(driver().get_function(&function, kernel));  // loads it now, so that no plan fails halfway
    check_driver(
        driver().set_kernel_attribute(kFunctionDynamicSharedBytes, variant.library.threadgroup_bytes, kernel, device_));
    return kernels_[variant] = kernel;
  }

 private:
  int attribute(int which) const {
    int value = 0;
    check_driver(driver().get_attribute(&value, which, device_));
    return value;
  }

  int device_ = 0;
  int architecture_ = 0;
  int cores_ = 0;
  Handle primary_context_ = nullptr;
  std::mutex mutex_;
  std::unordered_map<Variant, Handle, ByBytes, ByBytes> kernels_;
};

// The arguments are those of `entry` in device_entry.h.
void enqueue(Handle kernel, const Launch& launch, const Operands& operands, Handle stream, bool starts_early) {
  std::array<const void*, kMaxBuffers> buffers = {};
  for (size_t nth = 0; nth < launch.bindings.size(); ++nth) {
    const auto [operand, offset] = launch.bindings[nth];
    if (operands.has(operand)) buffers[nth] = static_cast<const char*>(operands[operand].const_data_ptr()) + offset;
  }
  const Library& library = launch.variant.library;
  for_each_dispatch(launch, kLargestGrid, [&](Grid size, std::string_view params) {
    unsigned places[] = {unsigned(size.x), unsigned(size.y), unsigned(size.z)};
    void* claimed =
        launch.claims_at ? static_cast<char*>(operands[Operand::scratch].data_ptr()) + *launch.claims_at : nullptr;
    if (claimed) check_driver(driver().fill_words(claimed, 0, 1, stream));
    void* arguments[] = {const_cast<char*>(params.data()), buffers.data(), places, &claimed};
    if (launch.threadgroups) size = {std::min(size.x * size.y * size.z, *launch.threadgroups), 1, 1};
    const LaunchConfig config = {.grid = {unsigned(size.x), unsigned(size.y), unsigned(size.z)},
                                 .threads = {unsigned(library.threads), 1, 1},
                                 .shared_bytes = unsigned(library.threadgroup_bytes),
                                 .stream = stream,
                                 .attributes = &kMayStartEarly,
                                 .attribute_count = starts_early};
    check_driver(driver().launch(&config, kernel, arguments, nullptr));
  });
}

Handle current_stream(at::Device device) {
  Handle stream = nullptr;
  TORCH_CHECK(driver().current_stream(device.index(), &stream) == 0, "fm_attn: PyTorch gave no stream for ", device);
  return stream;
}

class CudaGpu final : public Gpu {
 public:
  std::string name(at::Device device) override { return card_for(device).name(); }
  Target target(at::Device device) override {
    const Card& card = card_for(device);
    return {card.architecture() == kHopper ? hopper_profile() : nvidia_profile(), card.cores()};
  }
  std::string compiler_version() override { return c10::str(nvrtc_version().first, ".", nvrtc_version().second); }

  Queue current_queue(at::Device device) override {
    const c10::DeviceGuard guard(device);
    card_for(device).ensure_context();
    int is_capturing = 0;
    check_driver(driver().get_capture_status(current_stream(device), &is_capturing));
    return is_capturing ? Queue() : current_stream(device);
  }

  void run(const Plan& plan, const Operands& operands, at::Device device) override {
    const c10::DeviceGuard guard(device);
    Card& card = card_for(device);
    card.ensure_context();
    c10::SmallVector<Handle, 4> kernels;
    for (const Launch& launch : plan.launches) kernels.push_back(card.kernel_for(launch.variant));
    const Handle stream = current_stream(device);
    const bool starts_early = card.architecture() >= kEarlyStartArchitecture;
    for (size_t nth = 0; nth < kernels.size(); ++nth) {
      enqueue(kernels[nth], plan.launches[nth], operands, stream, starts_early);
    }
  }

 private:
  Card& card_for(at::Device device) {
    const std::lock_guard lock(mutex_);
    return cards_.try_emplace(device.index(), device.index()).first->second;
  }

  std::mutex mutex_;
  std::unordered_map<int, Card> cards_;
};

[[maybe_unused]] const bool registered = register_gpu(at::kCUDA, new CudaGpu);

TORCH_LIBRARY_FRAGMENT(fm_attn_internal, library) {
  library.def("set_cuda_cache(str directory) -> ()", [](std::string directory) { cache_directory = directory; });
  library.def("compile_for_cuda(int[] variant, int architecture) -> str", &compile_and_report);
}

}  // namespace
}  // namespace fm::cuda
