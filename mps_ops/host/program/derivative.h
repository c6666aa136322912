// Forward-mode differentiation of a program.
#pragma once

#include <cmath>

#include "host/program/program.h"

namespace fm {

class Differentiator {
 public:
  explicit Differentiator(Program& program) : program_(program) {}

  // Appends the instructions for the derivative of one instruction by another, and gives the last.
  int derivative(int of, int by) {
    tangents_.assign(of + 1, kZero);
    for (int nth = 0; nth <= of; ++nth) tangents_[nth] = nth == by ? one_ : tangent_of(nth);
    return or_zero(tangents_[of]);
  }

 private:
  using enum Operation;

  static constexpr int kZero = -1;  // a tangent that is zero whatever the arguments, and so needs no instruction

  int make(Operation operation, std::vector<int> operands) { return program_.append(operation, std::move(operands)); }
  int value(double real) {
    return program_.append({.operation = constant, .type = Number::float32, .constant = float(real)});
  }
  int or_zero(int tangent) const { return tangent == kZero ? zero_ : tangent; }
  int sum(int a, int b) { return a == kZero ? b : b == kZero ? a : make(add, {a, b}); }
  int negated(int tangent) { return tangent == kZero ? kZero : make(neg, {tangent}); }
  int times(int tangent, int factor) {
    return tangent == kZero ? kZero : tangent == one_ ? factor : make(chain, {tangent, factor});
  }
  int choose(int condition, int a, int b) { return make(where, {condition, or_zero(a), or_zero(b)}); }

  // The rules are PyTorch's, also at ties and at 0. The result is y, and the operands are a, b and c.
  int tangent_of(int y) {
    const Instruction instruction = program_.instructions[y];
    std::array<int, 3> operands = {}, tangents = {kZero, kZero, kZero};
    for (size_t nth = 0; nth < instruction.operands.size(); ++nth) {
      operands[nth] = instruction.operands[nth];
      tangents[nth] = tangents_[operands[nth]];
    }
    if (instruction.type != Number::float32 || tangents == std::array{kZero, kZero, kZero}) return kZero;
    const int a = operands[0], b = operands[1];
    const auto [da, db, dc] = tangents;
    // clang-format off
    switch (instruction.operation) {
      case to_float:  return da;
      case where:     return choose(a, db, dc);
      case add:       return sum(da, db);
      case sub:       return sum(da, negated(db));
      case neg:       return negated(da);
      case mul:
      case chain:     return sum(times(da, b), times(db, a));
      case div:       return times(sum(da, negated(times(db, y))), make(div, {one_, b}));
      case remainder: return sum(da, times(db, make(round, {make(div, {make(sub, {y, a}), b})})));
      case abs:       return choose(make(lt, {a, zero_}), negated(da), choose(make(lt, {zero_, a}), da, kZero));
      case minimum:
      case maximum:   return choose(make(eq, {a, b}), times(sum(da, db), value(0.5)), choose(make(eq, {a, y}), da, db));
      case sqrt:      return times(da, make(div, {value(0.5), y}));
      case exp:       return times(da, y);
      case exp2:      return times(da, make(mul, {y, value(M_LN2)}));
      case expm1:     return times(da, make(exp, {a}));
      case log:       return times(da, make(div, {one_, a}));
      case log2:      return times(da, make(div, {value(M_LOG2E), a}));
      case log1p:     return times(da, make(div, {one_, make(add, {one_, a})}));
      case sin:       return times(da, make(cos, {a}));
      case cos:       return times(negated(da), make(sin, {a}));
      case tanh:      return times(da, make(sub, {one_, make(mul, {y, y})}));
      case sigmoid:   return times(da, make(mul, {y, make(sub, {one_, y})}));
      case pow:       return sum(times(da, make(chain, {b, make(pow, {a, make(sub, {b, one_})})})),
                                 times(db, choose(make(eq, {a, zero_}), kZero, make(mul, {y, make(log, {a})}))));
      case detach:
      case floor:
      case round:     return kZero;
      default:        TORCH_INTERNAL_ASSERT(false, "an operation has no derivative");
    }
    // clang-format on
  }

  Program& program_;
  const int zero_ = value(0), one_ = value(1);
  std::vector<int> tangents_;
};

}  // namespace fm
