// Picks the target-specific half of the tile verbs.
#pragma once

#include "kernels/mma/tile.h"

#if FM_APPLE_TILES
#include "kernels/mma/lowering_apple.h"
#else
#include <nvidia_lowering>
#endif
