// One specialization of a kernel, and the Metal source that goes with it.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>

#include <array>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "host/program/program.h"
#include "kernels/abi/interface.h"

namespace fm {

enum class Kernel : int {
  kv_append,
  decode,
  prefill,
  reduce,
  probe,
  mask_blocks,
  backward_rows,
  backward_dq,
  backward_dkv
};

inline bool is_forward(Kernel kernel) { return kernel == Kernel::decode || kernel == Kernel::prefill; }

// A chunk only carries bits, for kv_append.
enum class Type : int { float32, float16, bfloat16, chunk };

// The instructions behind the tile verbs: simdgroup_matrix, mma.sync, wgmma, or Metal 4's tensor products.
enum class Lowering : int { none, apple, nvidia, hopper, tensor };

// Whatever sizes storage. It reaches the source as macros, so each value is one compiled library.
struct Library {
  Kernel kernel;
  Type element;
  Lowering lowering = Lowering::none;
  int partial = 0;  // writes a split's float32 state, not the finished rows
  Formats formats = {kPlain, kPlain};
  int threads = 0;
  int threadgroup_bytes = 0;
  int registers = 0;  // per thread; only NVIDIA's compiler takes a limit
  int key_width = 0;  // the padded head sizes
  int value_width = 0;
  int rows = 0;  // query rows of a threadgroup, or backward_dkv's keys
  int simdgroup_rows = 0;
  int keys = 0;           // see Tiling
  int merge_rows = 0;     // that a round of decode's final merge takes from each lane
  int shared_buffer = 0;  // K and V are staged in turn, and not apart
  int fetches_ahead = 0;  // by a step: the backward into threadgroup memory, and NVIDIA's prefill into the GPU's cache
  int column_splits = 0;  // of a gradient's columns
  int rows_in_registers = 0;  // see Tiling for these two
  int head_slices = 1;
  int values_in_keys = 0;  // these two are described in cuda/device_hopper_stream.h
  int ones_in_values = 0;
  int skips_sums = 0;  // see kernels/forward/tile_softmax.h
  int program = 0;     // the id of FlexAttention's functions, if any
};

struct Constants {
#define FM_DECLARE(name, index) int name = 0;
  FM_FOR_EACH_CONSTANT(FM_DECLARE)
#undef FM_DECLARE

  // Calls `visit(name, index, value)` for each.
  void for_each(auto visit) const {
#define FM_VISIT(name, index) visit(#name, index, name);
    FM_FOR_EACH_CONSTANT(FM_VISIT)
#undef FM_VISIT
  }
};

// A library and its function constants: one pipeline.
struct Variant {
  Library library;
  Constants constants = {};
};

using Variants = c10::ArrayRef<Variant>;

// The first of that kernel, or null.
inline const Variant* find(Variants variants, Kernel kernel) {
  for (const Variant& variant : variants) {
    if (variant.library.kernel == kernel) return &variant;
  }
  return nullptr;
}

// Goes by every byte, so that a new field cannot be left out of a cache's key.
struct ByBytes {
  template <typename Key>
  static std::string_view bytes_in(const Key& key) {
    static_assert(std::has_unique_object_representations_v<Key>);
    return {reinterpret_cast<const char*>(&key), sizeof key};
  }
  size_t operator()(const auto& key) const { return std::hash<std::string_view>{}(bytes_in(key)); }
  bool operator()(const auto& a, const auto& b) const { return bytes_in(a) == bytes_in(b); }
};

// Also the name of its entry function.
inline const char* name_of(Kernel kernel) {
  constexpr const char* names[] = {"kv_append",   "decode",        "prefill",     "reduce",      "probe",
                                   "mask_blocks", "backward_rows", "backward_dq", "backward_dkv"};
  return names[int(kernel)];
}

// As Metal spells it.
inline const char* name_of(Type type) {
  constexpr const char* names[] = {"float", "half", "bfloat", "uint4"};
  return names[int(type)];
}

inline const char* name_of(Lowering lowering) {
  constexpr const char* names[] = {"", "simdgroup_matrix", "mma.sync", "wgmma", "tensor"};
  return names[int(lowering)];
}

inline int bytes_of(Type type) {
  constexpr int bytes[] = {4, 2, 2, kChunkBytes};
  return bytes[int(type)];
}

// The keys that a threadgroup takes in one turn of its main loop.
inline int keys_per_step(const Library& library) {
  if (library.kernel != Kernel::decode) return library.keys;
  const int lane_groups = library.threads / (library.key_width / lane_columns(library.key_width));
  return library.keys * lane_groups / (library.rows / library.simdgroup_rows);
}

// Those that have no rows, and only load for the others.
inline int loading_simdgroups(const Library& library) { return library.lowering == Lowering::hopper ? 4 : 0; }

// A line for error messages.
inline std::string describe(const Variant& variant) {
  const Library& library = variant.library;
  std::string text = c10::str(name_of(library.kernel), "<", name_of(library.element));
  const auto add = [&](const char* name, int, int value) { text += value ? c10::str(", ", name, " ", value) : ""; };
  add("rows", 0, library.rows), add("threads", 0, library.threads);
  variant.constants.for_each(add);
  return text + ">";
}

// A variant as Python holds it.
inline std::vector<int64_t> words_of(const Variant& variant) {
  std::array<int, sizeof(Variant) / sizeof(int)> words;
  std::memcpy(words.data(), &variant, sizeof variant);
  return {words.begin(), words.end()};
}

inline Variant variant_from(const std::vector<int64_t>& words) {
  const std::vector<int> narrow(words.begin(), words.end());
  Variant variant;
  TORCH_CHECK_VALUE(narrow.size() * sizeof(int) == sizeof variant, "fm_attn: that is not a kernel variant");
  std::memcpy(static_cast<void*>(&variant), narrow.data(), sizeof variant);
  return variant;
}

// A declared bound of 32 threads is reported to make Apple's compiler corrupt tiles and break barriers.
constexpr int kMinThreadBound = 64;

// A source file with its includes inlined, by its name. The build generates the definition.
const char* embedded_source(std::string_view name);

// Complete Metal source: it includes nothing of ours.
inline std::string source_of(const Library& library) {
  std::string source;
  const auto define = [&](const char* name, auto value) { source += c10::str("#define FM_", name, " ", value, "\n"); };
  define("KERNEL", name_of(library.kernel));
  define("ELEMENT", name_of(library.element));
  define("APPLE_TILES", int(library.lowering == Lowering::apple || library.lowering == Lowering::tensor));
  define("TENSOR_TILES", int(library.lowering == Lowering::tensor));
  define("PARTIAL", library.partial);
  define("KEY_FORMAT", library.formats.key);
  define("VALUE_FORMAT", library.formats.value);
  define("COPIES_CHUNKS", int(library.element == Type::chunk));
  define("THREADS", library.threads);
  define("THREAD_BOUND", max_of(library.threads, kMinThreadBound));
  define("LOADING_SIMDGROUPS", loading_simdgroups(library));
  define("THREADGROUP_BYTES", library.threadgroup_bytes);
  define("KEY_WIDTH", library.key_width);
  define("VALUE_WIDTH", library.value_width);
  define("ROWS", library.rows);
  define("SIMDGROUP_ROWS", library.simdgroup_rows);
  define("KEYS", library.keys);
  define("STEP_KEYS", keys_per_step(library));
  define("MERGE_ROWS", library.merge_rows);
  define("SHARED_BUFFER", library.shared_buffer);
  define("FETCHES_AHEAD", library.fetches_ahead);
  define("OWNS_KEYS", int(library.kernel == Kernel::backward_dkv));
  define("COLUMN_SPLITS", library.column_splits);
  define("ROWS_IN_REGISTERS", library.rows_in_registers);
  define("HEAD_SLICES", library.head_slices);
  define("VALUES_IN_KEYS", library.values_in_keys);
  define("ONES_IN_VALUES", library.ones_in_values);
  define("SKIPS_SUMS", library.skips_sums);
  define("HAS_PROGRAM", int(library.program != 0));
  if (library.program) define("PROGRAM", source_of(program_with_id(library.program)));
  return source + embedded_source(c10::str(name_of(library.kernel), ".metal"));
}

}  // namespace fm
