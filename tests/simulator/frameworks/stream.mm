// The functions behind PyTorch's MPSStream.h and MPSDevice.h, which Linux wheels declare but do not define.
#include <ATen/mps/MPSStream.h>

#include "frameworks/encoder.h"
#include "frameworks/queue.h"
#include "runner/fault.h"

namespace {

// Returns what the block threw, if anything.
std::exception_ptr run_on(dispatch_queue_t queue, void (^block)()) {
  if (queue->is_current()) {
    simulator::fault("queue re-entered", "a block on the stream's queue called an ATen op or dispatch_sync, which ",
                     "deadlocks on a Mac");
  }
  const std::lock_guard lock(queue->mutex);
  queue->owner = std::this_thread::get_id();
  ++queue->blocks_entered;
  std::exception_ptr thrown;
  try {
    block();
  } catch (...) {
    thrown = std::current_exception();
  }
  queue->owner = std::thread::id();
  return thrown;
}

// Encoders are reused in turn, so one that has ended is not mistaken for its successor.
SimulatedEncoder* next_encoder(dispatch_queue_t queue) {
  static std::array<SimulatedEncoder*, 251> encoders;
  static size_t turn;
  SimulatedEncoder*& encoder = encoders[turn++ % encoders.size()];
  if (!encoder) {
    encoder = [simulator::allocate_uncounted([SimulatedEncoder class]) initWithQueue:queue];
  }
  return encoder;
}

}  // namespace

extern "C" void dispatch_sync(dispatch_queue_t queue, void (^block)()) {
  if (run_on(queue, block)) {
    simulator::fault("exception in dispatch_sync", "it ends the process on a Mac; use dispatch_sync_with_rethrow");
  }
}

namespace at::mps {

void dispatch_sync_with_rethrow(dispatch_queue_t queue, void (^block)()) {
  if (const std::exception_ptr thrown = run_on(queue, block)) {
    std::rethrow_exception(thrown);
  }
}

MPSDevice::MPSDevice() : _mtl_device(simulator::allocate_uncounted([SimulatedDevice class])) {}

MPSDevice* MPSDevice::getInstance() {
  static auto* instance = new MPSDevice;
  return instance;
}

std::string MPSDevice::getName() const { return simulator::chip().name; }

unsigned MPSDevice::getCoreCount() const { return simulator::kGpuCores; }

MPSStream::MPSStream(Stream stream) : _stream(stream), _serialQueue(new dispatch_queue_s) {
  _commandEncoder = next_encoder(_serialQueue);
}

id<MTLDevice> MPSStream::device() const { return MPSDevice::getInstance()->device(); }

id<MTLComputeCommandEncoder> MPSStream::commandEncoder() {
  [static_cast<SimulatedEncoder*>(_commandEncoder) lendToCurrentBlock];
  return _commandEncoder;
}

void MPSStream::synchronize(SyncType type) {
  if (!_serialQueue->is_current()) {
    simulator::fault("commit off the queue", "synchronize() was called outside a block on the stream's queue");
  }
  [static_cast<SimulatedEncoder*>(_commandEncoder) endAtCommit];
  _commandEncoder = next_encoder(_serialQueue);
  simulator::simulator_counters.commits += type == SyncType::COMMIT;
  // A mere commit promises no result yet, so the work stays pending.
  if (type == SyncType::COMMIT_AND_WAIT) {
    ++simulator::simulator_counters.synchronizations;
    simulator::run_encoded();
  }
}

MPSStream* getCurrentMPSStream() {
  static auto* stream = new MPSStream(Stream(Stream::DEFAULT, Device(kMPS, 0)));
  return stream;
}

}  // namespace at::mps

void simulator::synchronize() {
  at::mps::MPSStream* stream = at::mps::getCurrentMPSStream();
  at::mps::dispatch_sync_with_rethrow(stream->queue(), ^{
    stream->synchronize(at::mps::SyncType::COMMIT_AND_WAIT);
  });
}

extern "C" const char* simulator_gpu_name() { return simulator::chip().name; }

extern "C" unsigned simulator_gpu_cores() { return simulator::kGpuCores; }
