// Asks the device and the system what they are, as the extension does.
#include "harness/harness.h"

namespace harness {

extern "C" const char* harness_supports_family(int family, bool* supported) {
  return failure_of(
      [&] { *supported = [at::mps::getCurrentMPSStream()->device() supportsFamily:MTLGPUFamily(family)]; });
}

extern "C" const char* harness_macos_version(NSOperatingSystemVersion* version) {
  @autoreleasepool {
    return failure_of([&] { *version = NSProcessInfo.processInfo.operatingSystemVersion; });
  }
}

}  // namespace harness
