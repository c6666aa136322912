// Loads a block whose elements count from 0, and has each lane store its two where it believes they came from. They
// still count from 0 only if the belief is right.
#include "kernels/mma/lanes_apple.h"

struct ProbeArea {
  float counting[kBlock * kBlock];
};

static_assert(sizeof(ProbeArea) == FM_THREADGROUP_BYTES, "the planner counts threadgroup memory differently");

[[kernel, max_total_threads_per_threadgroup(FM_THREAD_BOUND)]] void probe(FM_THREAD_POSITION,
                                                                          const constant ProbeParams& params,
                                                                          device float* elements) {
  FM_THREADGROUP_STORAGE(ProbeArea, area);
  FM_EACH (nth, 2) area.counting[2 * int(lane) + nth] = float(2 * int(lane) + nth);
  sync_threadgroup();

  const threadgroup float* counting = area.counting;
  simdgroup_matrix<float, 8, 8> block;
  simdgroup_load(block, counting, ulong(kBlock), ulong2(0, 0), false);
  FM_EACH (nth, 2) elements[block_row_of(lane) * kBlock + block_column_of(lane) + nth] = block.thread_elements()[nth];
}
