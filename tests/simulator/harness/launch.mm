// Compiles and dispatches one kernel, by the rules.
#include "harness/harness.h"

namespace harness {

MTLCompileOptions* safe_options() {
  MTLCompileOptions* options = [[MTLCompileOptions new] autorelease];
  options.languageVersion = MTLLanguageVersion3_1;
  options.fastMathEnabled = NO;
  return options;
}

id<MTLComputePipelineState> build_pipeline(const char* source, const char* name, MTLCompileOptions* options,
                                           std::span<const Constant> constants) {
  NSError* error = nil;
  const auto made = [&](id object) {
    if (!object) throw std::runtime_error(error.localizedDescription.UTF8String);
    return [object autorelease];
  };

  MTLFunctionConstantValues* values = made([MTLFunctionConstantValues new]);
  for (const Constant& constant : constants) {
    [values setConstantValue:&constant.value type:MTLDataTypeInt atIndex:constant.index];
  }
  id<MTLDevice> device = at::mps::getCurrentMPSStream()->device();
  NSString* text = [NSString stringWithUTF8String:source];
  id<MTLLibrary> library = made([device newLibraryWithSource:text options:options error:&error]);
  NSString* entry = [NSString stringWithUTF8String:name];
  id<MTLFunction> function = made([library newFunctionWithName:entry constantValues:values error:&error]);
  return made([device newComputePipelineStateWithFunction:function error:&error]);
}

struct Buffer {
  id<MTLBuffer> buffer;
  NSUInteger offset;
};

// Mirrored by `_Request` in __init__.py.
struct Request {
  const char* source;
  const char* name;
  MTLLanguageVersion language;
  const Constant* constants;
  NSUInteger constant_count;
  const Buffer* buffers;
  NSUInteger buffer_count;
  MTLSize threadgroups;
  MTLSize threads;
};

static void encode(const Request& request) {
  MTLCompileOptions* options = safe_options();
  options.languageVersion = request.language;
  id<MTLComputePipelineState> pipeline =
      build_pipeline(request.source, request.name, options, {request.constants, request.constant_count});
  at::mps::MPSStream* stream = at::mps::getCurrentMPSStream();
  at::mps::dispatch_sync_with_rethrow(stream->queue(), ^{
    id<MTLComputeCommandEncoder> encoder = stream->commandEncoder();
    [encoder setComputePipelineState:pipeline];
    for (NSUInteger slot = 0; slot < request.buffer_count; ++slot) {
      [encoder setBuffer:request.buffers[slot].buffer offset:request.buffers[slot].offset atIndex:slot];
    }
    [encoder dispatchThreadgroups:request.threadgroups threadsPerThreadgroup:request.threads];
  });
}

extern "C" const char* harness_launch(const Request* request) {
  @autoreleasepool {
    return failure_of([&] { encode(*request); });
  }
}

}  // namespace harness
