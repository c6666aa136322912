// FlexAttention's score and mask functions, as one list of typed instructions. Python traces the functions into a text,
// which docs/internals/architecture.md describes. Only what that parses to goes any further.
#pragma once

#include <c10/core/ScalarType.h>

#include <array>
#include <string>
#include <vector>

namespace fm {

constexpr int kMaxInstructions = 256;  // in a text. A kernel holds up to 128 copies of each.

enum class Number { int32, int64, float32 };

// The types of operand that an operation takes.
enum class Takes { reals, integers, both };

// See kernels/abi/operations.h. An operation's operands have one type, apart from the condition of `where`. Exported
// programs name these, so none may go.
// clang-format off
#define FM_FOR_EACH_OPERATION(OP)                                                                          \
  OP(add, 2, both) OP(sub, 2, both) OP(mul, 2, both) OP(neg, 1, both) OP(abs, 1, both)                     \
  OP(minimum, 2, both) OP(maximum, 2, both) OP(remainder, 2, both) OP(pow, 2, both) OP(where, 3, both)     \
  OP(lt, 2, both) OP(le, 2, both) OP(eq, 2, both) OP(ne, 2, both) OP(logical_not, 1, both)                 \
  OP(to_bool, 1, both) OP(to_int, 1, both) OP(to_long, 1, both) OP(to_float, 1, both) OP(detach, 1, both)  \
  OP(floor_divide, 2, integers) OP(bitwise_left_shift, 2, integers) OP(bitwise_right_shift, 2, integers)   \
  OP(bitwise_and, 2, integers) OP(bitwise_or, 2, integers) OP(bitwise_xor, 2, integers)                    \
  OP(bitwise_not, 1, integers)                                                                             \
  OP(div, 2, reals) OP(floor, 1, reals) OP(round, 1, reals) OP(sqrt, 1, reals)                             \
  OP(exp, 1, reals) OP(exp2, 1, reals) OP(expm1, 1, reals)                                                 \
  OP(log, 1, reals) OP(log2, 1, reals) OP(log1p, 1, reals)                                                 \
  OP(sin, 1, reals) OP(cos, 1, reals) OP(tanh, 1, reals) OP(sigmoid, 1, reals) OP(chain, 2, reals)

enum class Operation {
#define FM_DECLARE(name, ...) name,
  FM_FOR_EACH_OPERATION(FM_DECLARE)
#undef FM_DECLARE
  score, batch, head, query, key,  // the functions' arguments
  number,                          // one of the call's
  constant,                        // of a derivative
  offset, read                     // a captured tensor is read at the sum of one offset for each dimension
};
// clang-format on

struct Signature {
  const char* name;
  size_t operands;
  Takes takes;
};

// By Operation.
constexpr Signature kSignatures[] = {
#define FM_DESCRIBE(name, operands, takes) {#name, operands, Takes::takes},
    FM_FOR_EACH_OPERATION(FM_DESCRIBE)
#undef FM_DESCRIBE
};

struct Instruction {
  Operation operation;
  Number type;
  std::vector<int> operands = {};  // earlier instructions
  int slot = 0;                    // of the number or the captured tensor
  int dim = 0;
  float constant = 0;
};

struct CapturedType {
  at::ScalarType dtype;
  int rank;

  bool operator==(const CapturedType&) const = default;
};

struct Program {
  int id = 0;  // within this process
  std::vector<Instruction> instructions;
  std::vector<CapturedType> captured;
  int integers = 0;  // how many numbers of each kind a call brings. The integers take the first slots.
  int reals = 0;
  // These three are instructions, or -1 for none.
  int score_mod = -1;
  int derivative = -1;  // of `score_mod`
  int mask_mod = -1;

  // Gives the new instruction's number. The operands must fit the operation.
  int append(Operation operation, std::vector<int> operands);
  int append(Instruction instruction) {
    instructions.push_back(std::move(instruction));
    return int(instructions.size()) - 1;
  }
};

// Raises ValueError for a text that is no program. The derivative is by the load on that line of the text, or else by
// the score. A program is kept for good, so that its number can stand for it in a kernel variant.
const Program& program_of(const std::string& text, int differentiated_line);
const Program& program_with_id(int id);

// The check on first use tries this one in place of any other. It has the same number in every process.
constexpr int kSampleProgram = 1;

// The body of `evaluate` in kernels/common/program.h, on one line.
std::string source_of(const Program& program);

}  // namespace fm
