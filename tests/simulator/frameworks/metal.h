// The stand-in Metal classes, as they know one another.
#pragma once

#import <Metal/Metal.h>

#include <map>
#include <vector>

#include "frameworks/gpu.h"
#include "frameworks/objects.h"
#include "runner/runner.h"

namespace simulator {

constexpr auto kMetal4 = MTLLanguageVersion(4 << 16);

// A kernel with values for its function constants.
struct Specialization {
  const Kernel* kernel;
  std::vector<FunctionConstant> constants;
};

// Reports options under which a Mac would not compile what the simulator does.
void check_compile_options(MTLCompileOptions* options);

// The kernel in a Metal source. Null if the compiler rejects it, with the reason in `errors`.
const Kernel* compile(const std::string& source, MTLLanguageVersion language, std::string& errors);

}  // namespace simulator

@interface SimulatedDevice : NSObject <MTLDevice>
@end

@interface SimulatedConstantValues : MTLFunctionConstantValues {
 @public
  std::map<unsigned, simulator::FunctionConstant> byIndex;
}
@end

@interface SimulatedPipeline : NSObject <MTLComputePipelineState> {
 @public
  simulator::Specialization specialization;
}
@end
