#include "frameworks/encoder.h"

#include <climits>

#include "frameworks/queue.h"
#include "runner/fault.h"

namespace simulator {
namespace {

constexpr NSUInteger kMaxInlineBytes = 4096;
constexpr NSUInteger kConstantOffsetAlignment = 4;

auto& encoded = *new std::vector<Dispatch>;

std::optional<Binding>& slot(Dispatch& dispatch, NSUInteger index) {
  if (index >= kBufferSlots) {
    fault("bad slot", "buffer index ", index, " is not below ", kBufferSlots);
  }
  return dispatch.slots[index];
}

void check_binding(const Kernel& kernel, const BufferArgument& argument, const std::optional<Binding>& binding) {
  const auto report = [&](const char* name, const auto&... parts) {
    fault(name, "argument '", argument.name, "' (buffer ", argument.index, ") of kernel '", kernel.name, "' ",
          parts...);
  };
  if (!binding) {
    report("unbound slot", "was not set for this dispatch, or was set to nil");
  }
  const id<MTLBuffer> buffer = binding->buffer.get();
  if (!buffer && argument.writable) {
    report("bad binding", "is writable, but was set with setBytes");
  }
  const NSUInteger alignment = std::max(argument.alignment, argument.in_constant_space ? kConstantOffsetAlignment : 1);
  if (binding->offset % alignment != 0) {
    report("misaligned offset", "needs a multiple of ", alignment, " bytes, not ", binding->offset);
  }
  const NSUInteger available = buffer ? buffer.length - binding->offset : binding->bytes.size();
  if (available < argument.element_bytes) {
    report("short binding", "needs ", argument.element_bytes, " bytes, but has ", available);
  }
}

Extent checked_extent(MTLSize size, const char* role) {
  for (const NSUInteger length : {size.width, size.height, size.depth}) {
    if (length == 0 || length > UINT_MAX) {
      fault("bad grid", role, " is ", size.width, " x ", size.height, " x ", size.depth);
    }
  }
  return {unsigned(size.width), unsigned(size.height), unsigned(size.depth)};
}

void execute(Dispatch& dispatch) {
  const auto& [kernel, constants] = dispatch.pipeline.get()->specialization;
  Launch launch = {kernel, constants, {}, {}, dispatch.threadgroups, dispatch.threads_per_threadgroup};
  launch.other_matrix_layout = has_other_matrix_layout();
  launch.m5_tensor_layout = has_m5_tensor_layout();
  for (const BufferArgument* argument = kernel->arguments; argument->name; ++argument) {
    Binding& binding = *dispatch.slots[argument->index];
    const id<MTLBuffer> buffer = binding.buffer.get();
    launch.buffers[argument->index] = buffer ? memory_of(buffer).data() + binding.offset : binding.bytes.data();
    launch.buffer_bytes[argument->index] = buffer ? buffer.length - binding.offset : binding.bytes.size();
  }
  run(launch);
}

}  // namespace

// A fault abandons the dispatches after it, like a failed command buffer.
void run_encoded() {
  for (Dispatch& dispatch : std::exchange(encoded, {})) {
    execute(dispatch);
  }
}

}  // namespace simulator

using simulator::fault;

@implementation SimulatedEncoder

- (instancetype)initWithQueue:(dispatch_queue_t)serialQueue {
  queue = serialQueue;
  return self;
}

- (void)lendToCurrentBlock {
  if (!queue->is_current()) {
    fault("encoder off the queue", "commandEncoder() was called outside a block on the stream's queue");
  }
  ended = false;
  // Between two blocks PyTorch may have encoded its own kernels, or started another encoder.
  if (std::exchange(lentToBlock, queue->blocks_entered) != queue->blocks_entered) {
    next = {};
  }
}

- (void)checkLent {
  if (!queue->is_current()) {
    fault("encoder off the queue", "the encoder was used outside a block on the stream's queue");
  }
  if (ended) {
    fault("stale encoder", "the encoder was ended by a commit; call commandEncoder() again after one");
  }
  if (lentToBlock != queue->blocks_entered) {
    fault("stale encoder", "the encoder was kept from an earlier block; call commandEncoder() in each");
  }
}

- (void)setComputePipelineState:(id<MTLComputePipelineState>)state {
  [self checkLent];
  next.pipeline =
      simulator::Retained<SimulatedPipeline*>(simulator::checked(state, [SimulatedPipeline class], "pipeline"));
}

- (void)setBuffer:(id<MTLBuffer>)buffer offset:(NSUInteger)offset atIndex:(NSUInteger)index {
  [self checkLent];
  if (!buffer) {
    simulator::slot(next, index).reset();
    return;
  }
  if (const size_t length = simulator::memory_of(buffer).size(); offset >= length) {
    fault("bad offset", "offset ", offset, " for buffer ", index, " is not below its length, ", length);
  }
  simulator::slot(next, index) = {simulator::Retained(buffer), offset, {}};
}

- (void)setBytes:(const void*)bytes length:(NSUInteger)length atIndex:(NSUInteger)index {
  [self checkLent];
  if (length == 0 || length > simulator::kMaxInlineBytes) {
    fault("bad binding", "setBytes takes 1 to ", simulator::kMaxInlineBytes, " bytes, not ", length);
  }
  const auto* first = static_cast<const std::byte*>(bytes);
  simulator::slot(next, index) = {{}, 0, {first, first + length}};
}

- (void)dispatchThreadgroups:(MTLSize)threadgroupsPerGrid threadsPerThreadgroup:(MTLSize)threadsPerThreadgroup {
  [self checkLent];
  // Metal would keep the bindings for the next dispatch, where a forgotten one silently reads another kernel's buffer.
  simulator::Dispatch dispatch = std::exchange(next, {});
  if (!dispatch.pipeline.get()) {
    fault("no pipeline", "no pipeline state was set for this dispatch");
  }
  const simulator::Kernel& kernel = *dispatch.pipeline.get()->specialization.kernel;
  for (const simulator::BufferArgument* argument = kernel.arguments; argument->name; ++argument) {
    simulator::check_binding(kernel, *argument, dispatch.slots[argument->index]);
  }

  const auto [width, height, depth] = threadsPerThreadgroup;
  dispatch.threads_per_threadgroup = simulator::checked_extent(threadsPerThreadgroup, "the threadgroup");
  if (const NSUInteger limit = [dispatch.pipeline.get() maxTotalThreadsPerThreadgroup];
      width * height * depth > limit) {
    fault("oversized threadgroup", "kernel '", kernel.name, "' allows ", limit, " threads, not ",
          width * height * depth);
  }
  const auto [x, y, z] = dispatch.threadgroups = simulator::checked_extent(threadgroupsPerGrid, "the grid");
  simulator::checked_extent({x * width, y * height, z * depth}, "the grid, counted in threads,");

  simulator::encoded.push_back(std::move(dispatch));
  ++simulator::simulator_counters.dispatches;
}

- (void)endAtCommit {
  ended = true;
  next = {};
}

@end
