// Only PyTorch's MPSStream.h names this class.
#pragma once

@class MPSCommandBuffer;
