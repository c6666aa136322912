// Helpers for the stand-in classes.
#pragma once

#import <Foundation/Foundation.h>

#include <string>
#include <utility>

namespace simulator {

// An instance that is not counted among the live objects. Its C++ members are constructed.
id allocate_uncounted(Class type);

// Sets `*error`, if asked for, to an autoreleased NSError, and returns nil.
id fail_with(NSError** error, const std::string& description);

// `object` as an instance of the stand-in class, after checking that it is a live one.
id checked(id object, Class expected, const char* role);

// Owns one reference to an object.
template <typename Pointer>
class Retained {
 public:
  Retained() = default;
  explicit Retained(Pointer object) : object_([object retain]) {}
  Retained(const Retained& other) : Retained(other.object_) {}
  Retained& operator=(Retained other) {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Retained() { [object_ release]; }

  Pointer get() const { return object_; }

 private:
  Pointer object_ = nil;
};

}  // namespace simulator
