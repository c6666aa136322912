#pragma once

#include <cstddef>
#include <cstdint>
#include <ostream>
#include <string>

#include "runner/kernel_abi.h"

namespace simulator {

// A kernel's load or store, about to happen.
struct Access {
  std::uintptr_t address;
  std::size_t bytes;
  std::size_t alignment;
  bool writes;
  const char* place;
  unsigned thread;  // its index in the threadgroup
};

inline std::ostream& operator<<(std::ostream& out, const Access& access) {
  return out << "thread " << access.thread << (access.writes ? " writes " : " reads ") << access.bytes << " bytes at "
             << access.place;
}

inline std::ostream& operator<<(std::ostream& out, Extent position) {
  return out << "(" << position.x << ", " << position.y << ", " << position.z << ")";
}

struct AddressRange {
  std::uintptr_t begin = 0;
  std::size_t bytes = 0;

  AddressRange() = default;
  AddressRange(const void* first, std::size_t size) : begin(reinterpret_cast<std::uintptr_t>(first)), bytes(size) {}
  AddressRange(Section<unsigned char> section) : AddressRange(section.first, section.last - section.first) {}

  std::uintptr_t end() const { return begin + bytes; }
  bool holds(const Access& access) const {
    return access.address - begin < bytes && access.bytes <= end() - access.address;
  }
  bool overlaps(AddressRange other) const { return begin < other.end() && other.begin < end(); }
};

// The running kernel and threadgroup, with which every report from a kernel starts.
std::string whereabouts();

}  // namespace simulator
