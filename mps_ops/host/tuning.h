// Process-wide departures from a GPU's own profile, for tests and tuning sweeps.
#pragma once

#include <c10/core/Device.h>

#include <map>
#include <memory>

#include "host/profile.h"

namespace fm {

// `profile` is "apple" or "nvidia", or empty for the device's own. `settings` replace "cores", "splits",
// "decode_rows", "products_per_core", or a field of every Tiling. Each call replaces the last one.
void set_tuning(const std::string& profile, const std::map<std::string, double>& settings);

// The device's saved profile or else its own, with the tuning applied.
// The meta device stands for the GPU that the tuning describes.
class TunedTarget {
 public:
  explicit TunedTarget(c10::Device device);

  Target get() const { return {changed_ ? *changed_ : *profile_, cores_}; }

 private:
  const Profile* profile_ = nullptr;
  std::shared_ptr<const Profile> saved_;
  std::optional<Profile> changed_;
  int cores_ = 0;
};

}  // namespace fm
