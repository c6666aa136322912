// Deals the backward's tiles to threads. All tiles of a key/value head add to the same sums for dK and dV, and must
// reach each key in one order, or the bits would depend on the threads. So a thread keeps a head to itself while heads
// last. After that it joins a head in progress, and its tile follows the one before through the keys.
#pragma once

#include <atomic>
#include <limits>
#include <thread>
#include <vector>

#include "cpu/simd.h"

namespace fm::cpu {

class TileOrder {
  struct Head {
    std::atomic<int64_t> next_tile = 1;  // tile 0 goes with the head
    int buffer = 0;
  };

  // This tile and all before it are done with the keys below.
  struct alignas(kCacheLineBytes) Progress {
    std::atomic<int> key = -1;
  };

 public:
  static constexpr int kAllKeys = std::numeric_limits<int>::max();

  // One tile's turn. A tile waits only for one that is already running, so any number of threads gets through, provided
  // that each tile waits for the keys that it passes, passes kAllKeys in the end, and never throws.
  struct Turn {
    int64_t task;
    bool is_first;
    bool is_last;
    const Head* head;
    Progress* progress;

    void wait_for(int key) const {
      while (!is_first && progress[-1].key.load(std::memory_order_acquire) < key) std::this_thread::yield();
    }

    void pass(int key) const { progress->key.store(key, std::memory_order_release); }

    // Numbers the head's sums, below both the thread count and the head count. It is known after the first wait.
    int buffer() const { return head->buffer; }
  };

  TileOrder(int64_t heads, int64_t tiles) : tiles_(tiles), heads_(heads), progress_(heads * tiles) {}

  // Each thread calls this, and gets calls of `run(Turn)`.
  template <typename Run>
  void take_turns(const Run& run) {
    const int64_t heads = heads_.size();
    const auto run_from = [&](int64_t head, int64_t tile) {
      for (; tile < tiles_; tile = heads_[head].next_tile++) {
        const int64_t task = head * tiles_ + tile;
        run(Turn{task, tile == 0, tile == tiles_ - 1, &heads_[head], &progress_[task]});
      }
    };
    // One buffer serves all of a thread's heads, since nobody joins a head while another is left to take.
    for (int64_t head = next_head_++, buffer = -1; head < heads; head = next_head_++) {
      if (buffer < 0) buffer = next_buffer_++;
      heads_[head].buffer = int(buffer);
      run_from(head, 0);
    }
    for (int64_t head = 0; head < heads; ++head) run_from(head, heads_[head].next_tile++);
  }

 private:
  int64_t tiles_;
  std::vector<Head> heads_;
  std::vector<Progress> progress_;
  std::atomic<int64_t> next_head_ = 0;
  std::atomic<int> next_buffer_ = 0;
};

}  // namespace fm::cpu
