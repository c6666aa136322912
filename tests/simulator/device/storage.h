// An mps storage points at an MTLBuffer, as on a Mac. The buffer's bytes are those of a CPU storage, its "host"
// storage, through which CPU kernels can work on an mps tensor in place.
#pragma once

#include <c10/core/Storage.h>

namespace simulator {

inline const c10::Device kMps(c10::kMPS, 0);

// Hands out memory full of NaN.
c10::Allocator* mps_allocator();

c10::Storage host_storage(const c10::Storage& mps_storage);

// Points `mps_storage` at the bytes that `host` has now.
void adopt_host_storage(const c10::Storage& mps_storage, const c10::Storage& host);

size_t allocated_bytes();

}  // namespace simulator
