#include "runner/fiber.h"

#include <sys/mman.h>

#include <new>
#include <vector>

#ifndef __x86_64__
#error "The fiber switch is written for x86-64 only."
#endif

// swapcontext would do, but it makes a system call per switch, and a kernel switches at every shuffle.
asm(R"(
  .text
  .globl simulator_switch_fiber
  .hidden simulator_switch_fiber
  .type simulator_switch_fiber, @function
simulator_switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .size simulator_switch_fiber, . - simulator_switch_fiber
)");

namespace simulator {
namespace {

constexpr std::size_t kStackBytes = 256 << 10;
constexpr std::size_t kGuardBytes = 4 << 10;

// What the switch pops, then the return address that `body` would have been called with.
struct alignas(16) FirstFrame {
  void* saved_registers[6];
  void (*body)();
  void* return_address;
};

char* map_stack() {
  void* base = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED || mprotect(base, kGuardBytes, PROT_NONE) != 0) {
    throw std::bad_alloc();
  }
  return static_cast<char*>(base) + kStackBytes;
}

}  // namespace

Fiber make_fiber(std::size_t stack_index, void (*body)()) {
  static std::vector<char*> stack_tops;
  while (stack_tops.size() <= stack_index) {
    stack_tops.push_back(map_stack());
  }
  // Unstaggered, the frames of all lanes would compete for the same few cache sets.
  const std::size_t stagger = stack_index % 32 * 7 * 64;
  return new (stack_tops[stack_index] - stagger - sizeof(FirstFrame)) FirstFrame{{}, body, nullptr};
}

}  // namespace simulator
