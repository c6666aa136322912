// Only PyTorch's MPSStream.h names these classes.
#pragma once

@class MPSGraph, MPSGraphCompilationDescriptor, MPSGraphExecutionDescriptor;
