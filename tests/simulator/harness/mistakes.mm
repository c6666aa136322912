// Host code with one mistake each, for the tests that see the stand-in frameworks report them.
#include <map>

#include "frameworks/gpu.h"
#include "harness/harness.h"

namespace harness {
namespace {

using Encoder = id<MTLComputeCommandEncoder>;

constexpr char kSource[] = R"(
kernel void copy(constant uint2& input [[buffer(0)]], device uint2* output [[buffer(1)]]) { *output = input; }
)";
constexpr unsigned kInput[2] = {};

at::mps::MPSStream* stream() { return at::mps::getCurrentMPSStream(); }

void on_queue(void (^block)(Encoder)) {
  at::mps::dispatch_sync_with_rethrow(stream()->queue(), ^{
    block(stream()->commandEncoder());
  });
}

// Binds the kernel's arguments, lets `spoil` interfere, and dispatches.
void dispatch_after(id<MTLBuffer> buffer, void (^spoil)(Encoder)) {
  id<MTLComputePipelineState> pipeline = build_pipeline(kSource, "copy", safe_options());
  on_queue(^(Encoder encoder) {
    [encoder setComputePipelineState:pipeline];
    [encoder setBytes:kInput length:sizeof(kInput) atIndex:0];
    [encoder setBuffer:buffer offset:0 atIndex:1];
    spoil(encoder);
    [encoder dispatchThreadgroups:MTLSizeMake(1, 1, 1) threadsPerThreadgroup:MTLSizeMake(1, 1, 1)];
  });
}

Encoder escaped_encoder() {
  __block Encoder escaped = nil;
  on_queue(^(Encoder encoder) {
    escaped = encoder;
  });
  return escaped;
}

// clang-format off
const std::map<std::string, void (^)(id<MTLBuffer>)> kMistakes = {
  {"none", ^(id<MTLBuffer> buffer) { dispatch_after(buffer, ^(Encoder) {}); }},
  {"none, and commit", ^(id<MTLBuffer> buffer) {
    dispatch_after(buffer, ^(Encoder) {});
    on_queue(^(Encoder) { stream()->synchronize(at::mps::SyncType::COMMIT); });
  }},

  {"fetch the encoder off the queue", ^(id<MTLBuffer>) { stream()->commandEncoder(); }},
  {"use the encoder off the queue", ^(id<MTLBuffer> buffer) { [escaped_encoder() setBuffer:buffer offset:0 atIndex:1]; }},
  {"keep the encoder for a later block", ^(id<MTLBuffer> buffer) {
    Encoder kept = escaped_encoder();
    dispatch_queue_t queue = stream()->queue();
    at::mps::dispatch_sync_with_rethrow(queue, ^{ [kept setBuffer:buffer offset:0 atIndex:1]; });
  }},
  {"keep the encoder after a commit", ^(id<MTLBuffer> buffer) {
    on_queue(^(Encoder kept) {
      stream()->synchronize(at::mps::SyncType::COMMIT);
      [stream()->commandEncoder() setBuffer:buffer offset:0 atIndex:1];
      [kept setBuffer:buffer offset:0 atIndex:1];
    });
  }},
  {"run an op on the queue", ^(id<MTLBuffer>) { on_queue(^(Encoder) { simulator::synchronize(); }); }},
  {"commit off the queue", ^(id<MTLBuffer>) { stream()->synchronize(at::mps::SyncType::COMMIT); }},
  {"throw through dispatch_sync", ^(id<MTLBuffer>) {
    dispatch_sync(stream()->queue(), ^{ throw std::runtime_error("thrown"); });
  }},

  {"rely on the last dispatch's bindings", ^(id<MTLBuffer> buffer) {
    id<MTLComputePipelineState> pipeline = build_pipeline(kSource, "copy", safe_options());
    dispatch_after(buffer, ^(Encoder encoder) {
      [encoder dispatchThreadgroups:MTLSizeMake(1, 1, 1) threadsPerThreadgroup:MTLSizeMake(1, 1, 1)];
      [encoder setComputePipelineState:pipeline];
    });
  }},
  {"bind past the end", ^(id<MTLBuffer> buffer) {
    dispatch_after(buffer, ^(Encoder encoder) { [encoder setBuffer:buffer offset:buffer.length atIndex:1]; });
  }},
  {"bind a CPU pointer", ^(id<MTLBuffer> buffer) {
    dispatch_after(buffer, ^(Encoder encoder) { [encoder setBuffer:(id<MTLBuffer>)kInput offset:0 atIndex:1]; });
  }},
  {"bind slot 31", ^(id<MTLBuffer> buffer) {
    dispatch_after(buffer, ^(Encoder encoder) { [encoder setBuffer:buffer offset:0 atIndex:31]; });
  }},
  {"set too few bytes", ^(id<MTLBuffer> buffer) {
    dispatch_after(buffer, ^(Encoder encoder) { [encoder setBytes:kInput length:4 atIndex:0]; });
  }},
  {"set no bytes", ^(id<MTLBuffer> buffer) {
    dispatch_after(buffer, ^(Encoder encoder) { [encoder setBytes:kInput length:0 atIndex:0]; });
  }},
  {"set bytes for an output", ^(id<MTLBuffer> buffer) {
    dispatch_after(buffer, ^(Encoder encoder) { [encoder setBytes:kInput length:sizeof(kInput) atIndex:1]; });
  }},

  {"release twice", ^(id<MTLBuffer>) {
    MTLCompileOptions* options = [MTLCompileOptions new];
    [options release];
    [options release];
  }},
  {"keep an autoreleased pipeline", ^(id<MTLBuffer>) {
    id<MTLComputePipelineState> pipeline;
    @autoreleasepool { pipeline = build_pipeline(kSource, "copy", safe_options()); }
    on_queue(^(Encoder encoder) { [encoder setComputePipelineState:pipeline]; });
  }},
  {"read a string after its pool", ^(id<MTLBuffer>) {
    NSString* string;
    @autoreleasepool { string = [NSString stringWithUTF8String:"text"]; }
    [string UTF8String];
  }},
  {"leak", ^(id<MTLBuffer>) { [MTLCompileOptions new]; }},

  {"leave fast math on", ^(id<MTLBuffer>) {
    MTLCompileOptions* options = [[MTLCompileOptions new] autorelease];
    options.languageVersion = MTLLanguageVersion3_1;
    build_pipeline(kSource, "copy", options);
  }},
  {"ask for Metal 3.0", ^(id<MTLBuffer>) {
    MTLCompileOptions* options = safe_options();
    options.languageVersion = MTLLanguageVersion3_0;
    build_pipeline(kSource, "copy", options);
  }},
  {"assume macOS 15", ^(id<MTLBuffer>) { safe_options().mathMode = MTLMathModeSafe; }},
};
// clang-format on

}  // namespace

extern "C" const char* harness_make_mistake(const char* name, id<MTLBuffer> buffer) {
  const auto mistake = [&] { kMistakes.at(name)(buffer); };
  @autoreleasepool {
    return failure_of(mistake);
  }
}

extern "C" const char* harness_autorelease_without_pool() {
  return failure_of([] { [NSString stringWithUTF8String:"text"]; });
}

}  // namespace harness
