#pragma once

#include <cstddef>

namespace simulator {

// A suspended flow of control: the top of its stack, where its registers are saved.
using Fiber = void*;

// Suspends the caller into `from` and resumes `to`.
extern "C" void simulator_switch_fiber(Fiber* from, Fiber to);

// A fiber that calls `body` when first resumed; `body` must not return. It runs on the process's `stack_index`-th
// fiber stack, and so replaces the fiber that was there.
Fiber make_fiber(std::size_t stack_index, void (*body)());

}  // namespace simulator
