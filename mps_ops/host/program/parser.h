// Reads a program's text, and checks it. Whatever passes reads no memory outside its captured tensors.
#pragma once

#include <charconv>
#include <optional>
#include <sstream>

#include "host/program/program.h"
#include "kernels/abi/interface.h"

namespace fm {

class Parser {
 public:
  Program program;
  std::vector<int> instruction_of_line;

  explicit Parser(const std::string& text) {
    std::istringstream lines(text);
    std::getline(lines, line_, ';');
    require(line_ == "version 1", "this release reads only version 1");
    while (std::getline(lines, line_, ';')) {
      std::istringstream words(line_);
      words_.assign(std::istream_iterator<std::string>(words), {});
      require(!words_.empty(), "it is empty");
      read_line();
      require(instruction_of_line.size() <= kMaxInstructions, "there are too many instructions");
    }
    require(program.integers + program.reals <= kMaxNumbers, "there are too many numbers");
    for (Instruction& instruction : program.instructions) {
      if (instruction.operation == Operation::number && instruction.type == Number::float32) {
        instruction.slot += program.integers;
      }
    }
  }

 private:
  void require(bool holds, const char* otherwise) const {
    TORCH_CHECK_VALUE(holds, "program has the line '", line_.substr(0, 80), "', but ", otherwise);
  }

  void require_words(size_t count) const { require(words_.size() == count, "it has the wrong number of operands"); }

  int number_at(size_t word, size_t below) const {
    require(word < words_.size(), "an operand is missing");
    const char *first = words_[word].data(), *end = first + words_[word].size();
    size_t number = below;
    require(std::from_chars(first, end, number).ptr == end && number < below, "an operand is out of range");
    return int(number);
  }

  int operand_at(size_t word) const { return instruction_of_line[number_at(word, instruction_of_line.size())]; }
  Number type_of(int instruction) const { return program.instructions[instruction].type; }

  void read_line() {
    const std::string& name = words_[0];
    if (name == "score_mod" || name == "mask_mod") {
      require_words(2);
      const int result = (name == "score_mod" ? program.score_mod : program.mask_mod) = operand_at(1);
      return require(type_of(result) == (name == "score_mod" ? Number::float32 : Number::int32), "its type is wrong");
    }
    const std::optional<int> argument = read_argument();
    instruction_of_line.push_back(argument                              ? *argument
                                  : name == "integer" || name == "real" ? read_number()
                                  : name == "load"                      ? read_load()
                                                                        : read_operation());
  }

  std::optional<int> read_argument() {
    constexpr const char* names[] = {"score", "batch", "head", "query", "key"};
    const auto nth = std::find(names, std::end(names), words_[0]) - names;
    if (nth == std::ssize(names)) return std::nullopt;
    require_words(1);
    return program.append({Operation(int(Operation::score) + nth), nth == 0 ? Number::float32 : Number::int32});
  }

  int read_number() {
    require_words(2);
    const bool is_real = words_[0] == "real";
    const int slot = number_at(1, kMaxNumbers);
    int& count = is_real ? program.reals : program.integers;
    count = std::max(count, slot + 1);
    return program.append(
        {.operation = Operation::number, .type = is_real ? Number::float32 : Number::int32, .slot = slot});
  }

  at::ScalarType dtype_at(size_t word) const {
    for (const at::ScalarType dtype :
         {at::kByte, at::kInt, at::kLong, at::kHalf, at::kBFloat16, at::kFloat, at::kBool}) {
      if (word < words_.size() && words_[word] == c10::getDtypeNames(dtype).first) return dtype;
    }
    require(false, "it names no dtype that a captured tensor may have");
    return {};
  }

  // Its words are the tensor, its dtype and an index for each dimension. Tensors are numbered as they first appear.
  int read_load() {
    const int slot = number_at(1, std::min<size_t>(program.captured.size() + 1, kMaxCaptured));
    const CapturedType type{dtype_at(2), int(words_.size()) - 3};
    require(type.rank <= kMaxCapturedRank, "it has too many indices");
    if (size_t(slot) == program.captured.size()) program.captured.push_back(type);
    require(program.captured[slot] == type, "an earlier load gave that tensor another dtype or rank");
    std::vector<int> offset;  // none for a scalar
    for (int dim = 0; dim < type.rank; ++dim) {
      const int index = operand_at(3 + dim);
      require(type_of(index) != Number::float32, "an index is no integer");
      const int own = program.append({Operation::offset, Number::int32, {index}, slot, dim});
      offset = {offset.empty() ? own : program.append(Operation::add, {offset[0], own})};
    }
    const Number result = at::isFloatingType(type.dtype) ? Number::float32
                          : type.dtype == at::kLong      ? Number::int64
                                                         : Number::int32;
    return program.append({Operation::read, result, offset, slot});
  }

  int read_operation() {
    const Signature* signature = std::find_if(kSignatures, std::end(kSignatures),
                                              [&](const Signature& known) { return known.name == words_[0]; });
    require(signature != std::end(kSignatures), "there is no such operation");
    require_words(1 + signature->operands);
    const Operation operation = Operation(signature - kSignatures);
    std::vector<int> operands;
    const Number type = type_of(operand_at(signature->operands));
    for (size_t nth = 0; nth < signature->operands; ++nth) {
      operands.push_back(operand_at(1 + nth));
      const bool is_condition = operation == Operation::where && nth == 0;
      require(type_of(operands.back()) == (is_condition ? Number::int32 : type), "its operands' types differ");
    }
    require(signature->takes != (type == Number::float32 ? Takes::integers : Takes::reals),
            "it does not take that type");
    return program.append(operation, std::move(operands));
  }

  std::string line_;
  std::vector<std::string> words_;
};

}  // namespace fm
