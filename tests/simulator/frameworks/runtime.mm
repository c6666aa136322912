// NSObject and autorelease pools on GCC's Objective-C runtime. A freed object lingers as a zombie, so that using it
// is reported instead of corrupting memory.
#include <objc/message.h>
#include <objc/runtime.h>
#include <unwind.h>

#include <cstring>
#include <deque>
#include <mutex>
#include <vector>

#include "frameworks/gpu.h"
#include "frameworks/objects.h"
#include "runner/fault.h"

using simulator::fault;

// Implements nothing, so every message to it is forwarded. The count of references gives way to the former class.
__attribute__((objc_root_class))
@interface SimulatedZombie {
 @public
  Class isa;
  Class formerClass;
}
@end

@implementation SimulatedZombie
@end

namespace simulator {

Counters simulator_counters;

namespace {

constexpr size_t kZombiesKept = 1 << 18;

Class zombie_class() {
  static Class zombie = objc_getClass("SimulatedZombie");
  return zombie;
}

void bury(id object) {
  static std::mutex mutex;
  static auto& zombies = *new std::deque<id>;  // objects are still released while the process exits
  reinterpret_cast<SimulatedZombie*>(object)->formerClass = object_setClass(object, zombie_class());

  const std::lock_guard lock(mutex);
  zombies.push_back(object);
  if (zombies.size() > kZombiesKept) {
    objc_free(zombies.front());
    zombies.pop_front();
  }
}

[[noreturn]] void report_use_after_free(id zombie, const char* use) {
  const char* former = class_getName(reinterpret_cast<SimulatedZombie*>(zombie)->formerClass);
  if (std::strcmp(use, "release") == 0) {
    fault("over-release", "a ", former, " was released after it had been freed");
  }
  fault("use after free", "a ", former, " was used (", use, ") after its last release or after its pool drained");
}

void report_unanswered(id receiver, SEL selector) {
  if (object_getClass(receiver) == zombie_class()) {
    report_use_after_free(receiver, sel_getName(selector));
  }
  fault("unrecognized selector", "a ", object_getClassName(receiver), " does not answer ", sel_getName(selector),
        " on macOS ", macos_version().text());
}

__attribute__((constructor)) void forward_unanswered_messages() {
  __objc_msg_forward2 = [](id, SEL) { return reinterpret_cast<IMP>(reinterpret_cast<void*>(report_unanswered)); };
}

// Clang emits these methods for C++ members, but only Apple's runtime calls them. Calling the most derived one is
// enough while no stand-in class with such members inherits from another.
void call_if_defined(id object, SEL selector) {
  if (class_respondsToSelector(object_getClass(object), selector)) {
    reinterpret_cast<void (*)(id, SEL)>(reinterpret_cast<void*>(objc_msg_lookup(object, selector)))(object, selector);
  }
}

struct Pool {
  id owner;
  std::vector<id> objects;
};
thread_local std::vector<Pool> pools;

}  // namespace

id allocate_uncounted(Class type) {
  static SEL construct = sel_registerName(".cxx_construct");
  id object = class_createInstance(type, 0);
  call_if_defined(object, construct);
  return object;
}

id checked(id object, Class expected, const char* role) {
  if (!object) {
    fault("nil argument", "the ", role, " is nil");
  }
  if (object_getClass(object) == zombie_class()) {
    report_use_after_free(object, role);
  }
  for (Class type = object_getClass(object); type; type = class_getSuperclass(type)) {
    if (type == expected) {
      return object;
    }
  }
  fault("wrong class", "the ", role, " is a ", object_getClassName(object));
}

}  // namespace simulator

@implementation NSObject

+ (instancetype)alloc {
  NSObject* object = simulator::allocate_uncounted(self);
  object->_counted = YES;
  ++simulator::simulator_counters.live_objects;
  return object;
}

+ (instancetype)new {
  return [[self alloc] init];
}

+ (Class)class {
  return self;
}

- (instancetype)init {
  return self;
}

- (instancetype)retain {
  __atomic_fetch_add(&_extraReferences, 1, __ATOMIC_RELAXED);
  return self;
}

- (oneway void)release {
  if (__atomic_fetch_sub(&_extraReferences, 1, __ATOMIC_ACQ_REL) == 0) {
    [self dealloc];
  }
}

- (instancetype)autorelease {
  if (simulator::pools.empty()) {
    fault("no autorelease pool", "a ", object_getClassName(self), " was autoreleased outside any pool, and would leak");
  }
  simulator::pools.back().objects.push_back(self);
  return self;
}

- (BOOL)respondsToSelector:(SEL)selector {
  return class_respondsToSelector(object_getClass(self), selector);
}

- (void)dealloc {
  static SEL destruct = sel_registerName(".cxx_destruct");
  simulator::simulator_counters.live_objects -= _counted;
  simulator::call_if_defined(self, destruct);
  simulator::bury(self);
}

@end

// What @autoreleasepool compiles to on this runtime.
@interface NSAutoreleasePool : NSObject
@end

@implementation NSAutoreleasePool

- (instancetype)init {
  simulator::pools.push_back({self, {}});
  return self;
}

// As on a Mac, an exception leaves its pool undrained, and it is drained with the next pool further out.
- (void)drain {
  for (bool reached = false; !reached;) {
    const simulator::Pool pool = std::move(simulator::pools.back());
    simulator::pools.pop_back();
    reached = pool.owner == self;
    [pool.owner release];
    for (id object : pool.objects) {
      [object release];
    }
  }
}

@end

// Clang gives Objective-C++ functions this personality, and GCC's own knows nothing of C++ catch clauses. Nothing
// here throws Objective-C exceptions, so the C++ one can stand in.
extern "C" _Unwind_Reason_Code __gxx_personality_v0(int, _Unwind_Action, _Unwind_Exception_Class, _Unwind_Exception*,
                                                    _Unwind_Context*);

extern "C" _Unwind_Reason_Code __gnu_objc_personality_v0(int version, _Unwind_Action action,
                                                         _Unwind_Exception_Class exception_class,
                                                         _Unwind_Exception* exception, _Unwind_Context* context) {
  return __gxx_personality_v0(version, action, exception_class, exception, context);
}
