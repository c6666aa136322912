// What a compiled Metal library and the runner know of each other.
// Both sides include this file, so it is C++14, includes nothing and uses none of Metal's keywords as a name.
#pragma once

namespace simulator {

constexpr unsigned kSimdWidth = 32;
constexpr unsigned kExchangeBytes = 16;  // the most that one lane contributes to a collective

// A call of a collective or a barrier. Threads that meet must come from the same one.
struct Site {
  const char* function;
  const char* file;
  unsigned line;
};

struct Extent {
  unsigned x, y, z;
};

// The running thread. The positions are named after the Metal attributes that ask for them.
struct ThreadState {
  Extent thread_position_in_grid;
  Extent thread_position_in_threadgroup;
  Extent threadgroup_position_in_grid;
  Extent threadgroups_per_grid;
  Extent threads_per_grid;
  Extent threads_per_threadgroup;
  unsigned thread_index_in_threadgroup;
  unsigned thread_index_in_simdgroup;
  unsigned simdgroup_index_in_threadgroup;
  unsigned simdgroups_per_threadgroup;
  unsigned threads_per_simdgroup;

  // A hash of the matrix loads and stores so far. Comparing it when lanes next meet checks that those calls were
  // uniform without paying for a meeting at each.
  unsigned long matrix_access_digest;
  Site last_matrix_access;
};

struct alignas(kExchangeBytes) ExchangeSlot {
  unsigned char bytes[kExchangeBytes];
};

// The operands of a 16 x 32 x 16 product of cooperative tensors.
enum class Operand { kLeft, kRight, kTransposedRight, kDestination };

constexpr int slots_of(Operand operand) { return operand == Operand::kLeft ? 8 : 16; }

// An element's place in its tensor as stored, so before any transposition.
struct TensorIndex {
  int column, row;
};

// One lane's share of that product.
struct TensorShare {
  const void* signature;  // differs between descriptors, and between element types
  Operand right_operand;
  float left[slots_of(Operand::kLeft)];
  float right[slots_of(Operand::kRight)];
  float* destination;
};

// The runner's services to a kernel.
struct Machine {
  ThreadState* running;
  ExchangeSlot* exchange;  // one slot per lane: fill yours, wait for the SIMD-group, then read any
  bool other_matrix_layout;
  void (*wait_for_simdgroup)(const Site*, bool orders_threadgroup_memory);
  void (*wait_for_threadgroup)(const Site*, bool orders_threadgroup_memory);
  void (*multiply_tensors)(const Site*, const TensorShare*);  // waits for the SIMD-group
  TensorIndex (*tensor_index)(Operand, unsigned slot);        // in the running lane
  // A fault in either abandons the dispatch, and the call does not return.
  void (*check_access)(const void* address, unsigned long bytes, unsigned long alignment, bool writes,
                       const char* place);
  void (*report)(const char* name, const char* deed, const char* place);
};

struct BufferArgument {
  const char* name;  // null ends the list
  unsigned index;
  unsigned long element_bytes;
  unsigned long alignment;
  bool in_constant_space;
  bool writable;
};

// The MTLDataType values of the types that a function constant may have here.
enum class ConstantType : unsigned { kFloat = 3, kInt = 29, kUInt = 33, kBool = 53 };

struct FunctionConstant {
  unsigned index;
  ConstantType type;
  unsigned char value[4];
};

struct ThreadgroupVariable {
  unsigned char* address;
  unsigned long bytes;
};

template <typename T>
struct Section {
  T* first;
  T* last;
  T* begin() const { return first; }
  T* end() const { return last; }
};

using Initializer = void (*)();

// Exported by every compiled library as `simulator_kernel`.
struct Kernel {
  const char* name;
  unsigned max_threads_per_threadgroup;
  const BufferArgument* arguments;
  void (*run_thread)(void* const* buffers);  // indexed by buffer slot
  Machine** machine;
  Section<unsigned char> threadgroup_memory;  // the variables, and gaps between them
  Section<ThreadgroupVariable> threadgroup_variables;
  Section<unsigned char> library;                // all of it, as loaded
  Section<FunctionConstant> function_constants;  // only those that the kernel uses
  Section<Initializer> initializers;             // of program-scope constants, which may depend on function constants
};

}  // namespace simulator
