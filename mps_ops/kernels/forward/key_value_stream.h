// Picks the KeyValueStream, which brings a threadgroup its queries, then its keys and values a tile at a time, and
// multiplies them.
#pragma once

#include "kernels/mma/lowering.h"

#if FM_LOADING_SIMDGROUPS
#include <nvidia_stream>
#elif FM_TENSOR_TILES
#include "kernels/forward/direct_stream.h"
#else
#include "kernels/forward/staged_stream.h"
#endif

static_assert(sizeof(StagingArea) == FM_THREADGROUP_BYTES, "the planner counts threadgroup memory differently");
