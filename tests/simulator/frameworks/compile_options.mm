// MTLCompileOptions, whose math settings differ between macOS 14 and 15. Both start with fast math on, as Apple's do.
#include "frameworks/metal.h"
#include "runner/fault.h"

@interface SimulatedOptions14 : MTLCompileOptions {
 @public
  MTLLanguageVersion languageVersion;
  MTLMathMode mathMode;
  MTLMathFloatingPointFunctions mathFloatingPointFunctions;
}
@end

@interface SimulatedOptions15 : SimulatedOptions14
@end

@implementation MTLCompileOptions
@dynamic languageVersion, fastMathEnabled, mathMode, mathFloatingPointFunctions;

+ (instancetype)alloc {
  if (self != [MTLCompileOptions class]) {
    return [super alloc];
  }
  return simulator::macos_version().major >= 15 ? [SimulatedOptions15 alloc] : [SimulatedOptions14 alloc];
}
@end

@implementation SimulatedOptions14

- (instancetype)init {
  self.fastMathEnabled = YES;
  return self;
}

- (MTLLanguageVersion)languageVersion {
  return languageVersion;
}

- (void)setLanguageVersion:(MTLLanguageVersion)version {
  languageVersion = version;
}

- (BOOL)fastMathEnabled {
  return mathMode == MTLMathModeFast;
}

- (void)setFastMathEnabled:(BOOL)enabled {
  mathMode = enabled ? MTLMathModeFast : MTLMathModeSafe;
  mathFloatingPointFunctions = enabled ? MTLMathFloatingPointFunctionsFast : MTLMathFloatingPointFunctionsPrecise;
}

@end

@implementation SimulatedOptions15

- (MTLMathMode)mathMode {
  return mathMode;
}

- (void)setMathMode:(MTLMathMode)mode {
  mathMode = mode;
}

- (MTLMathFloatingPointFunctions)mathFloatingPointFunctions {
  return mathFloatingPointFunctions;
}

- (void)setMathFloatingPointFunctions:(MTLMathFloatingPointFunctions)functions {
  mathFloatingPointFunctions = functions;
}

@end

void simulator::check_compile_options(MTLCompileOptions* options) {
  const SimulatedOptions14* settings = checked(options, [SimulatedOptions14 class], "MTLCompileOptions");
  if (settings->languageVersion != MTLLanguageVersion3_1 && settings->languageVersion != kMetal4) {
    fault("language version", "languageVersion must be set to 3.1 or 4.0, the only ones that the front end checks");
  }
  if (settings->mathMode != MTLMathModeSafe ||
      settings->mathFloatingPointFunctions != MTLMathFloatingPointFunctionsPrecise) {
    fault("fast math", "fast math is still on, so a Mac may assume that there are no infinities or NaNs");
  }
}
