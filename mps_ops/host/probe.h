// Apple's lowering relies on a lane layout that Metal does not promise, so each GPU is asked once.
#pragma once

#include <c10/core/Device.h>

namespace fm {

// Raises if the layout differs. Its first success waits for the GPU, and later calls return at once.
void require_apple_lane_layout(c10::Device device);

}  // namespace fm
