// Writes a program out as Metal. Every word comes from this file or from the table of operations.
#include <c10/util/StringUtil.h>

#include <bit>

#include "host/program/program.h"

namespace fm {
namespace {

const char* spelling_of(Number type) {
  return type == Number::float32 ? "float" : type == Number::int64 ? "int64_t" : "int";
}

const char* spelling_of(at::ScalarType stored) {
  return stored == at::kFloat      ? "float"
         : stored == at::kHalf     ? "half"
         : stored == at::kBFloat16 ? "bfloat"
         : stored == at::kLong     ? "int64_t"
         : stored == at::kInt      ? "int"
                                   : "uchar";
}

std::string variable(int instruction) { return c10::str("v", instruction); }

std::string expression_of(const Instruction& instruction, const Program& program) {
  std::vector<std::string> names;
  for (const int operand : instruction.operands) names.push_back(variable(operand));
  const std::string operands = names.empty() ? "0" : c10::Join(", ", names);
  const std::string layout = c10::str("given.captured[", instruction.slot, "].");
  // clang-format off
  switch (instruction.operation) {
    case Operation::score: return "score";
    case Operation::batch: return "at.batch";
    case Operation::head:  return "at.head";
    case Operation::query: return "at.query";
    case Operation::key:   return "at.key";
    // clang-format on
    case Operation::number:
      return c10::str("as_type<", spelling_of(instruction.type), ">(uint(given.numbers[", instruction.slot, "]))");
    case Operation::constant:
      return c10::str("as_type<float>(", std::bit_cast<uint32_t>(instruction.constant), "u)");
    case Operation::offset:
      return c10::str("offset_of(", operands, ", ", layout, "sizes[", instruction.dim, "], ", layout, "strides[",
                      instruction.dim, "])");
    case Operation::read:
      return c10::str(spelling_of(instruction.type), "(captured.read<",
                      spelling_of(program.captured[instruction.slot].dtype), ">(", instruction.slot, ", ", operands,
                      "))");
    default:
      return c10::str("op_", kSignatures[int(instruction.operation)].name, "(", operands, ")");
  }
}

}  // namespace

std::string source_of(const Program& program) {
  std::string source;
  for (int nth = 0; const Instruction& instruction : program.instructions) {
    source += c10::str("const ", spelling_of(instruction.type), " ", variable(nth++), " = ",
                       expression_of(instruction, program), "; ");
  }
  const auto result = [](int instruction) { return instruction < 0 ? "0" : variable(instruction); };
  return source + c10::str("return Evaluated{", result(program.score_mod), ", ", result(program.derivative), ", ",
                           result(program.mask_mod), " != 0};");
}

}  // namespace fm
