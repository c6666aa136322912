// Persistent threadgroups on Hopper. Each takes one place of the grid after another, and its loaders start on the next
// while its workers finish.
#pragma once

#include "cuda/warpgroup_roles.h"

struct SharedGrid {
  uint3 size;
  uint* claimed;  // counts from 0. Without it, the threadgroups take the places in rotation.

  FM_FUNC uint places() const { return size.x * size.y * size.z; }

  // A few heads run at a time, so that their keys stay in the L2 cache. They come longest tile first, and are enough
  // for two waves, so that the last ones fill the GPU's gaps. Counting from the end puts any smaller group first.
  FM_FUNC uint3 place(uint nth) const {
    const uint together = max(ceil_div(2 * gridDim.x, size.y), 8u), from_end = places() - 1 - nth;
    const uint first = from_end / (together * size.y) * together, heads = min(together, size.x * size.z - first);
    const uint in_group = from_end - first * size.y, head = first + in_group % heads;
    return {head % size.x, size.y - 1 - in_group / heads, head / size.x};
  }
};

// What a threadgroup carries from one place to the next.
struct alignas(kChunkBytes) Progress {
  Barrier announced;
  Barrier heard;
  uint next_place;
  uint steps_of_simdgroup[16];  // at all places so far
  static_assert(kSimdgroups <= 16, "at most three warpgroups work");

  FM_FUNC void set_up() {
    if (threadIdx.x == 0) announced.expect(1), heard.expect(kThreads);
    save_steps(0);
  }
  FM_FUNC uint steps() const { return uniform(steps_of_simdgroup[threadIdx.x / kSimdWidth]); }
  FM_FUNC void save_steps(uint steps) {
    __syncwarp();
    if (threadIdx.x % kSimdWidth == 0) steps_of_simdgroup[threadIdx.x / kSimdWidth] = steps;
    __syncwarp();
  }

  // One loader claims it for all, since the loaders are ahead. If that thread waited alone, ptxas would take the warp
  // for diverged from then on, and do without its uniform registers.
  FM_FUNC uint claim_place(uint* claimed, uint round, bool loads) {
    if (loads) heard.await_end_of(round - 1);
    if (loads && threadIdx.x == kThreads - 1) {
      next_place = gridDim.x + atomicAdd(claimed, 1);
      announced.arrive();
    }
    announced.await_end_of(round);
    const uint nth = uniform(next_place);
    heard.arrive();
    return nth;
  }
};

// Calls `kernel(place, simdgroup)` for each of the threadgroup's places. The compiler can tell the role from
// `simdgroup`, and so drops the other role's code.
template <typename Area, typename Kernel>
FM_FUNC void run_persistently(SharedGrid grid, Kernel kernel) {
  FM_THREADGROUP_STORAGE(Area, area);
  area.set_up();
  const auto run_as = [&](uint simdgroup) {
    for (uint nth = blockIdx.x, round = 0; nth < grid.places(); ++round) {
      kernel(grid.place(nth), simdgroup);
      nth = grid.claimed ? area.progress.claim_place(grid.claimed, round, simdgroup == kWorkingSimdgroups)
                         : nth + gridDim.x;
    }
  };
  const Turns turns;
  if (turns.warpgroup == kWorkingWarpgroups) {
    if (kHandsOverRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kLoaderRegisters));
    run_as(kWorkingSimdgroups);
    await_transfers();
  } else {
    if (kHandsOverRegisters) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kWorkerRegisters));
    if (turns.warpgroup == kWorkingWarpgroups - 1) turns.pass();
    run_as(min(threadIdx.x / kSimdWidth, uint(kWorkingSimdgroups - 1)));
    if (turns.warpgroup == 0) turns.await();  // no barrier may be left half-entered
  }
}
