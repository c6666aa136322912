// A block table says which page of a pool holds each stretch of a sequence's keys.
#pragma once

#include "kernels/common/dialect.h"

// One sequence's row of the table.
struct Pages {
  const device int* numbers;
  int pool_size;

  FM_FUNC int index_of(int key) const { return page_size > 0 ? int(uint(key) / uint(page_size)) : 0; }
  FM_FUNC int place_in_page(int key) const { return page_size > 0 ? key - index_of(key) * page_size : key; }
  FM_FUNC int number_of(int key) const { return numbers[index_of(key)]; }
  FM_FUNC bool is_in_pool(int number) const { return uint(number) < uint(pool_size); }

  // Whether the pool has the page of each key. The whole SIMD-group calls this together.
  FM_FUNC bool hold(Span keys, uint lane) const {
    int missing = 0;
    const int last = keys.size() == 0 ? -1 : index_of(keys.end - 1);
    for (int index = index_of(keys.begin) + int(lane); index <= last; index += kSimdWidth) {
      if (!is_in_pool(numbers[index])) missing = 1;
    }
    return simd_max(missing) == 0;
  }
};

FM_FUNC Pages pages_of(const constant Paging& paging, const device int* block_table, int sequence) {
  return Pages{block_table + sequence * paging.table_stride, paging.pool_size};
}
