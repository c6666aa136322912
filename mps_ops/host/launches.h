// The parts that the planner puts a plan together from.
#pragma once

#include "host/tiling.h"

namespace fm {

// The cost of reading a mask's entry, or a sequence's start, as so many multiply-adds.
constexpr double kProductsPerEntry = 64;

// How to cut a grid of long work into command buffers, if at all.
std::optional<Grid> command_buffer_for(Grid grid, double products_each, const Target& target);

Variant specialise(const Library& library, const AttentionProblem& problem);

inline Binding bind_if(bool used, int slot, Operand operand) { return {slot, used ? operand : Operand::none}; }

// The inputs that all attention kernels take, then `kernel`'s own buffers.
decltype(Launch::bindings) bindings_of(Kernel kernel, const AttentionProblem& problem);

// Of a dense [batch, head, token, split, column] tensor.
Strides split_strides(int heads, int tokens, int splits, int columns);

// Gives the launch that labels the mask's tiles for `attend`.
Launch label_mask(Plan& plan, Launch& attend, const AttentionProblem& problem, const Target& target);

// Sends the results of `attend` to scratch memory, and gives the launch that merges the splits from there.
Launch merge_through_scratch(Plan& plan, Launch& attend, const AttentionProblem& problem);

}  // namespace fm
