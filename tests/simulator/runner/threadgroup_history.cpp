#include "runner/threadgroup_history.h"

#include "runner/fault.h"

namespace simulator {
namespace {

constexpr unsigned kLargestCellShift = 4;

}  // namespace

void ThreadgroupHistory::start_dispatch(AddressRange memory) {
  memory_ = memory;
  cell_shift_ = kLargestCellShift;
}

void ThreadgroupHistory::start_threadgroup() {
  cells_.resize(std::max(cells_.size(), memory_.bytes));
  started_at_ = threadgroup_barrier_at_ = ++now_;
  unwritten_read_.reset();
}

void ThreadgroupHistory::finish_threadgroup() const {
  if (unwritten_read_) {
    fault("unwritten threadgroup memory", whereabouts(), *unwritten_read_, ", but no thread has written them all");
  }
}

void ThreadgroupHistory::pass_threadgroup_barrier() {
  finish_threadgroup();
  threadgroup_barrier_at_ = ++now_;
}

void ThreadgroupHistory::pass_simdgroup_barrier(unsigned simdgroup) { simdgroup_barrier_at_[simdgroup] = ++now_; }

bool ThreadgroupHistory::precedes(const Event& event, unsigned thread) const {
  const unsigned simdgroup = thread / kSimdWidth;
  return event.time < threadgroup_barrier_at_ || event.thread == thread ||
         (event.thread / kSimdWidth == simdgroup && event.time < simdgroup_barrier_at_[simdgroup]);
}

void ThreadgroupHistory::record(const Access& access) {
  const std::size_t offset = access.address - memory_.begin;
  while ((offset | access.bytes) & ((1u << cell_shift_) - 1)) {
    split_cells();
  }
  for (std::size_t cell = offset >> cell_shift_; cell < (offset + access.bytes) >> cell_shift_; ++cell) {
    record_in(cells_[cell], access);
  }
}

inline void ThreadgroupHistory::record_in(Cell& cell, const Access& access) {
  const Event event = {now_, access.thread, access.place};
  if (!precedes(cell.write, access.thread)) {
    report(access.writes ? "write-write" : "write-read", cell.write, true, access);
  }
  if (access.writes) {
    for (const Event& read : cell.reads) {
      if (!precedes(read, access.thread)) {
        report("read-write", read, false, access);
      }
    }
    cell.write = event;
    return;
  }

  if (cell.write.time < started_at_ && !unwritten_read_) {
    unwritten_read_ = access;
  }
  auto& [first, second] = cell.reads;
  if (precedes(first, access.thread)) {
    first = event;
  } else if (precedes(second, access.thread) || first.thread / kSimdWidth == second.thread / kSimdWidth) {
    second = event;
  }
}

void ThreadgroupHistory::split_cells() {
  --cell_shift_;
  for (std::size_t cell = memory_.bytes >> cell_shift_; cell-- > 1;) {
    cells_[cell] = cells_[cell / 2];
  }
}

void ThreadgroupHistory::report(const char* kind, const Event& earlier, bool earlier_writes,
                                const Access& access) const {
  fault("missing barrier", whereabouts(), kind, " hazard in threadgroup memory: thread ", unsigned(earlier.thread),
        earlier_writes ? " wrote at " : " read at ", earlier.place, ", and ", access,
        ", with no mem_threadgroup barrier for both between");
}

}  // namespace simulator
