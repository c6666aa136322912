// Runs FlexAttention's score or mask function on a panel's scores, one instruction at a time for many scores. An
// instruction that depends only on the row, or only on the key, runs once for each.
#pragma once

#include <bit>
#include <cmath>
#include <memory>

#include "cpu/rows.h"
#include "cpu/schedule.h"

namespace fm::operations {
namespace precise = std;
using std::fabs, std::floor, std::fmod, std::rint;
}  // namespace fm::operations

#include "kernels/abi/operations.h"

namespace fm::cpu {

class Interpreter {
 public:
  // It computes these instructions, and what they need.
  Interpreter(const Functions& functions, at::ArrayRef<int> results)
      : functions_(functions), instructions_(functions.program.instructions), places_(instructions_.size()) {
    for (const int result : results) places_[result].is_needed = true;
    for (int nth = int(places_.size()) - 1; nth >= 0; --nth) {
      for (const int operand : instructions_[nth].operands) places_[operand].is_needed |= places_[nth].is_needed;
    }
    int buffers = kSpareBuffers;
    for (size_t nth = 0; nth < places_.size(); ++nth) {
      places_[nth].varies = varies_by_itself(instructions_[nth].operation);
      for (const int operand : instructions_[nth].operands) places_[nth].varies |= places_[operand].varies;
      if (places_[nth].is_needed) places_[nth].buffer = buffers++;
    }
    memory_.reset(new std::byte[size_t(buffers) * kBufferBytes]);
  }

  // Calls `use(part)` for each run of the scores' keys. `result` then holds that part's.
  template <typename Use>
  void run(const Task& task, const PanelPlace& panel, Scores scores, const Use& use) {
    for (int row = 0; row < scores.rows; ++row) queries_[row] = task.query(panel.rows.begin + row);
    const int step = kValues / scores.rows;
    for (int key = scores.keys.begin; key < scores.keys.end; key += step) {
      part_ = {scores.at(key - scores.keys.begin, 0), {key, min_of(key + step, scores.keys.end)}, scores.rows};
      for (size_t nth = 0; nth < places_.size(); ++nth) {
        if (places_[nth].is_needed) execute(int(nth));
      }
      use(part_);
    }
  }

  // As [key, row], with no gaps. It lasts until the next call.
  template <typename T>
  const T* result(int instruction) {
    return spread<T>(instruction, kByRow | kByKey, 0);
  }

 private:
  static constexpr int kByRow = 1, kByKey = 2;
  static constexpr int kValues = 1024;  // few enough for a handful of buffers to stay in the level 1 cache
  static constexpr int kBufferBytes = kValues * sizeof(int64_t) + 5 * kCacheLineBytes;  // spreads them over its sets
  static constexpr int kSpareBuffers = 9;  // for each of three operands and three types

  struct Place {
    bool is_needed = false;
    int varies = 0;
    int buffer = 0;
  };

  static int varies_by_itself(Operation operation) {
    if (operation == Operation::score) return kByRow | kByKey;
    if (operation == Operation::key) return kByKey;
    return operation == Operation::head || operation == Operation::query ? kByRow : 0;
  }

  template <typename Visit>
  static void with_type(Number type, const Visit& visit) {
    type == Number::float32 ? visit(float()) : type == Number::int64 ? visit(int64_t()) : visit(int());
  }

  template <typename T>
  T* buffer(int nth) const {
    return reinterpret_cast<T*>(&memory_[size_t(nth) * kBufferBytes]);
  }

  int count_of(int varies) const {
    return (varies & kByRow ? part_.rows : 1) * (varies & kByKey ? part_.keys.size() : 1);
  }

  // An instruction's values, repeated over whatever more the user of them varies by.
  template <typename T>
  const T* spread(int instruction, int varies, int spare) const {
    const Place from = places_[instruction];
    const T* values = buffer<T>(from.buffer);
    if (from.varies == varies) return values;
    T* const all = buffer<T>(3 * spare + int(instructions_[instruction].type));
    if (from.varies == 0) std::fill_n(all, count_of(varies), values[0]);
    for (int key = 0, rows = part_.rows; from.varies != 0 && key < part_.keys.size(); ++key) {
      from.varies == kByRow ? std::copy_n(values, rows, all + key * rows)
                            : std::fill_n(all + key * rows, rows, values[key]);
    }
    return all;
  }

  template <typename T>
  const T* operand(int instruction, int nth) const {
    return spread<T>(instructions_[instruction].operands[nth], places_[instruction].varies, nth);
  }

  template <typename Compute, typename... Operands>
  void fill(int instruction, Compute compute, const Operands* __restrict... operands) const {
    using Result = decltype(compute(0, operands[0]...));
    Result* __restrict results = buffer<Result>(places_[instruction].buffer);
    for (int nth = 0, count = count_of(places_[instruction].varies); nth < count; ++nth) {
      results[nth] = compute(nth, operands[nth]...);
    }
  }

  template <int Count, Takes Types, typename Compute>
  void apply(int nth, Compute compute) const {
    with_type(instructions_[instructions_[nth].operands.back()].type, [&](auto zero) {
      using T = decltype(zero);
      if constexpr (Types != (std::is_same_v<T, float> ? Takes::integers : Takes::reals)) {
        if constexpr (Count == 1) fill(nth, compute, operand<T>(nth, 0));
        if constexpr (Count == 2) fill(nth, compute, operand<T>(nth, 0), operand<T>(nth, 1));
        if constexpr (Count == 3) fill(nth, compute, operand<int>(nth, 0), operand<T>(nth, 1), operand<T>(nth, 2));
      }
    });
  }

  // The compiler vectorizes no library call by itself.
  bool apply_on_vectors(int nth) const {
    const auto map = [&](auto compute) {
      at::vec::map(compute, buffer<float>(places_[nth].buffer), operand<float>(nth, 0), count_of(places_[nth].varies));
      return true;
    };
    switch (instructions_[nth].operation) {
#define FM_MAP(name)    \
  case Operation::name: \
    return map([](Floats values) { return values.name(); })
      FM_MAP(floor);
      FM_MAP(round);
      FM_MAP(sqrt);
      FM_MAP(exp);
      FM_MAP(exp2);
      FM_MAP(expm1);
      FM_MAP(log);
      FM_MAP(log2);
      FM_MAP(log1p);
      FM_MAP(sin);
      FM_MAP(cos);
      FM_MAP(tanh);
#undef FM_MAP
      case Operation::sigmoid:
        return map([](Floats values) { return Floats(1.0f) / (Floats(1.0f) + values.neg().exp()); });
      default:
        return false;
    }
  }

  template <typename Stored, typename Result>
  void read_as(int nth) const {
    const Stored* elements = elements_of<Stored>(functions_.captured[instructions_[nth].slot]);
    if (instructions_[nth].operands.empty()) return fill(nth, [=](int) { return Result(elements[0]); });
    fill(nth, [=](int, int offset) { return Result(elements[uint32_t(offset)]); }, operand<int>(nth, 0));
  }

  void read(int nth) const {
    const at::Tensor& tensor = functions_.captured[instructions_[nth].slot];
    if (tensor.is_floating_point())
      return with_dtype_of(tensor, [&](auto zero) { read_as<decltype(zero), float>(nth); });
    if (tensor.scalar_type() == at::kLong) return read_as<int64_t, int64_t>(nth);
    tensor.scalar_type() == at::kInt ? read_as<int, int>(nth) : read_as<uint8_t, int>(nth);
  }

  void execute(int nth) const {
    const Instruction& instruction = instructions_[nth];
    const ProgramParams& given = functions_.params;
    if (apply_on_vectors(nth)) return;
    switch (instruction.operation) {
#define FM_APPLY(name, count, takes) \
  case Operation::name:              \
    return apply<count, Takes::takes>(nth, [](int, auto... operands) { return operations::op_##name(operands...); });
      FM_FOR_EACH_OPERATION(FM_APPLY)
#undef FM_APPLY
      case Operation::score:
        for (int key = 0; key < part_.keys.size(); ++key) {
          std::copy_n(part_.at(key, 0), part_.rows, buffer<float>(places_[nth].buffer) + key * part_.rows);
        }
        return;
      case Operation::batch:
        return fill(nth, [&](int) { return int(queries_[0].batch); });
      case Operation::head:
        return fill(nth, [&](int row) { return int(queries_[row].head); });
      case Operation::query:
        return fill(nth, [&](int row) { return functions_.first_query + queries_[row].token; });
      case Operation::key:
        return fill(nth, [&](int key) { return part_.keys.begin + key; });
      case Operation::number: {
        const uint32_t bits = given.numbers[instruction.slot];
        if (instruction.type == Number::int32) return fill(nth, [=](int) { return int(bits); });
        return fill(nth, [=](int) { return std::bit_cast<float>(bits); });
      }
      case Operation::constant:
        return fill(nth, [&](int) { return instruction.constant; });
      case Operation::offset: {
        const int size = given.captured[instruction.slot].sizes[instruction.dim];
        const uint32_t stride = given.captured[instruction.slot].strides[instruction.dim];
        return apply<1, Takes::integers>(nth,
                                         [=](int, auto index) { return operations::offset_of(index, size, stride); });
      }
      case Operation::read:
        return read(nth);
    }
  }

  const Functions& functions_;
  const std::vector<Instruction>& instructions_;
  std::vector<Place> places_;
  std::unique_ptr<std::byte[]> memory_;
  QueryRow queries_[kPanelRows];
  Scores part_ = {};
};

}  // namespace fm::cpu
