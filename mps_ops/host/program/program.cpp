// The programs that this process has seen.
#include "host/program/program.h"

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>

#include "host/program/derivative.h"
#include "host/program/parser.h"

namespace fm {
namespace {

// With a [heads, distances] table, int64 labels, two integers and a real:
//   score_mod = tanh(score * real) / real + table[head, (query - key) // integer 0] * (batch + integer 1)
//   mask_mod = labels[query] % integer 0 != labels[key] % integer 0
constexpr const char* kSampleText =
    "version 1;score;batch;head;query;key;integer 0;integer 1;real 0;mul 0 7;tanh 8;div 9 7;sub 3 4;floor_divide 11 5;"
    "load 0 float32 2 12;add 1 6;to_float 14;mul 13 15;add 10 16;to_long 5;load 1 int64 3;load 1 int64 4;"
    "remainder 19 18;remainder 20 18;ne 21 22;score_mod 17;mask_mod 23";

Program parse(const std::string& text, int differentiated_line) {
  Parser parser(text);
  Program& program = parser.program;
  const auto is_score = [](const Instruction& instruction) { return instruction.operation == Operation::score; };
  TORCH_CHECK_VALUE(differentiated_line < std::ssize(parser.instruction_of_line), "program has no line ",
                    differentiated_line);
  TORCH_CHECK_VALUE(!program.instructions.empty() && is_score(program.instructions[0]) &&
                        std::count_if(program.instructions.begin(), program.instructions.end(), is_score) == 1,
                    "program must have the score on its first line, and on no other");
  if (program.score_mod >= 0) {
    const int by = parser.instruction_of_line[std::max(differentiated_line, 0)];
    TORCH_CHECK_VALUE(program.instructions[by].type == Number::float32, "program has no real on line ",
                      differentiated_line);
    program.derivative = Differentiator(program).derivative(program.score_mod, by);
  }
  return std::move(program);
}

class Programs {
 public:
  Programs() { of(kSampleText, -1); }

  const Program& of(const std::string& text, int differentiated_line) {
    const std::lock_guard lock(mutex_);
    const auto known = ids_.find(std::tie(text, differentiated_line));
    if (known != ids_.end()) return all_[known->second - kSampleProgram];
    Program& program = all_.emplace_back(parse(text, differentiated_line));
    program.id = ids_[{text, differentiated_line}] = kSampleProgram + int(all_.size()) - 1;
    return program;
  }

  const Program& with_id(int id) {
    const std::lock_guard lock(mutex_);
    return all_.at(id - kSampleProgram);
  }

 private:
  std::mutex mutex_;
  std::deque<Program> all_;
  std::map<std::tuple<std::string, int>, int, std::less<>> ids_;
};

Programs& programs() {
  static Programs& all = *new Programs;  // never destroyed: other threads may still run while the process exits
  return all;
}

}  // namespace

int Program::append(Operation operation, std::vector<int> operands) {
  using enum Operation;
  Number type = instructions[operands.back()].type;
  for (const Operation gives_int : {lt, le, eq, ne, logical_not, to_bool, to_int}) {
    if (operation == gives_int) type = Number::int32;
  }
  if (operation == to_long) type = Number::int64;
  if (operation == to_float) type = Number::float32;
  return append({operation, type, std::move(operands)});
}

const Program& program_of(const std::string& text, int differentiated_line) {
  return programs().of(text, differentiated_line);
}

const Program& program_with_id(int id) { return programs().with_id(id); }

}  // namespace fm
