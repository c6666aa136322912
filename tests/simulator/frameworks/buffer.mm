#include <mutex>
#include <unordered_set>

#include "frameworks/metal.h"
#include "runner/fault.h"

@interface SimulatedBuffer : NSObject <MTLBuffer> {
 @public
  std::unique_ptr<simulator::Memory> memory;
}
@end

namespace simulator {
namespace {

// A pointer is looked up here before it is followed: the likely mistakes, a CPU tensor's data or an mps tensor's
// data_ptr(), are not objects at all.
std::mutex live_buffers_mutex;
auto& live_buffers = *new std::unordered_set<const void*>;  // tensors are still freed while the process exits

}  // namespace

void* new_buffer(std::unique_ptr<Memory> memory) {
  SimulatedBuffer* buffer = allocate_uncounted([SimulatedBuffer class]);
  buffer->memory = std::move(memory);
  const std::lock_guard lock(live_buffers_mutex);
  live_buffers.insert(buffer);
  ++simulator_counters.live_buffers;
  return buffer;
}

void release_buffer(void* buffer) { [static_cast<SimulatedBuffer*>(buffer) release]; }

Memory& memory_of(const void* buffer) {
  const std::lock_guard lock(live_buffers_mutex);
  if (!live_buffers.contains(buffer)) {
    fault("not a buffer", buffer, " is no live MTLBuffer; a tensor's buffer is storage().data(), while it is on mps");
  }
  return *static_cast<const SimulatedBuffer*>(buffer)->memory;
}

}  // namespace simulator

@implementation SimulatedBuffer

- (NSUInteger)length {
  return memory->size();
}

- (void)dealloc {
  {
    const std::lock_guard lock(simulator::live_buffers_mutex);
    simulator::live_buffers.erase(self);
    --simulator::simulator_counters.live_buffers;
  }
  [super dealloc];
}

@end
