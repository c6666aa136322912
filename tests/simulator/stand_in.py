"""Loads the stand-in frameworks into this process."""

import ctypes
import functools
import os
import sys

from . import build, toolchain

# Isolated and without site-packages, Python starts in a few milliseconds.
_COMPILER = (
    *(sys.executable, "-I", "-S", "-c"),
    "import sys; sys.path.insert(0, sys.argv.pop(1)); from simulator.compiler import main; main()",
    toolchain.SIMULATOR.parent,
)


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(build.stand_in()))
    command = (ctypes.c_char_p * len(_COMPILER))(*map(os.fsencode, _COMPILER))
    loaded.simulator_set_compiler(command, ctypes.c_size_t(len(command)))
    loaded.simulator_gpu_name.restype = ctypes.c_char_p
    return loaded
