#pragma once

#include <bitset>
#include <unordered_map>
#include <vector>

#include "runner/device_history.h"
#include "runner/runner.h"
#include "runner/threadgroup_history.h"

namespace simulator {

// Decides from its address what memory an access is in, and reports it if it is misaligned, in none, or in a race.
class MemoryChecker {
 public:
  void start_dispatch(const Launch& launch);
  void start_threadgroup();
  void check(const Access& access, Extent threadgroup, AddressRange stack);

  ThreadgroupHistory threadgroup_history;

 private:
  struct Region {
    AddressRange range;
    const BufferArgument* argument;  // null for a threadgroup variable
    bool holds_keys = false;
    bool may_change = false;  // through this argument, or through another that overlaps it
  };

  static constexpr std::size_t kPageBytes = 4096;

  void count_keys(const Access& access);
  const Region* region_of(const Access& access) const;
  [[noreturn]] void report_stray(const Access& access) const;

  std::vector<Region> regions_;
  AddressRange threadgroup_memory_;
  AddressRange library_;
  DeviceHistory device_history_;
  std::unordered_map<std::uintptr_t, std::bitset<kPageBytes>> keys_fetched_;  // by the running threadgroup, in pages
};

}  // namespace simulator
