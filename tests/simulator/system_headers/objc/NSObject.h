// Apple's runtime brings NSObject with it; GCC's does not.
#pragma once

#include <objc/NSObjCRuntime.h>

@protocol NSObject
- (instancetype)retain;
- (oneway void)release;
- (instancetype)autorelease;
- (BOOL)respondsToSelector:(SEL)selector;
@end

__attribute__((objc_root_class))
@interface NSObject<NSObject> {
  Class isa;
 @private
  long _extraReferences;
  BOOL _counted;
}
+ (instancetype)alloc;
+ (instancetype)new;
+ (Class)class;
- (instancetype)init;
- (void)dealloc;
@end
