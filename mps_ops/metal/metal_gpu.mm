// The mps back end: encodes a plan's launches on PyTorch's current MPS stream.
#include <ATen/mps/MPSDevice.h>
#include <ATen/mps/MPSStream.h>
#import <Foundation/Foundation.h>

#include "host/runtime/gpu.h"
#include "metal/pipelines.h"

namespace fm::metal {
namespace {

// A virtual GPU has no entry in the registry that PyTorch asks, and reports 0.
constexpr int kCoresOfSmallestGpu = 7;

// Metal silently truncates an axis of more than 2^32 threads.
constexpr Grid kLargestGrid = {1 << 21, INT32_MAX, INT32_MAX};

struct BoundBuffer {
  id<MTLBuffer> buffer;
  NSUInteger offset;
};

// A launch with everything looked up. Encoding it makes no ATen call, which could re-enter the stream's serial queue
// and deadlock.
struct Dispatch {
  const Launch* launch;
  id<MTLComputePipelineState> pipeline;
  c10::SmallVector<BoundBuffer, kMaxBuffers> buffers;
};

// An MPS storage's pointer is its MTLBuffer, and not an address.
id<MTLBuffer> buffer_of(const at::Tensor& tensor) {
  TORCH_INTERNAL_ASSERT(tensor.is_mps() && tensor.numel() > 0);
  return (id<MTLBuffer>)const_cast<void*>(tensor.storage().data());
}

BoundBuffer look_up(const Binding& binding, const Launch& launch, const Operands& operands) {
  // The encoder is shared and bindings persist, so an unused index is bound too: to the start of the first buffer,
  // which is aligned for any type. In a step with no tokens that one is empty, and the keys stand in.
  if (!operands.has(binding.operand)) {
    const Operand first = launch.bindings.front().operand;
    return {buffer_of(operands[operands.has(first) ? first : Operand::k]), 0};
  }
  const at::Tensor& tensor = operands[binding.operand];
  const int64_t offset = tensor.storage_offset() * tensor.element_size() + binding.byte_offset;
  return {buffer_of(tensor), NSUInteger(offset)};
}

// The encoder is PyTorch's: it is fetched on the queue for each dispatch, never kept and never ended. It is serial, so
// one dispatch sees the last one's writes.
void encode(at::mps::MPSStream* stream, const Dispatch& dispatch) {
  const Launch& launch = *dispatch.launch;
  for_each_dispatch(launch, kLargestGrid, [&](Grid size, std::string_view params) {
    id<MTLComputeCommandEncoder> encoder = stream->commandEncoder();
    [encoder setComputePipelineState:dispatch.pipeline];
    [encoder setBytes:params.data() length:params.size() atIndex:0];
    NSUInteger index = 1;
    for (const BoundBuffer& bound : dispatch.buffers)
      [encoder setBuffer:bound.buffer offset:bound.offset atIndex:index++];
    [encoder dispatchThreadgroups:MTLSizeMake(size.x, size.y, size.z)
            threadsPerThreadgroup:MTLSizeMake(launch.variant.library.threads, 1, 1)];
    if (launch.command_buffer) stream->synchronize(at::mps::SyncType::COMMIT);  // starts the work, and does not wait
  });
}

// An older SDK has no name for the M5's family, Apple10.
bool has_matrix_units() { return [at::mps::MPSDevice::getInstance()->device() supportsFamily:MTLGPUFamily(1010)]; }

std::pair<int, int> macos_version() {
  @autoreleasepool {
    const NSOperatingSystemVersion version = [[NSProcessInfo processInfo] operatingSystemVersion];
    return {int(version.majorVersion), int(version.minorVersion)};
  }
}

class MetalGpu final : public Gpu {
 public:
  std::string name(at::Device) override { return at::mps::MPSDevice::getInstance()->getName(); }

  Target target(at::Device) override {
    static const int cores = int(at::mps::MPSDevice::getInstance()->getCoreCount());
    static const Profile& profile = has_matrix_units() ? m5_profile() : apple_profile();
    return {profile, cores > 0 ? cores : kCoresOfSmallestGpu};
  }

  // MLX and PyTorch use this form of the product from macOS 26.2 on.
  Fault why_no_tensors() override {
    if (!has_matrix_units()) return "this GPU has no matrix units, which came with the M5";
    const auto version = macos_version();
    // macOS 26 tells a Python that was built with an older SDK that it is 16.0. The first trial then decides.
    if (version >= std::pair(26, 2) || version.first == 16) return {};
    return c10::str("they need macOS 26.2, and this is ", version.first, ".", version.second);
  }

  // Metal's compiler is part of macOS. This holds the system's version and build.
  std::string compiler_version() override {
    @autoreleasepool {
      return [[[NSProcessInfo processInfo] operatingSystemVersionString] UTF8String];
    }
  }

  Queue current_queue(at::Device) override { return at::mps::getCurrentMPSStream(); }

  void run(const Plan& plan, const Operands& operands, at::Device) override {
    at::mps::MPSStream* stream = at::mps::getCurrentMPSStream();  // per thread, so never cached
    c10::SmallVector<Dispatch, 4> dispatches;
    for (const Launch& launch : plan.launches) {
      Dispatch dispatch{&launch, pipeline_for(stream->device(), launch.variant), {}};
      for (const Binding& binding : launch.bindings) dispatch.buffers.push_back(look_up(binding, launch, operands));
      dispatches.push_back(std::move(dispatch));
    }
    const auto* queued = &dispatches;  // a block would copy the vector itself
    at::mps::dispatch_sync_with_rethrow(stream->queue(), ^{
      @autoreleasepool {  // Python's threads have no pool of their own
        for (const Dispatch& dispatch : *queued) encode(stream, dispatch);
      }
    });
  }
};

[[maybe_unused]] const bool registered = register_gpu(at::kMPS, new MetalGpu);

}  // namespace
}  // namespace fm::metal
