// One fiber per thread. The schedule is the least forgiving that Metal allows: a lane runs alone until its next
// collective, and a SIMD-group runs alone until its next threadgroup barrier.
#include "runner/runner.h"

#include <pmmintrin.h>

#include <algorithm>
#include <span>
#include <string>
#include <utility>

#include "runner/fault.h"
#include "runner/fiber.h"
#include "runner/memory_checker.h"
#include "runner/tensor_unit.h"

namespace simulator {
namespace {

enum class Stop { kSimdgroup, kThreadgroup, kFinished };

struct Thread {
  Fiber fiber;
  Stop stop;
  const Site* site;  // on the fiber's own stack; null once finished
  bool orders_threadgroup_memory;
  const TensorShare* tensor_share;  // null unless it waits in a tensor product
  const char* stack_top;
  ThreadState state;
};

// Fibers and kernels call back through plain function pointers, so the schedule is global.
struct Schedule {
  const Launch* launch;
  Fiber scheduler;
  Thread* running;
  Thread* last_lane;
  int direction;  // in which lanes and SIMD-groups take turns
  Machine machine;
  Extent threadgroup;
  MemoryChecker memory;
  std::exception_ptr fault;
  // Two sets, because an early lane fills its next slot while later lanes still read the previous ones.
  ExchangeSlot exchanges[2][kSimdWidth];
} schedule;

void resume(Fiber* from, Thread* thread) {
  schedule.running = thread;
  schedule.machine.running = &thread->state;
  simulator_switch_fiber(from, thread->fiber);
}

void stop_running_thread(Stop stop, const Site* site, bool orders_threadgroup_memory) {
  Thread* thread = schedule.running;
  thread->stop = stop;
  thread->site = site;
  thread->orders_threadgroup_memory = orders_threadgroup_memory;
  if (thread == schedule.last_lane) {
    simulator_switch_fiber(&thread->fiber, schedule.scheduler);
  } else {
    resume(&thread->fiber, thread + schedule.direction);
  }
}

void thread_body() {
  const auto buffers = schedule.launch->buffers;  // on the fiber's stack, where the kernel may read
  schedule.running->stack_top = static_cast<const char*>(__builtin_frame_address(0));
  schedule.launch->kernel->run_thread(buffers.data());
  stop_running_thread(Stop::kFinished, nullptr, false);
}

void initializer_body() {
  schedule.running->stack_top = static_cast<const char*>(__builtin_frame_address(0));
  for (const Initializer initialize : schedule.launch->kernel->initializers) {
    initialize();
  }
  stop_running_thread(Stop::kFinished, nullptr, false);
}

// No exception can pass through a kernel's frames, so the scheduler throws it, and the fibers are never resumed.
template <typename Check>
void from_kernel(Check check) {
  try {
    return check(schedule.running->state.thread_index_in_threadgroup);
  } catch (...) {
    schedule.fault = std::current_exception();
  }
  simulator_switch_fiber(&schedule.running->fiber, schedule.scheduler);
}

void check_access(const void* address, size_t bytes, size_t alignment, bool writes, const char* place) {
  const char* frame = static_cast<const char*>(__builtin_frame_address(0));
  from_kernel([&](unsigned thread) {
    schedule.memory.check({reinterpret_cast<std::uintptr_t>(address), bytes, alignment, writes, place, thread},
                          schedule.threadgroup, AddressRange(frame, schedule.running->stack_top - frame));
  });
}

void report(const char* name, const char* deed, const char* place) {
  from_kernel([&](unsigned thread) { fault(name, whereabouts(), "thread ", thread, " ", deed, " at ", place); });
}

// Equal literals are merged within a library, so their addresses can be compared.
bool at_same_site(const Thread& a, const Thread& b) {
  if (!a.site || !b.site) {
    return a.site == b.site;
  }
  return a.site->line == b.site->line && a.site->function == b.site->function && a.site->file == b.site->file;
}

std::string describe(const Site& site) {
  return std::string(site.function) + " at " + site.file + ":" + std::to_string(site.line);
}

std::string describe(const Thread& thread) {
  return "thread " + std::to_string(thread.state.thread_index_in_threadgroup) +
         (thread.site ? " waits in " + describe(*thread.site) : " has returned");
}

void check_same_site(const Thread& a, const Thread& b) {
  if (!at_same_site(a, b)) {
    const bool barrier = a.stop == Stop::kThreadgroup || b.stop == Stop::kThreadgroup;
    fault(barrier ? "divergent barrier" : "divergent collective", whereabouts(), describe(a), ", but ", describe(b));
  }
}

void check_converged(std::span<const Thread> lanes) {
  const Thread& first = lanes.front();
  for (const Thread& lane : lanes) {
    check_same_site(first, lane);
    if (lane.state.matrix_access_digest != first.state.matrix_access_digest) {
      const Site& latest = (lane.state.last_matrix_access.function ? lane : first).state.last_matrix_access;
      fault("divergent matrix access", whereabouts(), "the lanes of a SIMD-group differ in the calls ",
            "or the arguments of ", describe(latest), " or of one shortly before it");
    }
  }
  if (first.stop == Stop::kSimdgroup && lanes.size() < kSimdWidth) {
    fault("divergent collective", whereabouts(), describe(first), ", but its SIMD-group has only ", lanes.size(),
          " lanes");
  }
}

bool all_order_threadgroup_memory(std::span<const Thread> threads) {
  return std::ranges::all_of(threads, &Thread::orders_threadgroup_memory);
}

// A wrapper gives every product the same site, so the lanes' signatures are compared too.
void finish_tensor_product(std::span<Thread> lanes) {
  std::array<const TensorShare*, kSimdWidth> shares;
  for (unsigned lane = 0; lane < kSimdWidth; ++lane) {
    shares[lane] = std::exchange(lanes[lane].tensor_share, nullptr);
    if (shares[lane]->signature != shares[0]->signature) {
      fault("divergent collective", whereabouts(), describe(lanes[0]), ", but ", describe(lanes[lane]),
            " with another descriptor or other types");
    }
  }
  multiply_tensors(shares, schedule.launch->m5_tensor_layout);
}

// Runs until the SIMD-group finishes or reaches a threadgroup barrier.
void run_simdgroup(std::span<Thread> lanes) {
  const bool ascending = schedule.direction > 0;
  schedule.last_lane = ascending ? &lanes.back() : &lanes.front();
  do {
    schedule.machine.exchange = schedule.exchanges[schedule.machine.exchange == schedule.exchanges[0]];
    resume(&schedule.scheduler, ascending ? &lanes.front() : &lanes.back());
    if (schedule.fault) {
      std::rethrow_exception(std::exchange(schedule.fault, nullptr));
    }
    check_converged(lanes);
    if (lanes.front().tensor_share) {
      finish_tensor_product(lanes);
    }
    if (all_order_threadgroup_memory(lanes)) {
      schedule.memory.threadgroup_history.pass_simdgroup_barrier(lanes.front().state.simdgroup_index_in_threadgroup);
    }
  } while (lanes.front().stop == Stop::kSimdgroup);
}

unsigned long volume(Extent extent) { return 1ul * extent.x * extent.y * extent.z; }

Extent position_in(Extent extent, unsigned long index) {
  return {unsigned(index % extent.x), unsigned(index / extent.x % extent.y), unsigned(index / extent.x / extent.y)};
}

ThreadState initial_state(const Launch& launch, Extent group, unsigned index) {
  const Extent size = launch.threads_per_threadgroup;
  const Extent grid = launch.threadgroups;
  const Extent local = position_in(size, index);
  return {
      .thread_position_in_grid = {group.x * size.x + local.x, group.y * size.y + local.y, group.z * size.z + local.z},
      .thread_position_in_threadgroup = local,
      .threadgroup_position_in_grid = group,
      .threadgroups_per_grid = grid,
      .threads_per_grid = {grid.x * size.x, grid.y * size.y, grid.z * size.z},
      .threads_per_threadgroup = size,
      .thread_index_in_threadgroup = index,
      .thread_index_in_simdgroup = index % kSimdWidth,
      .simdgroup_index_in_threadgroup = index / kSimdWidth,
      .simdgroups_per_threadgroup = unsigned((volume(size) + kSimdWidth - 1) / kSimdWidth),
      .threads_per_simdgroup = kSimdWidth,
      .matrix_access_digest = 0,
      .last_matrix_access = {},
  };
}

void run_threadgroup(const Launch& launch, Extent group, std::span<Thread> threads) {
  ThreadgroupHistory& history = schedule.memory.threadgroup_history;
  schedule.memory.start_threadgroup();
  schedule.threadgroup = group;
  for (unsigned index = 0; index < threads.size(); ++index) {
    threads[index].fiber = make_fiber(index, thread_body);
    threads[index].state = initial_state(launch, group, index);
  }

  const size_t simdgroups = threads.front().state.simdgroups_per_threadgroup;
  do {
    for (size_t turn = 0; turn < simdgroups; ++turn) {
      const size_t first = (schedule.direction > 0 ? turn : simdgroups - 1 - turn) * kSimdWidth;
      run_simdgroup(threads.subspan(first, std::min<size_t>(kSimdWidth, threads.size() - first)));
    }
    for (size_t first = kSimdWidth; first < threads.size(); first += kSimdWidth) {
      check_same_site(threads.front(), threads[first]);
    }
    if (all_order_threadgroup_memory(threads)) {
      history.pass_threadgroup_barrier();
    }
    simulator_work.barriers += threads.front().stop == Stop::kThreadgroup;
  } while (threads.front().stop != Stop::kFinished);
  history.finish_threadgroup();
}

// On a fiber, since the initializers are checked like the rest of the kernel.
void initialize_constants() {
  Thread thread = {};
  thread.fiber = make_fiber(0, initializer_body);
  schedule.threadgroup = {};
  run_simdgroup({&thread, 1});
}

// As on an Apple GPU, float32 arithmetic reads and writes subnormals as zero. Loads, stores and conversions to and from
// half and bfloat keep them. The setting is the thread's, and that thread is the host's again after the dispatch.
class FlushSubnormals {
 public:
  FlushSubnormals() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  ~FlushSubnormals() { _mm_setcsr(hosts_); }

 private:
  const unsigned hosts_ = _mm_getcsr();
};

}  // namespace

Work simulator_work;

std::string whereabouts() {
  return (std::ostringstream() << "kernel '" << schedule.launch->kernel->name << "', threadgroup "
                               << schedule.threadgroup << ": ")
      .str();
}

void run(const Launch& launch) {
  const FlushSubnormals flush;
  schedule.launch = &launch;
  schedule.machine.other_matrix_layout = launch.other_matrix_layout;
  schedule.machine.wait_for_simdgroup = [](const Site* site, bool orders) {
    stop_running_thread(Stop::kSimdgroup, site, orders);
  };
  schedule.machine.wait_for_threadgroup = [](const Site* site, bool orders) {
    stop_running_thread(Stop::kThreadgroup, site, orders);
  };
  schedule.machine.multiply_tensors = [](const Site* site, const TensorShare* share) {
    schedule.running->tensor_share = share;
    stop_running_thread(Stop::kSimdgroup, site, false);
  };
  schedule.machine.tensor_index = [](Operand operand, unsigned slot) {
    return tensor_index(operand, schedule.running->state.thread_index_in_simdgroup, slot,
                        schedule.launch->m5_tensor_layout);
  };
  schedule.machine.check_access = check_access;
  schedule.machine.report = report;
  schedule.memory.start_dispatch(launch);

  const Kernel& kernel = *launch.kernel;
  *kernel.machine = &schedule.machine;
  std::ranges::copy(launch.function_constants, kernel.function_constants.begin());
  initialize_constants();

  std::vector<Thread> threads(volume(launch.threads_per_threadgroup));
  for (unsigned long index = 0; index < volume(launch.threadgroups); ++index) {
    // Device memory within a threadgroup has no history, and either order alone would hide the hazards that agree
    // with it. Descending comes first because it exposes the commonest one, where thread 0 writes and the rest read.
    schedule.direction = index % 2 ? 1 : -1;
    run_threadgroup(launch, position_in(launch.threadgroups, index), threads);
  }
}

}  // namespace simulator
