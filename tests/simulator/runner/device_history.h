#pragma once

#include <array>
#include <unordered_map>

#include "runner/access.h"
#include "runner/fault.h"

namespace simulator {

// Which threadgroup of a dispatch has touched each byte of device memory. Metal orders nothing between threadgroups,
// so a byte that one writes is no other's to touch.
class DeviceHistory {
 public:
  void start_dispatch() {
    pages_.clear();
    page_ = nullptr;
  }

  // Threadgroups run one after another, so the first to read a byte stands for all its readers.
  void record(const Access& access, Extent threadgroup) {
    for (std::uintptr_t address = access.address; address < access.address + access.bytes; ++address) {
      Owner& owner = owner_of(address);
      const Extent other = owner.threadgroup;
      const bool is_shared =
          owner.place && (other.x != threadgroup.x || other.y != threadgroup.y || other.z != threadgroup.z);
      if (is_shared && (owner.wrote || access.writes)) {
        fault("race between threadgroups", whereabouts(), access, ", which threadgroup ", other,
              owner.wrote ? " wrote at " : " read at ", owner.place);
      }
      if (!owner.place || access.writes) {
        owner = {access.place, threadgroup, access.writes};
      }
    }
  }

 private:
  struct Owner {
    const char* place;  // null while untouched
    Extent threadgroup;
    bool wrote;
  };
  static constexpr std::size_t kPageBytes = 256;
  using Page = std::array<Owner, kPageBytes>;

  Owner& owner_of(std::uintptr_t address) {
    if (!page_ || page_number_ != address / kPageBytes) {
      page_number_ = address / kPageBytes;
      page_ = &pages_[page_number_];
    }
    return (*page_)[address % kPageBytes];
  }

  std::unordered_map<std::uintptr_t, Page> pages_;  // sparse: a dispatch may touch a few rows of a huge cache
  Page* page_ = nullptr;
  std::uintptr_t page_number_ = 0;
};

}  // namespace simulator
