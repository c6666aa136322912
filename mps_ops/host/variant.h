// One specialisation of a kernel, and the Metal source that goes with it.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "kernels/interface.h"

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

// A chunk only carries bits, for kv_append.
enum class Type : int { float32, float16, bfloat16, chunk };

// How prefill's tile verbs are carried out.
enum class Lowering : int { none, apple, nvidia };

// Whatever sizes storage. It reaches the source as macros, so each value is one compiled library.
struct Library {
  Kernel kernel;
  Type element;
  Lowering lowering = Lowering::none;
  int partial = 0;  // writes a split's float32 state, not the finished rows
  int quantised = 0;
  int threads = 0;
  int threadgroup_bytes = 0;
  int registers = 0;  // per thread; only NVIDIA's compiler takes a limit
  int key_width = 0;  // the padded head sizes
  int value_width = 0;
  int rows = 0;  // query rows of a threadgroup, or backward_dkv's keys
  int simdgroup_rows = 0;
  int keys = 0;     // see Tiling
  int buffers = 0;  // see Tiling
  int slabs = 0;    // of backward_dkv's columns

  bool operator==(const Library&) const = default;
};

// A library and its function constants: one pipeline.
struct Variant {
  Library library;
  std::array<int, FM_CONSTANT_COUNT> constants = {};

  int& constant(int index) { return constants[index - FM_CONSTANT_FIRST]; }
  bool operator==(const Variant&) const = default;
};

// Hashes every byte, so that a new field cannot be left out of a cache key.
struct HashBytes {
  template <typename Key>
  size_t operator()(const Key& key) const {
    static_assert(std::has_unique_object_representations_v<Key>);
    return std::hash<std::string_view>{}({reinterpret_cast<const char*>(&key), sizeof key});
  }
};

// Also the name of its entry function.
const char* name_of(Kernel kernel);

// As Metal spells it.
const char* name_of(Type type);

int bytes_of(Type type);

// The keys that a threadgroup takes in one turn of its main loop.
int keys_per_step(const Library& library);

// A line for error messages.
std::string describe(const Variant& variant);

// A variant as Python holds it.
std::vector<int64_t> words_of(const Variant& variant);
Variant variant_from(const std::vector<int64_t>& words);

// Complete Metal source: it includes nothing of ours.
std::string source_of(const Library& library);

// A source file with its includes inlined, by its path under mps_ops. The build generates the definition.
const char* embedded_source(std::string_view path);

}  // namespace fm
