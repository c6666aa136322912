// Compiles kernel variants for Metal on first use, and keeps them for the life of the process.
#pragma once

#import <Metal/Metal.h>

#include "host/plan/variant.h"

namespace fm::metal {

// Not owned by the caller. Raises BuildError with the compiler's message if the variant does not build.
id<MTLComputePipelineState> pipeline_for(id<MTLDevice> device, const Variant& variant);

}  // namespace fm::metal
