// Warp specialization on Hopper. A threadgroup's last warpgroup only loads, and hands tiles to the others through
// queues.
#pragma once

FM_CONST int kWorkingWarpgroups = kRows / kProductRows;
FM_CONST int kWorkingSimdgroups = kRows / kSimdgroupRows;

static_assert(kThreads == (kWorkingWarpgroups + 1) * kWarpgroupThreads, "one warpgroup loads");

// The threadgroup starts with FM_REGISTERS a thread, and the loaders hand most of theirs over.
FM_CONST int kLoaderRegisters = kWorkingWarpgroups == 3 ? 32 : 40;
FM_CONST int kWorkerRegisters =
    min_of(FM_REGISTERS + (FM_REGISTERS - kLoaderRegisters) / kWorkingWarpgroups, 255) / 8 * 8;
FM_CONST bool kHandsOverRegisters = kWorkerRegisters > FM_REGISTERS;

// Lane 0's value, which also tells the compiler that all lanes have the same.
FM_FUNC uint uniform(uint value) { return __shfl_sync(~0u, value, 0); }

// An mbarrier. A phase ends when the expected number have arrived. Every thread arrives for itself: racecheck does not
// accept one lane's arrival for its warp.
struct Barrier {
  ulong state;

  FM_FUNC void expect(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count));
  }
  FM_FUNC void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  FM_FUNC void arrive_after_transfers() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Phase -1 counts as ended from the start.
  FM_FUNC void await_end_of(uint phase) {
    asm volatile(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }" ::
            "r"(shared_address(this)),
        "r"(phase % 2)
        : "memory");
  }
};

FM_FUNC uint own_warpgroup() { return uniform(threadIdx.x / kWarpgroupThreads); }

FM_CONST int kMaxSlots = 4;

// The barriers of a ring of slots, through which each step's tiles go from the loaders to the workers. Steps before the
// first count as released.
template <int Slots>
struct Queue {
  static_assert(Slots == 2 || Slots == kMaxSlots, "a step before the first must wrap around to phase -1");

  Barrier filled[kMaxSlots];
  Barrier emptied[kMaxSlots];

  FM_FUNC void set_up() {
    if (threadIdx.x >= Slots) return;
    filled[threadIdx.x].expect(kWarpgroupThreads);
    emptied[threadIdx.x].expect(kWorkingSimdgroups * kSimdWidth);
  }

  template <int Width>
  static FM_FUNC StagedRows<Width> slot_of(uint step, Chunk* slots) {
    return StagedRows<Width>{slots}.from_row(step % Slots * kStepKeys);
  }

  // The loaders' verbs. All that a thread has sent so far arrives with the step.
  FM_FUNC void await_release(uint step) { emptied[step % Slots].await_end_of(step / Slots); }
  FM_FUNC void await_slot(uint step) { await_release(step - Slots); }
  FM_FUNC void publish(uint step) { filled[step % Slots].arrive_after_transfers(); }

  // The workers' verbs.
  FM_FUNC void receive(uint step) {
    filled[step % Slots].await_end_of(step / Slots);
    show_to_wgmma();
  }
  FM_FUNC void release(uint step) { emptied[step % Slots].arrive(); }
};

// The working warpgroups start their products in turn, so that one's run while another computes its softmax. Barrier 0
// is sync_threadgroup's.
struct Turns {
  uint warpgroup = own_warpgroup();

  FM_FUNC void await() const {
    if (kWorkingWarpgroups == 1) return;
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(2 * kWarpgroupThreads) : "memory");
  }
  FM_FUNC void pass() const {
    if (kWorkingWarpgroups == 1) return;
    const uint next = warpgroup + 1 == kWorkingWarpgroups ? 0 : warpgroup + 1;
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + next), "n"(2 * kWarpgroupThreads) : "memory");
  }
};
