"""Builds the stand-in frameworks ahead of use, so that a missing tool gets one plain message."""

import sys

from . import build
from .toolchain import ToolchainError

try:
    build.stand_in()
except ToolchainError as error:
    sys.exit(str(error))
