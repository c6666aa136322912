// Checks of paged and quantised caches.
#pragma once

#include "host/check.h"

namespace fm {

// Checks 4-D caches against `rows`, whose device they share, and its dtype unless they are quantised. A block table has
// `sequences` rows. Without one, the caches have the batch size of `rows`.
Storage checked_storage(Argument rows, Argument k, Argument v, int64_t sequences, const OptionalTensor& block_table,
                        const OptionalTensor& k_exponents, const OptionalTensor& v_exponents);

// On the CPU, checks the table's entries for each row's slots from `begin` to `end`. A GPU's kernels guard instead.
void check_pages(const Storage& storage, const at::Tensor& pool, const Length& begin, const Length& end);

}  // namespace fm
