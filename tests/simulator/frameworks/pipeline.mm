// From source to pipeline: MTLDevice, MTLLibrary, MTLFunctionConstantValues, MTLFunction, MTLComputePipelineState.
#include <cstring>

#include "frameworks/metal.h"
#include "runner/fault.h"

using simulator::checked;
using simulator::fail_with;
using simulator::simulator_counters;

namespace {

constexpr NSUInteger kMaxThreadgroupMemory = 32 << 10;
constexpr NSUInteger kThreadgroupMemoryUnit = 16;
constexpr NSUInteger kMaxThreadsPerThreadgroup = 1024;

NSUInteger threadgroup_bytes(const simulator::Kernel& kernel) {
  NSUInteger bytes = 0;
  for (const simulator::ThreadgroupVariable& variable : kernel.threadgroup_variables) {
    bytes += (variable.bytes + kThreadgroupMemoryUnit - 1) / kThreadgroupMemoryUnit * kThreadgroupMemoryUnit;
  }
  return bytes;
}

std::string text_of(NSString* string, const char* role) { return [checked(string, [NSString class], role) UTF8String]; }

}  // namespace

@implementation MTLFunctionConstantValues

+ (instancetype)alloc {
  return self == [MTLFunctionConstantValues class] ? [SimulatedConstantValues alloc] : [super alloc];
}

- (void)setConstantValue:(const void*)value type:(MTLDataType)type atIndex:(NSUInteger)index {
  simulator::FunctionConstant constant = {unsigned(index), simulator::ConstantType(type), {}};
  std::memcpy(constant.value, value, type == MTLDataTypeBool ? sizeof(bool) : sizeof(constant.value));
  static_cast<SimulatedConstantValues*>(self)->byIndex[constant.index] = constant;
}

@end

@implementation SimulatedConstantValues
@end

@interface SimulatedFunction : NSObject <MTLFunction> {
 @public
  simulator::Specialization specialization;
}
@end

@implementation SimulatedFunction
@end

@interface SimulatedLibrary : NSObject <MTLLibrary> {
 @public
  const simulator::Kernel* kernel;
}
@end

@implementation SimulatedLibrary

- (id<MTLFunction>)newFunctionWithName:(NSString*)name
                        constantValues:(MTLFunctionConstantValues*)constantValues
                                 error:(NSError**)error {
  const SimulatedConstantValues* values = checked(constantValues, [SimulatedConstantValues class], "constantValues");
  if (const std::string wanted = text_of(name, "function name"); wanted != kernel->name) {
    return fail_with(error, "Function " + wanted + " was not found in the library");
  }

  std::vector<simulator::FunctionConstant> constants;
  for (const simulator::FunctionConstant& used : kernel->function_constants) {
    const auto given = values->byIndex.find(used.index);
    const std::string subject = "function constant " + std::to_string(used.index) + " of " + kernel->name;
    if (given == values->byIndex.end()) {
      return fail_with(error, subject + " has no value");
    }
    if (given->second.type != used.type) {
      return fail_with(error, subject + " was given a value of another type");
    }
    constants.push_back(given->second);
  }

  SimulatedFunction* function = [SimulatedFunction new];
  function->specialization = {kernel, std::move(constants)};
  return function;
}

@end

@implementation SimulatedPipeline

- (NSUInteger)maxTotalThreadsPerThreadgroup {
  return std::min(specialization.kernel->max_threads_per_threadgroup, simulator::pipeline_thread_limit());
}

- (NSUInteger)threadExecutionWidth {
  return simulator::reported_simd_width();
}

- (NSUInteger)staticThreadgroupMemoryLength {
  return threadgroup_bytes(*specialization.kernel);
}

@end

@implementation SimulatedDevice

- (NSString*)name {
  return [NSString stringWithUTF8String:simulator::chip().name];
}

- (BOOL)supportsFamily:(MTLGPUFamily)gpuFamily {
  const NSInteger apple_family = gpuFamily - MTLGPUFamilyApple1 + 1;
  if (apple_family < 1 || apple_family >= 1000) {
    simulator::fault("unknown family", "the simulator knows only the families MTLGPUFamilyAppleN, not ", gpuFamily);
  }
  return apple_family <= simulator::chip().apple_family;
}

- (NSUInteger)maxThreadgroupMemoryLength {
  return kMaxThreadgroupMemory;
}

- (id<MTLLibrary>)newLibraryWithSource:(NSString*)source options:(MTLCompileOptions*)options error:(NSError**)error {
  simulator::check_compile_options(options);
  std::string errors;
  const simulator::Kernel* kernel = simulator::compile(text_of(source, "source"), options.languageVersion, errors);
  if (!kernel) {
    return fail_with(error, errors);
  }
  ++simulator_counters.libraries;
  SimulatedLibrary* library = [SimulatedLibrary new];
  library->kernel = kernel;
  return library;
}

- (id<MTLComputePipelineState>)newComputePipelineStateWithFunction:(id<MTLFunction>)function error:(NSError**)error {
  const SimulatedFunction* specialized = checked(function, [SimulatedFunction class], "function");
  const simulator::Kernel& kernel = *specialized->specialization.kernel;
  if (threadgroup_bytes(kernel) > kMaxThreadgroupMemory) {
    return fail_with(error, "Threadgroup memory size (" + std::to_string(threadgroup_bytes(kernel)) +
                                ") exceeds the maximum threadgroup memory allowed (" +
                                std::to_string(kMaxThreadgroupMemory) + ")");
  }
  if (kernel.max_threads_per_threadgroup > kMaxThreadsPerThreadgroup) {
    return fail_with(error, "max_total_threads_per_threadgroup (" + std::to_string(kernel.max_threads_per_threadgroup) +
                                ") exceeds the device's limit (" + std::to_string(kMaxThreadsPerThreadgroup) + ")");
  }
  ++simulator_counters.pipelines;
  SimulatedPipeline* pipeline = [SimulatedPipeline new];
  pipeline->specialization = specialized->specialization;
  return pipeline;
}

@end
