// Picks the target-specific half of the tile verbs. Each lowering defines:
//
//   block_row_of, block_column_of    a lane's first row and column in a tile
//   multiply_transposed, accumulate  start the two products, whose results may be used after await_product
//   OutputTile, applied_weight       the forward's sum of values, and of the weights as they were rounded
//   store_row                        writes a row of a tile, if it is present. The whole SIMD-group calls it together.
//   kRowLaneBitLow, kRowLaneBitHigh  the two bits in which the lanes that share a row differ
//   kHalfWeights                     whether products round float32 weights to float16, so that gradients need scaling
//   kFusesExponents                  whether the products are so fast that `may_be_fused` is worth a branch
//
// One whose products read threadgroup memory also defines:
//
//   StagedRows<Width>                how rows lie there
//   Transfer, await_transfers        copy a chunk there
#pragma once

#include "kernels/mma/tile.h"

#if FM_APPLE_TILES
#include "kernels/mma/lanes_apple.h"
#if FM_TENSOR_TILES
#include "kernels/mma/lowering_tensor.h"
#else
#include "kernels/mma/lowering_apple.h"
#endif
#else
#include <nvidia_lowering>
#endif

#if !FM_TENSOR_TILES
using StagedKeys = StagedRows<kKeyWidth>;  // queries too
using StagedValues = StagedRows<kValueWidth>;
#endif
