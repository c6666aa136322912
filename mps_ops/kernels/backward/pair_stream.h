// Picks the backward's PairStream. A threadgroup owns a pair of tiles, and meets a stream of other pairs. One tile of a
// pair is as wide as the keys and the other as the values: (q, grad_out) or (k, v).
#pragma once

#include "kernels/backward/row_record.h"
#include "kernels/mma/lowering.h"

template <typename Source>
struct PairRows {
  Source keylike;
  Source valuelike;
};

// Of the owned pair and the current one.
struct PairProducts {
  ScoreTile scores;        // q . k
  ScoreTile grad_weights;  // grad_out . v
};

#if FM_TENSOR_TILES
#include "kernels/backward/direct_pair_stream.h"
#else
#include "kernels/backward/staged_records.h"
#if FM_LOADING_SIMDGROUPS
#include <nvidia_stream>
#else
#include "kernels/backward/staged_pair_stream.h"
#endif
#endif

static_assert(sizeof(StagingArea) == FM_THREADGROUP_BYTES, "the planner counts threadgroup memory differently");
