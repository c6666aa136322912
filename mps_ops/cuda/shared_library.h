// NVIDIA's libraries are opened at run time, so that the extension builds and loads with no CUDA toolkit.
#pragma once

#include <c10/util/Exception.h>
#include <dlfcn.h>

#include <initializer_list>

namespace fm::cuda {

class SharedLibrary {
 public:
  // Opens the first of `names` that is already loaded, or else the first that can be: PyTorch's own copy wins.
  explicit SharedLibrary(std::initializer_list<const char*> names) : name_(*names.begin()) {
    for (const int mode : {RTLD_LAZY | RTLD_NOLOAD, RTLD_LAZY}) {
      for (const char* name : names) {
        if (!handle_) handle_ = dlopen(name, mode);
      }
    }
    TORCH_CHECK(handle_, "fm_attn: the cuda back end could not load ", name_, ": ", dlerror());
  }

  // Converts to any function pointer.
  struct Symbol {
    void* address;

    template <typename Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  Symbol operator[](const char* symbol) const {
    void* address = dlsym(handle_, symbol);
    TORCH_CHECK(address, "fm_attn: ", name_, " has no ", symbol);
    return {address};
  }

 private:
  const char* name_;
  void* handle_ = nullptr;
};

}  // namespace fm::cuda
