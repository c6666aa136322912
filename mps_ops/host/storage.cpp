#include "host/storage.h"

#include "cpu/length.h"
#include "kernels/code_format.h"

namespace fm {
namespace {

void check_dtype(Argument argument, at::ScalarType dtype, const char* name) {
  TORCH_CHECK_TYPE(argument.tensor.scalar_type() == dtype, argument.name, " has dtype ", dtype_of(argument.tensor),
                   ", but it must be ", name);
}

// Kernels count a pool's units in 32 bits, or a head's where each sequence has one page or none.
void check_extent(Argument cache, const Storage& storage, int64_t unit_bytes) {
  const at::Tensor& tensor = cache.tensor;
  const bool spans_pages = storage.is_paged() && storage.block_table.size(1) > 1;
  const int64_t elements = tensor.size(2) * tensor.stride(2) + (spans_pages ? tensor.size(0) * tensor.stride(0) : 0);
  TORCH_CHECK_VALUE(tensor.is_cpu() || elements * tensor.element_size() / unit_bytes <= UINT32_MAX, cache.name,
                    " spans ", elements * tensor.element_size(), " bytes, but the limit is ", unit_bytes << 32);
}

void check_codes(Argument codes, Argument exponents, Argument rows, const Storage& storage) {
  const at::Tensor& tensor = codes.tensor;
  for (const Argument& argument : {codes, exponents}) check_same_device(argument, rows);
  check_dtype(codes, at::kChar, "int8 when it has exponents");
  check_dtype(exponents, at::kByte, "uint8");
  const int64_t counts =
      tensor.storage_offset() | tensor.stride(0) | tensor.stride(1) | tensor.stride(2) | tensor.size(3);
  TORCH_CHECK_VALUE(tensor.numel() == 0 || (tensor.stride(3) == 1 && counts % kCodeGroup == 0), codes.name,
                    " has shape ", tensor.sizes(), " and strides ", tensor.strides(),
                    ", but its rows must be dense, aligned runs of a multiple of ", kCodeGroup, " codes");
  check_shape(exponents, {tensor.size(0), tensor.size(1), tensor.size(2), tensor.size(3) / kCodeGroup});
  TORCH_CHECK_VALUE(exponents.tensor.stride(3) == 1 || exponents.tensor.size(3) == 1, exponents.name, " has strides ",
                    exponents.tensor.strides(), ", but the last must be 1");
  check_extent(codes, storage, 4);
  check_extent(exponents, storage, 1);
}

at::Tensor checked_table(Argument table, Argument rows, Argument pool, int64_t sequences) {
  check_same_device(table, rows);
  check_dtype(table, at::kInt, "int32");
  TORCH_CHECK_VALUE(table.tensor.dim() == 2 && table.tensor.size(0) == sequences, table.name, " has shape ",
                    table.tensor.sizes(), ", but it must be [", sequences, ", pages per row]");
  const int64_t pages = table.tensor.size(1), page_size = pool.tensor.size(2);
  TORCH_CHECK_VALUE(pages <= 1 || (page_size > 0 && page_size % kPageGranule == 0), pool.name, " has pages of ",
                    page_size, " tokens, but that must be a multiple of ", kPageGranule);
  TORCH_CHECK_VALUE(pages * page_size <= kMaxTokens, table.name, " has room for ", pages * page_size,
                    " tokens in a row, but the limit is ", kMaxTokens);
  TORCH_CHECK_VALUE(pool.tensor.size(0) <= INT32_MAX, pool.name, " has ", pool.tensor.size(0),
                    " pages, but the limit is ", INT32_MAX);
  return table.tensor.stride(1) == 1 ? table.tensor : table.tensor.clone(at::MemoryFormat::Contiguous);
}

}  // namespace

Storage checked_storage(Argument rows, Argument k, Argument v, int64_t sequences, const OptionalTensor& block_table,
                        const OptionalTensor& k_exponents, const OptionalTensor& v_exponents) {
  TORCH_CHECK_VALUE(k_exponents.has_value() == v_exponents.has_value(),
                    "only one of k_exponents and v_exponents is given, but they go together");
  k_exponents ? check_alike({rows}) : check_alike({rows, k, v});
  check_key_value_pair(k, v);
  Storage storage;
  if (block_table) {
    storage.block_table = checked_table({"block_table", *block_table}, rows, k, sequences);
  } else {
    check_same_size(k, rows, 0, "batch size");
  }
  if (k_exponents) {
    check_codes(k, {"k_exponents", *k_exponents}, rows, storage);
    check_codes(v, {"v_exponents", *v_exponents}, rows, storage);
    storage.k_exponents = *k_exponents;
    storage.v_exponents = *v_exponents;
  } else if (block_table) {
    for (const Argument& pool : {k, v}) check_extent(pool, storage, kChunkBytes);
  }
  return storage;
}

void check_pages(const Storage& storage, const at::Tensor& pool, const Length& begin, const Length& end) {
  if (!storage.is_paged() || !pool.is_cpu()) return;
  const at::Tensor& table = storage.block_table;
  const int64_t slots = storage.slots_in(pool), page_size = pool.size(2);
  for (int64_t row = 0; row < table.size(0); ++row) {
    const int64_t first = cpu::value_of(begin, row), last = std::min(cpu::value_of(end, row), slots) - 1;
    if (first < 0 || last < first) continue;
    for (int64_t index = first / page_size; index <= last / page_size; ++index) {
      const int page = elements_of<int32_t>(table)[row * table.stride(0) + index];
      TORCH_CHECK_VALUE(0 <= page && page < pool.size(0), "block_table[", row, ", ", index, "] is ", page,
                        ", but the pool has ", pool.size(0), " pages");
    }
  }
}

}  // namespace fm
