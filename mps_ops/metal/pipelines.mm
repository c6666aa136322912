// Built without ARC, like PyTorch: whatever a `new` method returns is ours to release.
#include "metal/pipelines.h"

#include <Availability.h>
#import <Foundation/Foundation.h>

#include <mutex>
#include <unordered_map>

#include "host/runtime/gpu.h"

namespace fm::metal {
namespace {

// A failure is copied out as text: the NSError dies with its pool, and no exception may unwind through one.
template <typename Object>
struct Built {
  Object object = nil;
  std::string failure;
};

std::string text_of(NSError* error) {
  const char* text = error ? [[error localizedDescription] UTF8String] : nullptr;
  return text ? text : "Metal gave no reason";
}

// Metal's default is fast math, which may assume away the -inf of a hidden score.
void use_safe_math(MTLCompileOptions* options) {
#if __MAC_OS_X_VERSION_MAX_ALLOWED >= 150000
  // Unlike @available, asking the object needs no run-time support library.
  if ([options respondsToSelector:@selector(setMathMode:)]) {
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wunguarded-availability-new"
    [options setMathMode:MTLMathModeSafe];
    [options setMathFloatingPointFunctions:MTLMathFloatingPointFunctionsPrecise];
#pragma clang diagnostic pop
    return;
  }
#endif
  [options setFastMathEnabled:NO];
}

Built<id<MTLLibrary>> build_library(id<MTLDevice> device, const Library& library) {
  const std::string source = source_of(library);
  const auto version_4 = MTLLanguageVersion(4 << 16);  // which an older SDK has no name for
  Built<id<MTLLibrary>> built;
  @autoreleasepool {
    MTLCompileOptions* options = [[MTLCompileOptions new] autorelease];
    [options setLanguageVersion:library.lowering == Lowering::tensor ? version_4 : MTLLanguageVersion3_1];
    use_safe_math(options);
    NSError* error = nil;
    built.object = [device newLibraryWithSource:[NSString stringWithUTF8String:source.c_str()]
                                        options:options
                                          error:&error];
    if (!built.object) built.failure = text_of(error);
  }
  return built;
}

Built<id<MTLComputePipelineState>> build_pipeline(id<MTLDevice> device, id<MTLLibrary> library,
                                                  const Variant& variant) {
  Built<id<MTLComputePipelineState>> built;
  @autoreleasepool {
    MTLFunctionConstantValues* constants = [[MTLFunctionConstantValues new] autorelease];
    variant.constants.for_each([&](const char*, int index, const int& value) {
      [constants setConstantValue:&value type:MTLDataTypeInt atIndex:index];
    });
    NSString* name = [NSString stringWithUTF8String:name_of(variant.library.kernel)];
    NSError* error = nil;
    id<MTLFunction> function = [[library newFunctionWithName:name constantValues:constants error:&error] autorelease];
    if (function) built.object = [device newComputePipelineStateWithFunction:function error:&error];
    if (!built.object) built.failure = text_of(error);
  }
  return built;
}

// Metal drops an oversized dispatch without an error, which would leave the output unwritten.
void check_fits(id<MTLComputePipelineState> pipeline, const Variant& variant) {
  const NSUInteger allowed = [pipeline maxTotalThreadsPerThreadgroup];
  if (allowed < NSUInteger(variant.library.threads)) {
    throw BuildError(
        c10::str("fm_attn: this GPU allows only ", allowed, " threads in a threadgroup of ", describe(variant)));
  }
  const NSUInteger width = [pipeline threadExecutionWidth];
  if (width != kSimdWidth) {
    throw BuildError(
        c10::str("fm_attn: the kernels need SIMD-groups of ", kSimdWidth, " lanes, but this GPU's have ", width));
  }
}

struct Cache {
  std::mutex mutex;  // different streams encode in parallel
  std::unordered_map<Library, id<MTLLibrary>, ByBytes, ByBytes> libraries;
  std::unordered_map<Variant, id<MTLComputePipelineState>, ByBytes, ByBytes> pipelines;
};

template <typename Map, typename Key, typename Build>
auto find_or_build(Map& map, const Key& key, const Variant& variant, Build build) {
  if (const auto found = map.find(key); found != map.end()) return found->second;
  const auto built = build();
  if (!built.object)
    throw BuildError(c10::str("fm_attn: Metal could not build ", describe(variant), ":\n", built.failure));
  return map[key] = built.object;
}

}  // namespace

id<MTLComputePipelineState> pipeline_for(id<MTLDevice> device, const Variant& variant) {
  static Cache& cache = *new Cache;  // never destroyed: other threads may still encode while the process exits
  const std::lock_guard lock(cache.mutex);
  id<MTLComputePipelineState> pipeline = find_or_build(cache.pipelines, variant, variant, [&] {
    id<MTLLibrary> library = find_or_build(cache.libraries, variant.library, variant,
                                           [&] { return build_library(device, variant.library); });
    return build_pipeline(device, library, variant);
  });
  check_fits(pipeline, variant);
  return pipeline;
}

}  // namespace fm::metal
