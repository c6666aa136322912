#pragma once

#include <optional>

#include "frameworks/metal.h"

namespace simulator {

// What a slot holds: part of a buffer, or a copy of some bytes.
struct Binding {
  Retained<id<MTLBuffer>> buffer;
  NSUInteger offset = 0;
  std::vector<std::byte> bytes;
};

struct Dispatch {
  Retained<SimulatedPipeline*> pipeline;
  std::array<std::optional<Binding>, kBufferSlots> slots;
  Extent threadgroups = {};
  Extent threads_per_threadgroup = {};
};

// Runs the dispatches of all encoders so far. The caller is on the stream's queue.
void run_encoded();

}  // namespace simulator

// The stream's encoder. It only records; nothing runs until the stream is synchronized.
@interface SimulatedEncoder : NSObject <MTLComputeCommandEncoder> {
  dispatch_queue_t queue;
  uint64_t lentToBlock;
  bool ended;
  simulator::Dispatch next;
}
- (instancetype)initWithQueue:(dispatch_queue_t)serialQueue;
- (void)lendToCurrentBlock;
- (void)endAtCommit;
@end
