#include "runner/memory_checker.h"

#include <algorithm>
#include <string>

namespace simulator {
namespace {

std::string describe(const BufferArgument* argument) {
  if (!argument) {
    return "a threadgroup variable";
  }
  return std::string(argument->in_constant_space ? "constant" : "device") + " buffer '" + argument->name + "'";
}

}  // namespace

void MemoryChecker::start_dispatch(const Launch& launch) {
  const Kernel& kernel = *launch.kernel;
  threadgroup_memory_ = kernel.threadgroup_memory;
  library_ = kernel.library;
  threadgroup_history.start_dispatch(threadgroup_memory_);
  device_history_.start_dispatch();

  regions_.clear();
  for (const ThreadgroupVariable& variable : kernel.threadgroup_variables) {
    regions_.push_back({{variable.address, variable.bytes}, nullptr});
  }
  for (const BufferArgument* argument = kernel.arguments; argument->name; ++argument) {
    regions_.push_back({{launch.buffers[argument->index], launch.buffer_bytes[argument->index]},
                        argument,
                        argument->name == std::string("k")});
  }
  for (Region& region : regions_) {
    region.may_change = std::ranges::any_of(regions_, [&](const Region& other) {
      return other.argument && other.argument->writable && other.range.overlaps(region.range);
    });
  }
}

void MemoryChecker::start_threadgroup() {
  threadgroup_history.start_threadgroup();
  keys_fetched_.clear();
}

void MemoryChecker::check(const Access& access, Extent threadgroup, AddressRange stack) {
  const Region* region = region_of(access);
  if (!region) {
    const bool is_program_constant = !access.writes && library_.holds(access) && !threadgroup_memory_.holds(access);
    if (!is_program_constant && !stack.holds(access)) {
      report_stray(access);
    }
  }
  if (access.address & (access.alignment - 1)) {
    fault("misaligned access", whereabouts(), access, ", in ", region ? describe(region->argument) : "a variable",
          ", at an address that is no multiple of ", access.alignment);
  }
  if (region && region->holds_keys) {
    count_keys(access);
  }
  if (region && !region->argument) {
    threadgroup_history.record(access);
  } else if (region && region->may_change) {
    device_history_.record(access, threadgroup);
  }
}

void MemoryChecker::count_keys(const Access& access) {
  auto fetched = keys_fetched_[access.address / kPageBytes][access.address % kPageBytes];
  simulator_work.key_bytes += fetched ? 0 : access.bytes;
  fetched = true;
}

const MemoryChecker::Region* MemoryChecker::region_of(const Access& access) const {
  for (const Region& region : regions_) {
    if (region.range.holds(access) && (!access.writes || !region.argument || region.argument->writable)) {
      return &region;
    }
  }
  return nullptr;
}

void MemoryChecker::report_stray(const Access& access) const {
  const auto distance = [&](const Region& region) {
    const std::uintptr_t address = access.address;
    return address - std::min(address, region.range.end()) + std::max(address, region.range.begin) - address;
  };
  const auto nearest = std::ranges::min_element(regions_, {}, distance);
  if (nearest == regions_.end()) {
    fault("out of bounds", whereabouts(), access, ", outside all of the kernel's memory");
  }
  if (nearest->range.holds(access)) {
    fault("write to read-only memory", whereabouts(), access, ", in ", describe(nearest->argument));
  }
  fault("out of bounds", whereabouts(), access, "; the nearest memory is ", describe(nearest->argument), " of ",
        nearest->range.bytes, " bytes, and this is at its offset ",
        std::intptr_t(access.address - nearest->range.begin));
}

}  // namespace simulator
