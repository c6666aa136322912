// A small client of the stand-in frameworks, through which the simulator's own tests reach them.
#pragma once

#include <ATen/mps/MPSStream.h>

#include <span>
#include <string>

namespace harness {

struct Constant {
  NSUInteger index;
  int value;
};

// Autoreleased: Metal 3.1 without fast math.
MTLCompileOptions* safe_options();

// Autoreleased. Throws the NSError's text if a step fails.
id<MTLComputePipelineState> build_pipeline(const char* source, const char* name, MTLCompileOptions* options,
                                           std::span<const Constant> constants = {});

// Runs `body` and returns the message of what it threw, or null. Exceptions cannot cross into ctypes.
template <typename Body>
const char* failure_of(Body body) {
  static thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& failure) {
    return (message = failure.what()).c_str();
  }
}

}  // namespace harness
