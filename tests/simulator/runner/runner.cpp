// One fiber per thread. The schedule is the least forgiving that Metal allows: a lane runs alone until its next
// collective, and a SIMD-group runs alone until its next threadgroup barrier, so a missing barrier reads stale data.
#include "runner/runner.h"

#include <algorithm>
#include <span>
#include <string>

#include "runner/fault.h"
#include "runner/fiber.h"

namespace simulator {
namespace {

enum class Stop { kSimdgroup, kThreadgroup, kFinished };

struct Thread {
  Fiber fiber;
  Stop stop;
  const Site* site;  // on the fiber's own stack; null once finished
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
  // Two sets, because an early lane fills its next slot while later lanes still read the previous ones.
  ExchangeSlot exchanges[2][kSimdWidth];
} schedule;

void resume(Fiber* from, Thread* thread) {
  schedule.running = thread;
  schedule.machine.running = &thread->state;
  simulator_switch_fiber(from, thread->fiber);
}

void stop_running_thread(Stop stop, const Site* site) {
  Thread* thread = schedule.running;
  thread->stop = stop;
  thread->site = site;
  if (thread == schedule.last_lane) {
    simulator_switch_fiber(&thread->fiber, schedule.scheduler);
  } else {
    resume(&thread->fiber, thread + schedule.direction);
  }
}

void thread_body() {
  schedule.launch->kernel->run_thread(schedule.launch->buffers.data());
  stop_running_thread(Stop::kFinished, nullptr);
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

std::string describe_threadgroup(const Thread& member) {
  const auto [x, y, z] = member.state.threadgroup_position_in_grid;
  return std::string("kernel '") + schedule.launch->kernel->name + "', threadgroup (" + std::to_string(x) + ", " +
         std::to_string(y) + ", " + std::to_string(z) + "): ";
}

void check_same_site(const Thread& a, const Thread& b) {
  if (!at_same_site(a, b)) {
    const bool barrier = a.stop == Stop::kThreadgroup || b.stop == Stop::kThreadgroup;
    fault(barrier ? "divergent barrier" : "divergent collective", describe_threadgroup(a), describe(a), ", but ",
          describe(b));
  }
}

void check_converged(std::span<const Thread> lanes) {
  const Thread& first = lanes.front();
  for (const Thread& lane : lanes) {
    check_same_site(first, lane);
    if (lane.state.matrix_access_digest != first.state.matrix_access_digest) {
      const Site& latest = (lane.state.last_matrix_access.function ? lane : first).state.last_matrix_access;
      fault("divergent matrix access", describe_threadgroup(first), "the lanes of a SIMD-group differ in the calls ",
            "or the arguments of ", describe(latest), " or of one shortly before it");
    }
  }
  if (first.stop == Stop::kSimdgroup && lanes.size() < kSimdWidth) {
    fault("divergent collective", describe_threadgroup(first), describe(first), ", but its SIMD-group has only ",
          lanes.size(), " lanes");
  }
}

// Runs until the SIMD-group finishes or reaches a threadgroup barrier.
void run_simdgroup(std::span<Thread> lanes) {
  const bool ascending = schedule.direction > 0;
  schedule.last_lane = ascending ? &lanes.back() : &lanes.front();
  do {
    schedule.machine.exchange = schedule.exchanges[schedule.machine.exchange == schedule.exchanges[0]];
    resume(&schedule.scheduler, ascending ? &lanes.front() : &lanes.back());
    check_converged(lanes);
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
  std::ranges::fill(launch.kernel->threadgroup_memory, 0xff);  // NaN in every floating-point type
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
  } while (threads.front().stop != Stop::kFinished);
}

}  // namespace

void run(const Launch& launch) {
  schedule.launch = &launch;
  schedule.machine.other_matrix_layout = launch.other_matrix_layout;
  schedule.machine.wait_for_simdgroup = [](const Site* site) { stop_running_thread(Stop::kSimdgroup, site); };
  schedule.machine.wait_for_threadgroup = [](const Site* site) { stop_running_thread(Stop::kThreadgroup, site); };

  const Kernel& kernel = *launch.kernel;
  *kernel.machine = &schedule.machine;
  std::ranges::copy(launch.function_constants, kernel.function_constants.begin());
  for (const Initialiser initialise : kernel.initialisers) {
    initialise();
  }

  std::vector<Thread> threads(volume(launch.threads_per_threadgroup));
  for (unsigned long index = 0; index < volume(launch.threadgroups); ++index) {
    // Either order alone hides the hazards that happen to agree with it. Descending comes first because it exposes
    // the commonest one, where thread 0 writes and the rest read.
    schedule.direction = index % 2 ? 1 : -1;
    run_threadgroup(launch, position_in(launch.threadgroups, index), threads);
  }
}

}  // namespace simulator
