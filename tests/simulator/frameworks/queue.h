#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <thread>

// A serial dispatch queue. dispatch_sync runs its block on the calling thread, so this is a lock that knows its owner.
struct dispatch_queue_s {
  std::mutex mutex;
  std::atomic<std::thread::id> owner;
  uint64_t blocks_entered = 0;

  bool is_current() const { return owner == std::this_thread::get_id(); }
};
