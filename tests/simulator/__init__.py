"""A simulated mps device for Linux. Under `tests/simulate`, `import simulator` works from anywhere.

    apple_headers/   declarations of the parts of Apple's frameworks that the extension uses
    system_headers/  what macOS itself supplies around those, for Linux
    frameworks/      Foundation, Metal and PyTorch's MPS stream, reporting misuse by name
    device/          PyTorch's mps device: allocator, hooks and aten ops
    compiler/        the strict Metal front end, and code generation for the CPU with a check on each access
    runner/          runs a dispatch, one fiber per thread, and decides those checks
    harness/         runs a test's own Metal source or host mistake
    startup/         the sitecustomize that activates all this in each Python process

These environment variables make it another kind of Mac. They are read at every use, so a test can set them.

    FM_ATTN_SIMULATED_CHIP           M1 to M5. Unset, the GPU behaves as an M1 and its name mentions no chip.
    FM_ATTN_SIMULATED_MACOS          a version such as 14 or 26.1. The default is 15, and 26.2 on an M5.
    FM_ATTN_SIMULATED_MAX_THREADS    caps every pipeline's maxTotalThreadsPerThreadgroup, as register pressure does
    FM_ATTN_SIMULATED_SIMD_WIDTH     what threadExecutionWidth reports; kernels still run 32 lanes wide
    FM_ATTN_SIMULATED_MATRIX_LAYOUT  `other` keeps simdgroup_matrix consistent but gives lanes other elements. It
                                     counts when a dispatch runs, which is at the next wait.
    FM_ATTN_SIMULATED_TENSOR_LAYOUT  `M1` gives an M5's cooperative tensors the lane layout of M1 to M4, as a low
                                     deployment target does. It too counts when a dispatch runs.
    FM_ATTN_SIMULATED_TENSOR_HEADER  `broken` fails every source that includes MetalPerformancePrimitives.h, as an
                                     update of macOS can.
"""

from collections import namedtuple

Counters = namedtuple("Counters", "live_objects live_buffers libraries pipelines dispatches synchronizations commits")
Counters.__doc__ = """What the device has seen in this process.

live_objects: Objective-C objects alive now, other than buffers.
live_buffers: buffers alive now. Pending dispatches keep theirs, so synchronize before comparing.
libraries, pipelines: made so far, whether or not the disk cache had them.
dispatches: encoded so far.
synchronizations: waits for the stream so far. Every aten op but a view or an allocation is one.
commits: calls of MPSStream::synchronize(SyncType::COMMIT) so far. Each ends the encoder, and runs nothing.
"""


Work = namedtuple("Work", "key_bytes barriers")
Work.__doc__ = """What kernels have done in this process, up to the last wait.

key_bytes: read from a buffer argument named k, each byte counted once for each threadgroup that read it.
barriers: passed, each counted once for its threadgroup.
"""


def _read(record, symbol):
    import ctypes

    from . import stand_in

    return record(*(ctypes.c_int64 * len(record._fields)).in_dll(stand_in.library(), symbol))


def counters() -> Counters:
    return _read(Counters, "simulator_counters")


def work() -> Work:
    return _read(Work, "simulator_work")
