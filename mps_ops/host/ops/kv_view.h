// Checks keys and values, their storage and their lengths, and makes a KVView of them.
#pragma once

#include "host/ops/options.h"

namespace fm {

// K or V as the caller passed it.
struct StoredArgument {
  Argument data;
  const OptionalTensor& exponents = kNoTensor;

  static inline const OptionalTensor kNoTensor;
};

// Kernels count a pool's units in 32 bits, or a head's where each sequence has one page or none.
inline void check_extent(Argument cache, const KVView& kv, int64_t unit_bytes) {
  const at::Tensor& tensor = cache.tensor;
  const bool spans_pages = kv.is_paged() && kv.block_table.size(1) > 1;
  const int64_t elements = tensor.size(2) * tensor.stride(2) + (spans_pages ? tensor.size(0) * tensor.stride(0) : 0);
  TORCH_CHECK_VALUE(tensor.is_cpu() || elements * tensor.element_size() / unit_bytes <= UINT32_MAX, cache.name,
                    " spans ", elements * tensor.element_size(), " bytes, but the limit is ", unit_bytes << 32);
}

inline void check_dense_rows(Argument rows, int64_t bytes_of_group) {
  const at::Tensor& tensor = rows.tensor;
  const int64_t counts =
      tensor.storage_offset() | tensor.stride(0) | tensor.stride(1) | tensor.stride(2) | tensor.size(3);
  TORCH_CHECK_VALUE(
      tensor.numel() == 0 || ((tensor.stride(3) == 1 || tensor.size(3) == 1) && counts % bytes_of_group == 0),
      rows.name, " has shape ", tensor.sizes(), " and strides ", tensor.strides(),
      ", but its rows must be dense, aligned runs of a multiple of ", bytes_of_group, " columns");
}

inline void check_quantized(Argument quantized, Argument exponents, Argument rows, const KVView& kv) {
  const at::Tensor& tensor = quantized.tensor;
  for (const Argument& argument : {quantized, exponents}) check_same_device(argument, rows);
  const int format = tensor.scalar_type() == at::kByte ? kInt4 : kInt8;
  if (format == kInt8) check_dtype(quantized, at::kChar, "int8, or uint8 for int4, when it has exponents");
  check_dtype(exponents, at::kByte, "uint8");
  const int bytes_of_group = format == kInt4 ? kGroupSize / 2 : kGroupSize;
  check_dense_rows(quantized, bytes_of_group);
  check_shape(exponents, {tensor.size(0), tensor.size(1), tensor.size(2),
                          tensor.size(3) / bytes_of_group * exponent_bytes(format)});
  check_dense_rows(exponents, exponent_bytes(format));
  check_extent(quantized, kv, bytes_of_group / 2);  // a float32 kernel reads half a group at a time
  check_extent(exponents, kv, 1);
}

inline at::Tensor checked_table(Argument table, Argument rows, Argument pool, int64_t sequences) {
  check_same_device(table, rows);
  check_dtype(table, at::kInt, "int32");
  TORCH_CHECK_VALUE(table.tensor.dim() == 2 && table.tensor.size(0) == sequences, table.name, " has shape ",
                    table.tensor.sizes(), ", but it must be [", sequences, ", pages per row]");
  const int64_t pages = table.tensor.size(1), page_size = pool.tensor.size(2);
  TORCH_CHECK_VALUE(pages <= 1 || (page_size > 0 && page_size % kPageAlignment == 0), pool.name, " has pages of ",
                    page_size, " tokens, but that must be a multiple of ", kPageAlignment);
  TORCH_CHECK_VALUE(pages * page_size <= kMaxTokens, table.name, " has room for ", pages * page_size,
                    " tokens in a row, but the limit is ", kMaxTokens);
  TORCH_CHECK_VALUE(pool.tensor.size(0) <= INT32_MAX, pool.name, " has ", pool.tensor.size(0),
                    " pages, but the limit is ", INT32_MAX);
  return table.tensor.stride(1) == 1 ? table.tensor : table.tensor.clone(at::MemoryFormat::Contiguous);
}

inline Stored checked_stored(StoredArgument given, Argument rows, const KVView& kv, const char* exponents_name) {
  if (given.exponents) {
    check_quantized(given.data, {exponents_name, *given.exponents}, rows, kv);
    return {given.data.tensor, *given.exponents};
  }
  check_alike({rows, given.data});
  if (kv.is_paged()) check_extent(given.data, kv, kChunkBytes);
  return {given.data.tensor};
}

// Checks 4-D k and v against `rows`, whose device they share, and its dtype unless they are quantized. A block table
// has `sequences` rows. The lengths are left for the caller to set.
inline KVView checked_kv(Argument rows, StoredArgument k, StoredArgument v, bool ring = false,
                         const OptionalTensor& block_table = {}, int64_t sequences = 0) {
  TORCH_CHECK_VALUE(!(ring && block_table), "ring and block_table are both given, but only one may be");
  check_alike({rows});
  check_key_value_pair(k.data, v.data);
  KVView kv;
  kv.storage = ring ? Storage::ring : block_table ? Storage::pages : Storage::dense;
  if (block_table) kv.block_table = checked_table({"block_table", *block_table}, rows, k.data, sequences);
  kv.slots = int(k.data.tensor.size(2) * (block_table ? block_table->size(1) : 1));
  kv.k = checked_stored(k, rows, kv, "k_exponents");
  kv.v = checked_stored(v, rows, kv, "v_exponents");
  return kv;
}

// Of the two arguments `name` and `name_tensor`, for `rows` rows. A tensor's values are read only on the CPU, and only
// if `reads_tensor`.
inline Length checked_length(const char* name, int64_t value, const OptionalTensor& tensor, Argument reference,
                             int64_t rows, LengthRange range, bool reads_tensor = true) {
  if (!tensor) {
    check_length(name, value, range);
    return {int(std::min<int64_t>(value, kMaxRingPosition)), {}};
  }
  TORCH_CHECK_VALUE(value == 0, name, " and ", name, "_tensor are both given, but only one may be");
  return {0, checked_lengths({name, *tensor}, reference, rows, reads_tensor ? std::optional(range) : std::nullopt)};
}

inline Length checked_kv_len(const Options& options, int64_t fallback, const at::Tensor& q, int64_t rows,
                             LengthRange range, bool reads_tensor) {
  const OptionalTensor& tensor = options.kv_len_tensor;
  TORCH_CHECK_VALUE(!(options.kv_len && tensor), "kv_len and kv_len_tensor are both given, but only one may be");
  const int64_t value = tensor ? 0 : options.kv_len.value_or(fallback);
  return checked_length("kv_len", value, tensor, {"q", q}, rows, range, reads_tensor);
}

inline Length checked_kv_start(const Options& options, const at::Tensor& q) {
  return checked_length("kv_start", options.kv_start, options.kv_start_tensor, {"q", q}, q.size(0), {});
}

// On the CPU, checks the table's entries for each row's slots from `begin` to `end`. A GPU's kernels guard instead.
inline void check_pages(const KVView& kv, const Length& begin, const Length& end) {
  const at::Tensor &pool = kv.k.data, &table = kv.block_table;
  if (!kv.is_paged() || !pool.is_cpu()) return;
  const int64_t slots = kv.slots, page_size = pool.size(2);
  for (int64_t row = 0; row < table.size(0); ++row) {
    const int64_t first = begin.of(row), last = std::min(end.of(row), slots) - 1;
    if (first < 0 || last < first) continue;
    for (int64_t index = first / page_size; index <= last / page_size; ++index) {
      const int page = elements_of<int32_t>(table)[row * table.stride(0) + index];
      TORCH_CHECK_VALUE(0 <= page && page < pool.size(0), "block_table[", row, ", ", index, "] is ", page,
                        ", but the pool has ", pool.size(0), " pages");
    }
  }
}

}  // namespace fm
