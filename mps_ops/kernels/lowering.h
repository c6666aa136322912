// Picks the target-specific half of the tile verbs.
#pragma once

#include "tile.h"

#if FM_APPLE_TILES
#include "lowering_apple.h"
#else
#include <nvidia_lowering>
#endif
