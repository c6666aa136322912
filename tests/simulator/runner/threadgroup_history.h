#pragma once

#include <array>
#include <optional>
#include <vector>

#include "runner/access.h"

namespace simulator {

// Who last touched each byte of threadgroup memory. Two accesses by different threads, one of them a write, need a
// barrier with mem_threadgroup between them, so a hazard is found in whichever order the threads happen to run.
class ThreadgroupHistory {
 public:
  void start_dispatch(AddressRange memory);
  void start_threadgroup();
  void finish_threadgroup() const;

  void pass_threadgroup_barrier();
  void pass_simdgroup_barrier(unsigned simdgroup);
  void record(const Access& access);

 private:
  // Time moves on at each barrier and never restarts, so the cells need no clearing.
  struct Event {
    std::uint64_t time : 48 = 0;
    std::uint64_t thread : 16 = 0;
    const char* place = nullptr;
  };
  // Two reads suffice: if any read races with a later write, one of two unordered ones from different SIMD-groups,
  // or failing that from different lanes, does too.
  struct Cell {
    Event write;
    Event reads[2];
  };

  bool precedes(const Event& event, unsigned thread) const;
  void record_in(Cell& cell, const Access& access);
  void split_cells();
  [[noreturn]] void report(const char* kind, const Event& earlier, bool earlier_writes, const Access& access) const;

  AddressRange memory_;
  std::vector<Cell> cells_;
  unsigned cell_shift_ = 0;  // a cell covers as many bytes as every access so far has allowed
  std::uint64_t now_ = 0;
  std::uint64_t started_at_ = 0;
  std::uint64_t threadgroup_barrier_at_ = 0;
  std::array<std::uint64_t, 32> simdgroup_barrier_at_ = {};
  // Held back until the next barrier: if another thread writes there first, the real fault is the missing barrier.
  std::optional<Access> unwritten_read_;
};

}  // namespace simulator
