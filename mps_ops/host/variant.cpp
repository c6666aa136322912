#include "host/variant.h"

#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>

#include <cstring>

namespace fm {

const char* name_of(Kernel kernel) {
  constexpr const char* names[] = {"kv_append",   "decode",        "prefill",     "reduce",      "probe",
                                   "mask_blocks", "backward_rows", "backward_dq", "backward_dkv"};
  return names[int(kernel)];
}

const char* name_of(Type type) {
  constexpr const char* names[] = {"float", "half", "bfloat", "uint4"};
  return names[int(type)];
}

int bytes_of(Type type) {
  constexpr int bytes[] = {4, 2, 2, kChunkBytes};
  return bytes[int(type)];
}

int keys_per_step(const Library& library) {
  if (library.kernel != Kernel::decode) return library.keys;
  const int teams = library.threads / (library.key_width / lane_columns(library.key_width));
  return library.keys * teams / (library.rows / library.simdgroup_rows);
}

std::string describe(const Variant& variant) {
  const Library& library = variant.library;
  return c10::str(name_of(library.kernel), "<", name_of(library.element), ", head size ", library.key_width, "/",
                  library.value_width, ", ", library.rows, " rows, ", library.threads, " threads, constants ",
                  c10::Join(" ", variant.constants), ">");
}

std::vector<int64_t> words_of(const Variant& variant) {
  std::array<int, sizeof(Variant) / sizeof(int)> words;
  std::memcpy(words.data(), &variant, sizeof variant);
  return {words.begin(), words.end()};
}

Variant variant_from(const std::vector<int64_t>& words) {
  const std::vector<int> narrow(words.begin(), words.end());
  Variant variant;
  TORCH_CHECK_VALUE(narrow.size() * sizeof(int) == sizeof variant, "fm_attn: that is not a kernel variant");
  std::memcpy(static_cast<void*>(&variant), narrow.data(), sizeof variant);
  return variant;
}

std::string source_of(const Library& library) {
  std::string source;
  const auto define = [&](const char* name, auto value) { source += c10::str("#define FM_", name, " ", value, "\n"); };
  define("KERNEL", name_of(library.kernel));
  define("ELEMENT", name_of(library.element));
  define("APPLE_TILES", int(library.lowering == Lowering::apple));
  define("PARTIAL", library.partial);
  define("QUANTISED", library.quantised);
  define("COPIES_CHUNKS", int(library.element == Type::chunk));
  define("THREADS", library.threads);
  define("THREADGROUP_BYTES", library.threadgroup_bytes);
  define("KEY_WIDTH", library.key_width);
  define("VALUE_WIDTH", library.value_width);
  define("ROWS", library.rows);
  define("SIMDGROUP_ROWS", library.simdgroup_rows);
  define("KEYS", library.keys);
  define("STEP_KEYS", keys_per_step(library));
  define("BUFFERS", library.buffers);
  define("OWNS_KEYS", int(library.kernel == Kernel::backward_dkv));
  define("SLABS", library.slabs);
  return source + embedded_source(c10::str("kernels/", name_of(library.kernel), ".metal"));
}

}  // namespace fm
