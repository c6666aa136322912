// Where the rows of K and V lie: in a dense cache, a ring or pages, in any number format.
#pragma once

#include <variant>

#include "cpu/read_ahead.h"

namespace fm::cpu {

// A batch row of a cache, or a page of a pool, and a slot in it.
struct Place {
  int64_t page;
  int64_t slot;
};

// A cache without a table has one page for each batch row.
class PageTable {
 public:
  explicit PageTable(const KVView& kv)
      : entries_(kv.is_paged() ? elements_of<int32_t>(kv.block_table) : nullptr),
        stride_(entries_ ? kv.block_table.stride(0) : 0),
        page_size_(uint32_t(kv.k.data.size(2))) {}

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

  explicit Cache(const Stored& stored) : elements(stored.data) {}

  void list(Place first, int64_t head, int count, Row* rows) const {
    const Rows<T> page = elements.of(first.page, head);
    for (int index = 0; index < count; ++index) rows[index] = address_in(page, first.slot + index);
  }
};

// int8 values, or pairs of int4 in a uint8.
template <typename T>
  requires std::is_integral_v<T>
struct Cache<T> {
  using Row = std::conditional_t<std::is_signed_v<T>, Int8Row, Int4Row>;
  Heads<T> quantized;
  Heads<uint8_t> exponents;

  explicit Cache(const Stored& stored) : quantized(stored.data), exponents(stored.exponents) {}

  void list(Place first, int64_t head, int count, Row* rows) const {
    const Rows<T> page = quantized.of(first.page, head);
    const Rows<uint8_t> page_exponents = exponents.of(first.page, head);
    for (int index = 0; index < count; ++index)
      rows[index] = {address_in(page, first.slot + index), address_in(page_exponents, first.slot + index)};
  }
};

// Fetches blocks of K, or of V, so that the main loop and its sums are the same for every storage.
template <typename Element, typename Layout>
class Loader {
  using Row = typename Cache<Element>::Row;

 public:
  Loader(const KVView& kv, const Stored& stored)
      : cache_(stored), pages_(kv), slots_(kv.slots), dim_(int(stored.columns())) {}

  // Takes the first `keys` of `wanted`.
  void fetch(int64_t batch, int64_t head, Span wanted, int rotation, int keys, float* staging) {
    list(batch, head, wanted, rotation, Layout::rows_to_list(keys));
    block = Layout::fetch(+rows_, keys, dim_, staging);
  }

  decltype(Layout::fetch(static_cast<Row*>(nullptr), 0, 0, nullptr)) block = {};

 private:
  // Listed rows past the end of `wanted` are a guess at what comes next, and may only be prefetched.
  void list(int64_t batch, int64_t head, Span wanted, int rotation, int rows) {
    for (int done = 0; done < rows;) {
      const Place first = pages_.find(batch, wrap_once(wanted.begin + done + rotation, slots_));
      const int run = pages_.slots_from(first);
      const int count = done + run < min_of(wanted.size(), rows) ? run : rows - done;
      cache_.list(first, head, count, rows_ + done);
      // Starting on all the pages together overlaps their misses in the address translation cache.
      prefetch(elements_in(rows_[done]));
      done += count;
    }
  }

  Cache<Element> cache_;
  PageTable pages_;
  int slots_, dim_;
  Row rows_[Layout::rows_to_list(Layout::kBlockKeys)];
};

template <typename Layout>
using AnyLoader = std::variant<Loader<float, Layout>, Loader<at::Half, Layout>, Loader<at::BFloat16, Layout>,
                               Loader<int8_t, Layout>, Loader<uint8_t, Layout>>;

template <typename Layout>
AnyLoader<Layout> loader_for(const KVView& kv, const Stored& stored) {
  const auto make = [&](auto element) {
    return AnyLoader<Layout>(std::in_place_type<Loader<decltype(element), Layout>>, kv, stored);
  };
  if (stored.format() == kInt4) return make(uint8_t());
  return stored.format() == kInt8 ? make(int8_t()) : with_dtype_of(stored.data, make);
}

}  // namespace fm::cpu
