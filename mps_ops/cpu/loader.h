// Where the rows of K and V lie: in a dense cache, a ring or pages, as elements or as codes.
#pragma once

#include "cpu/read_ahead.h"
#include "kernels/visibility.h"

namespace fm::cpu {

// A batch row of a cache, or a page of a pool, and a slot in it.
struct Place {
  int64_t page;
  int64_t slot;
};

// A cache without a table has one page for each batch row.
class PageTable {
 public:
  PageTable(const Storage& storage, const at::Tensor& cache)
      : entries_(storage.is_paged() ? elements_of<int32_t>(storage.block_table) : nullptr),
        stride_(entries_ ? storage.block_table.stride(0) : 0),
        page_size_(uint32_t(cache.size(2))) {}

  Place find(int64_t batch, uint32_t slot) const {
    return entries_ ? Place{entries_[batch * stride_ + slot / page_size_], slot % page_size_} : Place{batch, slot};
  }

  int slots_from(Place place) const { return int(page_size_ - place.slot); }

 private:
  const int32_t* entries_;
  int64_t stride_;
  uint32_t page_size_;
};

// The sum is made as an integer because rows that are only prefetched may lie past the tensor's end.
template <typename T>
const T* address_in(Rows<T> rows, int64_t row) {
  return reinterpret_cast<const T*>(reinterpret_cast<uintptr_t>(rows.first) + row * rows.stride * sizeof(T));
}

// A cache in the queries' dtype.
template <typename T>
struct Cache {
  using Row = const T*;
  Heads<T> elements;

  Cache(const at::Tensor& tensor, const at::Tensor& /*exponents*/) : elements(tensor) {}

  void list(Place first, int64_t head, int count, Row* rows) const {
    const Rows<T> page = elements.of(first.page, head);
    for (int index = 0; index < count; ++index) rows[index] = address_in(page, first.slot + index);
  }
};

template <>
struct Cache<int8_t> {
  using Row = CodedRow;
  Heads<int8_t> codes;
  Heads<uint8_t> exponents;

  Cache(const at::Tensor& tensor, const at::Tensor& exponents) : codes(tensor), exponents(exponents) {}

  void list(Place first, int64_t head, int count, Row* rows) const {
    const Rows<int8_t> page = codes.of(first.page, head);
    const Rows<uint8_t> page_exponents = exponents.of(first.page, head);
    for (int index = 0; index < count; ++index)
      rows[index] = {address_in(page, first.slot + index), address_in(page_exponents, first.slot + index)};
  }
};

// Lists where a run of keys lies, so that the main loop and its sums are the same for every storage.
template <typename Stored, int kMostRows>
class Loader {
 public:
  explicit Loader(const AttentionCall& call)
      : k_(call.k, call.storage.k_exponents),
        v_(call.v, call.storage.v_exponents),
        pages_(call.storage, call.k),
        slots_(call.key_limit) {}

  // Listed rows past the end of `wanted` are a guess at what comes next, and may only be prefetched.
  void list(int64_t batch, int64_t head, Span wanted, int rotation, int rows) {
    for (int done = 0; done < rows;) {
      const Place first = pages_.find(batch, wrap_once(wanted.begin + done + rotation, slots_));
      const int run = pages_.slots_from(first);
      const int count = done + run < least(wanted.size(), rows) ? run : rows - done;
      k_.list(first, head, count, keys + done);
      v_.list(first, head, count, values + done);
      // Starting on all the pages together overlaps their misses in the address translation cache.
      prefetch(elements_in(keys[done]));
      prefetch(elements_in(values[done]));
      done += count;
    }
  }

  typename Cache<Stored>::Row keys[kMostRows], values[kMostRows];

 private:
  Cache<Stored> k_, v_;
  PageTable pages_;
  int slots_;
};

}  // namespace fm::cpu
